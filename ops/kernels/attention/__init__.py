"""Attention in one pass."""

import sys

from ...spec.traits import Traits

FACTORS = 3
"""The first inputs are q, k and v, and the operands of the scores follow."""

ATTENTION = Traits(
    "FusedAttention",
    layout="row-major",
    own_axes=range(sys.maxsize),
    row_major=range(FACTORS, sys.maxsize),
    operands=sys.maxsize,
    takes_any_view=True,
)
