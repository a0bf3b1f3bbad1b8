"""Arrays for results, in pinned memory while the process's share of it lasts."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Sequence

import numpy as np

from ..host.library import native_library

SMALLEST_PINNED = 2**17
"""A smaller result is copied once more on the host, which costs less than keeping track of it."""

_DEFAULT_MEBIBYTES = 512


def pinned_limit() -> int:
    """The most bytes to pin for results, whether callers hold them or have let them go."""
    mebibytes = os.environ.get("ORT_TRITON_PINNED_MIB") or str(_DEFAULT_MEBIBYTES)
    if not mebibytes.isdecimal():
        raise ValueError(f"ORT_TRITON_PINNED_MIB must be a whole number, and is {mebibytes!r}")
    return min(int(mebibytes) * 2**20, 2**62)


def pinned_bytes() -> int:
    return native_library().ort_triton_pinned_bytes()


def new_result(
    shape: Sequence[int], dtype: np.dtype, lane: int, limit: int
) -> tuple[np.ndarray, int]:
    """An array that is yet to be filled, and its address."""
    size = math.prod(shape) * dtype.itemsize
    if size >= SMALLEST_PINNED and (
        address := native_library().ort_triton_take_pinned(lane, size, limit)
    ):
        return np.asarray(_PinnedBlock(address, shape, dtype)), address
    array = np.empty(shape, dtype)
    return array, address_of(array)


def address_of(array: np.ndarray) -> int:
    """Of a contiguous array. A decoder's step has over a hundred, and `array.ctypes` is slow."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It is read-only, or empty.
        return array.ctypes.data


class _PinnedBlock:
    """The base of a result, which the pool gets back when the last view of that is gone."""

    __slots__ = ("__array_interface__", "_address", "_give_back")

    def __init__(self, address: int, shape: Sequence[int], dtype: np.dtype) -> None:
        # Modules may be gone by the time that this is.
        self._address, self._give_back = address, native_library().ort_triton_give_back_pinned
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(shape),
            "typestr": dtype.str,
        }

    def __del__(self) -> None:
        self._give_back(self._address)
