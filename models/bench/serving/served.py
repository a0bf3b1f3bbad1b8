"""A model as it is served: its file, and the shapes that its requests may have."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...feeds import Feeds, random_feeds, required_inputs

Opener = Callable[..., Any]
"""Makes a session from a path, as `ort_triton.InferenceSession` does."""

Sizes = Sequence[int]
Shapes = Mapping[str, Sequence[int]]
"""The shape of each input in one request."""

_BATCHES, _LENGTHS, _USUAL_LENGTH = range(1, 65), range(1, 513), 128
_BATCH, _LENGTH = "batches", "lengths"
_BAND_ROWS = 16


@dataclass(frozen=True)
class Served:
    path: Path
    declared: onnx.ModelProto
    """Only its inputs."""
    axes: Mapping[str, Sequence[int | str]]
    """For each axis of each input, its size or a key of `sizes`."""
    sizes: Mapping[str, Sizes]

    @property
    def usual(self) -> Shapes:
        """Of every session's first request. A range that was given is at its middle."""
        middles = {name: sizes[len(sizes) // 2] for name, sizes in self.sizes.items()}
        return self._shapes(middles | {_BATCH: 1, _LENGTH: _USUAL_LENGTH})

    @property
    def count(self) -> int:
        return math.prod(map(len, self.sizes.values()))

    def others(self, most: int) -> list[Shapes]:
        """Distinct shapes besides the usual one, in a seeded order."""
        drawn = random.Random(0).sample(range(self.count), min(most + 1, self.count))
        usual = self.usual
        return [shapes for shapes in map(self._numbered, drawn) if shapes != usual][:most]

    def feeds(self, shapes: Shapes) -> Feeds:
        """Pictures are bands of noise. In plain noise a trained detector finds nothing, and an
        answer of zeros and rounding errors cannot be checked.
        """
        feeds = random_feeds(self.declared, shapes=shapes)
        for array in feeds.values():
            if array.ndim == 4 and array.dtype.kind == "f":
                array[:, :, np.arange(array.shape[2]) // _BAND_ROWS % 2 == 1] = 0
        return feeds

    def describe_sizes(self) -> str:
        varying = {name: sizes for name, sizes in self.sizes.items() if len(sizes) > 1}
        return ", ".join(f"{name} {sizes[0]} to {sizes[-1]}" for name, sizes in varying.items())

    def _numbered(self, number: int) -> Shapes:
        chosen = {}
        for name, sizes in self.sizes.items():
            number, index = divmod(number, len(sizes))
            chosen[name] = sizes[index]
        return self._shapes(chosen)

    def _shapes(self, chosen: Mapping[str, int]) -> Shapes:
        return {
            name: tuple(axis if isinstance(axis, int) else chosen[axis] for axis in axes)
            for name, axes in self.axes.items()
        }


def with_sizes(
    path: Path, dims: Mapping[str, Sizes], shapes: Mapping[str, Sequence[Sizes]]
) -> Served:
    """`dims` gives sizes to axes by name, and `shapes` to each axis of an input.

    The named axes that remain, but for leading ones, change together as one length. The batch
    changes only if nothing else does.
    """
    inputs = required_inputs(model := onnx.load(path, load_external_data=False))
    given: dict[str, Sizes] = dict(dims)
    declared: dict[str, Sequence[int | str | None]] = {x.name: x.shape or () for x in inputs}
    for each in inputs:
        if ranges := shapes.get(each.name):
            axes = [None] * len(ranges) if each.shape is None else each.shape
            if len(axes) != len(ranges) or any(
                isinstance(axis, int) and list(sizes) != [axis]
                for axis, sizes in zip(axes, ranges, strict=True)
            ):
                raise ValueError(
                    f"input {each.name!r} has shape {axes}, which --shape does not fit"
                )
            named = [f"{each.name}[{i}]" if axis is None else axis for i, axis in enumerate(axes)]
            given |= {n: s for n, s in zip(named, ranges, strict=True) if isinstance(n, str)}
            declared[each.name] = named

    def key_of(name: str, index: int, axis: int | str | None) -> int | str:
        if isinstance(axis, int) or (axis and axis in given):
            return axis
        if axis is None and index:
            raise ValueError(f"axis {index} of input {name!r} has no size: give --shape {name}=...")
        is_leading = index == 0 or any(axes and axes[0] == axis for axes in declared.values())
        return _BATCH if is_leading else _LENGTH

    keyed = {x: [key_of(x, *axis) for axis in enumerate(axes)] for x, axes in declared.items()}
    keys = dict.fromkeys(axis for axes in keyed.values() for axis in axes if isinstance(axis, str))
    sizes: dict[str, Sizes] = {key: sorted({*given[key]}) for key in keys if key in given}
    if _LENGTH in keys:
        sizes[_LENGTH] = _LENGTHS
    if _BATCH in keys:
        sizes[_BATCH] = [1] if any(len(each) > 1 for each in sizes.values()) else _BATCHES
    graph = onnx.GraphProto(input=[value for value in model.graph.input if value.name in keyed])
    return Served(path, onnx.ModelProto(graph=graph), keyed, sizes)
