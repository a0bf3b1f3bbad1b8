"""A bundle's folder: its manifest, and writing it so that nobody ever meets half of one."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..graph_rewrites.files.loading import DATA_FILES
from ..graph_rewrites.files.saving import save_model
from ..ops.files import replacing_folder

MANIFEST = "manifest.json"

_FORMAT = "ort-triton bundle"


def save_again(model: ir.Model, path: Path) -> None:
    """Save it where it was loaded from, and remove the data files that it no longer reads."""
    saved = save_model(model, path)
    kept = {entry.value for tensor in saved.graph.initializer for entry in tensor.external_data}
    for file in (file for file in model.meta[DATA_FILES] if file.name not in kept):
        file.unlink()


def write_manifest(folder: Path, facts: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest holds `facts`, and the SHA-256 of each file that the folder has by now."""
    files = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            files[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    manifest = {"format": _FORMAT, **facts, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    return manifest


@contextmanager
def replacing_bundle(folder: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` if the block succeeds."""
    _check_replaceable(folder)
    with replacing_folder(folder.resolve()) as draft:
        yield draft
        _check_replaceable(folder)  # Compiling may have taken minutes.


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"cannot write a bundle to {folder}: it is not a folder")
    if others := sorted({path.name for path in folder.iterdir()} - _files_of_bundle(folder)):
        raise FileExistsError(
            f"cannot write a bundle to {folder}: it would replace the whole folder, and "
            f"{others[0]!r} there is not part of a bundle"
        )


def _files_of_bundle(folder: Path) -> set[str]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return {MANIFEST, *manifest["files"]} if manifest["format"] == _FORMAT else set()
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return set()
