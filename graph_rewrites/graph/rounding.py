"""What constants lose when they are stored in a narrower float type."""

from __future__ import annotations

import ml_dtypes
import numpy as np

KEEP_FP32 = "keep_fp32"
"""Set in a value's `meta` by a pass that needs it to be computed in fp32."""


def rounded(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return array.astype(dtype)


def magnitude(array: np.ndarray) -> float:
    return float(max(-array.min(), array.max())) if array.size else 0.0


def overflows(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether a finite element would become infinite."""
    if magnitude(array) <= float(ml_dtypes.finfo(dtype).max):
        return False
    return bool((np.isinf(rounded(array, dtype)) & np.isfinite(array)).any())


def underflows(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether even the largest element is so small that it loses digits."""
    return 0 < magnitude(array) < float(ml_dtypes.finfo(dtype).smallest_normal)
