"""What `validate` or a benchmark is asked to run, and the files that stand for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..zoo.catalog import ZooModel
from ..zoo.export import exported, must_convert
from .precisions import ModelFiles, files_for


@dataclass(frozen=True)
class Request:
    model: ZooModel | Path
    precision: str = "fp32"
    batches: Sequence[int] = (1,)
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    inputs: Sequence[Path] = ()
    """.npz files, each a set of inputs to use in place of made-up ones."""
    exporter: str = "dynamo"
    convert: bool = False
    """Reach a zoo model's fp16 by converting its fp32 export, as is done for a user's file."""
    rewritten: Path | None = None
    """A file to check, in place of a fresh rewrite."""

    def files(self, folder: Path, batch: int | None = None) -> ModelFiles:
        """With a `batch`, a zoo model's shapes are static."""
        model, precision, exporter = self.model, self.precision, self.exporter
        if isinstance(model, Path):
            return files_for(model, precision, folder)
        if self.convert or must_convert(model, exporter):
            return files_for(exported(model, "fp32", batch, exporter), precision, folder)
        original = exported(model, precision, batch, exporter)
        return ModelFiles(precision, original, original, None)
