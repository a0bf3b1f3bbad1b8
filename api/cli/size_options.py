"""The command-line options that size a model's inputs, and the parsers that options share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_SIZES = 1_000_000


def add_shape_arguments(parser: argparse.ArgumentParser, usual_batches: str | None = None) -> None:
    """Add the options whose values `random_feeds` takes.

    `args.batch` becomes a list of sizes; `args.dim` and `args.shape` become dictionaries.
    A command that describes its `usual_batches` finds the list empty, and chooses them itself.
    """
    parser.add_argument(
        "--batch",
        nargs="+",
        type=positive_integer,
        default=[] if usual_batches else [1],
        metavar="SIZE",
        help=f"sizes for an open leading axis (default: {usual_batches or 1})",
    )
    parser.add_argument(
        "--dim",
        action=_Collect,
        type=_named(_size),
        default={},
        metavar="NAME=SIZE",
        help="the size of a named axis; may be repeated",
    )
    parser.add_argument(
        "--shape",
        action=_Collect,
        type=_named(_shape),
        default={},
        metavar="INPUT=1x3x224x224",
        help="the whole shape of an input; may be repeated",
    )


def add_range_arguments(parser: argparse.ArgumentParser) -> None:
    """`args.dim` holds the sizes of named axes, and `args.shape` those of each axis of an input."""
    add = partial(parser.add_argument, action=_Collect, default={})
    summary = "the sizes of a named axis, such as 128, 1-512 or 320-1248:32; may be repeated"
    add("--dim", type=_named(_sizes), metavar="NAME=SIZES", help=summary)
    add(
        "--shape",
        type=_named(lambda text: [_sizes(axis) for axis in text.split("x")]),
        metavar="INPUT=1-6x3x48x320-1200",
        help="the sizes of each axis of an input; may be repeated",
    )


def add_repeatable(
    parser: argparse.ArgumentParser, flag: str, metavar: str, summary: str, **keywords: Any
) -> None:
    text = f"{summary}; may be repeated"
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=text, **keywords)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _size(text: str) -> int:
    """It may be 0, as a decoder's cache is before the prompt."""
    return 0 if text == "0" else positive_integer(text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(positive_integer, text.split("x")))


def _named(parse: Callable[[str], T]) -> Callable[[str], tuple[str, T]]:
    """A parser of NAME=VALUE. The name may hold an '=' itself."""

    def parse_pair(text: str) -> tuple[str, T]:
        name, _, value = text.rpartition("=")
        if not name:
            raise argparse.ArgumentTypeError(f"{text!r} has no name before an '='")
        return name, parse(value)

    return parse_pair


class _Collect(argparse.Action):
    """Gathers the (name, value) pairs of a repeated option into a dictionary."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest) | dict([values]))


def add_bundle_arguments(parser: argparse.ArgumentParser) -> None:
    """The same options for `ort-triton compile`, where each has many values."""
    parser.add_argument(
        "--batch",
        nargs="+",
        type=_sizes,
        default=[],
        metavar="SIZES",
        help="sizes for an open leading axis, such as 1 2 4, 1-8 or 8-64:8 (default: 1)",
    )
    summary = "the sizes of a named axis, such as 64,128 or 1-512"
    add_repeatable(parser, "--dim", "NAME=SIZES", summary, type=_named(_sizes))
    parser.add_argument(
        "--shape",
        action="append",
        type=_named(lambda text: [_shape(text)]),
        default=[],
        metavar="INPUT=1x3x224x224",
        help="a whole shape of an input; may be repeated, also for the same input",
    )


def bundle_sizes(args: argparse.Namespace) -> dict[str, Any]:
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
        if not 0 <= (last - first) // step < _MOST_SIZES:
            raise argparse.ArgumentTypeError(f"{part!r} must give 1 to {_MOST_SIZES} sizes")
        sizes += range(first, last + 1, step)
    return sizes
