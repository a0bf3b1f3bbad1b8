"""Keeps PTX clear of two things that the assembler inside Triton, ptxas 12.8 or 12.9, gets wrong.

Both give wrong answers silently, in users' kernels as in ours. ptxas 13.3 gets the first right,
and is reported to mend the second.
"""

from __future__ import annotations

import re

REVISION = 3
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

_PARTIAL_WAIT = re.compile(r"wgmma\.wait_group\S* [1-9]")
_FULL_WAIT = "wgmma.wait_group.sync.aligned 0;"
_FACTOR_IN_REGISTERS = re.compile(r"\}, ?\{")
_BARRIER = re.compile(r"\b(bar|barrier|mbarrier)\.")
_END_OF_BLOCK = re.compile(r"\$L__BB\w+[:;]|\b(ret|exit);")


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
    """Let no product whose first factor is in registers outlast its step of a loop.

    Hopper's products are asynchronous. Triton leaves them running into the next step, and waits
    for each only just before it runs again. ptxas writes the new factor sooner than that, which
    spoils a few results in some runs. One full wait between two steps does the work of Triton's.
    A step ends with its basic block or, if the loop is unrolled, at a product after a barrier.
    """
    if not _PARTIAL_WAIT.search(ptx):
        return ptx
    lines = []
    from_registers = wait_is_due = past_barrier = False
    for line in ptx.split("\n"):
        starts_product = "wgmma.fence" in line or "wgmma.mma" in line
        if wait_is_due and (_END_OF_BLOCK.search(line) or (starts_product and past_barrier)):
            lines.append(_FULL_WAIT)
            wait_is_due = False
        if "wgmma.mma" in line:
            from_registers = bool(_FACTOR_IN_REGISTERS.search(line))
        if from_registers and _PARTIAL_WAIT.search(line):
            wait_is_due, past_barrier = True, False
            continue
        wait_is_due &= _FULL_WAIT not in line
        past_barrier |= bool(_BARRIER.search(line))
        lines.append(line)
    return "\n".join(lines)
