"""Attention in one pass."""

import sys

from ...spec.traits import Traits

ATTENTION = Traits("FusedAttention", layout="row-major", own_axes=range(sys.maxsize))
