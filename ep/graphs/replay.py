"""Serves a session's runs from CUDA graphs, one for each set of input shapes.

ORT's own `enable_cuda_graph` keeps its graphs for each thread, never frees them, cannot show what
they hold, and makes other threads' allocations fail while it captures. So the session is given a
stream of ours, and its unsynchronised run is captured from outside.

A graph's intermediate values lie in memory that ORT's arena takes to be free. That is safe because
runs take turns, and nothing that a run allocates there outlives it.
"""

from __future__ import annotations

import logging
import math
import operator
import threading
import time
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from ...ops.planning.sizes import round_up
from ..cuda.runtime import clear_last_error
from ..cuda.streams import Graph, NotReplayable, Stream

MAX_GRAPHS = 128

_MAX_REMEMBERED = 4096
_MAX_FAILURES = 3
"""A capture also fails if another thread happens to synchronise the whole GPU."""
_ALIGNMENT = 256
_SMALL_COPY = 2**20
_POISON = 0xA5
_DEVICE_TYPE = "cuda"

_log = logging.getLogger(__name__)

capturing = threading.Lock()
"""Hold this to put captures off while doing something that synchronises the whole GPU."""

Feeds = Mapping[str, Any]
_Key = tuple[tuple[str, ...], tuple[tuple[str, np.dtype, tuple[int, ...]], ...]]


@dataclass(frozen=True)
class _Slot:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    address: int


@dataclass(frozen=True)
class _Captured:
    graph: Graph
    inputs: list[_Slot]
    outputs: list[_Slot]


class CudaGraphs:
    """The first run of a shape is ORT's own, the second is captured, and later ones replay."""

    replays: int

    def __init__(self, ordinal: int) -> None:
        self.obstacle: str | None = None
        """Why no more graphs are captured, if that is so."""
        self.replays = 0
        self.stream = Stream(ordinal)
        self._turn = threading.Lock()
        self._captured: dict[_Key, _Captured] = {}
        self._seen: set[_Key] = set()
        self._largest: list[tuple[int, ...]] = []
        self._failures = 0
        weakref.finalize(self, self.stream.close).atexit = False

    def __len__(self) -> int:
        return len(self._captured)

    def run(
        self,
        session: ort.InferenceSession,
        names: Sequence[str] | None,
        feeds: Feeds,
        options: ort.RunOptions | None = None,
    ) -> list[Any]:
        key = _key_of(session, names, feeds) if options is None else None
        with self._turn, self.stream.current():
            if key and (captured := self._captured.get(key)):
                self.replays += 1
                return self._replay(captured, feeds)
            if key is None or self._is_largest_yet(key):
                # Some of ORT's kernels free a buffer that has become too small, and run options
                # can shrink the arena. A graph may point into either.
                self._forget()
            results = ort.InferenceSession.run(session, names, feeds, options)
            if key and all(map(_is_plain, results)):
                self._note(session, key, feeds, results)
            return results

    def _note(
        self, session: ort.InferenceSession, key: _Key, feeds: Feeds, results: list[np.ndarray]
    ) -> None:
        """Remember a run that succeeded, and capture one that has come before."""
        if self._is_largest_yet(key):
            sizes = _sizes_of(key)
            self._largest = [sizes, *(s for s in self._largest if not _covers(sizes, s))]
        if key not in self._seen:
            if len(self._seen) >= _MAX_REMEMBERED:
                self._seen.clear()
            self._seen.add(key)
        elif not self.obstacle and len(self) < MAX_GRAPHS and capturing.acquire(blocking=False):
            start, shapes = time.perf_counter(), {name: shape for name, _, shape in key[1]}
            try:
                self._captured[key] = self._capture(session, key, feeds, results)
                self._failures = 0
                elapsed = 1e3 * (time.perf_counter() - start)
                _log.info("captured a CUDA graph for %r in %.1f ms", shapes, elapsed)
            except Exception as error:
                clear_last_error()
                _log.info("captured no CUDA graph for %r: %r", shapes, error)
                self._failures += 1
                if isinstance(error, NotReplayable) or self._failures == _MAX_FAILURES:
                    self.obstacle = " ".join(str(error).split())
                    warn_of(self.obstacle, stacklevel=4)
            finally:
                capturing.release()

    def _capture(
        self, session: ort.InferenceSession, key: _Key, feeds: Feeds, results: list[np.ndarray]
    ) -> _Captured:
        names = key[0] or [output.name for output in session.get_outputs()]
        arrays = [*feeds.items(), *zip(names, results, strict=True)]
        sizes = [round_up(array.nbytes, _ALIGNMENT) for _, array in arrays]
        if sum(sizes) > self.stream.capacity:  # All graphs share the stream's memory.
            self._forget()
            self.stream.reserve(sum(sizes))
        slots = [
            _Slot(name, array.dtype, array.shape, self.stream.address + sum(sizes[:index]))
            for index, (name, array) in enumerate(arrays)
        ]
        inputs, outputs = slots[: len(feeds)], slots[len(feeds) :]

        binding, options = ort.IOBinding(session), ort.RunOptions()
        options.log_severity_level = 4
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        for bind, bound in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for slot in bound:
                place = _DEVICE_TYPE, self.stream.ordinal
                bind(slot.name, *place, slot.dtype.type, list(slot.shape), slot.address)
        graph = self.stream.capture(
            lambda: ort.InferenceSession.run_with_iobinding(session, binding, options)
        )

        captured = _Captured(graph, inputs, outputs)
        self.stream.fill(_POISON, sum(sizes))  # Shows an output that the graph does not write.
        for name, replayed, wanted in zip(
            names, self._replay(captured, feeds), results, strict=True
        ):
            if replayed.tobytes() != wanted.tobytes():
                raise NotReplayable(f"a replay did not reproduce the output {name!r}")
        return captured

    def _replay(self, captured: _Captured, feeds: Feeds) -> list[np.ndarray]:
        arrays = [np.ascontiguousarray(feeds[slot.name]) for slot in captured.inputs]
        results, downloads = _room_for(captured.outputs)
        try:
            for slot, array in zip(captured.inputs, arrays, strict=True):
                self.stream.upload(slot.address, array)
            self.stream.launch(captured.graph)
            for address, array in downloads:
                self.stream.download(address, array)
        finally:
            self.stream.synchronize()
        return results

    def _is_largest_yet(self, key: _Key) -> bool:
        """Whether no earlier run was at least as large along every axis."""
        sizes = _sizes_of(key)
        return not any(_covers(earlier, sizes) for earlier in self._largest)

    def _forget(self) -> None:
        if self._captured:
            _log.info("dropped %d CUDA graphs, whose memory may move", len(self))
        self._captured.clear()
        self.stream.destroy_graphs()


def _room_for(outputs: list[_Slot]) -> tuple[list[np.ndarray], list[tuple[int, np.ndarray]]]:
    """New arrays, and the copies that fill them. Small ones share a copy, whose cost is fixed."""
    start, last = outputs[0].address, outputs[-1]
    size = last.address - start + last.dtype.itemsize * math.prod(last.shape)
    if len(outputs) == 1 or size > _SMALL_COPY:
        results = [np.empty(slot.shape, slot.dtype) for slot in outputs]
        return results, [
            (slot.address, array) for slot, array in zip(outputs, results, strict=True)
        ]
    memory = np.empty(size, np.uint8)
    results = [np.ndarray(it.shape, it.dtype, memory.data, it.address - start) for it in outputs]
    return results, [(start, memory)]


def warn_of(obstacle: str, stacklevel: int) -> None:
    message = f"ort-triton runs this model without a CUDA graph: {obstacle}"
    warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)


def _key_of(session: ort.InferenceSession, names: Any, feeds: Feeds) -> _Key | None:
    """None unless exactly the model's inputs are fed, each as an array of numbers."""
    if not isinstance(names, list | tuple | None) or not isinstance(feeds, dict):
        return None
    if names and len(set(map(str, names))) < len(names):  # An output can be bound only once.
        return None
    arrays = [(each.name, feeds.get(each.name)) for each in session.get_inputs()]
    inputs = tuple((name, x.dtype, x.shape) for name, x in arrays if x is not None and _is_plain(x))
    return (tuple(names or ()), inputs) if len(inputs) == len(arrays) == len(feeds) else None


def _is_plain(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > 0


def _sizes_of(key: _Key) -> tuple[int, ...]:
    return tuple(size for _, _, shape in key[1] for size in shape)


def _covers(larger: Sequence[int], smaller: Sequence[int]) -> bool:
    return len(larger) == len(smaller) and all(map(operator.ge, larger, smaller))
