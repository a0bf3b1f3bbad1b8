"""What the rewriter needs to know of a built-in op. Each family of kernels declares its own."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

MAX_PIECES = 8
"""Of a Concat that a product reads in place. Each step of its loop chooses among them."""


class Use(NamedTuple):
    """One node of an op, as far as it is known before a run."""

    attributes: Mapping[str, Any]
    shapes: Sequence[Sequence[object] | None]
    """The inputs', as stored, if their ranks are known. A size is an int if it is static."""
    dtype: np.dtype
    """The first input's."""


class Pieces(NamedTuple):
    """Those of a Concat along the axis that a product sums over."""

    widths: Sequence[int]
    unstored: int
    """How many would need a launch of their own, where the Concat's one launch computes all."""

    def are_whole(self, use: Use, unit: int) -> bool:
        """Whether each has rows of whole units, of so many bytes."""
        return all(width and width * use.dtype.itemsize % unit == 0 for width in self.widths)


def never(use: Use, *_: object) -> bool:
    return False


def always(use: Use) -> bool:
    return True


def _as_stored(index: int, shape: Sequence[int], attributes: Mapping[str, Any]) -> None:
    return None


@dataclass(frozen=True)
class Traits:
    """The defaults are those of an elementwise op. Any layout is right; these are the fast ones."""

    name: str
    layout: Literal["as its inputs", "row-major", "channels-last"] = "as its inputs"
    """How it would rather write its result. With "channels-last" it asks that of its inputs too."""
    own_axes: Container[int] = ()
    """The inputs whose axes are not the result's, such as weights."""
    innermost: Callable[[int, Sequence[int], Mapping[str, Any]], int | None] = _as_stored
    """For such an input, a constant of this shape: the axis to store last, or None to leave it."""
    row_major: Container[int] = ()
    """Those of them that it would rather have computed in row-major order."""
    operands: int = 1
    """How many of its first inputs may have a prologue."""
    takes_prologue: Callable[[Use], bool] = never
    """Whether its kernel runs elementwise steps on its first input. All read through views."""
    takes_maps: bool = False
    """It does so behind any index map, too."""
    takes_epilogue: bool = True
    takes_any_view: bool = False
    """Views and repeats cost it nothing, even where strides cannot express them."""
    takes_shortcut: Callable[[Use], bool] = never
    """Whether its kernel can add up two such nodes."""
    takes_gate: Callable[[Use], bool] = never
    """Whether its epilogue can make each output from two of the result's channels."""
    takes_pieces: Callable[[Use, Pieces], bool] = never
    """Whether it would rather read its first input's channels from these than from a copy."""
    channel_axis: int = -1
    dequantizes_input: bool = False
    """It runs that one step as it loads, even if it takes no other prologue."""
    narrows_input: bool = False
    """It rounds a float32 first input to the type of its second by itself."""
