"""Triton's own disk cache lies behind ours. It trusts what it finds, and must be writable."""

from __future__ import annotations

import contextlib
import struct
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import triton

_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_redirecting = threading.RLock()
"""The cache's place is one setting for the whole process."""


def compile_kernel(*arguments: Any) -> Any:
    """`triton.compile`, repeated with an empty cache if the usual one is damaged or read-only."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if _is_whole(compiled := triton.compile(*arguments)):
            return compiled
    with empty_cache():
        return triton.compile(*arguments)


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """Gives Triton a cache that lasts as long as the block."""
    with (
        _redirecting,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        triton.knobs.cache.scope(),
        triton.knobs.compilation.scope(),
    ):
        triton.knobs.compilation.store_binary_only = False  # The PTX may need repairs.
        triton.knobs.cache.dir = folder
        yield


def _is_whole(compiled: Any) -> bool:
    """A cubin ends with its two tables of headers, and PTX with a closing brace."""
    cubin = compiled.kernel
    if len(cubin) < _ELF_HEADER.size or not compiled.asm.get("ptx", "").rstrip().endswith("}"):
        return False
    programs, sections, *sizes = _ELF_HEADER.unpack_from(cubin)
    return len(cubin) >= max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
