"""A session's CUDA graphs, which the library builds and replays (native/regions/replay.h)."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

from ..host.library import native_library

CAPACITY = 2**32
"""The most launches that a session's graphs may hold, if the library allows that many."""


class CudaGraphs:
    """Has as its length the number of graphs."""

    def __init__(self, is_enabled: bool) -> None:
        self._library = native_library()
        self._handle = self._library.ort_triton_create_replays(CAPACITY if is_enabled else 0)
        weakref.finalize(
            self, self._library.ort_triton_release_replays, self._handle
        ).atexit = False

    def __len__(self) -> int:
        return self._library.ort_triton_graph_count(self._handle)

    @property
    def replays(self) -> int:
        """How often a graph was launched. A run launches one for each of its regions."""
        return self._library.ort_triton_replay_count(self._handle)

    @property
    def failure(self) -> str | None:
        """Why the driver last refused a graph, if it ever has."""
        return self._library.ort_triton_graph_failure(self._handle).decode(errors="replace") or None

    @contextlib.contextmanager
    def claiming_nodes(self) -> Iterator[None]:
        """The nodes that this thread creates meanwhile keep their graphs here."""
        self._library.ort_triton_choose_replays(self._handle)
        try:
            yield
        finally:
            self._library.ort_triton_choose_replays(None)
