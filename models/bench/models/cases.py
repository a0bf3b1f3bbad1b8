"""A benchmark case: one model at one precision and batch size, with its inputs and answers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ....graph_rewrites import load_model
from ....graph_rewrites.graph.values import graphs_in
from ...feeds import MASK, Feeds
from ...sessions import open_reference, run_reference
from ...validate.accuracy import ROUNDOFF, embedding_cosine, relative_error
from ...validate.compared import load_with_types
from ...validate.precisions import ModelFiles
from ...validate.requests import Request
from ...validate.yardstick import Yardstick
from ...zoo.catalog import DYNAMIC, ZooModel


@dataclass(frozen=True)
class Case:
    module: ZooModel | None
    """The model, if PyTorch can build it."""
    files: ModelFiles
    op_types: frozenset[str]
    feeds: Feeds
    output_shapes: Sequence[tuple[int, ...]]
    reference: Sequence[np.ndarray]
    """The fp32 outputs for `samples`."""
    samples: Sequence[int] | None = None
    """Which samples of the batch are checked. None is all of them."""
    rounding_error: float | None = None
    """The error that flipped roundings may cause in a quantised model."""

    @property
    def batch(self) -> int:
        return next((len(array) for array in self.feeds.values() if array.ndim), 1)

    def error_of(self, outputs: Sequence[np.ndarray]) -> float:
        if self.samples is not None and not all(np.isfinite(output).all() for output in outputs):
            return np.inf
        return max(map(relative_error, map(self._checked, outputs), self.reference))

    def cosine_of(self, outputs: Sequence[np.ndarray]) -> float | None:
        if MASK not in self.feeds:
            return None
        result, mask = self._checked(outputs[0]), self._checked(self.feeds[MASK])
        return embedding_cosine(result, self.reference[0], mask)

    def _checked(self, array: np.ndarray) -> np.ndarray:
        return array if self.samples is None else array[list(self.samples)]


def decoys_of(feeds: Feeds) -> Feeds:
    """Valid inputs that give other answers. Beside floats, integers may be sizes or indices."""
    floats = {name for name, array in feeds.items() if array.dtype.kind == "f"}

    def decoy(name: str, array: np.ndarray) -> np.ndarray:
        if name in floats:
            return np.asarray(array / -2, array.dtype)
        return array if floats else np.flip(array).copy()

    return {name: decoy(name, array) for name, array in feeds.items()}


def prepare_case(request: Request, inputs: int | Path, folder: Path) -> Case:
    """`inputs` is an .npz file, or the batch size of made-up ones."""
    files = request.files(folder, inputs if isinstance(inputs, int) else None)
    feeds = request.feeds(files, inputs)
    if request.module:
        return _case_of_module(request.module, files, feeds)
    if files.is_quantized:
        return _quantized_case(request, files, feeds, folder)
    assert files.reference
    reference = _tensors(run_reference(open_reference(files.reference), feeds))
    return Case(None, files, _op_types(files), feeds, [x.shape for x in reference], reference)


def _quantized_case(request: Request, files: ModelFiles, feeds: Feeds, folder: Path) -> Case:
    """A few samples will do for the zoo's models, unless the whole batch decides the scales."""
    model, source, samples, checked = request.model, files, None, feeds
    batch = next((len(array) for array in feeds.values() if array.ndim), 1)
    if isinstance(model, ZooModel) and model.quantization != DYNAMIC and not request.fixed_batch:
        (folder := folder / "open batch").mkdir()
        source, samples = request.files(folder), _few_of(batch)
        checked = {name: array[samples] for name, array in feeds.items()}
    assert source.reference
    roundoff = ROUNDOFF["tf32" if files.precision == "fp32" else files.precision]
    yardstick = Yardstick(load_with_types(source.reference), roundoff, folder / "yardstick")
    reference = _tensors(list(yardstick.expected(checked).values()))
    spread = max(map(relative_error, yardstick.jittered(checked).values(), reference))
    shapes = [(batch, *each.shape[1:]) if samples else each.shape for each in reference]
    limit = yardstick.limit(spread if math.isfinite(spread) else 0.0)
    return Case(None, files, _op_types(files), feeds, shapes, reference, samples, limit)


def _tensors(outputs: list[Any]) -> list[np.ndarray]:
    if not all(isinstance(output, np.ndarray) for output in outputs):
        raise ValueError("only a model whose outputs are all tensors can be bound and timed")
    return outputs


def _few_of(batch: int) -> list[int]:
    return sorted({0, batch // 3, 2 * batch // 3, batch - 1})


def _case_of_module(model: ZooModel, files: ModelFiles, feeds: Feeds) -> Case:
    """PyTorch gives the reference, since it can run just a few of the samples."""
    import torch

    from ...zoo.weights import build

    batch = len(next(iter(feeds.values())))
    few = _few_of(batch)
    samples = None if model.architecture.batch else few  # The field's batch is not always axis 0.
    inputs = [torch.from_numpy(array[samples or slice(None)]) for array in feeds.values()]
    with torch.no_grad():
        outputs = build(model)(*(x.float() if x.is_floating_point() else x for x in inputs))
    reference = [each.numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]
    shapes = [(batch, *each.shape[1:]) if samples else each.shape for each in reference]
    return Case(model, files, _op_types(files), feeds, shapes, reference, samples)


def _op_types(files: ModelFiles) -> frozenset[str]:
    graphs = graphs_in(load_model(files.original))
    return frozenset(node.op_type for graph in graphs for node in graph)
