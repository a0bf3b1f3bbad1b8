"""One contender's replay of a recording, in a process of its own."""

from __future__ import annotations

import itertools
import math
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ....ep.cuda.runtime import CUDA_PROVIDER
from ...sessions import check_that_kernels_ran, open_session
from ...workers.turns import Need, wait_for
from ..results import Figures
from ..serving.answers import Answer, verdict
from ..serving.machine import outlast_background, take_machine
from .recording import Call, Recording

_BACKGROUND_SECONDS = 15
_CHECKED_REQUESTS = 3
_STOCK_SECONDS = 1.5
"""For each pass over the requests. A new shape can take ONNX Runtime a quarter of a second."""


@dataclass(frozen=True)
class Replay:
    recording: Recording
    models: Path
    reference: Path
    """Where the CPU provider's worker leaves its answers."""

    def make_reference(self) -> Figures:
        sessions = self._open(lambda path, _: open_session(path, "cpu"))
        _, timed = self._halves()
        self.reference.write_bytes(pickle.dumps(_answers(sessions, timed)))
        return {}

    def time_stock(self, device: str, setting: dict[str, str]) -> Figures:
        wait_for(Need.SHARED_GPU)
        sessions = self._open(
            lambda path, own: open_session(path, device, cuda_options=own | setting)
        )
        early, timed = self._halves()
        _serve(sessions, early[0])
        take_machine()
        new = _times(sessions, timed, _STOCK_SECONDS)
        return {"new_ms": new, "again_ms": _times(sessions, timed[: len(new)])}

    def time_ours(self, install: Callable[[], None]) -> Figures:
        wait_for(Need.SHARED_GPU)
        install()
        sessions = self._open(_open_as_a_program)
        early, timed = self._halves()
        _times(sessions, early)
        requests = itertools.cycle(early)
        has_ended = outlast_background(
            lambda: _serve(sessions, next(requests)), _BACKGROUND_SECONDS
        )
        take_machine()
        figures: Figures = {"new_ms": _times(sessions, timed), "again_ms": _times(sessions, timed)}
        figures["background_ended"] = has_ended
        answers = _answers(sessions, timed)
        check_that_kernels_ran()
        if not all(session.report for session in sessions.values()):
            raise RuntimeError("a session was left to ONNX Runtime")
        return figures | _judge(answers, pickle.loads(self.reference.read_bytes()))

    def _open(self, opener: Callable[[Path, dict[str, str]], Any]) -> dict[str, Any]:
        options = self.recording.cuda_options
        return {name: opener(self.models / name, options[name]) for name in options}

    def _halves(self) -> tuple[list[list[Call]], list[list[Call]]]:
        """The requests that warm up, and those that are timed."""
        requests = self.recording.calls()
        return requests[: len(requests) // 2], requests[len(requests) // 2 :]


def _open_as_a_program(path: Path, cuda_options: dict[str, str]) -> ort.InferenceSession:
    """In a thread, since `install` leaves alone any session with ort-triton among its callers."""
    providers = [(CUDA_PROVIDER, cuda_options)]
    with ThreadPoolExecutor(1) as program:
        return program.submit(ort.InferenceSession, path, providers=providers).result()


def _serve(sessions: Mapping[str, Any], request: Sequence[Call]) -> None:
    for model, feeds in request:
        sessions[model].run(None, feeds)


def _answers(sessions: Mapping[str, Any], requests: Sequence[Sequence[Call]]) -> list[Answer]:
    calls = itertools.chain.from_iterable(requests[:_CHECKED_REQUESTS])
    return [Answer.of(sessions[model].run(None, feeds)) for model, feeds in calls]


def _judge(answers: Sequence[Answer], expected: Sequence[Answer]) -> Figures:
    """A voice rounds its durations up, so TF32 alone can now and then change a sound's length."""
    pairs = zip(answers, expected, strict=True)
    errors = [ours.error(theirs) for ours, theirs in pairs if ours.shapes == theirs.shapes]
    return verdict(errors or [math.inf]) | {"other_lengths": len(answers) - len(errors)}


def _times(
    sessions: Mapping[str, Any], requests: Sequence[Sequence[Call]], seconds: float = math.inf
) -> list[float]:
    """In milliseconds, of as many requests as start within `seconds`."""
    times: list[float] = []
    for request in requests:
        start = time.perf_counter()
        _serve(sessions, request)
        times.append((time.perf_counter() - start) * 1e3)
        if sum(times) > seconds * 1e3:
            break
    return times
