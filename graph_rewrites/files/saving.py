"""Write a model so that no failure can damage a file that was there before."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ...ops.files import replacing
from ..report import printable
from .disguises import DISGUISED, reveal
from .loading import DATA_FILES, ModelError
from .wire_format import ALIGNMENT, MIN_WEIGHT_BYTES, Chunk, with_weights

MAX_INLINE_BYTES = 2**31 - 2**26
"""Protobuf stops at 2 GiB; the margin is for the graph itself."""

_MIN_EXTERNAL_BYTES = 1024  # Shape inference cannot read external data, so small tensors stay.


def needs_external_data(model: ir.Model) -> bool:
    return sum(tensor.nbytes for _, tensor in _initializers(model)) > MAX_INLINE_BYTES


def check_destination(model: ir.Model, path: Path) -> None:
    """Raise ModelError now if saving to `path` is bound to fail or to destroy the source."""
    if path.suffix.lower() == ".ort":
        raise _cannot_write(path, "ONNX Runtime takes a file named .ort for its own format")
    with _blamed_on(path):
        if not path.parent.is_dir():
            raise _cannot_write(path, "its folder does not exist")
        if path.exists() and not path.is_file():
            raise _cannot_write(path, "it is not a regular file")
        if path.resolve() in model.meta.get(DATA_FILES, ()):
            raise _cannot_write(path, "it holds the weights of the input model")


def save_model(model: ir.Model, path: Path) -> onnx.ModelProto:
    """Write the model atomically and return what the file holds. This uses `model` up.

    Weights too large for one file go to `<name>.<digest>.data` beside it. The digest of the
    contents in that name means that the data of an older model is never overwritten.
    """
    with _blamed_on(path), ExitStack() as undo:
        if needs_external_data(model):
            _move_weights_out(model, path, undo)
        proto, weights = _serialize(model)
        _write_atomically(path, with_weights(proto, weights))
        undo.pop_all()
    return _filled(proto, weights)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Serialize a model, using it up: each weight is released as soon as it has been copied."""
    return _filled(*_serialize(model))


def to_bytes(model: ir.Model) -> bytes:
    """The content of the model's file. This uses `model` up."""
    return b"".join(with_weights(*_serialize(model)))


def _serialize(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model without the raw data of its large weights, and that data."""
    if model.meta.get(DISGUISED):
        reveal(proto := ir.serde.serialize_model(model))
        return proto, {}
    weights = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if isinstance(tensor, ir.Tensor) and tensor.nbytes >= MIN_WEIGHT_BYTES:
            array = np.ascontiguousarray(tensor.numpy())
            if array.nbytes != tensor.nbytes:  # Several elements share a byte.
                array = np.frombuffer(tensor.tobytes(), np.uint8)
            weights[name] = array.ravel().view(np.uint8).data
            empty = onnx.TensorProto(
                dims=tensor.shape.numpy(),
                data_type=tensor.dtype.value,
                doc_string=tensor.doc_string or None,
            )
            value.const_value = ir.serde.TensorProtoTensor(empty)
    return ir.serde.serialize_model(model), weights


def _filled(proto: onnx.ModelProto, weights: dict[str, memoryview]) -> onnx.ModelProto:
    for slot in proto.graph.initializer:
        if slot.name in weights:
            slot.raw_data = bytes(weights.pop(slot.name))
    return proto


def _initializers(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
                yield value, value.const_value


def _move_weights_out(model: ir.Model, path: Path, undo: ExitStack) -> None:
    large = [pair for pair in _initializers(model) if pair[1].nbytes >= _MIN_EXTERNAL_BYTES]

    def chunks() -> Iterator[bytes]:
        for _, tensor in large:
            yield tensor.tobytes()
            yield bytes(-tensor.nbytes % ALIGNMENT)

    digest = hashlib.sha256()
    for chunk in chunks():
        digest.update(chunk)
    location = f"{path.name}.{digest.hexdigest()[:16]}.data"
    data_path = path.with_name(location)
    if not data_path.exists():
        undo.callback(data_path.unlink, missing_ok=True)
    _write_atomically(data_path, chunks())

    offset = 0
    for value, tensor in large:
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(
            location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or ""
        )
        offset += tensor.nbytes + -tensor.nbytes % ALIGNMENT


def _write_atomically(path: Path, chunks: Iterable[Chunk]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(chunks)


@contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error)) from None


def _cannot_write(path: Path, cause: str) -> ModelError:
    return ModelError(printable(f"{path}: cannot be written: {cause}"))
