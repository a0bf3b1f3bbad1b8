"""One job in a process of its own, so that a fault in it costs only its own result.

After a CUDA fault a process cannot use the GPU again, and ONNX Runtime then falls back to the CPU.
"""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import turns
from .lock import Need

NOT_REACHED = "the run ended before its turn"


@dataclass(frozen=True)
class Job:
    work: Callable[[], Any]
    """Must pickle, as must its result."""
    environment: Mapping[str, str] = field(default_factory=dict)
    rank: tuple[int, ...] = ()
    """Lower ranks start first and get their turns first."""
    cores: int = 4
    """The fewest to offer it. Compilers start a process for each, which adds up over workers."""
    is_solitary: bool = False
    """No other worker exists from its start to its end, and it has every core."""


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: str | None = None
    peak_bytes: int | None = None
    """The GPU memory of a worker that measured."""


class Worker:
    def __init__(self, job: Job, cores: Collection[int], log: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        self.connection, theirs = context.Pipe()
        self._log = log
        log.touch()
        # Unpickling imports modules, some of which read the environment, so it has to come later.
        arguments = pickle.dumps(job.work), dict(job.environment), cores, log, theirs
        self._process = context.Process(target=_main, args=arguments)
        with theirs:
            self._process.start()
        self.pid = self._process.pid or 0

    async def receive(self, timeout: float | None) -> Need | Outcome:
        try:
            async with asyncio.timeout(timeout):
                # Its own children can keep the connection open after its death.
                await _readable(self.connection.fileno(), self._process.sentinel)
        except TimeoutError:
            return Outcome(failure=f"no answer in {timeout:g} s")
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        await self.end()
        code = self._process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        last_words = self._log.read_text(errors="replace").strip().splitlines()[-1:]
        return Outcome(failure=": ".join([f"its process died ({cause})", *last_words]))

    async def end(self) -> None:
        """Kill it and all that it started, and wait until it has let go of the GPU."""
        if not self.connection.closed:
            self._process.kill()
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.connection.close()
            await _readable(self._process.sentinel)
            self._process.join()


async def _readable(*files: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    for file in files:
        loop.add_reader(file, ready.set)
    try:
        await ready.wait()
    finally:
        for file in files:
            loop.remove_reader(file)


def _main(
    work: bytes, environment: Mapping[str, str], cores: Collection[int], log: Path, pool: Connection
) -> None:
    os.setpgid(0, 0)
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    # With the inherited method, each lock that a library makes would outlive a killed worker.
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update(environment)
    os.sched_setaffinity(0, cores)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(min(len(cores), torch.get_num_threads()))
    (watch := threading.Thread(target=_die_with_parent, daemon=True)).start()
    turns.pool = pool
    try:
        outcome = Outcome(pickle.loads(work)())
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(failure=" ".join(str(error).split()) or type(error).__name__)
    sys.stdout.flush()
    pool.send(outcome)
    watch.join()  # The parent reads its GPU memory, and then ends it.


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
