"""One job's process, as the pool sees it."""

from __future__ import annotations

import enum
import os
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from .forks import ForkServer
from .turns import Need, Outcome, serve

_SECONDS_TO_STOP = 5


@dataclass(frozen=True)
class Job:
    work: Callable[[], Any]
    """Must pickle, as must its result."""
    environment: Mapping[str, str] = field(default_factory=dict)
    rank: int = 0
    """Lower ranks start first and get their turns first."""
    cores: int = 4
    """The fewest to offer it. Compilers start a process for each, which adds up over workers."""


class Pause(enum.Enum):
    NONE = enum.auto()
    PROCESS = enum.auto()
    GROUP = enum.auto()
    """The processes that it started as well."""


class Worker:
    def __init__(self, server: ForkServer, job: Job, cores: Collection[int]) -> None:
        self.job, self.cores = job, cores
        self.need = Need.CPU
        self.waiting = False
        """Whether `need` has yet to be granted."""
        self.used_gpu = False
        self.peak_bytes: int | None = None
        self.outcome: Outcome | None = None
        self._server = server
        self._exit_code: int | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the worker)
        main = partial(serve, job.work)
        self.pid, self.connection = server.fork(main, job.environment, cores, self._log)
        self._pause = Pause.NONE
        self._held = self._silent = 0.0
        self._counted_at = time.perf_counter()

    @property
    def active(self) -> bool:
        return not self.waiting and self.outcome is None

    def listen(self, timeout: float | None) -> None:
        """Take in its next need or its outcome, or notice that it is dead or stuck."""
        if not self.active:
            return
        self._count_time()
        dead = self._state() == "Z"  # Its own children can keep the connection open.
        if self.connection.poll() and (dead or self._pause is Pause.NONE):
            with suppress(EOFError, OSError):
                return self._take(self.connection.recv())
            dead = True
        if dead:
            code = self._end()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            last_words = self._printed().strip().splitlines()[-1:]
            self._fail(": ".join([f"its process died ({cause})", *last_words]))
        elif timeout and self._silent > timeout:
            self._end()
            self._fail(f"no answer in {timeout:g} s")

    @property
    def paused(self) -> bool:
        return self._pause is not Pause.NONE

    def grant(self) -> None:
        self._count_time()
        self.waiting = False
        self.used_gpu |= self.need > Need.CPU
        with suppress(OSError):  # If it has died, `listen` says so.
            self.connection.send(self._held)

    def confine(self, cores: Collection[int]) -> None:
        with suppress(OSError):  # It may have died.
            for thread in Path(f"/proc/{self.pid}/task").iterdir():
                with suppress(OSError):
                    os.sched_setaffinity(int(thread.name), cores)

    def pause(self, pause: Pause) -> None:
        if pause is self._pause or self._exit_code is not None:
            return
        self._count_time()
        with suppress(ProcessLookupError):
            if self.paused:
                os.killpg(self.pid, signal.SIGCONT)
            if pause is not Pause.NONE:
                (os.killpg if pause is Pause.GROUP else os.kill)(self.pid, signal.SIGSTOP)
        self._pause = pause

    def await_pause(self) -> None:
        """A process stops only once its call into the driver has returned."""
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while self.paused and self._state() not in "TtZ" and time.monotonic() < deadline:
            time.sleep(0.001)

    def kill(self) -> None:
        if self._exit_code is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self._end()
        self.connection.close()
        self._log.close()

    def _end(self) -> int:
        self.kill()
        if self._exit_code is None:
            self._exit_code = self._server.reap(self.pid)
        return self._exit_code

    def _take(self, message: Need | Outcome) -> None:
        self._silent = 0.0
        if isinstance(message, Need):
            self.need, self.waiting = message, True
        elif message.failure:
            self._fail(message.failure)
        else:
            self.outcome = message

    def _count_time(self) -> None:
        before, self._counted_at = self._counted_at, time.perf_counter()
        if self.waiting or self.paused:
            self._held += self._counted_at - before
        else:
            self._silent += self._counted_at - before

    def _state(self) -> str:
        try:
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[0]
        except (OSError, IndexError):
            return "Z"

    def _fail(self, failure: str) -> None:
        self.outcome = Outcome(failure=failure, log=self._printed())

    def _printed(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")
