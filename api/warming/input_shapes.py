"""The input shapes of a warm-up or a bundle: listing them and summing them up."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

_MOST_DESCRIBED = 8

Shapes = Mapping[str, Sequence[int]]
"""The shape of each input in one run."""

Point = tuple[int, ...]
"""One of the sizes of each of `Axes`."""


@dataclass(frozen=True)
class Axes:
    """What varies: the row of the inputs' whole shapes, the batch, and then each named size."""

    ROW: ClassVar[int] = 0

    sizes: Sequence[Sequence[int]]
    names: Sequence[str]
    shapes: Mapping[str, Sequence[Sequence[int]]]

    @classmethod
    def of(
        cls,
        batches: Sequence[int] | None,
        dims: Mapping[str, Sequence[int]] | None,
        shapes: Mapping[str, Sequence[Sequence[int]]] | None,
        feeds: Sequence[object],
    ) -> Axes | None:
        """None if there are only feeds."""
        if isinstance(feeds, Mapping):
            raise ValueError("feeds must be a list, with a dictionary of inputs for each run")
        if feeds and batches is None and not dims and not shapes:
            return None
        batches = [1] if batches is None else _sizes("batches", batches)
        dims = {name: _sizes(f"dims[{name!r}]", sizes) for name, sizes in (dims or {}).items()}
        shapes = {
            name: [_sizes(f"each of shapes[{name!r}]", shape) for shape in each]
            for name, each in (shapes or {}).items()
        }
        counts = {len(each) for each in shapes.values()} - {1}
        if len(counts) > 1:
            raise ValueError("give each input one shape, or as many as the others have")
        sizes = [
            sorted({*each}) for each in (range(max(counts, default=1)), batches, *dims.values())
        ]
        if not all(sizes):
            raise ValueError("that makes 0 shapes: each list needs at least one size")
        return cls(sizes, [*dims], shapes)

    def sizing(self, point: Point) -> dict[str, Any]:
        """Arguments for `random_feeds`."""
        row, batch, *sizes = point
        return {
            "batch": batch,
            "dims": dict(zip(self.names, sizes, strict=True)),
            "shapes": {name: each[row % len(each)] for name, each in self.shapes.items()},
        }


def _sizes(what: str, given: Any) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Iterable) else None
    if sizes is None or not all(isinstance(n, Integral) and int(n) >= 0 for n in sizes):
        raise ValueError(f"{what} must be a list of sizes, not {given!r}")
    return tuple(map(int, sizes))


def summary(runs: Sequence[Shapes], crossed: bool = False) -> str:
    """For example `ids=(1-8)x(64,128) mask=(1-8)x(64,128)`.

    If `crossed`, the runs stand for every combination of their sizes.
    """
    described = []
    for name in dict.fromkeys(name for run in runs for name in run):
        shapes = sorted({tuple(run[name]) for run in runs if name in run})
        axes = [sorted(set(sizes)) for sizes in zip(*shapes, strict=False)]
        if len({*map(len, shapes)}) == 1 and (crossed or math.prod(map(len, axes)) == len(shapes)):
            text = "x".join(map(_ranges, axes)) or "scalar"
        else:
            text = _listed(["x".join(map(str, shape)) for shape in shapes])
        described.append(f"{name}={text}")
    return " ".join(described)


def _ranges(sizes: Sequence[int]) -> str:
    by_run = itertools.groupby(enumerate(sizes), lambda pair: pair[1] - pair[0])
    runs = [[size for _, size in run] for _, run in by_run]
    text = _listed([f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs])
    return f"({text})" if sizes[1:] else text


def _listed(items: Sequence[str]) -> str:
    if len(items) > _MOST_DESCRIBED:
        items = [*items[: _MOST_DESCRIBED - 1], "...", items[-1]]
    return ",".join(items)
