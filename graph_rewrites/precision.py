"""Run an fp32 model in fp16, except where fp16 would give another answer.

Each converted node is followed by a Cast back to fp32, so graph outputs, subgraphs and the nodes
that stay in fp32 read what they always did. Converted readers skip that Cast, and most of them die.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from .report import Report
from .rounding import overflows, rounded, underflows
from .shape_inference import schema_of
from .values import (
    WEIGHTED,
    add_constant,
    constant_of,
    discard_unread,
    input_of,
    insert_node,
    is_op,
    nested_nodes,
    unique_name,
)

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
    *("Transpose", "Trilu", "Unsqueeze"),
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
            kept += any(value.dtype == ir.DataType.FLOAT for value in node.outputs)
    if converted:
        report.simplified["node converted to fp16"] += converted
    if kept:
        report.notes.append(f"Nodes kept in fp32 because fp16 cannot hold their values: {kept}.")


def _judge(node: ir.Node, needs: dict[ir.Value, _Need]) -> tuple[bool, _Need]:
    """Whether the node must stay in fp32, and what its outputs need."""
    inputs = node.inputs[:1] if is_op(node, "Resize", "Upsample") else node.inputs
    read = (*inputs, *(value for inner in nested_nodes(node) for value in inner.inputs))
    operands = [v for v in read if v and v.dtype == ir.DataType.FLOAT and v.const_value is None]
    inherited = [needs.get(value, _Need.NONE) for value in operands]
    is_layer = is_op(node, *WEIGHTED, "Gather") and len(operands) < sum(map(_is_fp32, inputs))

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
        tensors = [value.const_value for value in user.inputs if value]
        if "value" in user.attributes:
            fill = user.attributes["value"].value
            tensors.append(
                ir.tensor(np.array(fill, np.float32)) if isinstance(fill, float) else fill
            )
        for tensor in tensors:
            if getattr(tensor, "dtype", None) == ir.DataType.FLOAT and tensor is not None:
                yield tensor.numpy()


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
    """Replace a node by its fp16 twin, and its outputs by Casts of the twin's."""
    graph, inputs = node.graph, node.inputs
    assert graph is not None
    half_inputs, half_outputs = _convertible_slots(node)
    if not half_inputs:
        return False
    twin = ir.Node(
        "",
        node.op_type,
        [_half(v, node, halves) if v and i in half_inputs else v for i, v in enumerate(inputs)],
        node.attributes.values(),
        num_outputs=len(node.outputs),
        name=node.name,
    )
    for index, (old, new) in enumerate(zip(node.outputs, twin.outputs, strict=True)):
        new.name = old.name
        new.type, new.shape = old.type, old.shape
        if index in half_outputs:
            new.name = unique_name(graph, f"{old.name}_fp16")
            new.type = ir.TensorType(ir.DataType.FLOAT16)
    graph.insert_before(node, twin)
    for index, (old, new) in enumerate(zip(node.outputs, twin.outputs, strict=True)):
        if index in half_outputs:
            half, new = new, insert_node(node, "Cast", [new], "wide", to=int(ir.DataType.FLOAT))
            new.name, new.type, new.shape = old.name, old.type, old.shape
            halves[new] = half
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    discard_unread(*(value for value in inputs if constant_of(value) is not None))
    return True


def _convertible_slots(node: ir.Node) -> tuple[set[int], set[int]]:
    """The inputs and outputs that share the type of the first fp32 input, if that may be fp16."""
    schema = schema_of(node)
    if schema is None or not is_op(node, *_HAS_FP16_KERNEL):
        return set(), set()
    inputs, outputs = (
        {i: formal[min(i, len(formal) - 1)].type_str for i, v in enumerate(values) if _is_fp32(v)}
        for formal, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
    )
    allowed = {
        c.type_param_str
        for c in schema.type_constraints
        if "tensor(float16)" in c.allowed_type_strs
    }
    # Resize coordinates need their digits.
    if is_op(node, "Resize"):
        allowed &= {schema.inputs[0].type_str}
    if any(value and value.name and value.dtype is None for value in (*node.inputs, *node.outputs)):
        return set(), set()
    return (
        {index for index, name in inputs.items() if name in allowed},
        {index for index, name in outputs.items() if name in allowed and name in inputs.values()},
    )


def _half(value: ir.Value, reader: ir.Node, halves: dict[ir.Value, ir.Value]) -> ir.Value:
    assert reader.graph is not None
    if value not in halves:
        name = f"{value.name}_fp16"
        if (array := constant_of(value)) is not None:
            halves[value] = add_constant(reader.graph, name, rounded(array, _FP16))
        else:
            halves[value] = insert_node(reader, "Cast", [value], name, to=int(ir.DataType.FLOAT16))
    return halves[value]
