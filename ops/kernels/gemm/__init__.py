"""Matrix products."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...spec.traits import Traits, Use

_FEWEST_ROWS, _NARROWEST = 4096, 768
"""From these sizes on, cuBLAS was measured to be ahead."""


def _is_large_and_even(use: Use) -> bool:
    """Our kernels are the faster ones for few or odd columns."""
    a, b = use.shapes[:2]
    if a is None or b is None or len(b) != 2 or use.dtype.itemsize != 2:
        return False
    rows = math.prod(size for size in a[:-1] if isinstance(size, int))
    is_wide = all(isinstance(n, int) and n >= _NARROWEST and n % 8 == 0 for n in b)
    return is_wide and rows >= _FEWEST_ROWS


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
    loses_to_cublas=_is_large_and_even,
)
