"""A run of `validate` or of a benchmark: its workers, scratch files, progress and JSON file.

What to do is described by tasks. A task is a coroutine that awaits `Run.do` for each of its jobs
and stores the outcomes, so one job can feed the next.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ...ep.compile import cache
from ...graph_rewrites.report import printable
from ...ops.files import replacing
from .fork_server import fork_server
from .gpu_memory import Gauge
from .lock import Lock, Need
from .process import NOT_REACHED, Job, Outcome, Worker

_SAMPLE_SECONDS = 0.05
_LAST_ROUND_SECONDS = 30


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Settings:
    json_path: Path | None = None
    jobs: int = field(default_factory=lambda: len(usable_cores()))
    timeout: float | None = 900
    """For a worker's silence, which does not include its time at the lock."""
    time_limit: float | None = None
    verbose: bool = False


class Run:
    def __init__(self, settings: Settings, gauge: Gauge | None = None) -> None:
        self.settings, self._gauge = settings, gauge
        self._scratch = tempfile.TemporaryDirectory(prefix="ort-triton-")
        self._started = time.monotonic()
        self._deadline = self._last_call = None
        if limit := settings.time_limit:
            self._deadline = self._started + limit
            self._last_call = self._deadline - min(_LAST_ROUND_SECONDS, limit / 5)
        self._cores = itertools.cycle(usable_cores())
        self._peaks: Counter[int] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def complete(
        self, tasks: Collection[Awaitable[None]], imports: Sequence[str] = (), jobs: int = 0
    ) -> None:
        """Run the tasks side by side. The time limit and Ctrl-C cancel them, and their workers."""
        self._lock = Lock(jobs or self.settings.jobs)

        async def main() -> None:
            sampling = asyncio.create_task(self._sample_memory())
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._deadline):
                    await asyncio.gather(*tasks)
            sampling.cancel()

        if tasks:
            with fork_server(imports):
                asyncio.run(main())

    async def do(
        self, label: str, job: Job, verdict: Callable[[Any], str] = lambda value: "done"
    ) -> Outcome:
        """Run the job when there is room for it, and say how it went.

        Near the time limit it ends unless it is ready to measure, so that those that are can.
        """
        log = self.new_folder() / "log"
        try:
            async with asyncio.timeout_at(self._last_call) as last_call:
                said = await self._supervise(job, log, last_call)
        except TimeoutError:
            return Outcome(failure=NOT_REACHED)
        news = f"FAILED: {said.failure}" if said.failure else verdict(said.value)
        elapsed = time.monotonic() - self._started
        print(printable(f"[{elapsed:4.0f} s] {label}: {news}"), file=sys.stderr)
        if said.failure and self.settings.verbose:
            print(log.read_text(errors="replace"), end="", file=sys.stderr)
        return said

    async def _supervise(self, job: Job, log: Path, last_call: asyncio.Timeout) -> Outcome:
        with self._lock.ticket(job.rank, job.is_solitary) as ticket:
            await self._lock.wait_for(ticket, Need.CPU)
            worker = Worker(job, cores := self._share_of_cores(job), log)
            try:
                while isinstance(said := await worker.receive(self.settings.timeout), Need):
                    if said is Need.WHOLE_MACHINE:
                        last_call.reschedule(None)
                    await self._lock.wait_for(ticket, said)
                    with suppress(OSError):  # If it has died, `receive` says so.
                        worker.connection.send(cores if said < Need.WHOLE_GPU else usable_cores())
                if ticket.need is Need.WHOLE_MACHINE:
                    said = replace(said, peak_bytes=await self._weigh(worker))
            finally:
                await worker.end()
        return said

    def save(self, results: Any) -> None:
        """Tasks save after each outcome, so that a run that is cut short keeps its rows."""
        if self.settings.json_path:
            with replacing(self.settings.json_path) as draft:
                draft.write_text(json.dumps(results, indent=1, allow_nan=False) + "\n")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch.name))

    def empty_caches(self) -> dict[str, str]:
        names = "ORT_TRITON_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
        return {name: str(self.new_folder()) for name in names}

    def cache_without_tuning(self) -> dict[str, str]:
        """It shares the usual cache's kernels, if that can have any."""
        folder, kernels = self.new_folder(), cache.folder().resolve() / cache.KERNELS
        with suppress(OSError):
            kernels.mkdir(parents=True, exist_ok=True)
            (folder / kernels.name).symlink_to(kernels)
        return {"ORT_TRITON_CACHE": str(folder)}

    def _share_of_cores(self, job: Job) -> set[int]:
        rivals = 1 if job.is_solitary else min(self._lock.limit, len(self._lock.tickets))
        return set(itertools.islice(self._cores, max(job.cores, len(usable_cores()) // rivals)))

    async def _sample_memory(self) -> None:
        while self._gauge:
            if not self._lock.in_round:
                self._peaks |= self._gauge.by_process()
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def _weigh(self, worker: Worker) -> int | None:
        """In a sandbox the driver may not know our process ids. Then see what ending it frees."""
        if not self._gauge:
            return None
        self._peaks |= self._gauge.by_process()
        before = self._gauge.in_all()
        await worker.end()
        return self._peaks.pop(worker.pid, 0) or max(0, before - self._gauge.in_all()) or None
