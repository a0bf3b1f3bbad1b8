"""Derive every value's type and shape from the graph's inputs, one node at a time.

Afterwards each dynamic dim has a name, and two dims with the same name are equal in every run.
Of the shapes that the file declares for intermediate values, only the ranks of unknown ops count,
and the sizes in `fused_sizes`.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx
import onnx_ir as ir
from onnx.shape_inference import InferenceError, infer_node_outputs

from ...ops.spec.node_format import DOMAIN
from ..files.disguises import messages_in, needs_disguise, reveal
from ..graph.bodies import body_of, copy_body
from ..graph.builder import Inserter, find_schema
from ..graph.dims import dims_of, is_negative, rank_of, symbol
from ..graph.quantized import packing_of
from ..graph.values import (
    attribute_key,
    constant_of,
    given_inputs,
    input_of,
    is_op,
    nested_nodes,
    remove_node,
    standard_op,
)
from .arithmetic import Element, track_elements
from .equal_dims import EqualDims
from .foreign_ops import ask_loader, demanded_type, is_contrib
from .fused_sizes import confirmed_sizes
from .rules import MEASURABLE, SHAPE_RULES, Shape, hides_disputed_op
from .trial_runs import measured_shapes
from .zero_sizes import ZeroSizes

_MAX_INTEGERS, _MAX_SCALES = 1024, 16
"""The longest constants whose data ONNX's inference is shown."""


def schema_of(node: ir.Node) -> onnx.defs.OpSchema | None:
    """ONNX's definition of a main-graph node, at the model's opset."""
    assert node.graph is not None
    return find_schema(node.op_type, node.graph.opset_imports.get(node.domain, 0), node.domain)


def infer_node(node: ir.Node) -> None:
    """Set the types and shapes of a node's outputs from those of its inputs."""
    assert node.graph is not None
    if body := body_of(node):
        return _infer_through(body, node)
    if packing := packing_of(node):
        return _infer_dequantized(node, packing.size)
    types, equal = _output_types(node), EqualDims.of(node.graph)
    rule = SHAPE_RULES.get(node.op_type) if types and node.domain == "" else None
    confirmed = confirmed_sizes(node, _infer_through)
    for index, output in enumerate(node.outputs):
        shape: Shape = None
        if (proto := types.get(index)) is not None:
            output.type = ir.serde.deserialize_type_proto_for_type(proto) or output.type
            shape = _predicted(node, proto)
        if shape is None and schema_of(node) is None:
            output.type, shape = demanded_type(output), confirmed.get(output)
            shape = shape or _declared(node, output)
        if rule:
            ruled = rule(node, shape) if index == 0 else shape and [None] * len(shape)
            shape = _arbitrated(node, output, ruled, shape)
        elif shape and hides_disputed_op(node):
            shape = [None] * len(shape)
        _set_shape(output, shape, equal)
    if types:
        track_elements(node)
        equal.learn_from(node)
        ZeroSizes.of(node.graph).learn_from(node)


def predicted_shapes(node: ir.Node) -> dict[ir.Value, list[Element]]:
    """What ONNX infers for the outputs of a node, if it is one of those it can be wrong about."""
    types = _output_types(node) if standard_op(node) in SHAPE_RULES else {}
    shapes = {node.outputs[index]: _predicted(node, proto) for index, proto in types.items()}
    return {value: shape for value, shape in shapes.items() if shape is not None}


def onnx_accepts(node: ir.Node) -> bool:
    """Whether ONNX's inference gets past a node, or ONNX Runtime's if it is a contrib op."""
    return bool(_output_types(node))


class TypedInserter(Inserter):
    """Also gives each result its type and shape."""

    def _place(self, node: ir.Node) -> None:
        super()._place(node)
        infer_node(node)


def _infer_through(body: ir.Function, node: ir.Node) -> None:
    """Its nodes join the graph for a moment, so they use and add to what is known of its sizes."""
    assert node.graph is not None
    nodes, results = copy_body(body, node.inputs, node.outputs[0].name or "")
    node.graph.insert_before(node, nodes)
    for inner in nodes:
        infer_node(inner)
    for output, result in zip(node.outputs, results, strict=True):
        output.type, output.shape = result.type or output.type, result.shape
    for inner in nodes:
        remove_node(inner)


def _infer_dequantized(node: ir.Node, size: int) -> None:
    scales, result = given_inputs(node)[1], node.outputs[0]
    result.type, result.shape = scales.type, ir.Shape([*(dims_of(scales) or ())[:-1], size])


def _declared(node: ir.Node, output: ir.Value) -> Shape:
    """Editing a model's sizes leaves its ranks right. But other tools write "unknown" as rank 0."""
    rank = rank_of(output)
    return None if rank is None or (rank == 0 and node.domain != DOMAIN) else [None] * rank


def _arbitrated(node: ir.Node, output: ir.Value, ruled: Shape, predicted: Shape) -> Shape:
    """Where ONNX predicts a size that a rule does not confirm, a run decides."""
    if ruled is None or predicted is None or len(ruled) != len(predicted):
        return ruled
    disputed = [
        axis for axis, size in enumerate(predicted) if isinstance(size, int) and ruled[axis] is None
    ]
    if not disputed or not is_op(node, *MEASURABLE):
        return ruled
    measured = measured_shapes(node).get(output)
    return [measured[i] if measured and i in disputed else dim for i, dim in enumerate(ruled)]


def _set_shape(value: ir.Value, shape: Shape, equal: EqualDims) -> None:
    if shape is None or not isinstance(value.type, ir.TensorType):
        value.shape = None
        return
    value.shape = ir.Shape(
        equal.simplest(symbol(value.name, axis) if dim is None or is_negative(dim) else dim)
        for axis, dim in enumerate(shape)
    )


def _output_types(node: ir.Node) -> dict[int, onnx.TypeProto]:
    """Layers repeat, so ONNX is asked once about nodes that it could not tell apart."""
    assert node.graph is not None
    inputs = tuple(
        value and (value.dtype, dims_of(value), _data_key(value)) for value in node.inputs
    )
    attributes = attribute_key(node)
    if attributes is None or any(each and each[1] is None for each in inputs):
        return _ask_onnx(node)
    outputs = tuple(bool(value.name) for value in node.outputs)
    key = node.domain, node.op_type, attributes, inputs, outputs
    answers = node.graph.meta.setdefault("output_types", {})
    if key not in answers:
        answers[key] = _ask_onnx(node)
    return answers[key]


def _data_of(value: ir.Value) -> np.ndarray | None:
    """Inference reads axes, pads, splits and scales, never weights."""
    tensor = value.const_value
    if tensor is None or (len(tensor.shape) > 1 and tensor.dtype != ir.DataType.INT64):
        return None
    most = _MAX_INTEGERS if tensor.dtype.is_integer() else _MAX_SCALES
    return constant_of(value) if tensor.size <= most else None


def _data_key(value: ir.Value) -> Hashable:
    return None if (array := _data_of(value)) is None else tuple(array.ravel().tolist())


def _ask_onnx(node: ir.Node) -> dict[int, onnx.TypeProto]:
    """The output types by position; none if ONNX does not know the op or rejects the node."""
    assert node.graph is not None
    schema = schema_of(node)
    if any(value and value.type is None for value in node.inputs):
        return {}
    if schema is None:
        given = {value.name or "": _type_of(value) for value in given_inputs(node)}
        return ask_loader(node, given) if is_contrib(node) else {}
    if is_op(node, "GroupNormalization") and (x := input_of(node, 0)):
        return {0: _type_of(x)}  # ONNX infers no shape for it, and before opset 21 no type.
    captured = [v for n in nested_nodes(node) for v in n.inputs if v and v.graph is node.graph]
    inputs = {value.name or "": value for value in (*node.inputs, *captured) if value}
    data = {
        name: onnx.numpy_helper.from_array(array)
        for name, value in inputs.items()
        if (array := _data_of(value)) is not None
    }
    proto = ir.serde.serialize_node(node)
    _clear_declared_shapes(proto)
    opsets = [onnx.helper.make_opsetid(*each) for each in node.graph.opset_imports.items()]
    try:
        given = {name: _type_of(value) for name, value in inputs.items()}
        types = infer_node_outputs(schema, proto, given, data, opset_imports=opsets)
    except (InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    return {
        index: types[name]
        for index, name in enumerate(proto.output)
        if name in types and _fits_ir(types[name])
    }


def _fits_ir(proto: onnx.TypeProto) -> bool:
    return proto.HasField("tensor_type") or not any(map(needs_disguise, messages_in(proto)))


def _clear_declared_shapes(node: onnx.NodeProto) -> None:
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
        for inner in graph.node:
            _clear_declared_shapes(inner)


def _type_of(value: ir.Value) -> onnx.TypeProto:
    if (dims := dims_of(value)) is not None and value.dtype is not None:
        return onnx.helper.make_tensor_type_proto(value.dtype, dims)
    proto = onnx.TypeProto() if value.type is None else ir.serde.serialize_type(value.type)
    reveal(proto)
    return proto


def _predicted(node: ir.Node, proto: onnx.TypeProto) -> list[Element] | None:
    if not proto.tensor_type.HasField("shape"):
        return None
    shape: list[Element] = [
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
        for dim in proto.tensor_type.shape.dim
    ]
    if is_op(node, "ConvTranspose") and "output_shape" in node.attributes:
        # ONNX drops the axes from the first one on that is smaller than the input's.
        shape += [-1] * (len(dims_of(node.inputs[0]) or ()) - len(shape))
    return shape
