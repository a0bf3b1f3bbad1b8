"""Tensors as planners see them: a shape and strides over memory that is not yet allocated."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import ml_dtypes
import numpy as np

from ..spec.node_format import View, seen_through
from .dynamic import known_multiple, sample
from .sizes import (
    INT32_LIMIT,
    VECTOR_BYTES,
    identity,
    is_unit,
    magnitude,
    surely_divides,
    surely_less,
)

Shape = tuple[int, ...]

FLOATS = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32))
BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
TRITON_FLOAT8S = {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
"""Not every GPU has these types, so only a `TensorMap` does. A pointer is to their bits."""


class Role(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


@dataclass(frozen=True)
class Buffer:
    role: Role
    index: int = 0
    aligned: bool = True
    """Starts at a multiple of 16 bytes, which a tensor bound by the user need not."""
    constant: bool = False


@dataclass(frozen=True)
class Tensor:
    """Passed to a kernel, a tensor becomes a pointer to its first element."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    """In elements."""
    byte_offset: int = 0

    @classmethod
    def contiguous(
        cls, buffer: Buffer, dtype: np.dtype, shape: Sequence[int], byte_offset: int = 0
    ) -> Tensor:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(buffer, dtype, tuple(shape), strides, byte_offset)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many elements lie between the first and the last, both included."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum([(n - 1) * stride for n, stride in steps]) if all(self.shape) else 0

    @property
    def aligned(self) -> bool:
        return self.buffer.aligned and surely_divides(VECTOR_BYTES, self.byte_offset)

    @property
    def alignment(self) -> int:
        """What is known to divide its address, up to a whole vector."""
        partial = math.gcd(known_multiple(self.byte_offset), VECTOR_BYTES)
        return VECTOR_BYTES if self.aligned else partial if self.buffer.aligned else 1

    @property
    def memory_order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost. Those with nothing to step over come first."""

        def step(axis: int) -> float:
            is_short = surely_less(self.shape[axis], 2)
            return math.inf if is_short else magnitude(self.strides[axis]) or math.inf

        return tuple(sorted(range(self.ndim), key=step, reverse=True))

    @property
    def footprints(self) -> list[Tensor]:
        """The tensors that reading it touches. An index map may have several."""
        return [self]

    def load_bytes(self, axis: int) -> int:
        """The widest aligned loads that make up every run along `axis`, or 0 if it has gaps."""
        axis %= self.ndim
        others = [s for a, s in enumerate(self.strides) if a != axis and not is_unit(self.shape[a])]
        step = math.gcd(*map(known_multiple, [self.shape[axis], *others])) * self.dtype.itemsize
        return math.gcd(step, self.alignment) if is_unit(self.strides[axis]) else 0

    def loads_wide_along(self, axis: int) -> bool:
        return self.load_bytes(axis) == VECTOR_BYTES

    def view(self, *axes: int | None) -> Tensor:
        """Permute the axes, adding a unit axis for each None."""
        view: View = axes
        shape, strides = seen_through(view, self.shape, 1), seen_through(view, self.strides, 0)
        return replace(self, shape=shape, strides=strides)

    def broadcast_to(self, shape: Shape) -> Tensor:
        if broadcast_shapes(shape, self.shape) != shape:
            raise ValueError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        padded = self.view(*[None] * (len(shape) - self.ndim), *range(self.ndim))
        sizes = zip(padded.shape, shape, padded.strides, strict=True)
        return replace(self, shape=shape, strides=tuple(s * _is_whole(n, to) for n, to, s in sizes))

    def narrow(self, axis: int, start: int, stop: int) -> Tensor:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        skipped = start * self.strides[axis] * self.dtype.itemsize
        return replace(self, shape=shape, byte_offset=self.byte_offset + skipped)

    def split(self, axis: int, outer: int) -> Tensor:
        """Turn one axis into two, the first of size `outer`."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], stride * inner, *self.strides[axis:])
        return replace(self, shape=shape, strides=strides)


@dataclass(frozen=True)
class TensorMap:
    """Passed to a kernel, a descriptor by which Hopper's TMA moves whole blocks.

    Blocks read as zero past the tensor's edges.
    """

    tensor: Tensor
    block: Shape
    tf32: bool = False
    """Round float32 values to TF32 as they are loaded."""
    box: tuple[tuple[int, int], ...] = ()
    """To gather a block's rows from a box instead: its side and step along each outer axis."""

    def __post_init__(self) -> None:
        shape, strides = list(self.tensor.shape), list(self.tensor.strides)
        if self.tensor.size and not self.suits(self.tensor):
            raise ValueError(
                f"a TensorMap needs up to 5 axes and rows of whole, aligned {VECTOR_BYTES}-byte "
                f"vectors, unlike {self.tensor.dtype} of shape {shape} and strides {strides}"
            )
        if len(self.block) != len(shape):
            raise ValueError(f"a TensorMap's block {list(self.block)} does not fit shape {shape}")

    @staticmethod
    def suits(tensor: Tensor) -> bool:
        if not (
            0 < tensor.ndim <= 5 and tensor.size and all(n <= INT32_LIMIT for n in tensor.shape)
        ):
            return False
        pitches = [known_multiple(stride) * tensor.dtype.itemsize for stride in tensor.strides[:-1]]
        is_wide = tensor.loads_wide_along(-1) and all(n and n % VECTOR_BYTES == 0 for n in pitches)
        return is_wide and all(n * tensor.dtype.itemsize < 2**40 for n in tensor.strides)


class _Typed(Protocol):
    @property
    def dtype(self) -> np.dtype: ...


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule, but it returns the given size objects, so dynamic ones stay marked."""
    rank = max(map(len, shapes), default=0)
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        largest = max(sizes, key=lambda n: (sample(n) != 1, identity(n) != 1))
        if not all(_is_whole(size, largest) or size == 1 for size in sizes):
            raise ValueError(f"shapes {[list(shape) for shape in shapes]} do not broadcast")
        result.append(largest)
    return tuple(result)


def _is_whole(size: int, broadcast: int) -> bool:
    """A static 1 repeats, whatever an open size happens to be."""
    return (identity(size) != 1 or is_unit(broadcast)) and size == broadcast


def require_dtype(name: str, tensor: _Typed, allowed: Sequence[np.dtype]) -> None:
    if tensor.dtype not in allowed:
        raise ValueError(f"{name} is {tensor.dtype}, not one of {', '.join(map(str, allowed))}")
