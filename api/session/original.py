"""A session's model, for when it must be opened again."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from ..graph_rewrites.files.loading import ModelSource


class ModelChanged(RuntimeError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has changed since the session began")


class Original:
    """The model as it was when the session began, without a copy of any file."""

    def __init__(self, source: ModelSource, data_files: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in data_files}
        if isinstance(source, str | os.PathLike):
            self._source: ModelSource = Path(source).absolute()
            self._file = self._source.open("rb")  # A temporary file may be deleted.
            self._stamp = _stamp(self._file.fileno())
            weakref.finalize(self, self._file.close)
        else:
            self._source = copy.deepcopy(source)

    def source(self) -> ModelSource:
        for path in (path for path, stamp in self._stamps.items() if _stamp(path) != stamp):
            raise ModelChanged(path)
        if not isinstance(self._source, Path) or _stamp(self._source) == self._stamp:
            return self._source
        if self._stamps or _stamp(self._file.fileno()) != self._stamp:
            raise ModelChanged(self._source)
        self._file.seek(0)
        return self._file.read()


def _stamp(file: Path | int) -> tuple[int, ...] | None:
    try:
        status = file.stat() if isinstance(file, Path) else os.fstat(file)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
