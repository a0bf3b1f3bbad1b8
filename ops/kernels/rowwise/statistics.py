"""The arithmetic of norms and softmax, which find two statistics of a row and apply them to it.

A row's *centre* is its mean, its maximum for a softmax, or 0 for RMSNorm. Its *spread* is the sum
of the squares, or of the exponentials, of its deviations from the centre. *Chunks* are tiles of
the same rows, side by side. `POOLED` neighbouring rows share their statistics, as the channels of
a group do.
"""

from __future__ import annotations

from typing import Literal

import triton
import triton.language as tl

from ...spec.code import Code
from ...tile.primitives import evaluate, length_of

Kind = Literal["standard", "rms", "softmax", "log_softmax"]


@triton.constexpr_function
def is_softmax(kind: str) -> bool:
    return kind in ("softmax", "log_softmax")


@triton.constexpr_function
def centre_of_nothing(kind: str) -> float:
    """A maximum starts out finite, or a row that starts with -inf would have a NaN spread."""
    return -3.4028234663852886e38 if is_softmax(kind) else 0.0


@triton.constexpr_function
def _room_for_pools(rows: int, pooled: int) -> int:
    return 1 << (rows // pooled - 1).bit_length()


@triton.jit
def _pooled_sum(terms: tl.tensor, POOLED: tl.constexpr) -> tl.tensor:
    """For each row, the sum over its whole pool."""
    sums = tl.sum(terms, 1, keep_dims=True)
    if POOLED > 1 and terms.shape[0] % POOLED == 0:
        members = tl.reshape(sums, (terms.shape[0] // POOLED, POOLED))
        members = tl.broadcast_to(tl.sum(members, 1, keep_dims=True), members.shape)
        sums = tl.reshape(members, sums.shape)
    elif POOLED > 1:
        pools = tl.arange(0, _room_for_pools(terms.shape[0], POOLED))[None, :]
        is_member = tl.arange(0, terms.shape[0])[:, None] // POOLED == pools
        sums = tl.sum(tl.where(is_member, sums, 0.0), 0, keep_dims=True)
        sums = tl.sum(tl.where(is_member, sums, 0.0), 1, keep_dims=True)
    return sums


@triton.jit
def _fold(chunks: "tuple[tl.tensor, ...]", KIND: tl.constexpr) -> tl.tensor:
    """The sum or the maximum, lane by lane. A NaN that a maximum skips shows in the spread."""
    total = chunks[0]
    for i in tl.static_range(1, len(chunks)):
        total = tl.maximum(total, chunks[i]) if is_softmax(KIND) else total + chunks[i]
    return total


@triton.jit
def _spread_of(deviations: "tuple[tl.tensor, ...]", KIND: tl.constexpr) -> tl.tensor:
    """Lane by lane."""
    total = tl.exp(deviations[0]) if is_softmax(KIND) else deviations[0] * deviations[0]
    for i in tl.static_range(1, len(deviations)):
        total += tl.exp(deviations[i]) if is_softmax(KIND) else deviations[i] * deviations[i]
    return total


@triton.jit
def _deviations(
    chunks: "tuple[tl.tensor, ...]",
    masks: "tuple[tl.tensor, ...]",
    centre: tl.tensor,
    KIND: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Outside the masks, they add nothing to either statistic."""
    neutral: tl.constexpr = float("-inf") if is_softmax(KIND) else 0.0
    deviations: "tuple[tl.tensor, ...]" = ()
    for i in tl.static_range(len(chunks)):
        deviations = deviations + (tl.where(masks[i], chunks[i] - centre, neutral),)
    return deviations


@triton.jit
def of_whole_rows(
    chunks: "tuple[tl.tensor, ...]",
    masks: "tuple[tl.tensor, ...]",
    samples: tl.tensor,
    KIND: tl.constexpr,
    POOLED: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    """The chunks' deviations, and their spread."""
    chunks = _deviations(chunks, masks, 0.0, KIND)
    if is_softmax(KIND):
        chunks = _deviations(chunks, masks, tl.max(_fold(chunks, KIND), 1, keep_dims=True), KIND)
    elif KIND == "standard":
        mean = _pooled_sum(_fold(chunks, KIND), POOLED) / samples
        chunks = _deviations(chunks, masks, mean, KIND)
    return chunks, _pooled_sum(_spread_of(chunks, KIND), POOLED)


@triton.jit
def updated(
    centres: tl.tensor,
    spreads: tl.tensor,
    chunks: "tuple[tl.tensor, ...]",
    masks: "tuple[tl.tensor, ...]",
    seen: tl.tensor,
    KIND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add chunks to each lane's statistics of `seen` earlier ones. A lane that is masked stays so.

    For a variance this is Welford's method, so a mean far from zero costs no digits.
    """
    if is_softmax(KIND):
        before = centres
        centres = tl.maximum(before, _fold(_deviations(chunks, masks, 0.0, KIND), KIND))
        spreads *= tl.exp(before - centres)
        spreads += _spread_of(_deviations(chunks, masks, centres, KIND), KIND)
    elif KIND == "standard":
        for i in tl.static_range(len(chunks)):
            deviation = tl.where(masks[i], chunks[i] - centres, 0.0)
            shift = deviation * (1.0 / tl.cast(seen + i + 1, tl.float32))
            centres += shift
            spreads += deviation * (deviation - shift)
    else:
        spreads += _spread_of(_deviations(chunks, masks, 0.0, KIND), KIND)
    return centres, spreads


@triton.jit
def merged(
    centres: tl.tensor,
    spreads: tl.tensor,
    samples: tl.tensor,
    total: tl.tensor,
    KIND: tl.constexpr,
    POOLED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The statistics of `total` samples, from those of each column's. Chan's, for a variance."""
    if is_softmax(KIND):
        centre = tl.max(centres, 1, keep_dims=True)
        spreads *= tl.exp(centres - centre)
    elif KIND == "standard":
        centre = _pooled_sum(centres * samples, POOLED) / total
        spreads += samples * (centres - centre) * (centres - centre)
    else:
        centre = tl.zeros((centres.shape[0], 1), tl.float32)
    return centre, _pooled_sum(spreads, POOLED)


@triton.jit
def normalised(
    deviations: tl.tensor,
    spread: tl.tensor,
    samples: tl.tensor,
    epsilon: tl.tensor,
    factor: "Code",
    KIND: tl.constexpr,
) -> tl.tensor:
    if KIND == "softmax":
        result = tl.exp(deviations) * (1.0 / spread)
    elif KIND == "log_softmax":
        result = deviations - tl.log(spread)
    elif length_of(factor) > 0:
        result = deviations * evaluate(factor, (spread / samples,))
    else:
        result = deviations * tl.rsqrt(spread / samples + epsilon)
    return result
