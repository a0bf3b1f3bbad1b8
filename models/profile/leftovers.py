"""Time the nodes that stay on ONNX Runtime, each as a model of its own, on its real inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch

from ...ep.tuning.profiles import NodeProfile, describe_shapes
from ...ops.planning.registry import registered_ops
from ..bench.ops.runners import Runner, time_runs
from ..feeds import Feeds
from ..sessions import open_session

_ARRAY = re.compile(r"tensor\((bool|float|float16|double|u?int(8|16|32|64))\)")


def profile_leftovers(
    path: Path, nodes: Sequence[onnx.NodeProto], feeds: Feeds, device: str
) -> Iterator[NodeProfile]:
    """`nodes` are in the main graph. Those with an input that NumPy lacks are passed over."""
    model = onnx.load(path, load_external_data=False)
    weights = {weight.name for weight in model.graph.initializer}
    computed = {name for node in model.graph.node for name in node.output if name}
    outer = {*weights, *computed, *feeds}
    wanted = sorted(computed & {name for node in nodes for name in _names_read(node)})
    values: dict[str, Any] = dict(feeds)
    if wanted:
        given = {name: feeds[name] for name in feeds.keys() - weights}
        session = _open(_part_of(model, model.graph.node, given, wanted), path, device)
        if arrays := [each.name for each in session.get_outputs() if _ARRAY.fullmatch(each.type)]:
            values |= zip(arrays, session.run(arrays, given), strict=True)

    for node in nodes:
        read = [name for name in dict.fromkeys(_names_read(node)) if name in outer]
        inputs: dict[str, Any] = {name: values.get(name) for name in read if name not in weights}
        if all(isinstance(x, np.ndarray) and x.dtype != object for x in inputs.values()):
            part = _part_of(model, [node], inputs, [name for name in node.output if name])
            yield _timed(node, part, path, inputs, device)


def _with_nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        yield from _with_nested(inner)


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """With those that its subgraphs read, of which some are their own."""
    for each in _with_nested(node):
        yield from each.input
        yield from (result.name for attribute in each.attribute for result in attribute.g.output)


def _part_of(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, np.ndarray],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    def declared(name: str, x: np.ndarray) -> onnx.ValueInfoProto:
        element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        return onnx.helper.make_tensor_value_info(name, element, x.shape)

    used = {name for node in nodes for name in (*_names_read(node), *node.output)}
    types = {value.name: value for value in (*model.graph.value_info, *model.graph.output)}
    graph = onnx.helper.make_graph(
        nodes,
        "part",
        [declared(name, x) for name, x in inputs.items()],
        [types.get(name, onnx.ValueInfoProto(name=name)) for name in outputs],
        [weight for weight in model.graph.initializer if weight.name in used],
        value_info=[types[name] for name in sorted(used & types.keys() - {*inputs, *outputs})],
    )
    return onnx.helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )


def _open(
    part: onnx.ModelProto, whole: Path, device: str, **cuda_options: str
) -> ort.InferenceSession:
    """It is saved beside the whole, whose external data it shares."""
    onnx.save(part, path := whole.with_suffix(".part.onnx"))
    nodes = (each for node in part.graph.node for each in _with_nested(node))
    is_ours = any((node.domain, node.op_type) in registered_ops() for node in nodes)
    return open_session(path, device, with_library=is_ours, cuda_options=cuda_options)


def _timed(
    node: onnx.NodeProto, part: onnx.ModelProto, whole: Path, inputs: Feeds, device: str
) -> NodeProfile:
    stream = torch.cuda.Stream() if device == "cuda" else None
    options = {"user_compute_stream": str(stream.cuda_stream)} if stream else {}
    session = _open(part, whole, device, **options)
    binding, run_options = session.io_binding(), ort.RunOptions()
    run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for value, memory in zip(session.get_inputs(), session.get_input_memory_infos(), strict=True):
        place = "cuda" if memory.name == "Cuda" else "cpu"
        array = np.require(inputs[value.name], requirements="C")
        binding.bind_ortvalue_input(value.name, ort.OrtValue.ortvalue_from_numpy(array, place))
    for value in session.get_outputs():
        binding.bind_output(value.name, device)
    binding.synchronize_inputs()

    runner = Runner(node.name, device, lambda: session.run_with_iobinding(binding, run_options))
    with torch.cuda.stream(stream) if stream else nullcontext():
        seconds, _ = time_runs(runner)
    outputs = [value for value in binding.get_outputs() if value.is_tensor()]
    shapes = [x.shape for x in inputs.values()], [y.shape() for y in outputs]
    traffic = sum(x.nbytes for x in inputs.values()) + sum(map(_bytes_of, part.graph.initializer))
    traffic += sum(y.tensor_size_in_bytes() for y in outputs)
    return NodeProfile(node.name, node.op_type, describe_shapes(*shapes), "", seconds, 0, traffic)


def _bytes_of(weight: onnx.TensorProto) -> int:
    return math.prod(weight.dims) * onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize
