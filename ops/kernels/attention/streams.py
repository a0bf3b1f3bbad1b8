"""Keys and values as Hopper's TMA reads them, which leaves the threads no addresses to compute."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...maps.mapped import Lookup, Mapped, Source, places_in
from ...planning.plan import Device
from ...planning.sizes import VECTOR_BYTES
from ...planning.tensor import Tensor, TensorMap
from .matrices import Matrices, addresses, padded

_VECTOR_BYTES = tl.constexpr(VECTOR_BYTES)


class Stream(NamedTuple):
    map: Any
    """Its first axis counts vectors. So it reaches a matrix however heads are shared or stored."""
    pointer: Any
    """To the planner, these are a `TensorMap` and its `Tensor`."""

    @classmethod
    def of(cls, x: Source, keys: int) -> Stream:
        places = _places(x)
        assert places
        return cls(TensorMap(places, (1, keys, padded(int(x.shape[-1])))), places)


def can_stream(device: Device, x: Source, keys: int) -> bool:
    """Bytes and TF32 are converted by the threads that load them. A mask may repeat one key."""
    is_plain = device.capability == 90 and x.dtype.itemsize == 2 and x.shape[-2] == keys
    return is_plain and bool((places := _places(x)) and TensorMap.suits(places))


def _places(x: Source) -> Tensor | None:
    vector = VECTOR_BYTES // x.dtype.itemsize
    if isinstance(x, Mapped):
        return x.matrices(vector)
    return places_in(x, x.shape[-2:], x.strides[-2:], vector) if x.loads_wide_along(-1) else None


@triton.jit
def start_of(stream: Stream, source: "Matrices | Lookup", matrix: tl.tensor) -> tl.tensor:
    corner = tl.zeros((1, 1), tl.int32)
    first = tl.max(addresses(source, matrix, corner, corner).to(tl.int64))
    return ((first - stream.pointer.to(tl.int64)) // _VECTOR_BYTES).to(tl.int32)


@triton.jit
def load_block(stream: Stream, start: tl.tensor, first_key: tl.tensor) -> tl.tensor:
    block = stream.map.load([start, tl.cast(first_key, tl.int32), 0])
    return tl.reshape(block, block.shape[1], block.shape[2])
