"""Compiles many kernel variants at once, through the cache.

Half of Triton's compile time holds the GIL, so built-in kernels go to worker processes. They are
plain subprocesses: `multiprocessing` would run the user's main script again in each one.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from subprocess import DEVNULL, PIPE

from ... import ops
from . import cache
from .progress import progress
from .variants import Binary, CompileError, Variant

_SECTION = "kernels"
_MAX_WORKERS = 32
_FEWEST_FOR_WORKERS = 4
"""Starting a worker takes as long as compiling a kernel, so fewer than this compile on threads."""

_binaries: dict[str, Binary] = {}
_compiling = threading.Lock()
"""Threads that miss together mostly want the same kernels, so they take turns."""


def cached(variant: Variant) -> Binary | None:
    if variant.key not in _binaries and (data := cache.read(_SECTION, variant.key)):
        with contextlib.suppress(TypeError, ValueError):  # Another release wrote it.
            _binaries[variant.key] = Binary.from_bytes(data)
    return _binaries.get(variant.key)


def compiled(variant: Variant) -> Binary:
    return cached(variant) or _stored(variant, variant.compile())


def compile_ahead(variants: Iterable[Variant]) -> None:
    """Fill the cache in parallel. A variant that fails is left for `compiled` to report."""
    with _compiling:
        missing = list({v.key: v for v in variants if not cached(v)}.values())
        count = min(len(missing), len(os.sched_getaffinity(0)), _MAX_WORKERS)
        if count < 2:
            return
        # A user's kernel may live where no worker can import it.
        remote = {v.key for v in missing if v.kernel.fn.__module__.startswith(f"{ops.__name__}.")}
        if len(remote) < _FEWEST_FOR_WORKERS:
            remote = set()
        # The workers stop first, which frees any thread that waits for one after Ctrl-C.
        with ThreadPoolExecutor(count) as threads, _workers(min(count, len(remote))) as idle:

            def compile_one(variant: Variant) -> None:
                with contextlib.suppress(CompileError):
                    is_remote = variant.key in remote
                    _stored(variant, _compile_on(idle, variant) if is_remote else variant.compile())

            done = threads.map(compile_one, missing)
            with contextlib.closing(done):  # type: ignore[type-var]
                for _ in progress(done, "Compiling kernels", len(missing)):
                    pass


def _stored(variant: Variant, binary: Binary) -> Binary:
    _binaries[variant.key] = binary
    with contextlib.suppress(OSError):
        cache.write(_SECTION, variant.key, binary.to_bytes())
    return binary


def _compile_on(idle: queue.SimpleQueue[subprocess.Popen[bytes]], variant: Variant) -> Binary:
    worker = idle.get()
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(pickle.dumps(variant))
        worker.stdin.flush()
        if binary := pickle.load(worker.stdout):
            return binary
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        worker.kill()  # Its next reply could be this variant's.
    finally:
        idle.put(worker)
    raise CompileError


@contextlib.contextmanager
def _workers(count: int) -> Iterator[queue.SimpleQueue[subprocess.Popen[bytes]]]:
    script = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
    command = [sys.executable, "-P", "-c", script, *map(str, sys.path)]
    idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            worker = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            stack.enter_context(contextlib.suppress(BrokenPipeError))
            stack.enter_context(worker)
            stack.callback(worker.kill)
            idle.put(worker)
        yield idle


def serve() -> None:
    """A worker's life: answer each variant with its binary, or None, until the pipe closes."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Triton prints to standard output.
    while True:
        variant = pickle.load(sys.stdin.buffer)
        try:
            binary = variant.compile()
        except CompileError:
            binary = None
        pickle.dump(binary, replies)
        replies.flush()
