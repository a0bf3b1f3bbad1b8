"""A product's first factor as pieces that lie side by side along K, as after a Concat."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..maps.mapped import Source
from ..maps.movements import MOVEMENTS
from ..planning.dynamic import known_multiple
from ..planning.plan import Plan
from ..planning.tensor import FLOATS, Tensor
from ..spec.traits import MAX_PIECES
from .programs import in_memory


def pieces_of(source: Source, axis: int, weight: Tensor) -> tuple[Tensor, ...]:
    """None at all, unless each is stored in whole vectors of the weight's type."""
    if isinstance(source, Tensor) or source.is_computed or weight.dtype not in FLOATS:
        return ()
    pieces = source.pieces(axis)
    stored = [x for x in pieces if isinstance(x, Tensor) and x.loads_wide_along(axis)]
    suits = all(x.dtype == weight.dtype and x.size for x in stored)
    if not suits or not len(stored) == len(pieces) <= MAX_PIECES:
        return ()
    whole = stored[:1]
    for x in stored[1:]:  # Neighbours in one tensor, such as the outputs of a Split, are one piece.
        width = whole[-1].shape[axis]
        longer = whole[-1].narrow(axis, 0, width + x.shape[axis])
        goes_on = longer.narrow(axis, width, longer.shape[axis]) == x
        whole[-1:] = [longer] if goes_on else [whole[-1], x]
    return tuple(whole)


def seams_of(pieces: Sequence[Tensor]) -> tuple[int, ...]:
    """Where each but the first starts. From here on, K is the last axis."""
    return tuple(itertools.accumulate(x.shape[-1] for x in pieces[:-1]))


def seam_spacing(pieces: Sequence[Tensor]) -> int:
    return math.gcd(*map(known_multiple, seams_of(pieces)))


def joined(plan: Plan, pieces: Sequence[Tensor]) -> Tensor:
    return in_memory(plan, MOVEMENTS["Concat"](*pieces, axis=-1))
