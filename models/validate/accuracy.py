"""How far a result is from the reference, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MARGIN = 1.5
"""Our error may be this many times stock ONNX Runtime's."""

ROUNDOFF = {"bf16": 2.0**-8, "fp16": 2.0**-11, "tf32": 2.0**-11, "fp32": 2.0**-20}
"""What one rounding costs. In fp32 it is that of a 256-term sum, which fusing may reorder."""

FLIPPED_SHARE = 0.25
"""How many of a rounding node's results may differ. Errors in the last bits flip far fewer."""

LEAST_COSINE = {"fp32": 0.9999, "fp16": 0.999}


@dataclass(frozen=True)
class Comparison:
    error: float
    stock_error: float
    limit: float
    problem: str | None


def relative_error(result: np.ndarray, reference: np.ndarray) -> float:
    """The norm of the difference over the reference's; for non-floats, the share that differs.

    It is infinite unless the shapes match and every NaN and infinity is the reference's.
    """
    if result.shape != reference.shape:
        return math.inf
    if not _is_float(reference):
        return float(np.mean(result != reference)) if reference.size else 0.0
    result, reference = result.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(reference)
    if not np.isfinite(result[finite]).all() or not np.array_equal(
        result[~finite], reference[~finite], equal_nan=True
    ):
        return math.inf
    scale = np.linalg.norm(reference[finite]) or 1.0
    return float(np.linalg.norm(result[finite] - reference[finite]) / scale)


def error_limit(stock_error: float, floor: float) -> float:
    """A stock result that is itself wrong excuses nothing."""
    return max(MARGIN * stock_error, floor) if stock_error < 0.5 else floor


def compare(
    names: Sequence[str],
    ours: Sequence[Any],
    stock: Sequence[Any],
    reference: Sequence[Any],
    floor: float,
    rounded: Container[str] = (),
) -> Comparison:
    """Judge each output on its own, and return the one that is nearest to failing, or past it.

    The `rounded` outputs are whole numbers, of which some may have gone the other way.
    """
    comparisons = []
    for name, *values in zip(names, ours, stock, reference, strict=True):
        parts = [tensors_in(value) for value in values]
        if len({len(part) for part in parts}) > 1:
            return Comparison(math.inf, 0.0, 0.0, f"output {name!r} has the wrong length")
        for a, b, c in zip(*parts, strict=True):
            comparison = _compare(name, a, b, c, floor)
            if name in rounded and comparison.problem and math.isfinite(comparison.error):
                comparisons += _too_many_flips(name, a, b, c)
            else:
                comparisons.append(comparison)
    return max(
        comparisons,
        key=lambda each: (each.problem is not None, each.error / (each.limit or 1.0)),
        default=Comparison(0.0, 0.0, floor, None),
    )


def top1_agreement(result: Any, reference: Any) -> float | None:
    """The share of samples given the reference's class, if these look like class scores."""
    if not (isinstance(reference, np.ndarray) and _is_float(reference) and reference.size):
        return None
    if reference.ndim != 2 or reference.shape[1] < 2 or np.shape(result) != reference.shape:
        return None
    return float(np.mean(result.argmax(axis=1) == reference.argmax(axis=1)))


def embedding_cosine(result: Any, reference: Any, mask: np.ndarray | None) -> float | None:
    """The worst cosine between sentences' mean tokens, if these look like a vector per token."""
    if mask is None or not (isinstance(reference, np.ndarray) and _is_float(reference)):
        return None
    if reference.shape[:-1] != mask.shape or mask.ndim != 2 or np.shape(result) != reference.shape:
        return None
    cosines = []
    for row, tokens in enumerate(mask != 0):
        ours, theirs = (each[row, tokens].sum(0, np.float64) for each in (result, reference))
        if 0 < (norm := np.linalg.norm(theirs)) < math.inf:
            with np.errstate(invalid="ignore"):
                cosines.append(np.nan_to_num(ours @ theirs / (np.linalg.norm(ours) * norm)))
    return float(min(cosines)) if cosines else None


def cosine_problem(cosine: float | None, precision: str) -> str | None:
    least = LEAST_COSINE.get(precision)
    if cosine is None or least is None or cosine >= least:
        return None
    return f"its embeddings have a cosine of {cosine:.6f} with the reference's, below {least}"


def _compare(
    name: str, ours: np.ndarray, stock: np.ndarray, reference: np.ndarray, floor: float
) -> Comparison:
    error, stock_error = relative_error(ours, reference), relative_error(stock, reference)
    limit = error_limit(stock_error, floor if _is_float(reference) else 0.0)
    if ours.dtype != stock.dtype:
        problem = f"is {ours.dtype}, not {stock.dtype}"
    elif ours.shape != reference.shape:
        problem = f"has shape {list(ours.shape)}, not {list(reference.shape)}"
    elif math.isinf(error):
        problem = "differs from the reference in its NaNs or infinities"
        problem += ", as does stock ONNX Runtime's" if math.isinf(stock_error) else ""
    elif error > limit:
        problem = f"has an error of {error:.2e}, above the limit of {limit:.2e}"
    else:
        return Comparison(error, stock_error, limit, None)
    return Comparison(error, stock_error, limit, f"output {name!r} {problem}")


def _too_many_flips(
    name: str, ours: np.ndarray, stock: np.ndarray, reference: np.ndarray
) -> list[Comparison]:
    share, stock_share = (float(np.mean(abs(each - reference) > 0)) for each in (ours, stock))
    limit = error_limit(stock_share, FLIPPED_SHARE)
    problem = f"output {name!r} differs in {share:.0%} of its elements, above {limit:.0%}"
    return [Comparison(share, stock_share, limit, problem)] if share > limit else []


def tensors_in(value: Any) -> list[np.ndarray]:
    """The tensors in an output, which may be a sequence, a map or an absent optional."""
    if isinstance(value, Mapping):
        return [np.asarray(list(value.keys())), np.asarray(list(value.values()))]
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [] if value is None else [np.asarray(value)]


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f"
