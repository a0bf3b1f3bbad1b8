"""A benchmark case: one model at one precision and batch size, with its inputs and answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from .accuracy import relative_error
from .export import exported
from .feeds import Feeds, random_feeds
from .precisions import forms_of_file
from .sessions import open_reference, run_reference
from .zoo import ZooModel


@dataclass(frozen=True)
class Case:
    model: ZooModel | Path
    precision: str
    original: Path
    stock: Path
    conversion: str | None
    feeds: Feeds
    output_shapes: Sequence[tuple[int, ...]]
    reference: Sequence[np.ndarray]
    """The fp32 outputs for `samples`."""
    samples: Sequence[int] | None = None
    """Which samples of the batch are checked. None is all of them."""

    def error_of(self, outputs: Sequence[np.ndarray]) -> float:
        if self.samples is not None:
            if not all(np.isfinite(output).all() for output in outputs):
                return np.inf
            outputs = [output[list(self.samples)] for output in outputs]
        return max(map(relative_error, outputs, self.reference))


def zoo_case(model: ZooModel, precision: str, batch: int, exporter: str) -> Case:
    """A static export. PyTorch gives the reference, since it can run just a few of the samples."""
    import torch

    from .weights import build

    path = exported(model, precision, batch, exporter)
    feeds = random_feeds(onnx.load(path))
    (images,) = feeds.values()
    samples = sorted({0, batch // 3, 2 * batch // 3, batch - 1})
    with torch.no_grad():
        outputs = build(model)(torch.from_numpy(images[samples]).float())
    reference = [each.numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]
    shapes = [(batch, *each.shape[1:]) for each in reference]
    return Case(model, precision, path, path, None, feeds, shapes, reference, samples)


def file_case(
    path: Path,
    precision: str,
    batch: int,
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
    folder: Path,
) -> Case:
    forms = forms_of_file(path, precision, folder)
    feeds = random_feeds(onnx.load(path, load_external_data=False), dims, batch, shapes)
    reference = run_reference(open_reference(forms.reference), feeds)
    if not all(isinstance(output, np.ndarray) for output in reference):
        raise ValueError("only a model whose outputs are all tensors can be bound and timed")
    output_shapes = [output.shape for output in reference]
    return Case(
        path, forms.precision, path, forms.stock, forms.conversion, feeds, output_shapes, reference
    )
