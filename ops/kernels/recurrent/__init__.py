"""Recurrences over a sequence, in one launch."""

import sys

from ...spec.traits import Traits

GATES = {"lstm": 4, "gru": 3}
MAX_HIDDEN_SIZE = 512

RECURRENCE = Traits(
    "FusedRecurrence",
    layout="row-major",
    own_axes=range(sys.maxsize),
    row_major=[0],
    operands=sys.maxsize,
)
