"""What one run needs to move its arrays: a stream, and GPU memory for its inputs."""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ops.planning.sizes import round_up
from ..host.library import native_library
from .results import address_of, new_result, pinned_limit

PIECE_BYTES = 2**19
MAX_THREADS = 8

_UPLOAD, _DOWNLOAD = range(2)
_ALIGNMENT = 256
_GROWTH = 1.25


class Lane:
    """Serves one run at a time. Its copies are complete when they return."""

    def __init__(self, gpu: int, stream: int | None, limit: int) -> None:
        self._library, handle = native_library(), ctypes.c_void_p()
        borrowed = None if stream is None else ctypes.c_void_p(stream)
        _check(self._library.ort_triton_open_lane(gpu, borrowed, handle))
        self._handle, self._limit = handle.value or 0, limit
        self._threads = min(MAX_THREADS, len(os.sched_getaffinity(0)))
        self._address = self._capacity = 0
        weakref.finalize(self, self._library.ort_triton_close_lane, handle).atexit = False

    def upload(self, arrays: Sequence[np.ndarray]) -> list[int] | None:
        """Where each contiguous array lies until the next upload. None if the GPU is too full."""
        sizes = [round_up(array.nbytes, _ALIGNMENT) for array in arrays]
        if (size := sum(sizes)) > self._capacity:
            capacity, self._capacity = max(size, int(_GROWTH * self._capacity)), 0
            if not (address := self._library.ort_triton_reserve(self._handle, capacity)):
                return None
            self._address, self._capacity = address, capacity
        addresses = list(itertools.accumulate(sizes[:-1], initial=self._address))
        copies: list[int] = []
        for array, address in zip(arrays, addresses, strict=True):
            copies += address_of(array), address, array.nbytes
        self._copy(_UPLOAD, copies)
        return addresses

    def download(self, tensors: Sequence[tuple[Any, np.dtype]]) -> list[np.ndarray]:
        """New arrays with the contents of native `OrtValue`s on the GPU."""
        arrays: list[np.ndarray] = []
        copies: list[int] = []
        for value, dtype in tensors:
            array, address = new_result(value.shape(), dtype, self._handle, self._limit)
            arrays.append(array)
            if array.size:
                copies += address, value.data_ptr(), array.nbytes
        self._copy(_DOWNLOAD, copies)
        return arrays

    def _copy(self, direction: int, copies: list[int]) -> None:
        """Each copy is three words: its address on the host and on the GPU, and its size."""
        words, count = struct.pack(f"{len(copies)}Q", *copies), len(copies) // 3
        division = PIECE_BYTES, self._threads
        _check(self._library.ort_triton_copy(self._handle, direction, words, count, *division))


class Lanes:
    """As many as a session has had runs at once."""

    def __init__(self, gpu: int, stream: int | None) -> None:
        self._arguments = gpu, stream, pinned_limit()
        self._idle: dict[int, Lane] = {}
        self._is_used = False

    def take(self) -> Lane:
        """Best the thread's last, since a graph replays soonest on the addresses that it had."""
        if lane := self._idle.pop(threading.get_ident(), None):
            return lane
        try:
            return self._idle.popitem()[1]
        except KeyError:
            if not self._is_used:
                self._is_used = True
                weakref.finalize(self, native_library().ort_triton_trim_pinned).atexit = False
            return Lane(*self._arguments)

    def give_back(self, lane: Lane) -> None:
        self._idle[threading.get_ident()] = lane


def _check(error: bytes | None) -> None:
    if error:
        raise RuntimeError(error.decode(errors="replace"))
