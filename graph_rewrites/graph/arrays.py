"""Reorder the elements of a weight, several times faster than numpy's own copy does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_SLAB_ROWS = 64
_CACHE_LINE_BYTES = 64


def transposed(array: np.ndarray, perm: Sequence[int]) -> np.ndarray:
    """A matrix goes a few rows at a time, padded so that a column spreads over the CPU's cache."""
    if array.ndim != 2 or len(array) < _SLAB_ROWS:
        return np.ascontiguousarray(array.transpose(perm))
    rows, columns = array.shape
    result = np.empty((columns, rows), array.dtype)
    padded = np.empty((_SLAB_ROWS, columns + _CACHE_LINE_BYTES // array.itemsize), array.dtype)
    for start in range(0, rows, _SLAB_ROWS):
        slab = padded[: rows - start, :columns]
        slab[...] = array[start : start + _SLAB_ROWS]
        result[:, start : start + _SLAB_ROWS] = slab.T
    return result
