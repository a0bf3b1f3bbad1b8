"""Which keys a matrix has, where that depends on a cache or on a length that lies on the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...planning.tensor import Tensor, require_dtype
from ...tile.addressing import Operand, offsets, strided

_INTEGERS = np.dtype(np.int32), np.dtype(np.int64)


class History(NamedTuple):
    keys: int
    """The most that there can be."""
    lengths: tuple[Operand, ...]
    """If there are any, their rows are the matrices."""
    fresh: int
    """The keys that the queries bring, with a cache or lengths."""
    cached: bool
    past: int
    """The rows of the cache's past."""

    @classmethod
    def of(
        cls, keys: int, fresh: int, past: int | None, lengths: Tensor | None, leading: Sequence[int]
    ) -> History:
        """`leading` are the batch and the heads that count the matrices."""
        by_matrix: tuple[Operand, ...] = ()
        if lengths:
            require_dtype("the input of lengths", lengths, _INTEGERS)
            if lengths.shape != tuple(leading[:1]):
                raise ValueError(f"lengths of shape {list(lengths.shape)} do not fit the batch")
            by_matrix = (strided(lengths.view(0, None).broadcast_to(tuple(leading)), 2),)
        return cls(keys, by_matrix, fresh, past is not None, 0 if past is None else past)


class Span(NamedTuple):
    past: tl.tensor
    """The keys before the queries' own."""
    end: tl.tensor
    fits: tl.tensor
    """If its length does not, the matrix has no keys and its results are NaN."""


@triton.jit
def span_of(history: History, matrix: tl.tensor, IS_GUESS: tl.constexpr = False) -> Span:
    """A guess may come before `await_inputs`. Triton would use a plain load again after that."""
    past, end, fits = history.past, history.keys, True
    if len(history.lengths) > 0:
        at = history.lengths[0].pointer + offsets(matrix, history.lengths[0].rows)
        length = tl.load(at, volatile=IS_GUESS).to(tl.int64)
        past, fits = length - history.fresh, (length >= 0) & (length <= history.keys)
        if history.cached:
            past = tl.maximum(past, 0)
            fits = fits & (past <= history.past) & (past + history.fresh <= history.keys)
        past = tl.where(fits, past, 0).to(matrix.dtype)
        end = tl.where(fits, length, 0).to(matrix.dtype)
    return Span(past, end, fits)
