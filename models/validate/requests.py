"""What `validate` or a benchmark is asked to run, and the files that stand for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from ..feeds import Feeds, random_feeds, stored_feeds
from ..zoo.catalog import ZooModel
from ..zoo.export import exported, must_convert
from ..zoo.text import text_feeds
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

    @property
    def module(self) -> ZooModel | None:
        """The model, if PyTorch can build it."""
        model = self.model
        if isinstance(model, Path) or model.published or model.quantization:
            return None
        return model

    @property
    def fixed_batch(self) -> int | None:
        """A field model is validated as it is timed, with static shapes: one request to a batch."""
        is_field = isinstance(self.model, ZooModel) and self.model.architecture.batch
        return self.batches[0] if is_field else None

    def feeds(self, files: ModelFiles, inputs: int | Path, usual: bool = True) -> Feeds:
        """From an .npz file, or made up for a batch size.

        Unless they are `usual`, a zoo model's other open axes get awkward sizes.
        """
        model, declared = self.model, onnx.load(files.original, load_external_data=False)
        if isinstance(inputs, Path):
            return stored_feeds(declared, inputs)
        if isinstance(model, Path):
            return random_feeds(declared, self.dims, inputs, self.shapes)
        architecture = model.architecture
        if architecture.text:
            length = model.length or (architecture.sample_shape[0] if usual else None)
            return text_feeds(architecture.text, inputs, length, model.tokenizer)
        if declared.graph.input[0].type.tensor_type.shape.dim[0].dim_value:  # A static export.
            return random_feeds(declared)
        dims = {}
        for axis, name in architecture.open_axes.items():
            size = architecture.sample_shape[axis - 1]
            dims[name] = self.dims.get(name, size if usual else size // axis | 1)
        return random_feeds(declared, dims, inputs, self.shapes)

    def files(self, folder: Path, batch: int | None = None) -> ModelFiles:
        """With a `batch`, a zoo model's shapes are static."""
        model, precision, exporter = self.model, self.precision, self.exporter
        if isinstance(model, Path):
            return files_for(model, precision, folder)
        if self.convert or must_convert(model, exporter):
            return files_for(exported(model, "fp32", batch, exporter), precision, folder)
        original = exported(model, precision, batch, exporter)
        return ModelFiles(precision, original, original, None)
