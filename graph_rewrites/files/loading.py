"""Read a model from a file, bytes or a ModelProto, and say plainly why when that fails."""

from __future__ import annotations

import copy
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from ..graph.values import graphs_in, values_in
from ..report import printable
from .disguises import (
    DISGUISED,
    disguise,
    expand_sparse,
    holds_sparse,
    messages_in,
    needs_disguise,
    original_bytes,
)
from .region_bodies import dissolve_regions
from .wire_format import INLINE, without_weights

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

DATA_FILES = "data_files"
"""The key in `model.meta` of the external data files that a loaded model was read from."""

MAX_NESTING = 31
"""Protobuf parses no deeper subgraphs, so no runtime could load them."""

_ORT_FORMAT = b"ORTM"
_TOO_DEEP = f"its subgraphs are nested more than {MAX_NESTING} deep"


class ModelError(ValueError):
    """A model cannot be used. The message is one line that names the file and the cause."""


class _Unusable(Exception):
    """The cause of a ModelError, before the file's name is added."""


def load_model(source: ModelSource, supply: Callable[[ir.Model], None] | None = None) -> ir.Model:
    """A topologically sorted model that shares nothing changeable with `source`.

    External data is memory-mapped, and must lie in or below the model's folder. `supply` may
    replace tensors before any is read.
    """
    if isinstance(source, str | os.PathLike):
        path, label = Path(source), os.fspath(source)
    elif isinstance(source, bytes | onnx.ModelProto):
        path, label = None, f"the given {type(source).__name__}"
    else:
        raise TypeError(f"expected a path, bytes or a ModelProto, not {type(source).__name__}")
    try:
        content = b"" if isinstance(source, onnx.ModelProto) else _read(source)
        model = _deserialize(source if isinstance(source, onnx.ModelProto) else _parse(content))
        if supply:
            supply(model)
        _load_tensors(model, _DataFolder(path, content))
        _sort(model)
        _dissolve_regions(model)
    except _Unusable as cause:
        raise ModelError(printable(f"{label}: {cause}")) from None
    return model


def _read(source: str | os.PathLike[str] | bytes) -> bytes:
    try:
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise _Unusable(f"cannot be read: {error.strerror}") from None
    _check_not_placeholder(content, "it")
    if content[4:8] == _ORT_FORMAT:
        raise _Unusable("it is in ONNX Runtime's .ort format; only an ONNX model can be rewritten")
    return content


def _parse(content: bytes) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(without_weights(content))
    except DecodeError as error:
        cause = _TOO_DEEP if "MaxDepth" in str(error) else "it is truncated or not an ONNX model"
        raise _Unusable(cause) from None


def _check_not_placeholder(content: bytes, subject: str) -> None:
    if not content:
        raise _Unusable(f"{subject} is empty")
    if content.startswith(b"version https://git-lfs"):
        raise _Unusable(f"{subject} is a Git LFS pointer; fetch the real file with `git lfs pull`")


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    if not (proto.HasField("graph") and proto.opset_import):
        raise _Unusable("it is truncated or not an ONNX model: it has no graph or no opset")
    _check_nesting(proto)
    is_unusual = any(needs_disguise(part) or holds_sparse(part) for part in messages_in(proto))
    if is_unusual:
        proto = _fitted_to_ir(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise _Unusable(f"it is not valid ONNX: {cause}") from None
    model.meta[DISGUISED] = is_unusual
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    return model


def _check_nesting(proto: onnx.ModelProto) -> None:
    bodies = [proto.graph, *proto.functions]
    for _ in range(MAX_NESTING + 1):
        attributes = (each for body in bodies for node in body.node for each in node.attribute)
        bodies = [graph for each in attributes for graph in (each.g, *each.graphs) if graph.node]
    if bodies:
        raise _Unusable(_TOO_DEEP)


def _fitted_to_ir(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which onnx-ir finds nothing that it would drop or refuse."""
    proto = copy.deepcopy(source)
    for message in messages_in(proto):
        disguise(message)
    try:
        for message in filter(holds_sparse, messages_in(proto)):
            expand_sparse(message)
    except ValueError as cause:
        raise _Unusable(cause) from None
    return proto


def _sort(model: ir.Model) -> None:
    for graph in model.graphs():
        for value in (*graph.outputs, *(value for node in graph for value in node.inputs)):
            if value and not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise _Unusable(f"it is not valid ONNX: nothing defines the value '{value.name}'")
    try:
        model.graph.sort()
    except ValueError:
        raise _Unusable("it is not valid ONNX: its graph has a cycle") from None


def _dissolve_regions(model: ir.Model) -> None:
    try:
        dissolve_regions(model)
    except (ValueError, RuntimeError, ir.passes.InvariantError) as error:
        raise _Unusable(f"a region of it is damaged: {error}") from None


class _DataFolder:
    """The external data files beside a model, and the weights in its own file."""

    def __init__(self, model_path: Path | None, content: bytes) -> None:
        self._model_path = model_path
        self._content = content
        self._paths: dict[str, Path] = {}
        self.files: dict[Path, mmap.mmap] = {}

    def read(self, tensor: ir.ExternalTensor) -> memoryview:
        subject = _subject(location := os.fspath(tensor.location))
        try:
            content = self._map(location)
        except OSError as error:
            raise _Unusable(f"{subject} cannot be read: {error.strerror}") from None
        if tensor.length and tensor.length != tensor.nbytes:
            raise ValueError(f"its shape needs {tensor.nbytes} bytes, not {tensor.length}")
        start = tensor.offset or 0
        if not 0 <= start <= len(content) - tensor.nbytes:
            raise _Unusable(f"{subject} is too short to hold the tensor '{tensor.name}'")
        return memoryview(content)[start : start + tensor.nbytes]

    def _map(self, location: str) -> mmap.mmap | bytes:
        if location == INLINE:
            return self._content
        if location not in self._paths:
            self._paths[location] = data_file(self._model_path, location)
        if (path := self._paths[location]) not in self.files:
            with path.open("rb") as file:
                _check_not_placeholder(file.read(64), _subject(location))
                self.files[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self.files[path]


def data_file(model_path: Path | None, location: str) -> Path:
    """The file that a tensor's location names. Raises unless the model may read it."""
    if model_path is None:
        raise _Unusable(f"{_subject(location)} was not loaded; pass the model's path instead")
    path = Path(os.path.realpath(model_path.parent / os.fsdecode(original_bytes(location))))
    # Download caches link both the model and its data into one folder of blobs.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if not any(path.is_relative_to(folder) for folder in folders):
        raise _Unusable(f"{_subject(location)} lies outside the model's folder")
    if not path.is_file():
        raise _Unusable(f"{_subject(location)} is missing")
    return path


def _subject(location: str) -> str:
    return f"its external data file '{location}'"


def _load_tensors(model: ir.Model, folder: _DataFolder) -> None:
    """Back every tensor by an array, which frees the proto and finds damaged data early."""
    for graph in graphs_in(model):
        for value in values_in(graph):
            if value.const_value is not None:
                value.const_value = _load_tensor(value.const_value, folder)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    tensor = _load_tensor(attribute.value, folder)
                    node.attributes[name] = ir.AttrTensor(name, tensor)
    model.meta[DATA_FILES] = set(folder.files)


def _load_tensor(tensor: ir.TensorProtocol, folder: _DataFolder) -> ir.TensorProtocol:
    try:
        if isinstance(tensor, ir.ExternalTensor):
            content = folder.read(tensor) if tensor.size else memoryview(b"")
            array = decode(content, tensor.dtype, tensor.shape.numpy())
        elif isinstance(tensor, ir.serde.TensorProtoTensor):
            if tensor.size and not _has_data(tensor.raw):
                raise ValueError("it has no data")
            array = tensor.numpy()
        else:
            return tensor
        return ir.Tensor(array, tensor.dtype, name=tensor.name, doc_string=tensor.doc_string)
    except (ValueError, TypeError, AssertionError) as error:
        raise _Unusable(f"the tensor '{tensor.name}' is damaged: {error}") from None


def _has_data(tensor: onnx.TensorProto) -> bool:
    typed = ("float_data", "int32_data", "int64_data", "uint64_data", "double_data")
    return tensor.HasField("raw_data") or any(getattr(tensor, field) for field in typed)


def decode(content: memoryview, dtype: ir.DataType, dims: Sequence[int]) -> np.ndarray:
    if dtype.bitwidth >= 8:
        return np.frombuffer(content, dtype.numpy()).reshape(dims)
    packed = onnx.TensorProto(dims=dims, data_type=dtype.value, raw_data=bytes(content))
    return ir.serde.TensorProtoTensor(packed).numpy()
