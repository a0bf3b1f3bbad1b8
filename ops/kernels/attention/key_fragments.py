"""Loads each warp's keys and values straight into the tensor cores' registers.

Every thread loads whole vectors of a flat tile. The elements of a head are permuted until those are
its fragments: for keys, as the queries' are too, and for values, as the result's are until it is
stored. On a compiler that deals out elements otherwise this would be slower, and still right.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.constexpr_function
def _vector(width: int, lanes: int, dtype: tl.dtype) -> int:
    """The elements that each of so many lanes loads of a row at once."""
    return min(128 // dtype.primitive_bitwidth, width // lanes)


@triton.constexpr_function
def _pack(dtype: tl.dtype) -> int:
    """Those in a register."""
    return 32 // dtype.primitive_bitwidth


@triton.jit
def _places(
    WARPS: tl.constexpr, SIZE: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For each element: its warp, its lane, which of that thread's loads has it, and where."""
    index = tl.arange(0, WARPS * SIZE)
    thread = index // VECTOR
    return thread // 32 % WARPS, thread % 32, thread // (32 * WARPS), index % VECTOR


@triton.jit
def key_places(
    WARPS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows and columns of a flat tile of keys. Four lanes share a key."""
    VECTOR: tl.constexpr = _vector(WIDTH, 4, DTYPE)
    warp, lane, turn, element = _places(WARPS, KEYS * WIDTH, VECTOR)
    rows = warp * KEYS + turn % (KEYS // 8) * 8 + lane // 4
    return rows, (turn // (KEYS // 8) * 4 + lane % 4) * VECTOR + element


@triton.jit
def in_key_order(heads: tl.tensor) -> tl.tensor:
    """Each row has the elements of one."""
    VECTOR: tl.constexpr = _vector(heads.shape[1], 4, heads.dtype)
    PACK: tl.constexpr = _pack(heads.dtype)
    registers = tl.reshape(heads, (heads.numel // (4 * VECTOR), 4, VECTOR // PACK, PACK))
    return tl.reshape(tl.permute(registers, (0, 2, 1, 3)), heads.shape)


@triton.jit
def as_keys(flat: tl.tensor, WARPS: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """[warps, keys, head]."""
    WIDTH: tl.constexpr = flat.numel // (WARPS * KEYS)
    VECTOR: tl.constexpr = _vector(WIDTH, 4, flat.dtype)
    bits = tl.reshape(flat, (WIDTH // (4 * VECTOR), KEYS // 8, WARPS, 8, 4 * VECTOR))
    heads = tl.reshape(tl.permute(bits, (2, 1, 3, 0, 4)), (WARPS * KEYS, WIDTH))
    return tl.reshape(in_key_order(heads), (WARPS, KEYS, WIDTH))


@triton.jit
def value_places(
    WARPS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The same for values. Eight lanes share one, and a register has parts of neighbours."""
    VECTOR: tl.constexpr = _vector(WIDTH, 8, DTYPE)
    PACK: tl.constexpr = _pack(DTYPE)
    warp, lane, turn, element = _places(WARPS, KEYS * WIDTH, VECTOR)
    rows = warp * KEYS + (turn % (KEYS // 4) // PACK * 4 + lane % 4) * PACK + turn % PACK
    return rows, (turn // (KEYS // 4) * 8 + lane // 4) * VECTOR + element


@triton.jit
def as_values(flat: tl.tensor, WARPS: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = flat.numel // (WARPS * KEYS)
    VECTOR: tl.constexpr = _vector(WIDTH, 8, flat.dtype)
    PACK: tl.constexpr = _pack(flat.dtype)
    bits = tl.reshape(flat, (WIDTH // (8 * VECTOR), KEYS // (4 * PACK), PACK, WARPS, 8, 4, VECTOR))
    return tl.reshape(tl.permute(bits, (3, 1, 5, 2, 0, 6, 4)), (WARPS, KEYS, WIDTH))


@triton.jit
def from_value_order(sums: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For rows that are sums of values of this type."""
    VECTOR: tl.constexpr = _vector(sums.shape[1], 8, DTYPE)
    bits = tl.reshape(sums, (sums.numel // (8 * VECTOR), VECTOR, 8))
    return tl.reshape(tl.permute(bits, (0, 2, 1)), sums.shape)
