"""Plans and compiles built-in ops in other processes, since half of Triton's time holds the GIL.

The standard pool does it, in a helper process. Here it would fork a process that has threads and
CUDA, or else run the user's main script again, and a daemonic process may not start one at all.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from subprocess import DEVNULL, PIPE
from typing import Any, TypeVar

from .triton_cache import empty_cache
from .variants import Binary, CompileError, Variant

Item = TypeVar("Item")
T = TypeVar("T")
Outcome = tuple[str, Binary | None]
"""A variant's key and, if it compiles, its binary."""

_POLITENESS = 10
_stoppers: set[Callable[[], object]] = set()


def outcome_of(variant: Variant) -> Outcome:
    try:
        return variant.key, variant.compile()
    except CompileError:
        return variant.key, None


@contextlib.contextmanager
def working(
    work: Callable[[Item], T], items: Sequence[Item], count: int, politely: bool = False
) -> Iterator[Iterator[T]]:
    """The results as up to `count` workers finish them. They end early if one of those dies."""
    if not items:
        yield iter(())
        return
    script = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
    script = f"import os; os.nice({_POLITENESS * politely}); {script}"
    command = [sys.executable, "-P", "-c", script, *map(str, sys.path)]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as job,
    ):
        pickle.dump((work, items, min(count, len(items))), job)
        job.seek(0)
        environment = os.environ | {"TMPDIR": scratch}
        with subprocess.Popen(
            command, stdin=job, stdout=PIPE, stderr=DEVNULL, env=environment, process_group=0
        ) as helper:
            # The program may end while a thread in the background is here.
            stop = weakref.finalize(helper, _stop, helper.pid, os.getpid())
            _stoppers.add(stop)
            try:
                yield _replies_of(helper)
            finally:
                stop()
                _stoppers.discard(stop)


def stop_all() -> None:
    """Whoever waits for their results gets no more."""
    for stop in [*_stoppers]:
        stop()


def _stop(group: int, owner: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        if os.getpid() == owner:
            os.killpg(group, signal.SIGKILL)


def _replies_of(helper: subprocess.Popen[bytes]) -> Iterator[Any]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while helper.stdout:
            yield pickle.load(helper.stdout)


def serve() -> None:
    """The helper's life. Its workers are forked, so Triton is imported only once."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Triton prints to standard output.
    work, items, count = pickle.load(sys.stdin.buffer)
    fork = multiprocessing.get_context("fork")
    with replies, ProcessPoolExecutor(count, fork, initializer=replies.close) as pool:
        try:
            for done in as_completed([pool.submit(_do, work, item) for item in items]):
                if not done.exception():
                    pickle.dump(done.result(), replies)
                    replies.flush()
        except BrokenPipeError:  # Whoever asked has been killed.
            os.killpg(0, signal.SIGKILL)


def _do(work: Callable[[Item], T], item: Item) -> T:
    # Triton's own cache has no bound, and would keep every stage of what ours is about to hold.
    with contextlib.nullcontext() if "TRITON_CACHE_DIR" in os.environ else empty_cache():
        return work(item)
