"""Compiles kernel variants through the cache, many at once where it can."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from ... import ops
from . import cache, workers
from .progress import progress
from .variants import Binary, Variant

_log = logging.getLogger(__name__)

_BUILT_IN = f"{ops.__name__}."
_MAX_WORKERS = 32
_FEWEST_FOR_WORKERS = 4
"""Starting a worker takes as long as compiling a kernel, so fewer than this compile on threads."""

binaries: dict[str, Binary] = {}
_compiling = threading.Lock()
"""Threads that miss together mostly want the same kernels, so they take turns."""


def cached(variant: Variant) -> Binary | None:
    return binary_of(variant.key)


def binary_of(key: str) -> Binary | None:
    if key not in binaries and (data := cache.read(cache.KERNELS, key)):
        with contextlib.suppress(TypeError, ValueError):  # Another release wrote it.
            binaries[key] = binary = Binary.from_bytes(data)
            _log.debug("found kernel %s (%.8s) in the cache", binary.name, key)
    return binaries.get(key)


def compiled(variant: Variant) -> Binary:
    if not (binary := cached(variant)):
        start = time.perf_counter()
        _store(variant.key, binary := variant.compile())
        seconds = time.perf_counter() - start
        _log.info("compiled kernel %s (%.8s) in %.2f s", binary.name, variant.key, seconds)
    return binary


def compile_ahead(variants: Iterable[Variant]) -> None:
    """Fill the cache in parallel. A variant that fails is left for `compiled` to report."""
    with _compiling, contextlib.ExitStack() as stack:
        missing = {variant.key: variant for variant in variants if not cached(variant)}
        total, start = len(missing), time.perf_counter()
        count = min(total, len(os.sched_getaffinity(0)), _MAX_WORKERS)
        if count < 2:
            return
        # A user's kernel may live where no worker can import it.
        ours = [v for v in missing.values() if v.kernel.fn.__module__.startswith(_BUILT_IN)]
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, cancel_futures=True)
        remote: Iterable[workers.Outcome] = ()
        if len(ours) >= _FEWEST_FOR_WORKERS:
            remote = stack.enter_context(workers.working(workers.outcome_of, ours, count))
            for variant in ours:
                del missing[variant.key]
        outcomes = itertools.chain(remote, threads.map(workers.outcome_of, missing.values()))
        done = 0
        for key, binary in progress(outcomes, "Compiling kernels", total):
            if binary:
                done += 1
                _store(key, binary)
                _log.debug("compiled kernel %s (%.8s)", binary.name, key)
        seconds = time.perf_counter() - start
        _log.info("compiled %d of %d kernels in %.2f s, %d at a time", done, total, seconds, count)


def _store(key: str, binary: Binary) -> None:
    binaries[key] = binary
    try:
        cache.write(cache.KERNELS, key, binary.to_bytes())
    except OSError as error:
        _log.info("cannot keep kernel %s in the cache: %s", binary.name, error)
