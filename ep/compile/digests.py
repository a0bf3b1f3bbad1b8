"""Digests of large contents. Pieces are hashed on several cores, and then their hashes are."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

_PIECE_BYTES = 2**21
_MAX_THREADS = 16


def digest_of(content: bytes) -> str:
    view = memoryview(content)
    return _digest(len(view), lambda start: view[start : start + _PIECE_BYTES])


def digest_of_file(file: BinaryIO) -> str:
    """That of its content. It is not mapped: a map kills the process if the file then shrinks."""
    size = os.fstat(file.fileno()).st_size
    return _digest(size, lambda start: os.pread(file.fileno(), _PIECE_BYTES, start))


@functools.cache
def digest_of_package(file: str) -> str:
    """That of the source and the libraries in the folder that has this file."""
    paths = sorted(x for x in Path(file).parent.rglob("*") if x.suffix in (".py", ".so"))
    return hashlib.sha256(
        b"".join(hashlib.sha256(x.read_bytes()).digest() for x in paths)
    ).hexdigest()


def _digest(size: int, piece_at: Callable[[int], bytes | memoryview]) -> str:
    def hashed(start: int) -> bytes:
        return hashlib.sha256(piece_at(start)).digest()

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as threads:
        hashes = threads.map(hashed, range(0, size, _PIECE_BYTES))
        return hashlib.sha256(b"".join(hashes)).hexdigest()
