"""Runs functions in processes of their own, so that a fault in one costs only its own result.

After a CUDA fault a process cannot use the GPU again, and ONNX Runtime then falls back to the CPU.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.01
_FEWEST_CORES = 4
# Through PYTHONPATH, files beside the user's script could shadow what Python imports as it starts.
_START = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w._serve(sys.argv[1])"

_parent: Connection | None = None


@dataclass(frozen=True)
class Job:
    work: Callable[[], Any]
    """Must pickle, as must its result."""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: str | None = None
    log: str = ""
    """What a failed worker printed, with its traceback."""
    peak_bytes: int | None = None


def wait_for_turn() -> float:
    """End a job's preparation. Returns the seconds waited, once no other worker is active."""
    start = time.perf_counter()
    if _parent is not None:
        _parent.send(None)
        _parent.recv()
    return time.perf_counter() - start


def ask_for_quiet() -> None:
    """Stop the parent from watching memory for the rest of the turn, ahead of any timing."""
    wait_for_turn()


def run_together(
    jobs: Sequence[Job], limit: int, timeout: float | None = None
) -> Iterator[tuple[int, Outcome]]:
    """Run up to `limit` jobs at a time, and yield each one's index and outcome as it ends."""
    waiting = deque(enumerate(jobs))
    running: dict[int, _Worker] = {}
    with ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < limit:
                index, job = waiting.popleft()
                cores = _share_of_cores(index, min(limit, len(jobs)))
                running[index] = stack.enter_context(closing(_Worker(job, cores, timeout)))
            wait([worker.connection for worker in running.values()], 0.2)
            for index, worker in list(running.items()):
                if not worker.has_stopped(0):
                    continue
                if worker.outcome is None:
                    worker.resume()
                else:
                    running.pop(index).close()
                    yield index, worker.outcome


def run_in_turns(
    jobs: Sequence[Job],
    limit: int,
    timeout: float | None = None,
    bytes_in_use: Callable[[], int] | None = None,
) -> Iterator[tuple[int, Outcome]]:
    """Let `limit` jobs at a time prepare together, then finish them one by one, in order.

    A turn starts when every live worker is blocked in `wait_for_turn`, and the worker is gone
    before the next one starts. So the device's peak use in a turn, less its use afterwards,
    belongs to that worker alone.
    """
    for first in range(0, len(jobs), limit):
        with ExitStack() as stack:
            together = jobs[first : first + limit]
            group = [
                stack.enter_context(
                    closing(_Worker(job, _share_of_cores(index, len(together)), timeout))
                )
                for index, job in enumerate(together)
            ]
            for worker in group:
                worker.wait()
                if worker.outcome is not None:
                    worker.close()
            for index, worker in enumerate(group, first):
                yield index, worker.outcome or _take_turn(worker, bytes_in_use)


def _share_of_cores(index: int, workers: int) -> list[int]:
    """Compilers start a process for each core that they may use, which adds up over workers."""
    cores = sorted(os.sched_getaffinity(0))
    count = max(_FEWEST_CORES, len(cores) // workers)
    return [cores[(index * count + offset) % len(cores)] for offset in range(count)]


def _take_turn(worker: _Worker, bytes_in_use: Callable[[], int] | None) -> Outcome:
    read = bytes_in_use or (lambda: 0)
    peak = 0
    worker.confine(os.sched_getaffinity(0))
    worker.resume()
    while not worker.has_stopped(_POLL_SECONDS):
        peak = max(peak, read())
    peak = max(peak, read())
    while worker.outcome is None:
        worker.resume()
        worker.wait()
    peak = max(peak, read())
    worker.close()
    return replace(worker.outcome, peak_bytes=peak - read() if bytes_in_use else None)


class _Worker:
    def __init__(self, job: Job, cores: Collection[int], timeout: float | None) -> None:
        self.outcome: Outcome | None = None
        self.connection, theirs = Pipe()
        self._timeout = timeout
        self._resumed_at = time.monotonic()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the worker)
        with theirs, tempfile.TemporaryFile() as work:
            pickle.dump(job.work, work)
            work.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                env={**os.environ, **job.environment},
                stdin=work,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=0,  # So that closing it ends its compiler processes too.
            )
        self.confine(cores)

    def confine(self, cores: Collection[int]) -> None:
        with suppress(OSError):  # It may have died.
            for thread in Path(f"/proc/{self._process.pid}/task").iterdir():
                with suppress(OSError):
                    os.sched_setaffinity(int(thread.name), cores)

    def resume(self) -> None:
        self._resumed_at = time.monotonic()
        with suppress(OSError):  # If it has died, `has_stopped` says so.
            self.connection.send(None)

    def wait(self) -> None:
        while not self.has_stopped(1):
            pass

    def has_stopped(self, patience: float) -> bool:
        """Whether it has reached a pause or its end. At the end, `outcome` is set."""
        # Its own children can keep the connection open after it has died.
        if self.connection.poll(patience) or self._process.poll() is not None:
            try:
                if self.connection.poll():
                    self.outcome = self.connection.recv()
                    if self.outcome and self.outcome.failure:
                        self._fail(self.outcome.failure)
                    return True
            except (EOFError, OSError):
                pass
            code = self._process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            last_words = self._printed().strip().splitlines()[-1:]
            self._fail(": ".join([f"its process died ({cause})", *last_words]))
        elif self._timeout and time.monotonic() - self._resumed_at > self._timeout:
            self._fail(f"no answer in {self._timeout:g} s")
        return self.outcome is not None

    def _fail(self, failure: str) -> None:
        self.outcome = Outcome(failure=failure, log=self._printed())

    def _printed(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        if not self.connection.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.connection.close()
            self._log.close()


def _serve(descriptor: str) -> None:
    global _parent
    _parent = Connection(int(descriptor))
    try:
        outcome = Outcome(pickle.load(sys.stdin.buffer)())
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(failure=" ".join(str(error).split()) or type(error).__name__)
    sys.stdout.flush()
    with suppress(EOFError, OSError):
        _parent.send(outcome)
        _parent.recv()  # Keep hold of the device's memory until the parent has measured it.
