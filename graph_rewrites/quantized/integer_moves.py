"""Let the ops that only pick elements work on integers, and drop the pairs that then meet.

    move(Dequantize(q)) = Dequantize(move(q))        Quantize(move(x)) = move(Quantize(x))

A maximum is such a move, since scales are positive. Left alone: scales along an axis, and other
types than bytes, which ONNX Runtime cannot move.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.operands import clip_bounds
from ..graph.quantizers import BYTES, is_dequantize, is_quantize
from ..graph.values import (
    RESHAPES,
    attribute_of,
    constant_of,
    discard_unread,
    given_inputs,
    input_of,
    is_op,
    is_read,
    next_node,
    producer_of,
    scalar_of,
    sole_reader,
    successor_of,
)
from ..report import Report
from ..shapes.inference import schema_of
from ..standard.no_ops import bypass
from .grids import Grid, applied, integers_behind
from .round_trips import restored_by

_KEEPING = (*RESHAPES, "Concat", "Expand", "MaxPool", "Pad", "Resize", "Tile", "Transpose")
"""They use all that they read, so it costs nothing to quantise it first."""
MOVES = (*_KEEPING, "Gather", "Slice", "Split")


def move_integers(model: ir.Model, report: Report) -> None:
    for node in model.graph:
        if is_quantize(node):
            _raise(node, report)
        elif is_op(node, "Shape", "Size") and is_dequantize(given_inputs(node)[0].producer()):
            _skip_producer(node, 0)
        elif moves_bytes(node):
            _sink(node, report)


def moves_bytes(node: ir.Node | None) -> bool:
    """Whether it is a move that could as well be given int8 or uint8."""
    if node is None or not is_op(node, *MOVES) or not (schema := schema_of(node)):
        return False
    if "tensor(int8)" not in schema.inputs[0].types or input_of(node, 0) is None:
        return False
    if is_op(node, "Resize"):
        crops = attribute_of(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute_of(node, "mode", "nearest") == "nearest" and not crops
    return fill_of(node) is not None and not any(
        map(is_read, node.outputs[len(results_of(node)) :])
    )


def data_of(move: ir.Node) -> list[ir.Value]:
    return given_inputs(move) if is_op(move, "Concat") else given_inputs(move)[:1]


def results_of(move: ir.Node) -> list[ir.Value]:
    return list(move.outputs if is_op(move, "Split") else move.outputs[:1])


def fill_of(move: ir.Node) -> np.ndarray | None:
    """What it puts among its data: a scalar, or an empty array. None if that is not constant."""
    if not is_op(move, "Pad") or attribute_of(move, "mode", "constant") != "constant":
        return np.zeros(0)
    given, dtype = input_of(move, 2), given_inputs(move)[0].dtype
    if given is None:
        return None if dtype is None else np.zeros((), dtype.numpy())
    return None if (fill := scalar_of(given)) is None else fill.reshape(())


def set_fill(move: ir.Node, fill: np.ndarray) -> None:
    """Also where its mode ignores the fill, whose type must still be right."""
    if is_op(move, "Pad"):
        move.resize_inputs(max(len(move.inputs), 3))
        move.replace_input_with(2, Inserter(move).constant(fill) if fill.size else None)


def _sink(move: ir.Node, report: Report) -> None:
    """A weight stays behind its DequantizeLinear, where its layer looks for it."""
    parts, fill = data_of(move), fill_of(move)
    grid, dequantizer, dtype = Grid.behind(parts[0]), parts[0].producer(), parts[0].dtype
    if not (grid and dequantizer and dtype) or fill is None:
        return
    if any(Grid.behind(part) != grid for part in parts):
        return
    sources = list(map(integers_behind, parts))
    is_weight = all(constant_of(x) is not None for x in sources)
    if sources[0].dtype not in BYTES or (is_weight and not is_quantize(next_node(move))):
        return
    if (grid.dequantized(grid.quantized(fill), dtype.numpy()) != fill).any():
        return
    assert move.graph is not None
    for result in results_of(move):
        real = successor_of(result, "integers")
        result.type = sources[0].type
        later = ir.node(dequantizer.op_type, [result, *dequantizer.inputs[1:]], outputs=[real])
        later.domain = dequantizer.domain
        later.attributes.update(dequantizer.attributes)
        move.graph.insert_after(move, later)
    set_fill(move, grid.quantized(fill))
    for index in range(len(parts)):
        _skip_producer(move, index)
    report.simplified[f"{move.op_type} applied to integers"] += 1


def _skip_producer(node: ir.Node, index: int) -> None:
    old = given_inputs(node)[index]
    producer = old.producer()
    assert producer is not None
    node.replace_input_with(index, producer.inputs[0])
    discard_unread(old)


def _raise(first: ir.Node, report: Report) -> None:
    """Take a QuantizeLinear as far towards the source of its values as it can go."""
    waiting = [first]
    while waiting:
        node = waiting.pop()
        if not (grid := Grid.of(node)) or not grid.is_integer:
            continue
        while sole_reader(x := given_inputs(node)[0]) and _saturates_like(grid, x.producer()):
            _skip_producer(node, 0)
            report.simplified["clamp replaced by a QuantizeLinear's saturation"] += 1
        move = producer_of(x, *_KEEPING) if sole_reader(x) is node else None
        if integers := restored_by(grid, x):
            _drop(node, integers)
            report.simplified["QuantizeLinear of a DequantizeLinear removed"] += 1
        elif move and moves_bytes(move) and node.outputs[0].dtype in BYTES and not grid.scale.ndim:
            waiting += _swap(move, node, grid)
            report.simplified[f"{move.op_type} applied to integers"] += 1


def _swap(move: ir.Node, quantizer: ir.Node, grid: Grid) -> list[ir.Node]:
    """Returns the new quantisers."""
    fill = fill_of(move)
    assert fill is not None
    parts = {x: applied(quantizer, move, x) for x in dict.fromkeys(data_of(move))}
    for index, x in enumerate(data_of(move)):
        move.replace_input_with(index, parts[x])
    set_fill(move, grid.quantized(fill))
    move.outputs[0].type = quantizer.outputs[0].type
    _drop(quantizer, move.outputs[0])
    return [node for part in parts.values() if (node := part.producer())]


def _drop(quantizer: ir.Node, equal: ir.Value) -> None:
    """Moved integers take its result's name, since the original had floats in their place."""
    result, move = quantizer.outputs[0], equal.producer()
    if move and is_op(move, *MOVES) and not (result.is_graph_output() or equal.is_graph_output()):
        equal.name, result.name = result.name, equal.name
    bypass(quantizer, equal)


def _saturates_like(grid: Grid, clamp: ir.Node | None) -> bool:
    bounds = clamp and ((0, np.inf) if is_op(clamp, "Relu") else clip_bounds(clamp))
    ends = zip(bounds or (), grid.limits, strict=False)
    return bool(bounds) and all((grid.quantized(np.array(a)) == b).all() for a, b in ends)
