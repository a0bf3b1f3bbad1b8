"""Runs functions in processes of their own, so that a fault in one costs only its own result.

After a CUDA fault a process cannot use the GPU again, and ONNX Runtime then falls back to the CPU.
The pool keeps every core busy, and pauses whatever would disturb the worker whose turn it is.
"""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Generic, TypeVar

from .forks import ForkServer
from .gpu_memory import Gauge
from .turns import Need, Outcome
from .worker import Job, Pause, Worker

__all__ = ["Job", "Outcome", "Pool", "run_together"]

Tag = TypeVar("Tag")

_POLL_SECONDS = 0.05
_ENDED_TOGETHER = 4
"""No turn starts while a process frees its GPU memory, so several do that at once."""

_ALONGSIDE = {
    None: (Need.CPU, Need.SHARED_GPU),
    Need.WHOLE_GPU: (Need.CPU,),
    Need.WHOLE_MACHINE: (),
}
"""What may be granted during each kind of turn."""


def run_together(
    jobs: Sequence[Job], limit: int, timeout: float | None = None, imports: Sequence[str] = ()
) -> Iterator[tuple[int, Outcome]]:
    """Run up to `limit` jobs at a time, and yield each one's index and outcome as it ends."""
    with closing(Pool[int](limit, timeout, imports)) as pool:
        for index, job in enumerate(jobs):
            pool.submit(job, index)
        yield from pool.outcomes()


class Pool(Generic[Tag]):
    """Up to `limit` workers compute at a time, and half as many again may be waiting."""

    def __init__(
        self,
        limit: int,
        timeout: float | None = None,
        imports: Sequence[str] = (),
        gauge: Gauge | None = None,
    ) -> None:
        self._limit, self._timeout, self._gauge = limit, timeout, gauge
        self._server = ForkServer(imports)
        self._queue: list[tuple[Job, Tag]] = []
        self._workers: dict[Worker, Tag] = {}
        self._sampled_at = 0.0

    def submit(self, job: Job, tag: Tag) -> None:
        self._queue.append((job, tag))
        self._queue.sort(key=lambda entry: entry[0].rank)

    def outcomes(self, deadline: float = math.inf) -> Iterator[tuple[Tag, Outcome]]:
        """Run the jobs, and any submitted meanwhile, until `time.monotonic()` passes `deadline`."""
        while (self._queue or self._workers) and time.monotonic() < deadline:
            if self._turn() is not Need.WHOLE_MACHINE:
                self._sample_memory()
                yield from self._retire()
                self._start_workers()
            self._arbitrate()
            if lines := [w.connection for w in self._workers if w.active and not w.paused]:
                wait(lines, _POLL_SECONDS)
            for worker in self._workers:
                worker.listen(self._timeout)
        for worker, tag in self._workers.items():
            if worker.outcome:
                yield tag, replace(worker.outcome, peak_bytes=worker.peak_bytes)

    def close(self) -> None:
        self._server.close()

    def _turn(self) -> Need | None:
        """What one worker now has to itself."""
        needs = (worker.need for worker in self._workers if worker.active)
        return next((need for need in needs if need >= Need.WHOLE_GPU), None)

    def _next_in_turn(self) -> Worker | None:
        asking = (w for w in self._workers if w.waiting and w.need >= Need.WHOLE_GPU)
        return min(asking, key=lambda worker: worker.job.rank, default=None)

    def _arbitrate(self) -> None:
        turn = self._turn()
        for worker in self._workers:
            if worker.waiting and worker.need in _ALONGSIDE[turn]:
                worker.grant()
        if not turn and (chosen := self._next_in_turn()):
            self._make_way(chosen.need, chosen)
            chosen.confine(os.sched_getaffinity(0))
            chosen.grant()
        elif not turn:
            self._make_way(None)

    def _make_way(self, turn: Need | None, holder: Worker | None = None) -> None:
        for worker in self._workers:
            if worker is holder or turn is None:
                worker.pause(Pause.NONE)
            elif turn is Need.WHOLE_MACHINE:
                worker.pause(Pause.GROUP)
            else:
                on_gpu = worker.active and worker.need is Need.SHARED_GPU
                worker.pause(Pause.PROCESS if on_gpu else Pause.NONE)
        for worker in self._workers:
            if worker.used_gpu:
                worker.await_pause()

    def _start_workers(self) -> None:
        while (
            self._queue
            and sum(worker.active for worker in self._workers) < self._limit
            and len(self._workers) < self._limit + self._limit // 2
        ):
            job, tag = self._queue.pop(0)
            self._workers[Worker(self._server, job, self._least_busy_cores(job))] = tag

    def _least_busy_cores(self, job: Job) -> list[int]:
        load = Counter(core for worker in self._workers if worker.active for core in worker.cores)
        cores = sorted(os.sched_getaffinity(0), key=lambda core: (load[core], core))
        rivals = min(self._limit, len(self._workers) + len(self._queue) + 1)
        return cores[: max(job.cores, len(cores) // rivals)]

    def _sample_memory(self) -> None:
        due = time.monotonic() > self._sampled_at + _POLL_SECONDS
        users = [worker for worker in self._workers if worker.used_gpu]
        if self._gauge and users and (due or any(worker.outcome for worker in users)):
            uses = self._gauge.by_process()
            self._sampled_at = time.monotonic()
            for worker in users:
                if worker.pid in uses:
                    worker.peak_bytes = max(worker.peak_bytes or 0, uses[worker.pid])

    def _retire(self) -> Iterator[tuple[Tag, Outcome]]:
        done = [worker for worker in self._workers if worker.outcome]
        on_gpu = [worker for worker in done if worker.used_gpu]
        if self._turn() or (self._next_in_turn() and len(on_gpu) < _ENDED_TOGETHER):
            done = [worker for worker in done if not worker.used_gpu]
        elif on_gpu:
            self._weigh_unlisted(on_gpu)
            self._make_way(None)
        for worker in done:
            worker.kill()
        for worker in done:
            worker.close()
        for worker in done:
            assert worker.outcome
            yield self._workers.pop(worker), replace(worker.outcome, peak_bytes=worker.peak_bytes)

    def _weigh_unlisted(self, done: Sequence[Worker]) -> None:
        """In a sandbox the driver may not know our process ids. Then see what each one frees."""
        for worker in done:
            if self._gauge and worker.peak_bytes is None:
                self._make_way(Need.WHOLE_GPU)
                before = self._gauge.in_all()
                worker.close()
                worker.peak_bytes = max(0, before - self._gauge.in_all()) or None
