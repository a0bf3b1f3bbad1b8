"""The masks of the attention ops, as a term to add to scores of [batch, heads, queries, keys].

The keys, of [batch, length, heads, size], are given for their sizes.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from ..graph.dims import Dim, dims_of, product
from ..graph.values import attribute_of, given_inputs, producer_of
from ..nodes.reduction_anchors import reduced_axes
from ..report import Refusal, require
from .speller import FP32, Speller, shaped

_INT32 = ir.DataType.INT32
_LOWEST = float(np.finfo(np.float32).min)


def padding(op: Speller, mask: ir.Value, keys: ir.Value, fill: float) -> ir.Value:
    """0 for a key that the mask shows, and `fill` for the others."""
    match shaped(mask, "mask", 1, 2, 3):
        case (count,):
            # The Reshape fails if the mask has another number of rows than it was taken to have.
            shape = op.Concat(op.size(keys, 0), [1], op.size(keys, 1), axis=0)
            shown = op.Reshape(_within_bounds(op, mask, count, keys), shape)
            return op.Unsqueeze(op.Where(shown, 0.0, fill), axes=[1])
        case (_, width):
            return op.Unsqueeze(op.Where(_shown_keys(op, mask, width), 0.0, fill), axes=[1, 2])
    return op.Where(op.Unsqueeze(_is_positive(op, mask), axes=[1]), 0.0, fill)


def causal(
    op: Speller, term: ir.Value | None, q: ir.Value, past: ir.Value | None, is_outweighed: bool
) -> ir.Value:
    """The future has the lowest number in place of `term`.

    Unless something may hide the past as well, that equals -inf, which the kernel can skip.
    """
    queries = keys = op.positions(q, 1)
    if past:
        # Pasts whose sizes have one name share a mask. If they differ, it does not fit the scores.
        *_, rows, _ = dims = dims_of(past) or ()
        count = op.once(("cached", op.declared(rows)), lambda: op.size(past, len(dims) - 2))
        start, new = (op.Squeeze(size, axes=[0]) for size in (count, op.size(q, 1)))
        end = op.Add(start, new)
        queries, keys = op.Range(start, end, 1), op.Range(0, end, 1)
    is_future = op.Less(op.Unsqueeze(queries, axes=[1]), keys)
    return op.Where(is_future, _LOWEST if is_outweighed else -math.inf, term or 0.0)


def _is_positive(op: Speller, mask: ir.Value) -> ir.Value:
    return op.Greater(mask, np.array(0, np.int32))


def _shown_keys(op: Speller, mask: ir.Value, width: Dim) -> ir.Value:
    """A mask of one column counts as none."""
    shown = _is_positive(op, mask)
    if isinstance(width, int) and width > 1:
        return shown
    last_column = op.Slice(op.positions(mask, 1), [-1], [2**62])
    return op.Or(shown, op.Less(last_column, 1))


def _within_bounds(op: Speller, bounds: ir.Value, count: Dim, keys: ir.Value) -> ir.Value:
    """[batch, keys], from the end of each row, or from all ends and then all starts."""
    batch, positions = shaped(keys, "key", 4)[0], op.Cast(op.positions(keys, 1), to=_INT32)
    if count == product((2, batch)):
        ends, starts = (op.Gather(op.Reshape(bounds, [2, -1, 1]), index) for index in (0, 1))
        return op.And(op.Less(positions, ends), op.Not(op.Less(positions, starts)))
    if terms := _summed_rows(bounds):
        # Each key sums its row again. That is little work, and saves a launch.
        rows = op.wide(_repeated(op, terms, op.size(keys, 1)))
        return op.Less(positions, op.Cast(op.ReduceSum(rows, axes=[2], keepdims=0), to=_INT32))
    require(op.named_alike(count, batch), "its mask is not known to hold one or two bounds a row")
    return op.Less(positions, op.Unsqueeze(bounds, axes=[1]))


def _repeated(op: Speller, rows: ir.Value, count: ir.Value) -> ir.Value:
    """Each row so many times. A comparison comes after that, or it would be stored first."""
    node = producer_of(rows, "Cast", "Equal")
    if node and all(dims_of(other) == () for other in node.inputs[1:]):
        source, *others = given_inputs(node)
        return op(node.op_type, _repeated(op, source, count), *others, **node.attributes)
    return op.Expand(op.Unsqueeze(rows, axes=[1]), op.Concat([1], count, [1], axis=0))


def _summed_rows(lengths: ir.Value) -> ir.Value | None:
    """The matrix of whose rows these are the sums, which ONNX Runtime's GPU takes in fp32 too."""
    cast = producer_of(lengths, "Cast")
    if node := producer_of(cast.inputs[0] if cast else lengths, "ReduceSum"):
        terms = given_inputs(node)[0]
        is_matrix = len(dims_of(terms) or ()) == 2 and terms.dtype in (FP32, _INT32)
        with suppress(Refusal):
            if is_matrix and reduced_axes(node) == [1] and not attribute_of(node, "keepdims", 1):
                return terms
    return None
