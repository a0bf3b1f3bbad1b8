"""The command-line options that size a model's inputs."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def add_shape_arguments(parser: argparse.ArgumentParser, batches: Sequence[int] = (1,)) -> None:
    """Add the options whose values `random_feeds` takes.

    `args.batch` becomes a list of sizes; `args.dim` and `args.shape` become dictionaries.
    """
    parser.add_argument(
        "--batch",
        nargs="+",
        type=positive_integer,
        default=list(batches),
        metavar="SIZE",
        help="sizes for an open leading axis (default: %(default)s)",
    )
    add_dim_argument(parser)
    parser.add_argument(
        "--shape",
        action=_Collect,
        type=named(shape),
        default={},
        metavar="INPUT=1x3x224x224",
        help="the whole shape of an input; may be repeated",
    )


def add_dim_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dim",
        action=_Collect,
        type=named(positive_integer),
        default={},
        metavar="NAME=SIZE",
        help="the size of a named axis; may be repeated",
    )


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(positive_integer, text.split("x")))


def named(parse: Callable[[str], T]) -> Callable[[str], tuple[str, T]]:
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
