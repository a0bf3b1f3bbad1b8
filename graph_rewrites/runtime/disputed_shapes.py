"""Keep ONNX's shape inference from refusing a model that ONNX Runtime can run.

The loader infers shapes with ONNX. Folding shows it more of the model, so it may come upon a clash
that the original hid. Two kinds of Reshape, which move no data, keep it from that:

- Where ONNX predicts another size than the kernel makes, a *pin* states the real one.
- Where it rejects an operand that the kernel takes, like pads of shape [1, 8], a *veil* hides it.
  So too for what a rejected subgraph captures, and for a result whose real size is not known.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from ...ops.spec.formulas import FORMULAS
from ..graph.dims import Dims, dims_of, is_negative, long_axes, symbol
from ..graph.scopes import is_closed, is_inner
from ..graph.values import (
    WEIGHTED,
    add_constant,
    given_inputs,
    is_op,
    nested_nodes,
    sole_reader,
    standard_op,
    subgraphs_of,
    successor_of,
    unique_name,
)
from ..report import Report
from ..shapes.arithmetic import Element
from ..shapes.inference import TypedInserter, onnx_accepts, predicted_shapes, schema_of
from ..shapes.rules import MEASURABLE, hides_disputed_op
from ..shapes.trial_runs import loader_accepts, operands_of

_PENDING = "ort_triton.pending"
"""The domain of these Reshapes while passes run that would see that they do nothing."""


@contextmanager
def disputes_guarded(model: ir.Model, report: Report) -> Iterator[None]:
    """Add the Reshapes to a model whose shapes are inferred. No pass in the block removes them."""
    for node in [node for node in model.graph if not is_closed(node)]:
        is_opaque = hides_disputed_op(node)
        if is_opaque:
            _veil_operands(node, [value for value in _tensors(node) if not _is_weight(value)])
        if _is_rejected(node) and (hidden := _offending_operands(node)):
            _veil_operands(node, hidden)
            report.simplified["operand hidden from ONNX's shape inference"] += 1
        predictions = predicted_shapes(node)
        for output in node.outputs:
            dims, predicted = dims_of(output), predictions.get(output, ())
            if is_opaque or _is_unconfirmed(dims, predicted):
                if _is_passed_on(output) and isinstance(output.type, ir.TensorType):
                    _veil_result(node, output)
                    report.simplified["result hidden from ONNX's shape inference"] += 1
            elif sizes := _disputed_sizes(dims or (), predicted):
                has_all_axes = not any(map(is_negative, predicted))
                _pin([output, *(_elementwise_chain(output, sizes) if has_all_axes else ())], sizes)
                report.simplified["size pinned, since ONNX infers another"] += 1
    yield
    for node in model.graph:
        if node.domain == _PENDING:
            node.domain = ""


def _is_passed_on(value: ir.Value) -> bool:
    """A branch's result is allocated in the shape that the loader infers."""
    return bool(value.uses()) or (value.is_graph_output() and is_inner(value.graph))


def _disputed_sizes(dims: Dims, predicted: Sequence[Element]) -> dict[int, int]:
    if len(dims) != len(predicted):
        return {}
    return {
        axis: dim
        for axis, (dim, other) in enumerate(zip(dims, predicted, strict=True))
        if isinstance(dim, int) and isinstance(other, int) and dim != other
    }


def _is_unconfirmed(dims: Dims | None, predicted: Sequence[Element]) -> bool:
    """Whether ONNX predicts a size that neither a rule nor a trial run could tell."""
    pairs = zip(dims or (), predicted, strict=False)
    return any(isinstance(dim, str) and isinstance(other, int) for dim, other in pairs)


def _is_rejected(node: ir.Node) -> bool:
    """The loader may have a more lenient version of ONNX than ours, which is quicker to ask.

    But only the loader shows a subgraph the constants that it captures.
    """
    if node.domain or schema_of(node) is None:
        return False
    if is_op(node, *WEIGHTED, *MEASURABLE) and not is_inner(node.graph):
        return False  # Their kernels check as strictly, unless they are in a branch not taken.
    has_subgraphs = any(True for _ in subgraphs_of(node))
    if not has_subgraphs and (node.outputs[0].shape is not None or onnx_accepts(node)):
        return False
    return all(value.type is not None for value in operands_of(node)) and not loader_accepts(node)


def _tensors(node: ir.Node) -> list[ir.Value]:
    return [value for value in operands_of(node) if dims_of(value) is not None]


def _is_weight(value: ir.Value) -> bool:
    return value.is_initializer() and len(dims_of(value) or ()) > 1


def _offending_operands(node: ir.Node) -> list[ir.Value]:
    """The last one if hiding it satisfies the loader, or else all of them if that does.

    In a branch the computed ones come first, since an optimiser sees through a constant's veil.
    """
    computed = [value for value in _tensors(node) if not value.is_initializer()]
    for hidden in [computed] * is_inner(node.graph) + [_tensors(node)[-1:], _tensors(node)]:
        stand_ins = {value: _stand_in(value) for value in hidden}
        _replace_operands(node, stand_ins)
        is_accepted = loader_accepts(node)
        _replace_operands(node, {stand_in: value for value, stand_in in stand_ins.items()})
        if is_accepted:
            return hidden
    return []


def _veil_operands(node: ir.Node, hidden: Sequence[ir.Value]) -> None:
    veiled = {value: _stand_in(value) for value in hidden}
    _replace_operands(node, veiled)
    for value, result in veiled.items():
        reshape = ir.Node(_PENDING, "Reshape", [value, None], outputs=[result])
        node.prepend(reshape)
        _hide_target(reshape)
        if is_inner(node.graph) and dims_of(value):  # A branch not taken may mistake a rank too.
            _hide_rank(reshape)


def _replace_operands(node: ir.Node, replacements: Mapping[ir.Value, ir.Value]) -> None:
    for reader in (node, *nested_nodes(node)):
        for index, value in enumerate(reader.inputs):
            if value and value in replacements:
                reader.replace_input_with(index, replacements[value])


def _veil_result(node: ir.Node, value: ir.Value) -> None:
    reshape = ir.Node(_PENDING, "Reshape", [value, None], outputs=[successor_of(value, "unveiled")])
    node.append(reshape)
    _hide_target(reshape)


def _stand_in(value: ir.Value) -> ir.Value:
    assert value.graph is not None
    return ir.Value(name=unique_name(value.graph, f"{value.name}_veiled"), type=value.type)


def _hide_target(reshape: ir.Node) -> None:
    """ONNX gives no sizes to a Reshape whose target it cannot follow, as through an Abs.

    The target is all zeros, since an optimiser may fold the Shape to the sizes that ONNX predicts.
    """
    op = TypedInserter(reshape)
    shape = op.Shape(reshape.inputs[0])
    reshape.replace_input_with(1, op.Abs(op.Sub(shape, shape)))


def _hide_rank(reshape: ir.Node) -> None:
    """ONNX takes it from the length of the target, which is reshaped by its own first zero."""
    op, zeros = TypedInserter(reshape), given_inputs(reshape)[1]
    target = op.Reshape(zeros, op.Slice(zeros, starts=[0], ends=[1]))
    target.shape = None
    reshape.replace_input_with(1, target)


def _elementwise_chain(value: ir.Value, axes: Container[int]) -> Iterator[ir.Value]:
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
    if _is_passed_on(last):
        pinned = successor_of(last, "unpinned")
        graph.insert_after(
            node, pin := ir.Node(_PENDING, "Reshape", [last, None], outputs=[pinned])
        )
        if 0 in sizes.values():  # In a target, that would stand for the size that ONNX predicts.
            _hide_target(pin)
        else:
            shape = np.array([sizes.get(axis, 0) for axis in range(len(dims))], np.int64)
            pin.replace_input_with(1, add_constant(graph, "shape", shape))
    for value in chain:
        value.shape = ir.Shape(
            symbol(last.name, axis) if axis in sizes else dim for axis, dim in enumerate(dims)
        )
