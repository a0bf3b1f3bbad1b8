"""One sweep that infers shapes and simplifies, since each step of one enables the other."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..graph.operands import widened_from
from ..graph.scopes import Ports, as_model, is_closed, whole_model
from ..graph.values import (
    FLOATS,
    RESHAPES,
    add_constant,
    attribute_of,
    constant_of,
    discard_unread,
    input_of,
    is_op,
    producer_of,
    remove_node,
    replace_with_constants,
    subgraphs_of,
    successor_of,
    unique_name,
)
from ..opsets.retired_ops import spell_retired_op
from ..report import Report
from ..shapes.control_flow import infer_entries, infer_results
from ..shapes.equal_dims import EqualDims
from ..shapes.inference import TypedInserter, infer_node
from ..shapes.zero_sizes import ZeroSizes
from .constant_folding import ConstantFolder
from .einsums import replace_einsum
from .no_ops import remove_no_op
from .repeats import RepeatRemover
from .reshapes import drop_empty_axes, make_target_constant, unflatten_softmax
from .strided_gathers import remove_strided_copy

_MAX_SWEEPS = 4

_Pass = Callable[[ir.Model, Report], None]


@whole_model
def simplify(model: ir.Model, report: Report) -> None:
    """Visit the graph and its subgraphs in order, and apply to each node the first rule that fits.

    Afterwards their values have the types and shapes that `shapes.inference` describes.
    """
    equal_dims, zero_sizes = EqualDims.of(model.graph), ZeroSizes.of(model.graph)
    for number in range(_MAX_SWEEPS):
        known = len(equal_dims), zero_sizes.doubts_lifted
        _sweep(model, report, None if number else simplify)  # Or the sweeps would multiply.
        if (len(equal_dims), zero_sizes.doubts_lifted) == known:
            break


def _sweep(model: ir.Model, report: Report, inside: _Pass | None = None) -> None:
    """Subgraphs get one sweep too, unless `inside` is given."""
    rules: dict[str, Callable[[ir.Node], bool]] = {
        "no-op removed": remove_no_op,
        "strided copy removed": remove_strided_copy,
        "constant folded": ConstantFolder(model),
        "Einsum turned into MatMul": replace_einsum,
        "retired op spelled out": spell_retired_op,
        "Softmax between reshapes unflattened": unflatten_softmax,
        "Reshape target made constant": make_target_constant,
        "repeated node removed": RepeatRemover(),
    }
    for node in model.graph:
        if lift_constant(node):
            continue
        if is_closed(node):
            _descend(node, model, report, inside or _sweep)
            continue
        _name_cast_type(node)
        _skip_widening(node)
        _test_in_fp32(node)
        _delay_mask_cast(node)
        _make_bounds_scalar(node)
        drop_empty_axes(node)
        infer_node(node)
        if applied := next((name for name, rule in rules.items() if rule(node)), None):
            report.simplified[applied] += 1


def _descend(node: ir.Node, model: ir.Model, report: Report, run_pass: _Pass) -> None:
    """The nodes that follow need the shapes of its results, which folding inside it reveals."""
    if _inline_branch(node):
        report.simplified["If on a constant replaced by its branch"] += 1
        return
    infer_entries(node)
    for graph in subgraphs_of(node):
        run_pass(as_model(model, graph), report)
    infer_results(node)


def lift_constant(node: ir.Node) -> bool:
    """A Constant node becomes an initializer."""
    for name, attribute in node.attributes.items() if is_op(node, "Constant") else ():
        if name == "value":
            tensor = attribute.value
        elif name.startswith(("value_float", "value_int")):
            tensor = ir.tensor(np.array(attribute.value, "float32" if "float" in name else "int64"))
        else:
            continue
        replace_with_constants(node, [tensor])
        return True
    return False


def _name_cast_type(node: ir.Node) -> None:
    """A CastLike becomes a Cast, and no longer needs its second input."""
    like = input_of(node, 1) if is_op(node, "CastLike") else None
    if like and like.dtype is not None:
        node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", int(like.dtype))
        node.resize_inputs(1)


def _skip_widening(node: ir.Node) -> None:
    """A half-precision value that is cast to fp32 and back has not changed."""
    wide = node.inputs[0] if is_op(node, "Cast") else None
    if wide and (narrow := widened_from(wide)) and narrow.dtype == attribute_of(node, "to"):
        node.replace_input_with(0, narrow)
        discard_unread(wide)


def _test_in_fp32(node: ir.Node) -> None:
    """Exporters cast to float64 for IsInf, which took no half-precision types before opset 20."""
    wide = node.inputs[0] if is_op(node, "IsInf") else None
    cast = producer_of(wide, "Cast") if wide and wide.dtype == ir.DataType.DOUBLE else None
    if cast and (source := cast.inputs[0]) and source.dtype in FLOATS:
        node.replace_input_with(0, TypedInserter(node).Cast(source, to=ir.DataType.FLOAT))
        discard_unread(wide)


def _delay_mask_cast(node: ir.Node) -> None:
    """Cast an integer mask to bool after it is rearranged, where the Cast can be fused."""
    mask = input_of(node, 0) if is_op(node, *RESHAPES, "Gather", "GatherND", "Shape") else None
    cast = producer_of(mask, "Cast") if mask and mask.dtype == ir.DataType.BOOL else None
    source = cast.inputs[0] if cast else None
    if node.graph is None or source is None or source.dtype != ir.DataType.INT64:
        return
    node.replace_input_with(0, source)
    discard_unread(mask)
    if node.op_type != "Shape":
        moved = node.outputs[0]
        result = successor_of(moved, "int64")
        result.type, result.shape, moved.type = ir.TensorType(ir.DataType.BOOL), None, source.type
        later = ir.node("Cast", [moved], {"to": int(ir.DataType.BOOL)}, outputs=[result])
        node.graph.insert_after(node, later)


def _make_bounds_scalar(node: ir.Node) -> None:
    """A Range may be given vectors of one element at run time, but not as constants."""
    for index, value in enumerate(node.inputs if is_op(node, "Range") else ()):
        bound = constant_of(value)
        if node.graph is not None and bound is not None and bound.shape == (1,):
            node.replace_input_with(index, add_constant(node.graph, "bound", bound.reshape(())))
            discard_unread(value)


def _inline_branch(node: ir.Node) -> bool:
    """Exporters write `squeeze` as an If on a dim, which hides the rank of all that follows."""
    condition = constant_of(node.inputs[0]) if is_op(node, "If") else None
    if condition is None or condition.size != 1:
        return False
    graph, branch = node.graph, attribute_of(node, "then_branch" if condition else "else_branch")
    assert graph is not None
    for source, copy in Ports.of(node, branch).captured:
        copy.replace_all_uses_with(source)
    moved, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.remove(moved)
    for name in list(branch.initializers):
        constant = branch.initializers.pop(name)
        if name in graph.initializers:  # The branch had captured it.
            constant.name = unique_name(graph, name)
        graph.register_initializer(constant)
    for output, result in zip(node.outputs, results, strict=True):
        copy = ir.Value(name=output.name, type=output.type)
        output.replace_all_uses_with(copy, replace_graph_outputs=True)
        moved.append(ir.node("Identity", [result], outputs=[copy]))
    graph.insert_after(node, moved)  # The sweep reaches them next.
    remove_node(node)
    return True
