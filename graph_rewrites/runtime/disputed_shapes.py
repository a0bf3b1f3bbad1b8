"""Keep ONNX's shape inference from refusing a model that ONNX Runtime can run.

The loader infers shapes with ONNX. Folding shows it more of the model, so it may come upon a clash
that the original hid. Two kinds of Reshape, which move no data, keep it from that:

- Where ONNX predicts another size than the kernel makes, a *pin* states the real one.
- Where it rejects an operand that the kernel takes, like pads of shape [1, 8], a *veil* hides it.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from ...ops.spec.formulas import FORMULAS
from ..graph.dims import Dims, dims_of, is_negative, long_axes, symbol
from ..graph.values import (
    WEIGHTED,
    add_integers,
    given_inputs,
    is_op,
    sole_reader,
    standard_op,
    subgraphs_of,
    unique_name,
)
from ..report import Report
from ..shapes.arithmetic import Element
from ..shapes.inference import (
    TypedInserter,
    onnx_accepts,
    predicted_shapes,
    schema_of,
)
from ..shapes.rules import MEASURABLE
from ..shapes.trial_runs import loader_accepts

_PENDING = "ort_triton.pending"
"""The domain of these Reshapes while passes run that would see that they do nothing."""


@contextmanager
def disputes_guarded(model: ir.Model, report: Report) -> Iterator[None]:
    """Add the Reshapes to a model whose shapes are inferred. No pass in the block removes them."""
    for node in list(model.graph):
        if _is_rejected(node) and _veil_an_operand(node):
            report.simplified["operand hidden from ONNX's shape inference"] += 1
        for output, predicted in predicted_shapes(node).items():
            if sizes := _disputed_sizes(dims_of(output) or (), predicted):
                has_all_axes = not any(map(is_negative, predicted))
                _pin([output, *(_epilogue(output, sizes) if has_all_axes else ())], sizes)
                report.simplified["size pinned, since ONNX infers another"] += 1
    yield
    for node in model.graph:
        if node.domain == _PENDING:
            node.domain = ""


def _disputed_sizes(dims: Dims, predicted: Sequence[Element]) -> dict[int, int]:
    if len(dims) != len(predicted):
        return {}
    return {
        axis: dim
        for axis, (dim, other) in enumerate(zip(dims, predicted, strict=True))
        if isinstance(dim, int) and isinstance(other, int) and dim != other
    }


def _is_rejected(node: ir.Node) -> bool:
    """The loader may have a more lenient version of ONNX than ours, which is quicker to ask."""
    if node.domain or schema_of(node) is None or is_op(node, *WEIGHTED, *MEASURABLE):
        return False  # Windows and products are checked as strictly by their kernels.
    if node.outputs[0].shape is not None and not any(True for _ in subgraphs_of(node)):
        return False
    is_typed = all(value.type is not None for value in given_inputs(node))
    return is_typed and not (onnx_accepts(node) or loader_accepts(node))


def _veil_an_operand(node: ir.Node) -> bool:
    """ONNX gives no shape to a Reshape whose target it cannot follow, as through an Abs."""
    graph = node.graph
    assert graph is not None
    for index, value in reversed(list(enumerate(node.inputs))):
        if value is None or dims_of(value) is None:
            continue
        veiled = ir.Value(name=unique_name(graph, f"{value.name}_veiled"), type=value.type)
        node.replace_input_with(index, veiled)
        if loader_accepts(node):
            op = TypedInserter(node)
            shape = op.Abs(op.Shape(value))
            graph.insert_before(
                node, ir.Node(_PENDING, "Reshape", [value, shape], outputs=[veiled])
            )
            return True
        node.replace_input_with(index, value)
    return False


def _epilogue(value: ir.Value, axes: Container[int]) -> Iterator[ir.Value]:
    """The elementwise results after a value in which no other size meets those of these axes."""
    dims = dims_of(value) or ()
    while (reader := sole_reader(value)) and standard_op(reader) in FORMULAS:
        others = [dims_of(other) for other in given_inputs(reader) if other is not value]
        if dims_of(reader.outputs[0]) != dims or any(
            other is None or any(len(dims) + axis in axes for axis in long_axes(other))
            for other in others
        ):
            return
        yield (value := reader.outputs[0])


def _pin(chain: Sequence[ir.Value], sizes: dict[int, int]) -> None:
    """Pin the last of these values. The others' shapes contradict neither ONNX nor the kernel."""
    last = chain[-1]
    node, graph, dims = last.producer(), last.graph, dims_of(last)
    assert node is not None and graph is not None and dims is not None
    if last.uses():
        pinned = ir.Value(name=last.name, type=last.type, shape=last.shape)
        last.replace_all_uses_with(pinned, replace_graph_outputs=True)
        last.name = unique_name(graph, f"{last.name}_unpinned")
        target = add_integers(graph, "shape", [sizes.get(axis, 0) for axis in range(len(dims))])
        graph.insert_after(node, ir.Node(_PENDING, "Reshape", [last, target], outputs=[pinned]))
    for value in chain:
        value.shape = ir.Shape(
            symbol(last.name, axis) if axis in sizes else dim for axis, dim in enumerate(dims)
        )
