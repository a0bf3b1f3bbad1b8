"""Keeps PTX clear of an instruction that the assembler inside Triton gets wrong.

LLVM narrows small index arithmetic and packs it in pairs. When half of a pair is undefined,
ptxas 12.8 and 12.9 drop the constant from the other half: `add.s16x2 d, a, 63` adds 0.
"""

from __future__ import annotations

import re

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
REVISION = _PAIRED.pattern, _UNPAIRED
"""Part of a kernel's key, so that a new repair reaches kernels that are already cached."""


def repaired(ptx: str) -> str:
    """The same program, with each paired 16-bit integer operation done as two."""
    return _PAIRED.sub(_UNPAIRED, ptx)
