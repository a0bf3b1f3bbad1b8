"""Answers and memory of one session, over many runs, threads and shapes."""

from __future__ import annotations

import math
import random
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ....ep.transfers import results
from ...sessions import check_that_kernels_ran, open_session
from ...synthetic import synthetic_model
from ...workers.turns import Need, wait_for
from ..results import Figures
from . import machine
from .machine import MIB
from .served import Opener, Served

THREADS = 8
_MOST_SHAPES = 5_000
_SWEEPS = 5
_REPEATS = 4
_BATCHES = 50
_WIDTH = 32
_TOLERANCE = 0.02
"""Values are near 1, and TF32 moves them by a few thousandths."""
_BACKGROUND_SECONDS = 15

_GRAPH = f"""(float[batch, length, {_WIDTH}] x)
    => (float[batch, length, {_WIDTH}] y, float[batch, {_WIDTH}] mean) {{
    p = MatMul(x, v)  q = Tanh(p)  h = Add(q, x)
    r = MatMul(h, w)  s = Tanh(r)  y = Add(s, h)
    length = Constant <value_ints = [1]> ()
    mean = ReduceMean <keepdims = 0> (y, length)
}}"""

Shape = tuple[int, int]


def soak(opener: Opener, runs: int, most_seconds: float = math.inf) -> Figures:
    """Two sweeps fill the caches, so growth counts from the end of the second."""
    machine.return_large_blocks()
    shapes = _shapes(max(1, min(_MOST_SHAPES, runs // (_SWEEPS * _REPEATS))))
    model = synthetic_model(_GRAPH, dict.fromkeys("vw", (_WIDTH, _WIDTH))).SerializeToString()
    rows = _Rows.of(model, 2 * max(map(math.prod, shapes)))
    wait_for(Need.WHOLE_GPU)  # Its memory is read as a whole.
    samples: list[dict[str, float]] = []
    with warnings.catch_warnings(record=True) as said, ThreadPoolExecutor(THREADS) as threads:
        clients = _Clients(opener(model), rows, repeats=-(-runs // (_SWEEPS * len(shapes))))
        while len(samples) < _SWEEPS and sum(each["sweep_s"] for each in samples) < most_seconds:
            samples.append(clients.sweep(shapes, threads))
    check_that_kernels_ran()

    series = {name: [sample[name] for sample in samples] for name in samples[0]}
    wrong = clients.tally.wrong
    figures: Figures = {
        "runs": clients.tally.runs,
        "threads": THREADS,
        "shapes": len(shapes),
        "wrong_answers": wrong,
        "worst_error": clients.tally.worst_error,
        **series,
        "warnings": [str(warning.message) for warning in said],
    }
    for kind in ("host", "pinned", "gpu"):
        levels = series[f"{kind}_mib"]
        figures[f"{kind}_growth_mib"] = levels[-1] - levels[1] if levels[2:] else None
    if len(samples) < _SWEEPS:
        figures["failure"] = f"only {len(samples)} of {_SWEEPS} sweeps fitted in {most_seconds:g} s"
    return figures | ({"failure": f"{wrong} answers were wrong"} if wrong else {})


def fill_memory(served: Served, opener: Opener, requests: int) -> Figures:
    """Serve the same requests as the other contender, and wait to be weighed."""
    wait_for(Need.SHARED_GPU)
    machine.keep_until_weighed(session := opener(served.path))
    every = [served.usual, *served.others(requests - 1)]
    for feeds in map(served.feeds, every):
        for _ in range(_REPEATS):
            session.run(None, feeds)
    machine.outlast_background(partial(session.run, None, feeds), _BACKGROUND_SECONDS)
    wait_for(Need.WHOLE_MACHINE)
    return {"shapes": len(every), "host_mib": machine.host_bytes() / MIB}


@dataclass(frozen=True)
class _Rows:
    """The model treats rows alike, so any stretch of these is a request with a known answer."""

    x: np.ndarray
    y: np.ndarray

    @classmethod
    def of(cls, model: bytes, count: int) -> _Rows:
        x = np.random.default_rng(0).standard_normal((1, count, _WIDTH), np.float32)
        return cls(x[0], open_session(model, "cpu").run(["y"], {"x": x})[0][0])

    def draw(self, shape: Shape, chance: random.Random) -> tuple[np.ndarray, np.ndarray]:
        count = math.prod(shape)
        start = chance.randrange(len(self.x) - count + 1)
        x, y = (each[start : start + count].reshape(*shape, _WIDTH) for each in (self.x, self.y))
        return x, y


@dataclass
class _Tally:
    runs: int = 0
    wrong: int = 0
    worst_error: float = 0.0
    """Among the right answers."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, outputs: Sequence[np.ndarray], y: np.ndarray) -> None:
        errors = [
            float(np.abs(ours - right).max()) if ours.shape == right.shape else math.inf
            for ours, right in zip(outputs, (y, y.mean(axis=1)), strict=True)
        ]
        with self.lock:
            self.runs += 1
            if all(error <= _TOLERANCE for error in errors):
                self.worst_error = max(self.worst_error, *errors)
            else:
                self.wrong += 1


class _Clients:
    def __init__(self, session: Any, rows: _Rows, repeats: int) -> None:
        self._session, self._rows, self._repeats = session, rows, repeats
        self._chance = random.Random(0)
        self.tally = _Tally()

    def sweep(self, shapes: Sequence[Shape], threads: ThreadPoolExecutor) -> dict[str, float]:
        """Deal the shapes to the threads, and read the memory when all have finished.

        One thread keeps results until then, always for the same shapes. At the end all run the
        largest at once, so that every sweep needs as much memory as the first.
        """
        start, chance = time.perf_counter(), self._chance
        kept: list[tuple[Any, np.ndarray]] = []
        others = [shape for i, shape in enumerate(reversed(shapes)) if i % THREADS]
        chance.shuffle(others)
        hands = [others[i :: THREADS - 1] for i in range(THREADS - 1)]
        keepers = [kept, *[None] * len(hands)]
        for deal in ([shapes[::-THREADS], *hands], [[max(shapes, key=math.prod)]] * THREADS):
            seeds = [chance.random() for _ in deal]
            list(threads.map(self._serve, deal, seeds, keepers))
        seconds, pinned_while_kept = time.perf_counter() - start, machine.pinned_bytes()
        while kept:
            self.tally.add(*kept.pop())
        return {
            "sweep_s": seconds,
            "host_mib": machine.host_bytes() / MIB,
            "pinned_mib": machine.pinned_bytes() / MIB,
            "pinned_by_our_count_mib": results.pinned_bytes() / MIB,
            "pinned_while_kept_mib": pinned_while_kept / MIB,
            "gpu_mib": machine.gpu_bytes() / MIB,
        }

    def _serve(self, shapes: Sequence[Shape], seed: float, kept: list[Any] | None) -> None:
        """A shape comes a few times in a row, with other values each time. Some get graphs."""
        chance = random.Random(seed)
        for shape in shapes:
            for left in reversed(range(self._repeats)):
                x, y = self._rows.draw(shape, chance)
                outputs = self._session.run(None, {"x": x})
                if kept is None or left:
                    self.tally.add(outputs, y)
                else:
                    kept.append((outputs, y))


def _shapes(count: int) -> list[Shape]:
    """One in a hundred is large: up to 25 MB, in and out."""
    return [
        (1 + i % _BATCHES, (1 + i // _BATCHES) * (40 if i % 100 == 99 else 1)) for i in range(count)
    ]
