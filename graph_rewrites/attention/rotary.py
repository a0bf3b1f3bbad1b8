"""Spell the RotaryEmbedding op out, so that queries and keys share one launch.

ONNX Runtime takes a launch for each, and a copy before it to get them out of a packed projection.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.values import FLOATS, attribute_of, given_inputs, input_of, is_op, supersede
from ..nodes.reserved import unfusable_nodes
from ..report import Refusal, Report, require
from ..runtime.uploads import uploaded
from ..shapes.inference import TypedInserter

_OPTIONS = ("num_heads", "rotary_embedding_dim", "interleaved")


def spell_rotations(model: ir.Model, report: Report) -> None:
    """Left alone: heads of an open size, and tables that are not known to fit them."""
    nodes = [node for node in model.graph if is_op(node, "RotaryEmbedding")]
    unfusable = unfusable_nodes(model.graph) if nodes else {}
    for node in nodes:
        try:
            if node in unfusable:
                raise Refusal(unfusable[node])
            _spell(node, TypedInserter(node))
        except Refusal as refusal:
            report.leave_alone(node, refusal)


def _spell(node: ir.Node, op: TypedInserter) -> None:
    require(len(inputs := given_inputs(node)) in (3, 4), "an input is missing")
    options = (attribute_of(node, name, 0) for name in _OPTIONS)
    supersede(node, rotated(op, inputs[0], inputs[1:3], input_of(node, 3), *options))


def rotated(
    op: TypedInserter,
    x: ir.Value,
    tables: Sequence[ir.Value],
    positions: ir.Value | None,
    num_heads: int,
    turned: int,
    interleaved: int,
) -> ir.Value:
    """`tables` are the cosines and the sines. Raises Refusal before it adds a node."""
    if x.dtype not in FLOATS or any(table.dtype != x.dtype for table in tables):
        raise Refusal("it is not in float32, float16 or bfloat16")
    size = _head_size(x, num_heads)
    turned = turned or size
    half, is_packed = turned // 2, len(dims_of(x) or ()) == 3
    fits = all((dims_of(table) or ())[1 if positions else 2 :] == (half,) for table in tables)
    fits &= positions is None or len(dims_of(positions) or ()) == 2
    require(fits and 0 < 2 * half == turned <= size, "its tables are not known to fit its heads")

    heads = op.Reshape(x, [0, 0, num_heads, size]) if is_packed else x
    front = op.Slice(heads, [0], [turned], [3]) if turned < size else heads
    # With an axis for the two members of each pair, a member's partner is a reversed view.
    axis, shape = (4, [half, 2]) if interleaved else (3, [2, half])
    pairs = op.Reshape(front, [0, 0, 0, *shape])
    partners = op.Slice(pairs, [1], [-3], [axis], [-1])
    signs = np.array([-1, 1], x.dtype.numpy()).reshape(2, *[1] * (4 - axis))
    if positions:
        rows = op.once((*tables, positions), lambda: _looked_up(op, tables, positions))
        tables = [op.Slice(rows, [start], [start + half], [2]) for start in (0, half)]
    cos, sin = (op.Unsqueeze(each, axes=[1 + is_packed, axis]) for each in tables)
    signed = op.Mul(partners, op.once(("signs", axis, x.dtype), lambda: op.constant(signs)))
    result = op.Add(op.Mul(pairs, cos), op.Mul(signed, sin))
    result = op.Reshape(result, [0, 0, 0, turned])
    if turned < size:
        result = op.Concat(result, op.Slice(heads, [turned], [size], [3]), axis=3)
    return op.Reshape(result, [0, 0, (dims_of(x) or ())[2]]) if is_packed else result


def _looked_up(op: TypedInserter, tables: Sequence[ir.Value], positions: ir.Value) -> ir.Value:
    """The cosines and then the sines, in one lookup.

    A kernel cannot refuse a position outside the tables, so that finds a last row of NaNs.
    """
    both = op.Concat(*tables, axis=1)
    count, width = dims_of(both) or ()
    assert both.dtype is not None and isinstance(width, int)
    end = count if isinstance(count, int) else uploaded(op, op.Gather(op.Shape(tables[0]), [0]))
    rows = op.Where(op.And(op.Greater(positions, -1), op.Less(positions, end)), positions, -1)
    return op.Gather(op.Concat(both, np.full((1, width), np.nan, both.dtype.numpy()), axis=0), rows)


def _head_size(x: ir.Value, num_heads: int) -> int:
    match dims_of(x), num_heads:
        case (_, _, _, int(size)), _:
            return size
        case (_, _, int(width)), heads if heads > 0 and width % heads == 0:
            return width // heads
    raise Refusal("its input cannot be split into heads of a known size")
