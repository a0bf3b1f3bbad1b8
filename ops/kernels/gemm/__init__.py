"""Matrix products."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...spec.traits import Traits


def _factor_innermost(
    index: int, shape: Sequence[int], attributes: Mapping[str, Any]
) -> int | None:
    """A weight matrix runs along K."""
    return 0 if index == 1 and len(shape) == 2 else None


MATMUL = Traits(
    "FusedMatMul",
    layout="row-major",
    own_axes=[0, 1],
    innermost=_factor_innermost,
    operands=2,
)
