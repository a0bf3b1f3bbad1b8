"""Convolutions, their transposes and their gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...spec.traits import Traits, Use

IMAGE_CHANNELS = 4
"""So few channels come as planes, and get kernels of their own."""


def _is_pointwise(use: Use) -> bool:
    """Whether it is a lone float convolution that is a matrix product of pixels."""
    is_plain = use.attributes.keys() <= {"strides"} and use.dtype.kind not in "iu"
    return is_plain and set((use.shapes[1] or ())[2:]) == {1}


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
    takes_prologue=_is_pointwise,
    takes_shortcut=_is_pointwise,
    narrows_input=True,
)
CONV_TRANSPOSE = Traits(
    "FusedConvTranspose", layout="channels-last", own_axes=[1], operands=2, innermost=lambda *_: 0
)
