"""Keeps PTX clear of two things that the assembler inside Triton, ptxas 12.8 or 12.9, gets wrong.

Both give wrong answers silently, in users' kernels as in ours. ptxas 13.3 gets both right.
"""

from __future__ import annotations

import re

REVISION = 2
"""Part of a kernel's key. Raise it with each new repair, to reach kernels that are cached."""

_PAIRED = re.compile(r"^\s*(add|min|max)\.([su]16)x2\s+(%\w+), (%\w+), (\S+);", re.MULTILINE)
_UNPAIRED = r"""
    {
    .reg .b16 half<4>;
    .reg .b32 pair;
    mov.b32 pair, \5;
    mov.b32 {half0, half1}, \4;
    mov.b32 {half2, half3}, pair;
    \1.\2 half0, half0, half2;
    \1.\2 half1, half1, half3;
    mov.b32 \3, {half0, half1};
    }"""

_BLOCK_END = re.compile(r"^(?=\$L__BB\w+:|.*\bbra(?:\.uni)?\s+\$L__BB)", re.MULTILINE)
_PRODUCT_FROM_REGISTERS = r"wgmma\.mma_async[^;]*\}, ?\{"
_PARTIAL_WAIT = re.compile(
    rf"({_PRODUCT_FROM_REGISTERS}(?:(?!wgmma\.(?:mma|wait)).)*)wgmma\.wait_group\S* [1-9]\d*;",
    re.DOTALL,
)


def repaired(ptx: str) -> str:
    """The same program, spelled so that it is assembled correctly."""
    return _finish_products_from_registers(_unpair(ptx))


def _unpair(ptx: str) -> str:
    """Do each paired 16-bit integer operation as two.

    LLVM narrows small index arithmetic and packs it in pairs. When half of a pair is undefined,
    ptxas drops the constant from the other half: `add.s16x2 d, a, 63` adds 0.
    """
    return _PAIRED.sub(_UNPAIRED, ptx)


def _finish_products_from_registers(ptx: str) -> str:
    """Let no product whose first factor is in registers outlast its basic block.

    Hopper's products are asynchronous. Triton leaves them running into a loop's next step, and
    waits for each only just before it runs again. ptxas writes the new factor sooner than that,
    which spoils a few results in some runs. One wait at the end does the work of all of Triton's.
    """
    if not _PARTIAL_WAIT.search(ptx):
        return ptx
    blocks = (_PARTIAL_WAIT.subn(r"\1", block) for block in _BLOCK_END.split(ptx))
    return "".join(text + "wgmma.wait_group.sync.aligned 0;\n" * bool(n) for text, n in blocks)
