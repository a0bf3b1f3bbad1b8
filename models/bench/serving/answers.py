"""Keeps enough of an answer to judge it, so that no result outlives its request."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...validate.accuracy import relative_error
from ..models.measure import WRONG
from ..results import Figures

_MOST_ELEMENTS = 100_000


@dataclass(frozen=True)
class Answer:
    shapes: Sequence[tuple[int, ...]]
    samples: Sequence[np.ndarray]

    @classmethod
    def of(cls, outputs: Sequence[Any]) -> Answer:
        if not all(isinstance(output, np.ndarray) for output in outputs):
            raise ValueError("only a model whose outputs are all tensors can be checked")
        return cls([output.shape for output in outputs], list(map(_sample, outputs)))

    def error(self, reference: Answer) -> float:
        if self.shapes != reference.shapes:
            return math.inf
        return max(map(relative_error, self.samples, reference.samples))


def verdict(errors: Iterable[float], limit: float = WRONG) -> Figures:
    """A wrong answer fails its row, which keeps its other figures."""
    if (error := max(errors)) <= limit:
        return {"error": error}
    return {"failure": f"an answer is wrong: its error against ONNX Runtime's is {error:.2g}"}


def _sample(array: np.ndarray) -> np.ndarray:
    """A step that shares no factor with the size meets every position of every axis."""
    step = 1 + array.size // _MOST_ELEMENTS
    while math.gcd(step, array.size) > 1:
        step += 1
    return array.reshape(-1)[::step].copy()
