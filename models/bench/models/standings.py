"""Who counts as "ours" and "ORT best" in each case, and what counts as a failure."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from ...validate.accuracy import ROUNDOFF, cosine_problem, error_limit
from ...workers.process import NOT_REACHED
from ...zoo.architectures import ARCHITECTURES
from ..results import CaseName, Figures, Results, Row
from .contenders import AUTOTUNED_BEST, CONTENDERS, ORT_BEST, ORT_CPU, TORCH_BEST

MOST_GAIN = 5.0
"""What a greater gain over a peer counts as in a mean, so that one accident cannot carry it."""

_OURS = [name for name, contender in CONTENDERS.items() if contender.runtime == "ours"]


class Standing:
    """The figures of each role in a case, which are empty if nobody filled it."""

    def __init__(self, case: CaseName, rows: Mapping[str, Row]) -> None:
        self.case, self.rows = case, rows
        self.tuned = self._fastest(["ours-graph"])
        self.untuned = self._fastest(["untuned-graph"])
        self.ours = self.tuned or self.untuned
        self.without_graph = self._fastest(["ours"]) or self._fastest(["untuned"])
        self.ort_default = self._fastest(["ort-default"])
        self.ort_best = self._fastest(ORT_BEST)
        variants = [row for name, row in rows.items() if name in ORT_BEST]
        if variants and all(row.failure not in (None, NOT_REACHED) for row in variants):
            self.ort_best = self.ort_default  # A node on the CPU, for one, rules out every graph.
        if ORT_CPU in rows:  # The model is quantised, and any of them may win.
            self.ort_best = self._fastest([*ORT_BEST, ORT_CPU, "ort-default"])
        self.ort_cpu = self._fastest([ORT_CPU])
        self.stock = self.ort_cpu or self.ort_default or self.ort_best
        self.in_fp16: Figures = {}
        """Ours on the float model that this one was quantised from."""
        self.torch = self._fastest(TORCH_BEST)
        self.torch_autotuned = self._fastest(AUTOTUNED_BEST)
        self.rewrite = next((row.figures for row in rows.values() if "left" in row.figures), None)
        self.is_untuned = bool(self.untuned and not self.tuned)

    @property
    def title(self) -> str:
        return title_of(self.case)

    def inaccuracy(self, row: Row) -> str | None:
        """Our error may not be far above stock ONNX Runtime's."""
        if row.contender not in _OURS or row.failure:
            return None
        precision, error = str(self.case.precision), row.figures["error"]
        if (floor := row.figures.get("rounding_error")) is None:
            if (problem := cosine_problem(row.figures.get("cosine"), precision)) or not self.stock:
                return problem
            floor = ROUNDOFF["tf32" if precision == "fp32" else precision]
        if error <= (limit := error_limit(self.stock.get("error", 0.0), floor)):
            return None
        return f"its error of {error:.2e} is above the limit of {limit:.2e}"

    def _fastest(self, contenders: Collection[str]) -> Figures:
        """Of those that gave the right answer, once all have had a turn."""
        entered = [row for row in self.rows.values() if row.contender in contenders]
        if any(row.failure == NOT_REACHED for row in entered):
            return {}
        timed = (row.figures | {"contender": row.contender} for row in entered if not row.failure)
        return min(timed, key=lambda figures: figures["median_ms"], default={})


def title_of(case: CaseName) -> str:
    sized, colon, form = case.model.partition(":")
    name, at, length = sized.partition("@")
    if name not in ARCHITECTURES:
        return case.model
    return ARCHITECTURES[name].title + f", length {length}" * bool(at) + f", {form}" * len(colon)


def standings(results: Results) -> list[Standing]:
    by_case = {case: Standing(case, rows) for case, rows in results.by_case().items()}
    for case, standing in by_case.items():
        floats = replace(case, model=re.sub(r":[\w-]+", "", case.model), precision="fp16")
        if floats.model != case.model and (twin := by_case.get(floats)):
            standing.in_fp16 = twin.untuned if standing.is_untuned else twin.tuned
    return list(by_case.values())


def ratio(above: Figures, below: Figures) -> float | None:
    return above["median_ms"] / below["median_ms"] if above and below else None


def judged(results: Results) -> Results:
    """With our inaccurate rows among the failures."""
    rows = [
        replace(row, failure=row.failure or standing.inaccuracy(row))
        for standing in standings(results)
        for row in standing.rows.values()
    ]
    return replace(results, timings=rows)


def has_failed(results: Results) -> bool:
    """Not every variant of ORT best runs every model, so one of them, or the default, is enough."""
    return any(
        row.failure and not (row.contender in (*ORT_BEST, ORT_CPU) and standing.ort_best)
        for standing in standings(judged(results))
        for row in standing.rows.values()
    )
