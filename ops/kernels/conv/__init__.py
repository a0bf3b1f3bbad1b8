"""Convolutions, their transposes and their gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...spec.traits import Pieces, Traits, Use
from ..gemm import is_worth_reading

IMAGE_CHANNELS = 4
"""So few channels come as planes, and get kernels of their own."""


def _is_pointwise(use: Use) -> bool:
    """Whether it is a lone float convolution that is a matrix product of pixels."""
    is_plain = use.attributes.keys() <= {"strides"} and use.dtype.itemsize > 1
    return is_plain and set((use.shapes[1] or ())[2:]) == {1}


def _takes_prologue(use: Use) -> bool:
    """A first layer of 8-bit factors copies its input anyway."""
    channels = (use.shapes[0] or (None, None))[1]
    is_first = isinstance(channels, int) and channels <= IMAGE_CHANNELS
    return _is_pointwise(use) or (is_first and use.dtype.itemsize == 1)


def _takes_pieces(use: Use, pieces: Pieces) -> bool:
    """With several taps only TMA does, so the copy that other GPUs make must be no extra one."""
    if _is_pointwise(use):
        return "strides" not in use.attributes and is_worth_reading(use, pieces)
    is_plain = use.attributes.keys() <= {"pads", "auto_pad", "dilations"}
    return (
        is_plain
        and use.dtype.kind not in "iu"
        and not pieces.unstored
        and pieces.are_whole(use, 128)
    )


def _weight_innermost(
    index: int, shape: Sequence[int], attributes: Mapping[str, Any]
) -> int | None:
    """A weight runs along the input's channels, which are its filters if it is depthwise."""
    if "group" in attributes:
        return 0 if shape[1] == 1 else 1
    return None if shape[1] <= IMAGE_CHANNELS else 1


CONV = Traits(
    "FusedConv",
    layout="channels-last",
    own_axes=[1],
    innermost=_weight_innermost,
    operands=2,
    takes_prologue=_takes_prologue,
    takes_shortcut=_is_pointwise,
    takes_gate=_is_pointwise,
    takes_pieces=_takes_pieces,
    channel_axis=1,
    narrows_input=True,
)
CONV_TRANSPOSE = Traits(
    "FusedConvTranspose", layout="channels-last", own_axes=[1], operands=2, innermost=lambda *_: 0
)
