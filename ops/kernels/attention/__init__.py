"""Attention in one pass."""

import sys

from ...spec.traits import Traits

ATTENTION = Traits("FusedAttention", layout="row-major", operands=0, own_axes=range(sys.maxsize))
