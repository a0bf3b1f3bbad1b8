"""The results of the ops that ONNX does not define: ONNX Runtime's contrib ops, and users' own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

from ..graph.builder import find_schema
from ..graph.dims import dims_of
from ..graph.values import given_inputs

CONTRIB = "com.microsoft"

_SIZED_OUTPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Attention", "GroupQueryAttention", "MultiHeadAttention"), (0,)),
    **dict.fromkeys(("BiasAdd", "BiasGelu", "BiasSplitGelu", "FastGelu"), (0,)),
    **dict.fromkeys(("Gelu", "GroupNorm", "QuickGelu", "RotaryEmbedding"), (0,)),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), (0,)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (0, 3)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits"), (0,)),
    **dict.fromkeys(("DequantizeLinear", "QLinearAdd", "QuantizeLinear"), (0,)),
    "EmbedLayerNormalization": (0, 1, 2),
    "QAttention": (0,),
    "QEmbedLayerNormalization": (0, 1),
    "GatherBlockQuantized": (0,),
    "SkipGroupNorm": (0, 1),
}
"""Where the loader's sizes are the kernel's. Those of caches and windows may not be."""

_MOST_READERS = 64


def is_contrib(node: ir.Node) -> bool:
    """A few of them, such as LayerNormalization before opset 17, are in ONNX's own domain."""
    assert node.graph is not None
    if node.domain:
        return node.domain.startswith(CONTRIB)
    return find_schema(node.op_type, node.graph.opset_imports.get("", 0)) is None


def ask_loader(node: ir.Node, given: Mapping[str, onnx.TypeProto]) -> dict[int, onnx.TypeProto]:
    """The output types of a contrib op by position, or none if ONNX Runtime rejects the node.

    The model is only loaded, which needs no kernel. Many of these ops have none for the CPU.
    """
    from onnxruntime.capi import _pybind_state as native  # Many models never get here.

    assert node.graph is not None
    shapes = [dims_of(value) for value in given_inputs(node)]
    if None in shapes:
        return {}  # Some of the loader's rules read a dim without checking that it is there.
    proto = ir.serde.serialize_node(node)
    positions = {name: index for index, name in enumerate(proto.output) if name}
    inputs = [onnx.helper.make_value_info(*each) for each in given.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in positions]
    graph = onnx.helper.make_graph([proto], "trial", inputs, outputs)
    opsets = [onnx.helper.make_opsetid(*each) for each in node.graph.opset_imports.items()]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = native.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = native.InferenceSession(options, model.SerializeToString(), False, False)
    except Exception:  # Its errors share no narrower base.
        return {}

    names, types = {dim for dims in shapes for dim in dims or ()}, {}
    for output in session.outputs_meta:
        index, (kind, _, element) = positions[output.name], output.type.partition("(")
        if kind == "tensor":
            is_sized = index in _SIZED_OUTPUTS.get(node.op_type, ())
            dims = [dim if is_sized and _is_size(dim, names) else None for dim in output.shape]
            dtype = onnx.TensorProto.DataType.Value(element.removesuffix(")").upper())
            # The loader shows an unknown rank as a rank of 0.
            types[index] = onnx.helper.make_tensor_type_proto(dtype, dims or None)
    return types


def _is_size(dim: int | str | None, names: set[int | str]) -> bool:
    """The loader counts an open size as 0 when it calculates with it."""
    return dim > 0 if isinstance(dim, int) else dim in names


def demanded_type(value: ir.Value) -> ir.TypeProtocol | None:
    """The type that a value must have, since a standard op pairs it with a value of that type."""
    found = [value]
    for each in found:
        if each.type is not None:
            return each.type
        if len(found) < _MOST_READERS:
            found += [peer for use in each.uses() for peer in _peers(*use) if peer not in found]
    return None


def _peers(reader: ir.Node, index: int) -> Iterator[ir.Value]:
    """The inputs and outputs that a node's schema binds to the same type as one of its inputs."""
    opset = reader.graph.opset_imports.get("", 0) if reader.graph and not reader.domain else 0
    if not (schema := find_schema(reader.op_type, opset)) or not schema.inputs:
        return
    own = schema.inputs[min(index, len(schema.inputs) - 1)]
    for values, formals in ((reader.inputs, schema.inputs), (reader.outputs, schema.outputs)):
        for position, value in enumerate(values):
            formal = formals[min(position, len(formals) - 1)]
            if value and formal.type_str == own.type_str and formal.is_homogeneous:
                yield value
