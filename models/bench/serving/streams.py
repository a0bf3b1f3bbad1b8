"""A session's first answer, and then a stream of requests whose shapes it has never seen."""

from __future__ import annotations

import importlib
import itertools
import os
import statistics
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime as ort

from .... import ep
from ....ep.compile import cache
from ....ops.planning.registry import registered_ops
from ...feeds import Feeds
from ...sessions import check_that_kernels_ran, open_session, run_reference
from ...workers.turns import Need, wait_for
from ..results import Figures
from .answers import Answer, verdict
from .machine import keep_until_weighed, outlast_background, take_machine
from .served import Opener, Served, Shapes

_CHECKED_EVERY = 4
_REPEATS_TO_SETTLE = 8
"""So many earn a shape its CUDA graph, however many the session has."""
_TIMED_REPEATS = 3
_BACKGROUND_SECONDS = 15
_STOCK_SECONDS = 2
_FEWEST_STOCK_REQUESTS = 5


@dataclass(frozen=True)
class Stream:
    shapes: Sequence[Shapes] = ()
    references: Mapping[int, Answer] = field(default_factory=dict)
    """For some of the requests, by their place."""


def two_streams(served: Served, reference: Path, requests: int) -> tuple[Stream, Stream]:
    """They have no shape in common. ONNX Runtime's CPU provider gives the references."""
    if len(shapes := served.others(2 * requests)) < 2:
        raise ValueError("the model's inputs need three shapes or more")
    options = ort.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = open_session(reference, "cpu", options=options)

    def stream(own: Sequence[Shapes]) -> Stream:
        checked = range(0, len(own), _CHECKED_EVERY)
        answers = (Answer.of(run_reference(session, served.feeds(own[i]))) for i in checked)
        return Stream(own, dict(zip(checked, answers, strict=True)))

    return stream(shapes[::2]), stream(shapes[1::2])


def serve_ours(served: Served, opener: Opener, imports: Path, stream: Stream) -> Figures:
    """It has the machine until its background work ends, which fills the cache for the next."""
    requests = list(map(served.feeds, stream.shapes))
    usual = served.feeds(served.usual)
    importlib.import_module(".bridge.answers", ep.__name__)
    importlib.import_module("cuda.bindings.driver")
    registered_ops()
    kernels, _ = cache.usage("kernels")
    with warnings.catch_warnings(record=True) as said:
        session, figures = _first_answer(served.path, usual, opener, imports, Need.WHOLE_MACHINE)
        check_that_kernels_ran()
        figures["kernels_compiled"] = cache.usage("kernels")[0] - kernels
        if requests:
            figures |= _changing_shapes(_Client(session, requests, stream.references))
        else:
            outlast_background(lambda: session.run(None, usual), _BACKGROUND_SECONDS)
    return figures | {"warnings": [str(warning.message) for warning in said]}


def start_stock(served: Served, opener: Opener, imports: Path, need: Need) -> Figures:
    return _first_answer(served.path, served.feeds(served.usual), opener, imports, need)[1]


def serve_stock(served: Served, opener: Opener, stream: Stream) -> Figures:
    """cuDNN can take long over each new shape, so this gets only as many as fit a time limit."""
    requests = list(map(served.feeds, stream.shapes))
    wait_for(Need.SHARED_GPU)
    keep_until_weighed(session := opener(served.path))
    session.run(None, served.feeds(served.usual))
    client = _Client(session, requests, stream.references)
    take_machine()
    new: list[float] = []
    for place in range(len(requests)):
        if place < _FEWEST_STOCK_REQUESTS or sum(new) < _STOCK_SECONDS * 1e3:
            new.append(client.ask(place, check=True))
    again = [client.ask(place) for place in range(len(new))[: max(1, len(new) // 2)]]
    return client.figures(new, again)


class _Client:
    def __init__(
        self, session: Any, requests: Sequence[Feeds], references: Mapping[int, Answer]
    ) -> None:
        self._session, self._requests, self._references = session, requests, references
        self.places = range(len(requests))
        self._answers: list[tuple[Answer, Answer]] = []
        self._worst_ms = 0.0

    def ask(self, place: int, check: bool = False) -> float:
        """The milliseconds of one request."""
        start = time.perf_counter()
        outputs = self._session.run(None, self._requests[place])
        milliseconds = (time.perf_counter() - start) * 1e3
        self._worst_ms = max(self._worst_ms, milliseconds)
        if check and place in self._references:
            self._answers.append((Answer.of(outputs), self._references[place]))
        return milliseconds

    def figures(self, new: Sequence[float], again: Sequence[float]) -> Figures:
        return {
            "requests": len(new),
            "new_ms": statistics.median(new),
            "again_ms": statistics.median(again),
            "worst_ms": self._worst_ms,
            "each_new_ms": [round(each, 3) for each in new],
            **verdict(answer.error(reference) for answer, reference in self._answers),
        }


def _changing_shapes(client: _Client) -> Figures:
    """Requests never pause, so the worst includes any that a better plan's arrival holds up."""
    new, again = ([client.ask(place, check=True) for place in client.places] for _ in range(2))
    start, places = time.perf_counter(), itertools.cycle(client.places)
    has_ended = outlast_background(lambda: client.ask(next(places)), _BACKGROUND_SECONDS, pause=0)
    background = {"background_s": time.perf_counter() - start, "background_ended": has_ended}

    def steady(place: int) -> float:
        for _ in range(_REPEATS_TO_SETTLE):
            client.ask(place)
        times = [client.ask(place, check=left == 1) for left in range(_TIMED_REPEATS, 0, -1)]
        return statistics.median(times)

    seen = statistics.median(map(steady, client.places))
    return client.figures(new, again) | {"seen_ms": seen} | background


def _first_answer(
    path: Path, feeds: Feeds, opener: Opener, imports: Path, need: Need
) -> tuple[Any, Figures]:
    """`imports` lists what earlier processes imported on their way to it. This adds its own."""
    ep.preload_cuda_libraries()
    imports.touch()
    for module in imports.read_text().split():
        with suppress(ImportError):  # Some are made by others, and have no file.
            importlib.import_module(module)
    known = set(sys.modules)
    wait_for(need)
    start = time.perf_counter()
    session = opener(path)
    opened = time.perf_counter()
    session.run(None, feeds)
    answered = time.perf_counter()
    keep_until_weighed(session)
    late = [module for module in list(sys.modules) if module not in known]
    with imports.open("a") as file:
        print(*late, file=file)
    times = {"first_answer_s": answered - start, "opening_s": opened - start}
    return session, times | {"timed_imports": len(late)}
