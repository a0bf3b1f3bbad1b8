"""The input shapes that a bundle is compiled for: naming them, listing them and summing them up."""

from __future__ import annotations

import argparse
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .models.feeds import positive_integer

MAX_SHAPES = 10_000
_MOST_DESCRIBED = 8

Shapes = Mapping[str, Sequence[int]]
"""The shape of each input in one run."""


def combinations(
    batches: Sequence[int],
    dims: Mapping[str, Sequence[int]],
    shapes: Mapping[str, Sequence[Sequence[int]]],
) -> list[dict[str, Any]]:
    """Arguments for `random_feeds`. Inputs' whole shapes go together in order; the rest cross."""
    counts = {len(each) for each in shapes.values()} - {1}
    if len(counts) > 1:
        raise ValueError("give each input one shape, or as many as the others have")
    rows = range(max(counts, default=1))
    total = math.prod(map(len, (batches, rows, *dims.values())))
    if not 0 < total <= MAX_SHAPES:
        raise ValueError(f"that makes {total} shapes, and a bundle takes 1 to {MAX_SHAPES}")
    return [
        {
            "batch": batch,
            "dims": dict(zip(dims, sizes, strict=True)),
            "shapes": {name: each[row % len(each)] for name, each in shapes.items()},
        }
        for batch, row, *sizes in itertools.product(batches, rows, *dims.values())
    ]


def summary(runs: Sequence[Shapes]) -> str:
    """For example `ids=(1-8)x(64,128) mask=(1-8)x(64,128)`."""
    described = []
    for name in dict.fromkeys(name for run in runs for name in run):
        shapes = sorted({tuple(run[name]) for run in runs if name in run})
        axes = [sorted(set(sizes)) for sizes in zip(*shapes, strict=False)]
        if len({*map(len, shapes)}) == 1 and math.prod(map(len, axes)) == len(shapes):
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The options of other commands, but each takes many values. `given` collects them."""
    parser.add_argument(
        "--batch",
        nargs="+",
        type=_sizes,
        default=[[1]],
        metavar="SIZES",
        help="sizes for an open leading axis, such as 1 2 4, 1-8 or 8-64:8 (default: 1)",
    )
    parser.add_argument(
        "--dim",
        action="append",
        type=lambda text: (_name(text), _sizes(text.rpartition("=")[2])),
        default=[],
        metavar="NAME=SIZES",
        help="the sizes of a named axis, such as 64,128 or 1-512; may be repeated",
    )
    parser.add_argument(
        "--shape",
        action="append",
        type=lambda text: (_name(text), [_shape(text.rpartition("=")[2])]),
        default=[],
        metavar="INPUT=1x3x224x224",
        help="a whole shape of an input; may be repeated, also for the same input",
    )


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `compile_model`."""
    batches = [size for sizes in args.batch for size in sizes]
    return {"batches": batches, "dims": _by_name(args.dim), "shapes": _by_name(args.shape)}


def _by_name(pairs: Iterable[tuple[str, list[Any]]]) -> dict[str, list[Any]]:
    merged: dict[str, list[Any]] = {}
    for name, values in pairs:
        merged.setdefault(name, []).extend(values)
    return merged


def _name(text: str) -> str:
    if not (name := text.rpartition("=")[0]):
        raise argparse.ArgumentTypeError(f"{text!r} has no name before an '='")
    return name


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(positive_integer, text.split("x")))


def _sizes(text: str) -> list[int]:
    sizes: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:-(\d+)(?::(\d+))?)?", part)):
            raise argparse.ArgumentTypeError(f"{part!r} is not like 4, 1-8 or 16-512:16")
        first, last, step = map(positive_integer, (match[1], match[2] or match[1], match[3] or "1"))
        if not 0 <= (last - first) // step < MAX_SHAPES:
            raise argparse.ArgumentTypeError(f"{part!r} must give 1 to {MAX_SHAPES} sizes")
        sizes += range(first, last + 1, step)
    return sizes
