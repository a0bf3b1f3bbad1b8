"""Compiles built-in kernels in other processes, since half of Triton's time holds the GIL.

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
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from subprocess import DEVNULL, PIPE

from .triton_cache import empty_cache
from .variants import Binary, CompileError, Variant

Outcome = tuple[str, Binary | None]
"""A variant's key and, if it compiles, its binary."""


def outcome_of(variant: Variant) -> Outcome:
    try:
        return variant.key, variant.compile()
    except CompileError:
        return variant.key, None


@contextlib.contextmanager
def compiling(variants: Sequence[Variant], count: int) -> Iterator[Iterator[Outcome]]:
    """The outcomes as `count` workers finish them. They end early if one of those dies."""
    script = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
    command = [sys.executable, "-P", "-c", script, *map(str, sys.path)]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as job,
    ):
        pickle.dump((variants, count), job)
        job.seek(0)
        environment = os.environ | {"TMPDIR": scratch}
        with subprocess.Popen(
            command, stdin=job, stdout=PIPE, stderr=DEVNULL, env=environment, process_group=0
        ) as helper:
            try:
                yield _replies_of(helper)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(helper.pid, signal.SIGKILL)


def _replies_of(helper: subprocess.Popen[bytes]) -> Iterator[Outcome]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while helper.stdout:
            yield pickle.load(helper.stdout)


def serve() -> None:
    """The helper's life. Its workers are forked, so Triton is imported only once."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Triton prints to standard output.
    variants, count = pickle.load(sys.stdin.buffer)
    fork = multiprocessing.get_context("fork")
    with replies, ProcessPoolExecutor(count, fork, initializer=replies.close) as pool:
        try:
            for done in as_completed([pool.submit(_work, variant) for variant in variants]):
                if not done.exception():
                    pickle.dump(done.result(), replies)
                    replies.flush()
        except BrokenPipeError:  # Whoever asked has been killed.
            os.killpg(0, signal.SIGKILL)


def _work(variant: Variant) -> Outcome:
    # Triton's own cache has no bound, and would keep every stage of what ours is about to hold.
    with contextlib.nullcontext() if "TRITON_CACHE_DIR" in os.environ else empty_cache():
        return outcome_of(variant)
