"""Spell the RotaryEmbedding op out, so that queries and keys share one launch.

ONNX Runtime takes a launch for each, and a copy before it to get them out of a packed projection.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.values import FLOATS, attribute_of, given_inputs, is_op, supersede
from ..nodes.reserved import unfusable_nodes
from ..report import Refusal, Report, require
from ..shapes.inference import TypedInserter


def spell_rotations(model: ir.Model, report: Report) -> None:
    """Left alone: heads of an open size, and tables that are not known to fit them."""
    nodes = [node for node in model.graph if is_op(node, "RotaryEmbedding")]
    unfusable = unfusable_nodes(model.graph) if nodes else {}
    for node in nodes:
        try:
            if node in unfusable:
                raise Refusal(unfusable[node])
            _spell(node)
        except Refusal as refusal:
            report.leave_alone(node, refusal)


def _spell(node: ir.Node) -> None:
    require(len(inputs := given_inputs(node)) in (3, 4), "an input is missing")
    x, tables, positions = inputs[0], inputs[1:3], inputs[3:]
    if x.dtype not in FLOATS or any(table.dtype != x.dtype for table in tables):
        raise Refusal("it is not in float32, float16 or bfloat16")
    size = _head_size(node, x)
    turned = attribute_of(node, "rotary_embedding_dim", 0) or size
    half, is_packed = turned // 2, len(dims_of(x) or ()) == 3
    fits = all((dims_of(table) or ())[2 - len(positions) :] == (half,) for table in tables)
    fits &= all(len(dims_of(each) or ()) == 2 for each in positions)
    require(fits and 0 < 2 * half == turned <= size, "its tables are not known to fit its heads")

    op = TypedInserter(node)
    heads = op.Reshape(x, [0, 0, attribute_of(node, "num_heads"), size]) if is_packed else x
    front = op.Slice(heads, [0], [turned], [3]) if turned < size else heads
    # With an axis for the two members of each pair, a member's partner is a reversed view.
    axis, shape = (4, [half, 2]) if attribute_of(node, "interleaved") else (3, [2, half])
    pairs = op.Reshape(front, [0, 0, 0, *shape])
    partners = op.Slice(pairs, [1], [-3], [axis], [-1])
    signs = np.array([-1, 1], x.dtype.numpy()).reshape(2, *[1] * (4 - axis))
    cos, sin = (
        op.Unsqueeze(op.Gather(table, *positions) if positions else table, [1 + is_packed, axis])
        for table in tables
    )
    rotated = op.Add(op.Mul(pairs, cos), op.Mul(op.Mul(partners, signs), sin))
    result = op.Reshape(rotated, [0, 0, 0, turned])
    if turned < size:
        result = op.Concat(result, op.Slice(heads, [turned], [size], [3]), axis=3)
    supersede(node, op.Reshape(result, [0, 0, (dims_of(x) or ())[2]]) if is_packed else result)


def _head_size(node: ir.Node, x: ir.Value) -> int:
    match dims_of(x), attribute_of(node, "num_heads", 0):
        case (_, _, _, int(size)), _:
            return size
        case (_, _, int(width)), heads if heads > 0 and width % heads == 0:
            return width // heads
    raise Refusal("its input cannot be split into heads of a known size")
