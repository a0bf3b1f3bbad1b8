"""The on-disk cache of compiled kernels and tuning results.

Entries are data, never code. Each is written atomically and carries a checksum, so processes can
share the folder, and a damaged or read-only one costs only time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ...ops.files import replacing

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("ORT_TRITON_CACHE"):
        return Path(chosen).expanduser()
    home = Path("/")
    with contextlib.suppress(RuntimeError):  # A container's user may have none.
        home = Path.home()
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "ort-triton")


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(section: str, key: str) -> bytes | None:
    try:
        entry = (folder() / section / key).read_bytes()
    except OSError:
        return None
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if checksum == _checksum(key, data) else None


def write(section: str, key: str, data: bytes) -> None:
    with replacing(folder() / section / key, sync=False) as draft:
        draft.write_bytes(_checksum(key, data) + data)


def usage(section: str) -> tuple[int, int]:
    """How many entries there are, and their size in bytes."""
    sizes = []
    with contextlib.suppress(OSError):
        for entry in (folder() / section).iterdir():
            with contextlib.suppress(OSError):  # Another process's draft comes and goes.
                sizes.append(entry.stat().st_size)
    return len(sizes), sum(sizes)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
