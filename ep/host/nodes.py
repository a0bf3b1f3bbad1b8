"""Nodes and runs as the library describes them (native/description.cc and native/plans/layer.h)."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from ...ops.planning.dynamic import Dynamic, sample
from ...ops.planning.plan import Device, Output
from ...ops.planning.registry import Call, Op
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

Signature: TypeAlias = Sequence[int]
"""All of a run that a plan depends on, as native/interface.h lays it out."""
DEVICE_WORD, CONTEXT_WORD, TF32_WORD, FIRST_INPUT_WORD = range(4)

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
            int(size) if self.constant or dim == size else Dynamic.open(size)
            for dim, size in zip(dims, shape, strict=True)
        ]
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
    def form(self) -> str:
        """Nodes of one op and form have equal plans for equal inputs."""
        inputs = [
            (x.constant, x.dtype, [dim if isinstance(dim, int) else None for dim in x.dims])
            for x in self.inputs
        ]
        return repr((self.config, inputs, [y.dtype for y in self.outputs]))

    @functools.cached_property
    def _operands(self) -> list[Declared]:
        """The inputs, with the constants that only the config knows of."""
        named = self.config.constants
        return [replace(x, constant=x.constant or i in named) for i, x in enumerate(self.inputs)]

    def call(self, shapes: Sequence[Shape], device: Device) -> Call:
        """The call for inputs of these shapes, with every tensor aligned."""
        pairs = enumerate(zip(self._operands, shapes, strict=True))
        inputs = [declared.tensor(index, shape) for index, (declared, shape) in pairs]
        return Call(self.op, self.config, inputs, [Output(o.dtype) for o in self.outputs], device)

    def call_for(self, signature: Signature, device: Device) -> Call:
        """The call for one run."""
        words, inputs = iter(signature[FIRST_INPUT_WORD:]), []
        for index, declared in enumerate(self._operands):
            dtype, shape = next(words), tuple(itertools.islice(words, next(words)))
            declared = replace(declared, dtype=tensor_dtype_to_np_dtype(dtype))
            inputs.append(declared.tensor(index, shape, bool(next(words))))
        outputs = [Output(output.dtype, aligned=bool(next(words))) for output in self.outputs]
        return Call(self.op, self.config, inputs, outputs, device)


read_node = functools.lru_cache(4096)(Node.read)


def device_of(signature: Signature) -> Device:
    return device_at(signature[DEVICE_WORD], bool(signature[TF32_WORD]))


def signature_of(call: Call) -> Signature:
    """For no context in particular."""
    words = [call.device.ordinal, 0, int(call.device.tf32)]
    for x in call.inputs:
        words += [np_dtype_to_tensor_dtype(x.dtype), x.ndim, *map(sample, x.shape), x.aligned]
    return (*words, *(y.aligned for y in call.outputs))
