"""The on-disk cache of compiled kernels and tuning results.

Entries are data, never code. Each is written atomically and carries a checksum, so processes can
share the folder, and a damaged or read-only one costs only time. Kernels are bounded in size.
Tuning results are not: they are tiny, and take minutes on a GPU to make again.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import stat
from pathlib import Path

from ...ops.files import replacing

KERNELS, TUNING = "kernels", "tuning"

_DEFAULT_MEGABYTES = 2000
_SLACK = 1 / 16
"""The part of the bound that trimming leaves free, and a process writes before it trims again."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger(__name__)
_room: dict[Path, float] = {}
"""What this process may still write to a folder of kernels before it looks at its size."""


def folder() -> Path:
    if chosen := os.environ.get("ORT_TRITON_CACHE"):
        return Path(chosen).expanduser()
    home = Path("/")
    with contextlib.suppress(RuntimeError):  # A container's user may have none.
        home = Path.home()
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "ort-triton")


def bound() -> int:
    """The most bytes of kernels to keep."""
    megabytes = os.environ.get("ORT_TRITON_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise ValueError(f"ORT_TRITON_CACHE_MB must be a whole number, and is {megabytes!r}")
    return int(megabytes) * 10**6


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(section: str, key: str) -> bytes | None:
    path = folder() / section / key
    if (data := _verified(path)) is not None and section == KERNELS:
        with contextlib.suppress(OSError):
            os.utime(path)  # Few file systems keep the time of the last access.
    return data


def write(section: str, key: str, data: bytes) -> None:
    path = folder() / section / key
    with replacing(path, sync=False) as draft:
        size = draft.write_bytes(_checksum(key, data) + data)
    if section == KERNELS:
        _room[path.parent] = _room.get(path.parent, 0) - size
        if _room[path.parent] < 0:
            _room[path.parent] = slack = bound() * _SLACK
            _trim(bound() - slack)


def usage(section: str) -> tuple[int, int]:
    """How many entries there are, and their size in bytes."""
    entries = _entries(section)
    return len(entries), sum(size for _, size, _ in entries)


def _trim(limit: float) -> None:
    """Remove the least recently used kernels. It takes no lock: a race costs only a compile."""
    kept = removed = 0
    for _, size, path in sorted(_entries(KERNELS), reverse=True):
        kept += size
        if kept > limit and _verified(path) is not None:  # The checksum proves that it is ours.
            with contextlib.suppress(OSError):
                path.unlink()
                removed += 1
    if removed:
        _log.info("removed %d kernels from the cache, to keep it under %d bytes", removed, bound())


def _entries(section: str) -> list[tuple[int, int, Path]]:
    """The last use, size and path of each file that is named like a key."""
    entries = []
    with contextlib.suppress(OSError):
        for path in (folder() / section).iterdir():
            with contextlib.suppress(OSError):  # Another process may remove it.
                facts = path.lstat()
                if stat.S_ISREG(facts.st_mode) and re.fullmatch("[0-9a-f]{64}", path.name):
                    entries.append((facts.st_mtime_ns, facts.st_size, path))
    return entries


def _verified(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if checksum == _checksum(path.name, data) else None


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
