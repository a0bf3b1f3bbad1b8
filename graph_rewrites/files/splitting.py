"""Part a saved model into its graph and one file of weights, which ONNX Runtime maps.

That opens several times as fast as a model that protobuf must parse whole.
"""

from __future__ import annotations

import mmap
from pathlib import Path

import onnx

from .disguises import messages_in
from .wire_format import ALIGNMENT, INLINE, Chunk, without_weights

_MOST_BYTES_OF_SIZES = 2**20


class SplitModel:
    """Of the bytes or the file that `saving` made."""

    weights: list[Chunk]
    """The content of the file of weights. It is never empty."""

    def __init__(self, saved: bytes | Path) -> None:
        if isinstance(saved, bytes):
            self._model = onnx.ModelProto.FromString(without_weights(saved))
            tensors, files = list(self._model.graph.initializer), {INLINE: memoryview(saved)}
        else:
            self._model = onnx.load(saved, load_external_data=False)
            tensors = [it for it in messages_in(self._model) if isinstance(it, onnx.TensorProto)]
            files = {path.name: _mapped(path) for path in saved.parent.iterdir()}
        self.weights, self._locations, offset = [], [], 0
        for tensor in (tensor for tensor in tensors if tensor.external_data):
            place = {entry.key: entry for entry in tensor.external_data}
            start, length = int(place["offset"].value), int(place["length"].value)
            content = files[place["location"].value][start : start + length]
            if tensor.data_type == tensor.INT64 and length <= _MOST_BYTES_OF_SIZES:
                tensor.raw_data = bytes(content)  # Shape inference cannot read external data.
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
                continue
            place["offset"].value = str(offset)
            self._locations.append(place["location"])
            self.weights += [content, padding := bytes(-length % ALIGNMENT)]
            offset += length + len(padding)
        self.weights = self.weights or [b"\0"]

    def graph(self, weights_name: str) -> bytes:
        """The content of the model's file, if that of the weights has this name."""
        for location in self._locations:
            location.value = weights_name
        return self._model.SerializeToString()


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
