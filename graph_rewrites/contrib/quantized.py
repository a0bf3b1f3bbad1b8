"""Products and lookups whose weights are quantised in blocks."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.dims import static
from ..graph.quantized import Packing
from ..graph.values import constant_of
from ..quantized.readers import as_factor, looked_up
from ..quantized.repacking import data_of, from_bytes, from_integers
from ..report import Refusal, require
from .speller import Speller, shaped


def matmul_n_bits(
    op: Speller,
    a: ir.Value,
    b: ir.Value,
    scales: ir.Value,
    zero_points: ir.Value | None = None,
    g_idx: ir.Value | None = None,
    bias: ir.Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> ir.Value:
    """`accuracy_level` only permits a kernel to be less exact."""
    require(not weight_prepacked, "its weight is prepacked for one of ONNX Runtime's kernels")
    require(min(K, N, block_size) > 0 and block_size % 4 == 0, "its sizes are invalid")
    packing = Packing(bits, block_size, K)
    fits = 8 * data_of(b).size == N * packing.blocks * block_size * bits
    require(fits, "its weight does not have the size that its attributes state")
    require(g_idx is None or _is_in_order(g_idx, packing), "its g_idx reorders the blocks")
    weight = as_factor(op, from_bytes(b, scales, zero_points, N, packing), packing)
    return op.biased(op.product("MatMul", a, weight), bias)


def _is_in_order(g_idx: ir.Value, packing: Packing) -> bool:
    blocks = constant_of(g_idx)
    if blocks is None or blocks.size < packing.size:
        return False
    return np.array_equal(blocks[: packing.size], np.arange(packing.size) // packing.block_size)


def gather_block_quantized(
    op: Speller,
    data: ir.Value,
    indices: ir.Value,
    scales: ir.Value,
    zero_points: ir.Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> ir.Value:
    """`bits` is for a table of uint8, whose rows are packed."""
    shape = static(shaped(data, "table", 2))
    if shape is None or min(*shape, block_size, bits) < 1:
        raise Refusal("its sizes are invalid")
    require((gather_axis % 2, quantize_axis % 2) == (0, 1), "it does not look up rows of blocks")
    if data.dtype == ir.DataType.UINT8:
        packing = Packing(bits, block_size, shape[1] * 8 // bits)
        stored = from_bytes(data, scales, zero_points, shape[0], packing)
    else:
        stored, packing = from_integers(data, scales, zero_points, 1, block_size, scales.dtype)
    return looked_up(op, stored, packing, "Gather", indices)
