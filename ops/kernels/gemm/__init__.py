"""Matrix products."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...spec.traits import Pieces, Traits, Use

FEW_ROWS = 16
"""Those of one tile of the tensor cores. So many take one launch, with their norm."""


def _factor_innermost(
    index: int, shape: Sequence[int], attributes: Mapping[str, Any]
) -> int | None:
    """A weight matrix runs along K."""
    return 0 if index == 1 and len(shape) == 2 else None


def _is_projection(use: Use) -> bool:
    return len(use.shapes[1] or ()) == 2 and use.dtype.kind not in "iu"


def is_worth_reading(use: Use, pieces: Pieces) -> bool:
    """Threads read any whole sectors at full speed."""
    return pieces.unstored <= 1 and pieces.are_whole(use, 32)


MATMUL = Traits(
    "FusedMatMul",
    layout="row-major",
    own_axes=[0, 1],
    innermost=_factor_innermost,
    operands=2,
    takes_gate=_is_projection,
    takes_pieces=lambda use, pieces: _is_projection(use) and is_worth_reading(use, pieces),
)
