"""Run an fp32 model in fp16, except where fp16 would give another answer.

Each converted node is followed by a Cast back to fp32, so graph outputs, subgraphs and the nodes
that stay in fp32 read what they always did. Converted readers skip that Cast, and most of them die.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np
import onnx
import onnx_ir as ir

from ...ops.formulas import FORMULAS
from ...ops.node_format import CONFIG_ATTRIBUTE, DOMAIN
from ..graph.rounding import overflows, rounded, underflows
from ..graph.values import (
    WEIGHTED,
    add_constant,
    attribute_of,
    constant_of,
    discard_unread,
    input_of,
    insert_node,
    is_op,
    nested_nodes,
    unique_name,
)
from ..report import Report
from ..shapes.inference import schema_of

KEEP_FP32 = "keep_fp32"
"""Set in a value's `meta` by a pass that needs it to be computed in fp32."""

_FP16 = np.dtype(np.float16)

# The ops with an fp16 kernel in ONNX Runtime's CUDA provider, or a definition in terms of those.
_HAS_FP16_KERNEL = {
    *WEIGHTED,
    *("Einsum", "Attention", "Softmax", "LogSoftmax", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Resize", "Upsample"),
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"),
    *("Abs", "Add", "Clip", "Div", "Max", "Min", "Mul", "Neg", "Sqrt", "Sub", "Sum", "Where"),
    *("Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu"),
    *("Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu", "LRN", "IsNaN"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ArgMax", "ArgMin"),
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Pad", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"),
    *("RotaryEmbedding", "ScatterElements", "ScatterND", "Transpose", "Trilu", "Unsqueeze"),
}
_RANGE_WIDENING = {
    *("CumSum", "Exp", "Pow", "Range", "Reciprocal"),
    *("ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
}
_BOUNDED = {
    *("Cos", "Erf", "HardSigmoid", "Log", "Sigmoid", "Sin", "Softmax", "Tanh"),
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"),
}


class _Need(IntEnum):
    """How much a tensor needs fp32. The nodes that read it inherit the need."""

    NONE = 0
    DIGITS = 1
    """Positions, variances and epsilons: until they are applied to an ordinary activation."""
    RANGE = 2
    """Made from a constant beyond 65504, such as a mask: until an op with a bounded result."""


def convert_to_fp16(model: ir.Model, report: Report) -> None:
    """Inputs, outputs and subgraphs keep their types. No finite constant becomes infinite."""
    needs: dict[ir.Value, _Need] = {}
    halves: dict[ir.Value, ir.Value] = {}
    converted = kept = 0
    if any(_is_fused(node) and _is_fp32(node.outputs[0]) for node in model.graph):
        report.notes.append("Nodes that are already fused keep their precision.")
    _keep_what_is_rounded(model.graph)
    for node in list(model.graph):
        if is_op(node, "Shape", "Size", "Cast") and (source := node.inputs[0]):
            half = halves.get(source)  # These take any type, so they need no Cast back to fp32.
            if half and half.producer() and not is_op(half.producer(), "Cast"):
                node.replace_input_with(0, half)
        stays, need = _judge(node, needs)
        needs.update(dict.fromkeys(node.outputs, need))
        if not stays and _convert(node, halves):
            converted += 1
        elif need == _Need.RANGE or (stays and is_op(node, *WEIGHTED)):
            kept += not _is_fused(node) and any(map(_is_fp32, node.outputs))
    if converted:
        report.simplified["node converted to fp16"] += converted
    if kept:
        report.notes.append(f"Nodes kept in fp32 because fp16 cannot hold their values: {kept}.")


def _keep_what_is_rounded(graph: ir.Graph) -> None:
    """An error in the last digit of a computed index or bucket would select another one."""
    for node in reversed(graph):
        dtype = node.outputs[0].dtype
        truncates = is_op(node, "Cast") and dtype is not None and dtype.is_integer()
        if truncates or is_op(node, "Ceil", "Floor", "Round") or KEEP_FP32 in node.meta:
            for value in filter(_is_fp32, node.inputs):
                producer = value.producer() if value else None
                if producer and is_op(producer, *FORMULAS):
                    producer.meta[KEEP_FP32] = producer.outputs[0].meta[KEEP_FP32] = True


def _judge(node: ir.Node, needs: dict[ir.Value, _Need]) -> tuple[bool, _Need]:
    """Whether the node must stay in fp32, and what its outputs need."""
    inputs = _data_inputs(node)
    read = (*inputs, *(value for inner in nested_nodes(node) for value in inner.inputs))
    operands = [v for v in read if v and _is_fp32(v) and v.const_value is None]
    inherited = [needs.get(value, _Need.NONE) for value in operands]
    is_layer = is_op(node, *WEIGHTED, "Gather") and len(operands) < sum(map(_is_fp32, inputs))

    if _is_fused(node):  # Its constants are out of sight.
        return True, _Need.RANGE
    if any(overflows(array, _FP16) for array in _constants(node)):
        # A bound that is never reached makes nothing large.
        return True, max(inherited, default=_Need.NONE) if _is_loose_clip(node) else _Need.RANGE
    if _Need.RANGE in inherited:
        return True, _Need.NONE if is_op(node, *_BOUNDED) else _Need.RANGE
    if _widens_range(node) or _has_tiny_constant(node):
        return True, _Need.DIGITS
    if _Need.DIGITS in inherited and not is_layer:
        is_applied = is_op(node, "Add", "Sub", "Mul", "Div") and _Need.NONE in inherited
        return True, _Need.NONE if is_applied or is_op(node, *_BOUNDED) else _Need.DIGITS
    return any(KEEP_FP32 in value.meta for value in node.outputs), _Need.NONE


def _data_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """The scales and coordinates of a Resize stay in fp32, whatever its data is."""
    return node.inputs[:1] if is_op(node, "Resize", "Upsample") else node.inputs


def _is_fused(node: ir.Node) -> bool:
    return node.domain == DOMAIN and CONFIG_ATTRIBUTE in node.attributes


def _is_fp32(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def _is_loose_clip(node: ir.Node) -> bool:
    if not is_op(node, "Clip"):
        return False
    low, high = constant_of(input_of(node, 1)), constant_of(input_of(node, 2))
    return bool((low is None or np.all(low < 65504)) and (high is None or np.all(high > -65504)))


def _widens_range(node: ir.Node) -> bool:
    if is_op(node, "Cast"):  # From an integer or by the author's choice, unless it is a mask.
        return node.inputs[0] is not None and node.inputs[0].dtype != ir.DataType.BOOL
    return is_op(node, *_RANGE_WIDENING) or (is_op(node, "Mul") and len(set(node.inputs)) == 1)


def _constants(node: ir.Node) -> Iterator[np.ndarray]:
    """The fp32 data that the node or its subgraphs use, defaults of overridable inputs included."""
    for user in (node, *nested_nodes(node)):
        sources = [value.const_value for value in user.inputs if value]
        for source in (*sources, attribute_of(user, "value")):
            if isinstance(source, float):
                yield np.array(source)
            elif isinstance(source, ir.Tensor) and source.dtype == ir.DataType.FLOAT:
                yield source.numpy()


def _has_tiny_constant(node: ir.Node) -> bool:
    """A weight matters as a whole and a bias hardly at all; any one divisor or epsilon does."""
    is_layer = is_op(node, *WEIGHTED, "Gather", *_BOUNDED)
    for value in node.inputs[:2] if is_layer else node.inputs:
        array = constant_of(value) if _is_fp32(value) else None
        if array is None or (is_op(node, "Add", "Concat") and array.size > 1):
            continue
        if underflows(array, _FP16):
            return True
        if not is_layer and np.count_nonzero(rounded(array, _FP16)) < np.count_nonzero(array):
            return True
    return False


def _convert(node: ir.Node, halves: dict[ir.Value, ir.Value]) -> bool:
    """Let a node read fp16, and put a Cast back to fp32 in the place of each of its outputs."""
    graph = node.graph
    assert graph is not None
    inputs, outputs = _convertible_values(node)
    for index, value in inputs.items():
        node.replace_input_with(index, _half(value, node, halves))
    discard_unread(*(value for value in inputs.values() if value.is_initializer()))
    for half in outputs:
        wide = ir.Value(name=half.name, type=half.type, shape=half.shape)
        half.replace_all_uses_with(wide, replace_graph_outputs=True)
        half.name = unique_name(graph, f"{half.name}_fp16")
        half.type = ir.TensorType(ir.DataType.FLOAT16)
        cast = ir.node("Cast", [half], {"to": int(ir.DataType.FLOAT)}, outputs=[wide])
        graph.insert_after(node, cast)
        halves[wide] = half
    return bool(inputs)


def _convertible_values(node: ir.Node) -> tuple[dict[int, ir.Value], list[ir.Value]]:
    """The fp32 inputs, by position, that may be fp16, and the outputs that then are."""
    schema = schema_of(node)
    is_typed = all(v.dtype is not None for v in (*node.inputs, *node.outputs) if v and v.name)
    if schema is None or not is_typed or not is_op(node, *_HAS_FP16_KERNEL):
        return {}, []

    def variable(formals: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
        return formals[min(index, len(formals) - 1)].type_str  # The last may be variadic.

    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    inputs = {
        index: value
        for index, value in enumerate(_data_inputs(node))
        if value and _is_fp32(value)
        if "tensor(float16)" in allowed.get(variable(schema.inputs, index), ())
    }
    changed = {variable(schema.inputs, index) for index in inputs}
    outputs = [v for i, v in enumerate(node.outputs) if variable(schema.outputs, i) in changed]
    return inputs, list(filter(_is_fp32, outputs))


def _half(value: ir.Value, reader: ir.Node, halves: dict[ir.Value, ir.Value]) -> ir.Value:
    assert reader.graph is not None
    if value not in halves:
        name = f"{value.name}_fp16"
        if (array := constant_of(value)) is not None:
            halves[value] = add_constant(reader.graph, name, rounded(array, _FP16))
        else:
            halves[value] = insert_node(reader, "Cast", [value], name, to=int(ir.DataType.FLOAT16))
    return halves[value]
