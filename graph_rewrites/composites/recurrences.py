"""Split an LSTM or a GRU into one product for all its inputs, and the recurrence itself.

Left alone: what `checked_sizes` refuses, weights that a run can change, and an R so large that one
multiprocessor would read it more slowly than cuDNN launches.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import dims_of, symbol
from ..graph.rounding import magnitude
from ..graph.values import (
    RESHAPES,
    add_constant,
    attribute_of,
    constant_of,
    discard_unread,
    given_inputs,
    input_of,
    is_op,
    is_read,
    producer_of,
    remove_node,
)
from ..nodes.recurrent_anchors import checked_sizes
from ..nodes.reserved import reserved_nodes
from ..nodes.stand_ins import mark_stand_in
from ..report import Refusal, Report, require
from ..shapes.inference import TypedInserter, onnx_accepts

MOST_BYTES = 2**20
"""Of one direction's R, most of which every step reads from the L2 cache."""

_FP32 = ir.DataType.FLOAT
_FP16_PEAKS = 2.0**-8, 2.0**15
"""With a largest weight in this range, fp16 loses nothing that counts beside TF32's rounding."""
_COPIES = (*RESHAPES, "Expand", "Gather", "Slice", "Split", "Tile", "Transpose")

_Shared = dict[tuple[ir.Value | None, ...], list[ir.Value]]
"""The constants made from a W and a B, which an unrolled loop gives to many nodes."""


def split_recurrences(model: ir.Model, report: Report) -> None:
    nodes = [node for node in model.graph if is_op(node, "GRU", "LSTM")]
    reserved = reserved_nodes(model.graph) if nodes else {}
    shared: _Shared = {}
    for node in nodes:
        try:
            require(node not in reserved and onnx_accepts(node), "its inputs are not understood")
            _split(node, shared)
        except Refusal as refusal:
            node.meta["refusal"] = str(refusal)


def _split(node: ir.Node, shared: _Shared) -> None:
    directions, gates, size = checked_sizes(node)
    (x, w, r, *_), b = given_inputs(node), input_of(node, 3)
    require(all(constant_of(each) is not None for each in (w, r)), "its weights are not constants")
    lengths, *states = (input_of(node, index) for index in (4, 5, 6))
    peaks = [_peak(state) for state in states]
    fits_fp16 = x.dtype == _FP32 and peaks[0] <= 1 and _FP16_PEAKS[0] <= _peak(r) <= _FP16_PEAKS[1]
    itemsize = 4 if x.dtype == _FP32 and not fits_fp16 else 2
    require(gates * size * size * itemsize <= MOST_BYTES, "cuDNN is faster at its hidden size")
    read = {name: y for name, y in zip("yhc", node.outputs, strict=False) if is_read(y)}
    require(read, "nothing reads its results")

    op, batch_first = TypedInserter(node), attribute_of(node, "layout", 0)
    linear_before_reset = bool(attribute_of(node, "linear_before_reset"))

    def swapped(value: ir.Value) -> ir.Value:
        return op.Transpose(value, perm=[1, 0, 2]) if batch_first else value

    inner = size if linear_before_reset else 0
    if (key := (w, b, r if linear_before_reset else None)) not in shared:
        shared[key] = _constants(node, inner)
    matrix, *biases = shared[key]
    if b and not biases:
        biases = _computed_biases(op, b, gates * size, inner)
    projections = op.MatMul(x, matrix)
    if x.dtype != _FP32:
        projections = op.Cast(projections, to=_FP32)
    projections = swapped(op.Add(projections, biases[0]) if biases else projections)

    flags = {"linear_before_reset": linear_before_reset, "fits_fp16": fits_fp16}
    root = Inserter(node).node(
        "Identity",
        *(projections, r, biases[1] if biases[1:] else None, lengths),
        *(swapped(s) if s and peak else None for s, peak in zip(states, peaks, strict=True)),
        kind=node.op_type.lower(),
        direction=attribute_of(node, "direction", "forward"),
        **{name: 1 for name, is_set in flags.items() if is_set},
    )
    root.op_type, root.name = node.op_type, node.name or root.name
    root.attributes["results"] = ir.AttrString("results", "".join(read))
    mark_stand_in(root)
    stacked = root.outputs[0]
    steps, batch, _ = dims_of(projections) or [symbol(stacked.name, axis) for axis in range(3)]
    slots = len(read) if "y" not in read else steps if len(read) == 1 else symbol(stacked.name, 0)
    if isinstance(steps, int) and "y" in read:
        slots = steps + len(read) - 1
    stacked.type, stacked.shape = x.type, ir.Shape([slots, directions, batch, size])

    for position, (name, old) in enumerate(read.items(), start=-len(read)):
        if name != "y":
            new = swapped(op.Gather(stacked, position, axis=0))
        else:
            new = (
                op.Slice(stacked, starts=[0], ends=[position + 1], axes=[0])
                if position + 1
                else stacked
            )
            new = op.Transpose(new, perm=[2, 0, 1, 3]) if batch_first else new
        new.name, new.shape = old.name, old.shape or new.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    inputs = node.inputs
    remove_node(node)
    discard_unread(*inputs)


def _constants(node: ir.Node, inner: int) -> list[ir.Value]:
    """W as one matrix, the sum of the biases, and the last `inner` of R's, which a reset scales."""
    graph, w, b = node.graph, constant_of(node.inputs[1]), constant_of(input_of(node, 3))
    assert graph is not None and w is not None
    arrays = [np.ascontiguousarray(w.reshape(-1, w.shape[-1]).T)]
    if b is not None:
        of_w, of_r = np.split(b.astype(np.float32), 2, axis=1)
        outer = of_r.shape[1] - inner
        of_w[:, :outer] += of_r[:, :outer]
        arrays += [of_w.flatten(), of_r[:, None, outer:].copy()][: 2 if inner else 1]
    return [add_constant(graph, f"{node.name}_projection", array) for array in arrays]


def _computed_biases(op: Inserter, b: ir.Value, width: int, inner: int) -> list[ir.Value]:
    """The same of a B that a run can change, which ONNX Runtime's CUDA kernel would ignore."""
    b = op.Cast(b, to=_FP32)

    def part(start: int, end: int) -> ir.Value:
        return op.Slice(b, starts=[start], ends=[end], axes=[1])

    outer = op.Where(np.arange(width) < width - inner, part(width, 2 * width), np.float32(0))
    total = op.Reshape(op.Add(part(0, width), outer), [-1])
    return [total, op.Unsqueeze(part(2 * width - inner, 2 * width), axes=[1])] if inner else [total]


def _peak(value: ir.Value | None) -> float:
    """No element is larger in any run. Exporters spell a state of zeros in many ways."""
    while copy := producer_of(value, *_COPIES):
        value = copy.inputs[0]
    array = constant_of(value)
    if fill := producer_of(value, "ConstantOfShape"):
        array = attribute_of(fill, "value", ir.tensor([0.0])).numpy()
    if array is None or not np.isfinite(array).all():
        return np.inf if value else 0.0
    return magnitude(array)
