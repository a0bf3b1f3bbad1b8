"""The input shapes of a warm-up or a bundle: listing them and summing them up."""

from __future__ import annotations

import itertools
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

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
        if not isinstance(feeds, Sequence) or not all(isinstance(x, Mapping) for x in feeds):
            raise ValueError("feeds must be a list, with a dictionary of inputs for each run")
        dims = _lists_by_name("dims", dims, '{"length": [64, 128]}')
        shapes = _lists_by_name("shapes", shapes, '{"input": [(1, 64), (8, 128)]}')
        if feeds and batches is None and not dims and not shapes:
            return None
        batches = [1] if batches is None else _sizes("batches", batches)
        dims = {name: _sizes(f"dims[{name!r}]", sizes) for name, sizes in dims.items()}
        shapes = {
            name: [_sizes(f"each of shapes[{name!r}]", shape) for shape in each]
            for name, each in shapes.items()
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

    @property
    def count(self) -> int:
        return math.prod(map(len, self.sizes))

    def __str__(self) -> str:
        """For example `batch=(1-8) height=(32-2048:32)`."""
        rows, *sizes = self.sizes
        named = zip(("batch", *self.names), sizes, strict=True)
        whole = summary([self._shapes_in(row) for row in rows])
        return " ".join([*(f"{name}={_ranges(each)}" for name, each in named), whole]).rstrip()

    def sizing(self, point: Point) -> dict[str, Any]:
        """Arguments for `random_feeds`."""
        row, batch, *sizes = point
        return {
            "batch": batch,
            "dims": dict(zip(self.names, sizes, strict=True)),
            "shapes": self._shapes_in(row),
        }

    def _shapes_in(self, row: int) -> Shapes:
        return {name: each[row % len(each)] for name, each in self.shapes.items()}


def _lists_by_name(what: str, given: Any, example: str) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ValueError(
            f"{what} must map names to lists, as in {example}, not {reprlib.repr(given)}"
        )
    for name, each in given.items():
        if not np.iterable(each):
            raise ValueError(f"{what}[{name!r}] must be a list, as in {example}, not {each!r}")
    return given


def _sizes(what: str, given: Any) -> tuple[int, ...]:
    sizes = tuple(given) if np.iterable(given) else None
    if sizes is None or not all(isinstance(n, Integral) and int(n) >= 0 for n in sizes):
        raise ValueError(f"{what} must be a list of sizes, not {given!r}")
    return tuple(map(int, sizes))


def summary(runs: Sequence[Shapes]) -> str:
    """For example `ids=(1-8)x(64,128) mask=(1-8)x(64,128)`."""
    described: dict[str, str] = {}
    for name in dict.fromkeys(name for run in runs for name in run):
        shapes = sorted({tuple(run[name]) for run in runs if name in run})
        axes = [sorted(set(sizes)) for sizes in zip(*shapes, strict=False)]
        if len({*map(len, shapes)}) == 1 and math.prod(map(len, axes)) == len(shapes):
            text = "x".join(map(_ranges, axes)) or "scalar"
        else:
            text = _listed(["x".join(map(str, shape)) for shape in shapes])
        described[name] = text
    parts = []
    for text, group in itertools.groupby(described, described.__getitem__):
        names = list(group)
        if len(names) > _MOST_DESCRIBED:  # Such as a decoder's caches.
            names = [f"{names[0]},...,{names[-1]}"]
        parts += [f"{name}={text}" for name in names]
    return " ".join(parts)


def _ranges(sizes: Sequence[int]) -> str:
    """As the command line takes them."""
    parts, first = [], 0
    while first < len(sizes):
        last, step = first, sizes[min(first + 1, len(sizes) - 1)] - sizes[first]
        while last + 1 < len(sizes) and sizes[last + 1] - sizes[last] == step:
            last += 1
        if step == 1 or last - first > 2:
            parts.append(f"{sizes[first]}-{sizes[last]}" + f":{step}" * (step > 1))
        else:
            parts.append(str(sizes[last := first]))
        first = last + 1
    return f"({_listed(parts)})" if sizes[1:] else parts[0]


def _listed(items: Sequence[str]) -> str:
    if len(items) > _MOST_DESCRIBED:
        items = [*items[: _MOST_DESCRIBED - 1], "...", items[-1]]
    return ",".join(items)
