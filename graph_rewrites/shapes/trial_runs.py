"""Ask ONNX Runtime itself what one node gives."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.values import constant_of, given_inputs, nested_nodes

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MAX_TRIAL_ELEMENTS = 2**26
_MAX_CONSTANT_ELEMENTS = 1024


def run_node(node: ir.Node, feed: Mapping[ir.Value, np.ndarray]) -> list[np.ndarray] | None:
    """What the CPU provider computes for a standard node, if it can."""
    inputs = [
        onnx.helper.make_tensor_value_info(value.name or "", ir.tensor(array).dtype, None)
        for value, array in feed.items()
    ]
    try:
        return _open(node, inputs).run(None, {value.name: array for value, array in feed.items()})
    except Exception:  # Its errors share no narrower base. The node stays, to run or fail later.
        return None


def operands_of(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the values that its subgraphs capture."""
    read = (value for reader in (node, *nested_nodes(node)) for value in given_inputs(reader))
    # A value on trial is in no graph yet.
    return list(dict.fromkeys(value for value in read if value.graph in (node.graph, None)))


def loader_accepts(node: ir.Node) -> bool:
    """Whether a standard node opens, given its inputs' shapes and its small constants."""
    inputs, constants = [], []
    for value in operands_of(node):
        if (array := constant_of(value)) is not None and array.size <= _MAX_CONSTANT_ELEMENTS:
            constants.append(onnx.numpy_helper.from_array(array, value.name))
        else:
            inputs.append(ir.serde.serialize_value(value))
    try:
        _open(node, inputs, constants)
    except Exception:
        return False
    return True


def _open(
    node: ir.Node, inputs: Sequence[onnx.ValueInfoProto], constants: Sequence[onnx.TensorProto] = ()
) -> InferenceSession:
    import onnxruntime as ort  # Many models never get here.

    assert node.graph is not None
    proto = ir.serde.serialize_node(node)
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    graph = onnx.helper.make_graph([proto], "trial", inputs, outputs, constants)
    opset = onnx.helper.make_opsetid("", node.graph.opset_imports[""])
    model = onnx.helper.make_model(graph, opset_imports=[opset], ir_version=10)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    providers = ["CPUExecutionProvider"]
    return ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)


def measured_shapes(node: ir.Node) -> dict[ir.Value, tuple[int, ...]]:
    """The shapes of a node's outputs when each dynamic size is 1. Empty if that cannot be run.

    Only an axis that depends on no dynamic size and on no input's values is the same in every run.
    """
    inputs = [(value, dims_of(value)) for value in given_inputs(node)]
    if node.meta.get("measured_for") != inputs:
        feed = _stand_ins(node)
        arrays = (feed and run_node(node, feed)) or ()
        node.meta["measured_for"], node.meta["measured"] = inputs, [a.shape for a in arrays]
    return dict(zip((v for v in node.outputs if v.name), node.meta["measured"], strict=False))


def _stand_ins(node: ir.Node) -> dict[ir.Value, np.ndarray] | None:
    """Floats are fp32, for which every op has a kernel."""
    feed = {}
    for value in given_inputs(node):
        if (dims := dims_of(value)) is None or value.dtype is None:
            return None
        shape = [dim if isinstance(dim, int) else 1 for dim in dims]
        if math.prod(shape) > _MAX_TRIAL_ELEMENTS:
            return None
        dtype = np.dtype(np.float32) if value.dtype.is_floating_point() else value.dtype.numpy()
        array = constant_of(value)
        feed[value] = np.zeros(shape, dtype) if array is None else array.astype(dtype)
    return feed
