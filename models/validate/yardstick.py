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

_MEASURES = ("in the root mean square", "in its worst element", "of its scale")
"""The last is the error's slope. Flips cancel in it, so it shows a wrong scale among them."""
_MARGINS = np.array([2.0, 4.0, 2.0])
"""How many times the jitter's each of ours may be."""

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
                suspects[name] = error, _FLOAT_ROUNDINGS * self._size * _floors(expected[name])
        spreads = dict.fromkeys(suspects, np.zeros(len(_MEASURES)))

        def unexplained() -> Iterator[tuple[str, str]]:
            for name, (errors, floors) in suspects.items():
                limits = floors + _MARGINS * spreads[name]
                for measure, error, limit in zip(_MEASURES, errors, limits, strict=True):
                    if error > limit:
                        yield (
                            name,
                            f"is off by {error:.2g} {measure}, where rounding explains {limit:.2g}",
                        )
                        break

        for _ in range(_MOST_RUNS):
            if not (names := dict(unexplained())):
                break
            jittered = self.jittered(feeds)
            for name in names:
                if not _mismatch(tensors_in(jittered[name]), tensors_in(expected[name])):
                    spread = _distances(jittered[name], expected[name])
                    spreads[name] = np.maximum(spreads[name], spread)
        faults.update(unexplained())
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
    """The measures of the error in the finite elements. Of strings and flags it is 0 or 1."""
    errors, signals = [np.zeros(0)], [np.zeros(0)]
    for a, b in zip(tensors_in(result), tensors_in(expected), strict=True):
        if b.dtype.kind not in "fiu":
            a, b = a != b, np.zeros(b.shape)
        finite = np.isfinite(b)
        signals.append(signal := b[finite].astype(np.float64))
        errors.append(a[finite] - signal)
    error, signal = np.concatenate(errors), np.concatenate(signals)
    if not error.any():
        return np.zeros(len(_MEASURES))
    signal -= signal.mean()
    gain = error @ signal / (signal @ signal or math.inf)
    return np.array([np.linalg.norm(error) / math.sqrt(error.size), abs(error).max(), abs(gain)])


def _floors(expected: Any) -> np.ndarray:
    """What an error of 100% would measure. Integers are stored exactly, unless all are scaled."""
    floats = [tensor for tensor in tensors_in(expected) if tensor.dtype.kind == "f"]
    return np.array([*_distances([np.zeros_like(each) for each in floats], floats)[:2], 1.0])
