"""Atomic writes: no reader, and no interruption, ever meets half of a file or of a folder.

This has nothing to do with ops. It lies here since every other package may import this one.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SCRATCH_PREFIX = ".partial-"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """A path to write to, which takes the place and the mode of `path` if the block succeeds.

    Without `sync`, a power cut may still leave the file torn.
    """
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    with scratch_beside(path) as scratch:
        yield (draft := scratch / path.name)
        if sync:
            _sync(draft)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `path` and all in it if the block succeeds."""
    with scratch_beside(path) as scratch:
        (draft := scratch / "new").mkdir()
        yield draft
        for file in draft.iterdir():
            _sync(file)
        if not path.exists():
            draft.rename(path)
        elif not _exchange(draft, path):
            old = path.rename(scratch / "old")
            try:
                draft.rename(path)
            except BaseException:
                old.rename(path)
                raise


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A folder for drafts, on the same file system, that only this user can enter."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=SCRATCH_PREFIX) as scratch:
        yield Path(scratch)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, which some file systems cannot do."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    places = _AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other)
    return rename is not None and rename(*places, _RENAME_EXCHANGE) == 0
