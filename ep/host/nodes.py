"""Nodes and runs as the library describes them (native/description.cc and native/layer.h)."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from ...ops.planning.plan import Device, Output
from ...ops.planning.registry import Call, Op
from ...ops.planning.sizes import Dynamic, noting_alignment
from ...ops.planning.tensor import Buffer, Role, Shape, Tensor
from ...ops.spec.node_format import CONFIG_ATTRIBUTE, Config
from ..cuda.devices import device_at
from .wire import Reader

_ATTRIBUTE_DECODERS: dict[int, Callable[[bytes], Any]] = {
    1: lambda data: np.frombuffer(data, np.int64).item(),
    2: lambda data: np.frombuffer(data, np.float32).item(),
    3: lambda data: data.decode(errors="replace"),
    4: lambda data: np.frombuffer(data, np.int64).tolist(),
    5: lambda data: np.frombuffer(data, np.float32).tolist(),
}

_tagged_ops: dict[str, Op] = {}


def names_to_read(op: Op) -> list[str]:
    """The attributes that the library looks for on the op's nodes, and lists in describing them.

    The first is a tag. It keeps a node with this planner if the op's name is registered again.
    """
    tag = f"op {id(op)}"
    _tagged_ops[tag] = op
    return [tag, *attribute_names(op)]


def attribute_names(op: Op) -> list[str]:
    return [CONFIG_ATTRIBUTE, *op.attributes]


def config_of(attributes: Mapping[str, Any]) -> Config:
    """A node's saved configuration, if it has one, with its plain attributes on top."""
    plain = dict(attributes)
    saved = plain.pop(CONFIG_ATTRIBUTE, None)
    config = Config() if saved is None else Config.from_json(saved)
    return replace(config, attributes={**config.attributes, **plain})


@dataclass(frozen=True)
class Declared:
    """An input or output, as the model declares it."""

    name: str
    constant: bool
    dtype: np.dtype
    dims: tuple[int | str, ...]
    """A size, a symbol, or "" for an unnamed one. Empty if the rank is not known."""

    @classmethod
    def read(cls, message: Reader) -> Declared:
        name, constant, (dtype, _, *sizes) = message.text(), message.word(), message.words()
        symbols = [message.text() for _ in sizes]
        dims = (symbol if size < 0 else size for size, symbol in zip(sizes, symbols, strict=True))
        return cls(name, bool(constant), tensor_dtype_to_np_dtype(dtype), tuple(dims))

    def tensor(self, index: int, shape: Shape, aligned: bool = True) -> Tensor:
        """The input with the shape of one run, in which sizes that may change are marked."""
        dims = self.dims if len(self.dims) == len(shape) else [""] * len(shape)
        sizes = [
            int(size) if self.constant or dim == size else Dynamic(size)
            for dim, size in zip(dims, shape, strict=True)
        ]
        sizes[-1:] = map(noting_alignment, sizes[-1:])
        buffer = Buffer(Role.INPUT, index, aligned, self.constant)
        return Tensor.contiguous(buffer, self.dtype, sizes)


@dataclass(frozen=True)
class Node:
    op: Op
    name: str
    config: Config
    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]

    @classmethod
    def read(cls, description: bytes) -> Node:
        message = Reader(description)
        name = message.text()
        found = [(message.text(), message.word(), message.blob()) for _ in range(message.word())]
        op = _tagged_ops[found[0][0]]
        attributes = {
            attribute: _ATTRIBUTE_DECODERS[kind](data)
            for attribute, kind, data in found
            if kind in _ATTRIBUTE_DECODERS
        }
        inputs = tuple(Declared.read(message) for _ in range(message.word()))
        outputs = tuple(Declared.read(message) for _ in range(message.word()))
        return cls(op, name, config_of(attributes), inputs, outputs)

    @functools.cached_property
    def layer(self) -> Hashable:
        """Nodes with equal layers have equal plans for equal inputs."""
        inputs = [
            (x.constant, x.dtype, [dim if isinstance(dim, int) else None for dim in x.dims])
            for x in self.inputs
        ]
        return id(self.op), repr((self.config, inputs, [y.dtype for y in self.outputs]))

    def call(self, shapes: Sequence[Shape], device: Device) -> Call:
        """The call for inputs of these shapes, with every tensor aligned."""
        pairs = enumerate(zip(self.inputs, shapes, strict=True))
        inputs = [declared.tensor(index, shape) for index, (declared, shape) in pairs]
        return Call(self.op, self.config, inputs, [Output(o.dtype) for o in self.outputs], device)

    def call_for(self, signature: Sequence[int]) -> Call:
        """The call for one run.

        A signature holds the device, its context and `use_tf32`; the type, rank, sizes and
        alignment of each input; and the alignment of each output.
        """
        words = iter(signature)
        ordinal, _, tf32 = itertools.islice(words, 3)
        inputs = []
        for index, declared in enumerate(self.inputs):
            dtype, shape = next(words), tuple(itertools.islice(words, next(words)))
            declared = replace(declared, dtype=tensor_dtype_to_np_dtype(dtype))
            inputs.append(declared.tensor(index, shape, bool(next(words))))
        outputs = [Output(output.dtype, aligned=bool(next(words))) for output in self.outputs]
        return Call(self.op, self.config, inputs, outputs, device_at(ordinal, bool(tf32)))
