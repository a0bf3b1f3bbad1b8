"""Seeded random graphs, with ONNX Runtime's results. To add an op, add a row to `rows.ROWS`."""

from contextlib import suppress

import onnx

from .builder import Builder, Unfit
from .case import Case
from .rows import ROWS

__all__ = ["ROWS", "Case", "random_graph"]

_OPSETS = (9, 13, 18, 19, 23, 23)
_RANKS = (1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5)
_ATTEMPTS = 500


def random_graph(around, seed, *, among=tuple(ROWS), reach=5):
    """A graph that holds the row `around`, and up to `reach` rows of `among` on each side of it."""
    for attempt in range(_ATTEMPTS):
        g = Builder(f"{around} {seed} {attempt}", _OPSETS)
        with suppress(Unfit, onnx.shape_inference.InferenceError):
            x = g.input([g.dim() for _ in range(g.choice(_RANKS))])
            grown = _grow(g, [x], among, g.randint(0, reach))
            grown.append(_insist(g, ROWS[around], grown))
            _grow(g, grown, among, g.randint(0, reach))
            case = Case(g.opset, tuple(g.nodes), frozenset(g.sample(grown, g.randint(0, 2))))
            onnx.checker.check_model(case.model, full_check=True)
            return case
    raise AssertionError(f"the row {around} fitted none of {_ATTEMPTS} graphs")


def _insist(g, row, grown):
    """Apply the row to the latest value that it fits."""
    for x in reversed(grown):
        with suppress(Unfit):
            return g.attempt(row, x)
    raise Unfit


def _grow(g, grown, among, count):
    """Mostly a chain, with branches from earlier values."""
    goal = len(grown) + count
    for _ in range(4 * count):
        x = grown[-1] if g.chance(0.75) else g.choice(grown)
        with suppress(Unfit):
            grown.append(g.attempt(ROWS[g.choice(among)], x))
        if len(grown) == goal:
            break
    return grown
