"""The size options of `ort-triton compile`: those of other commands, but with many values each."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from typing import Any

from ..bundles.input_shapes import MAX_SHAPES
from .size_options import named, positive_integer, shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch",
        nargs="+",
        type=_sizes,
        default=[],
        metavar="SIZES",
        help="sizes for an open leading axis, such as 1 2 4, 1-8 or 8-64:8 (default: 1)",
    )
    parser.add_argument(
        "--dim",
        action="append",
        type=named(_sizes),
        default=[],
        metavar="NAME=SIZES",
        help="the sizes of a named axis, such as 64,128 or 1-512; may be repeated",
    )
    parser.add_argument(
        "--shape",
        action="append",
        type=named(lambda text: [shape(text)]),
        default=[],
        metavar="INPUT=1x3x224x224",
        help="a whole shape of an input; may be repeated, also for the same input",
    )


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `compile_model`."""
    batches = [size for sizes in args.batch for size in sizes] or None
    return {"batches": batches, "dims": _by_name(args.dim), "shapes": _by_name(args.shape)}


def _by_name(pairs: Iterable[tuple[str, list[Any]]]) -> dict[str, list[Any]]:
    merged: dict[str, list[Any]] = {}
    for name, values in pairs:
        merged.setdefault(name, []).extend(values)
    return merged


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
