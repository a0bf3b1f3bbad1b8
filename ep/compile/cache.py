"""The on-disk cache of kernels, plans, rewritten models and tuning results.

Entries are data, never code. Each is written atomically and carries a checksum, so processes can
share the folder, and a damaged or read-only one costs only time. A *blob* is an entry that others
open by its path: it holds nothing but its content, and its checksum is its name.

Each section is bounded by itself, so no model displaces a kernel. Tuning results are not: they are
tiny, and take minutes on a GPU to make again.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import mmap
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable
from pathlib import Path

from ...ops.files import SCRATCH_PREFIX, replacing, scratch_beside
from .digests import digest_of_file

KERNELS, MODELS, PLANS, TUNING = "kernels", "models", "plans", "tuning"

_MEGABYTES = {
    KERNELS: ("ORT_TRITON_CACHE_MB", 2000),
    PLANS: ("ORT_TRITON_CACHE_MB", 2000),
    MODELS: ("ORT_TRITON_CACHE_MODELS_MB", 8000),
}
_POLICIES = ("files", "all", "none")
_SLACK = 1 / 16
"""The part of the bound that trimming leaves free, and a process writes before it trims again."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OWNER_ONLY = 0o600
_ABANDONED_AFTER_SECONDS = 3600

_log = logging.getLogger(__name__)
_room: dict[Path, float] = {}
"""What this process may still write to a section's folder before it looks at its size."""


def folder() -> Path:
    if chosen := os.environ.get("ORT_TRITON_CACHE"):
        return Path(chosen).expanduser()
    home = Path("/")
    with contextlib.suppress(RuntimeError):  # A container's user may have none.
        home = Path.home()
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "ort-triton")


def bound(section: str) -> int:
    """The most bytes to keep."""
    variable, default = _MEGABYTES[section]
    megabytes = os.environ.get(variable) or str(default)
    if not megabytes.isdecimal():
        raise ValueError(f"{variable} must be a whole number, and is {megabytes!r}")
    return int(megabytes) * 10**6


def capacity(section: str) -> float:
    """The bytes that trimming leaves."""
    return bound(section) * (1 - _SLACK)


def model_policy() -> str:
    """Which models are written to the cache."""
    policy = os.environ.get("ORT_TRITON_CACHE_MODELS") or _POLICIES[0]
    if policy not in _POLICIES:
        raise ValueError(f"ORT_TRITON_CACHE_MODELS must be files, all or none, and is {policy!r}")
    return policy


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(section: str, key: str) -> bytes | None:
    path = folder() / section / key
    if (data := _verified(path)) is not None and section in _MEGABYTES:
        _touch(path)
    return data


def write(section: str, key: str, data: bytes) -> None:
    with replacing(folder() / section / key, sync=False) as draft:
        size = draft.write_bytes(_checksum(key, data) + data)
        if section == MODELS:
            draft.chmod(_OWNER_ONLY)
    _make_room(section, size)


def read_blob(section: str, name: str) -> mmap.mmap | None:
    """The map keeps the content, even if the blob is removed."""
    path = folder() / section / name
    if (content := _verified_blob(path)) is not None:
        _touch(path)
    return content


def write_blob(section: str, chunks: Iterable[bytes | memoryview]) -> str:
    """Returns its name. Only this user can read it."""
    with scratch_beside(folder() / section / "blob") as scratch:
        with (draft := scratch / "blob").open("w+b") as file:
            file.writelines(chunks)
            file.flush()
            name, size = digest_of_file(file), file.tell()
        draft.chmod(_OWNER_ONLY)
        draft.replace(scratch.with_name(name))
    _make_room(section, size)
    return name


def usage(section: str) -> tuple[int, int]:
    """How many entries there are, and their size in bytes."""
    entries = _entries(section)
    return len(entries), sum(size for _, size, _ in entries)


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)  # Few file systems keep the time of the last access.


def _make_room(section: str, written: int) -> None:
    if section in _MEGABYTES:
        place = folder() / section
        _room[place] = _room.get(place, 0) - written
        if _room[place] < 0:
            _room[place] = bound(section) * _SLACK
            _trim(section)
            _remove_abandoned_drafts(place)


def _trim(section: str) -> None:
    """Remove the least recently used entries. It takes no lock: a race costs only time."""
    kept, removed, limit = 0, 0, capacity(section)
    for _, size, path in sorted(_entries(section), reverse=True):
        kept += size
        if kept > limit and _is_ours(section, path):
            with contextlib.suppress(OSError):
                path.unlink()
                removed += 1
    if removed:
        message = "removed %d entries from the cache, to keep its %s under %d bytes"
        _log.info(message, removed, section, bound(section))


def _remove_abandoned_drafts(place: Path) -> None:
    """A process that is killed while it writes leaves one."""
    for scratch in place.glob(f"{SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - scratch.lstat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(scratch)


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


def _is_ours(section: str, path: Path) -> bool:
    """A checksum proves it."""
    is_blob = section == MODELS and _verified_blob(path) is not None
    return is_blob or _verified(path) is not None


def _verified(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if checksum == _checksum(path.name, data) else None


def _verified_blob(path: Path) -> mmap.mmap | None:
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:  # It may be empty.
        if digest_of_file(file) == path.name:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
