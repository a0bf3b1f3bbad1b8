"""Tell the errors that rounding explains in a quantised model from those that it does not.

How often a quantiser rounds the other way, and what follows from that, depends on the data. So it
is measured, on runs of the original in which values are jittered by as much as a precision rounds.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ..feeds import Feeds
from ..sessions import open_reference, run_reference
from .accuracy import relative_error, tensors_in
from .precisions import save_beside_weights
from .quantizers import add_jitter

_MARGINS = np.array([2.0, 4.0])
"""How many times the jitter's our root mean square error may be, and our worst element's."""

_FLOAT_ROUNDINGS = 4
_LEAST_JITTER = 2.0**-16
"""A sum that cancels is off by more than fp32's last bit. This flips one result in thousands."""
_MOST_RUNS = 16
"""In a small tensor few elements lie near a boundary, and it takes some runs to flip each."""


class Yardstick:
    """A model in fp32, and how far the rounding errors of a precision move its results."""

    def __init__(self, model: ir.Model, roundoff: float, folder: Path) -> None:
        """The model is used up."""
        folder.mkdir()
        self._size = max(roundoff, _LEAST_JITTER)
        self._exact = open_reference(save_beside_weights(model, folder / "exact.onnx"))
        add_jitter(model, self._size)
        self._jittered = open_reference(save_beside_weights(model, folder / "jittered.onnx"))

    def expected(self, feeds: Feeds) -> dict[str, Any]:
        return _results(self._exact, feeds)

    def jittered(self, feeds: Feeds) -> dict[str, Any]:
        """Each call gives other results."""
        return _results(self._jittered, feeds)

    def limit(self, spread: float) -> float:
        """The relative error that rounding explains, given that of a run with jitter."""
        return float(_MARGINS[0] * spread + _FLOAT_ROUNDINGS * self._size)

    def faults(self, feeds: Feeds, ours: Mapping[str, Any]) -> dict[str, str]:
        """What is wrong with each of our results that rounding does not explain."""
        expected = self.expected(feeds)
        suspects, faults = {}, {}
        for name, result in ours.items():
            if mismatch := _mismatch(tensors_in(result), tensors_in(expected[name])):
                faults[name] = mismatch
            else:
                error = _distances(result, expected[name])
                suspects[name] = error, _FLOAT_ROUNDINGS * self._size * _float_sizes(expected[name])
        spreads = dict.fromkeys(suspects, np.zeros(2))

        def unexplained() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
            for name, (error, floor) in suspects.items():
                if (error > (limit := floor + _MARGINS * spreads[name])).any():
                    yield name, error, limit

        for _ in range(_MOST_RUNS):
            if not (names := [name for name, _, _ in unexplained()]):
                break
            jittered = self.jittered(feeds)
            for name in names:
                if not _mismatch(tensors_in(jittered[name]), tensors_in(expected[name])):
                    spread = _distances(jittered[name], expected[name])
                    spreads[name] = np.maximum(spreads[name], spread)
        for name, error, limit in unexplained():
            faults[name] = (
                f"is off by {error[0]:.2g} in the root mean square and {error[1]:.2g} at worst, "
                f"where rounding explains {limit[0]:.2g} and {limit[1]:.2g}"
            )
        return {name: faults[name] for name in ours if name in faults}


def _results(session: ort.InferenceSession, feeds: Feeds) -> dict[str, Any]:
    names = (each.name for each in session.get_outputs())
    return dict(zip(names, run_reference(session, feeds), strict=True))


def _mismatch(ours: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str | None:
    """A difference that no distance measures."""
    shapes = [[list(tensor.shape) for tensor in each] for each in (ours, expected)]
    if shapes[0] != shapes[1]:
        return "has shape {}, not {}".format(*(", ".join(map(str, each)) for each in shapes))
    for a, b in zip(ours, expected, strict=True):
        if a.dtype != b.dtype and {a.dtype.kind, b.dtype.kind} != {"f"}:
            return f"is {a.dtype}, not {b.dtype}"
        is_odd = b.dtype.kind == "f" and not (np.isfinite(a).all() and np.isfinite(b).all())
        if is_odd and math.isinf(relative_error(a, b)):
            return "differs from the reference in its NaNs or infinities"
    return None


def _distances(result: Any, expected: Any) -> np.ndarray:
    pairs = zip(tensors_in(result), tensors_in(expected), strict=True)
    with np.errstate(invalid="ignore"):
        return _sizes(
            [np.subtract(a, b, dtype="f8") if b.dtype.kind in "fiu" else a != b for a, b in pairs]
        )


def _float_sizes(value: Any) -> np.ndarray:
    return _sizes([tensor for tensor in tensors_in(value) if tensor.dtype.kind == "f"])


def _sizes(tensors: Sequence[np.ndarray]) -> np.ndarray:
    """The root mean square and the peak of the finite elements."""
    finite = abs(np.concatenate([np.zeros(0), *(each[np.isfinite(each)] for each in tensors)]))
    return np.array([np.linalg.norm(finite) / math.sqrt(finite.size or 1), finite.max(initial=0)])
