"""What the chart shows: for each group of models, our speed-up over each rival."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from ...zoo.architectures import FIELD, HELD_OUT, ZOO
from ..results import CaseName, Results
from .standings import MOST_GAIN, Standing, ratio, standings, title_of
from .stored import SERVING

VS_ORT_BEST, VS_TORCH = "vs ORT best", "vs torch.compile"
AS_IT_IS, IN_FP16 = "vs ORT default", "the same, ours in fp16"

_TABLES = {"The zoo": ZOO, "The field": FIELD, "Held out": HELD_OUT}
_FILES, _CALLS = "Your models", "As users call it"
_STOCK_CALL, _OUR_CALLS = "ort-default", {AS_IT_IS: "ours", IN_FP16: "ours-fp16"}
"""As the JSON of `bench-serving` names them."""
_ZOO_LABEL = re.compile(r"(?P<name>\w+)(@\d+)?(:[\w-]+)?( \w+)?")

_SpeedUps = Mapping[CaseName, Mapping[str, float | None]]


@dataclass(frozen=True)
class Series:
    label: str
    speed_ups: Mapping[int, float]
    """By row, for the rows in which both sides ran."""

    @property
    def mean(self) -> float:
        return geometric_mean(min(each, MOST_GAIN) for each in self.speed_ups.values())

    @property
    def worst_row(self) -> int:
        return min(self.speed_ups, key=self.speed_ups.__getitem__)


@dataclass(frozen=True)
class Panel:
    title: str
    conditions: str
    card: str
    rows: Sequence[str]
    series: Sequence[Series]


def panels_of(runs: Sequence[Results]) -> list[Panel]:
    """One for each group, precision and card that has a speed-up to show."""
    panels = [
        panel
        for run in runs
        for panel in ([_of_calls(run)] if run.command == SERVING else _of_models(run))
        if panel.series
    ]
    return sorted(panels, key=lambda panel: [*_TABLES, _FILES, _CALLS].index(panel.title))


def _of_models(results: Results) -> Iterator[Panel]:
    groups: dict[tuple[str, str | None], list[Standing]] = {}
    for row in standings(results):
        groups.setdefault((_group_of(row.case), row.case.precision), []).append(row)
    for (title, precision), rows in groups.items():
        speed_ups = {
            row.case: {
                VS_ORT_BEST: ratio(row.ort_best, row.ours),
                VS_TORCH: ratio(row.torch, row.ours),
            }
            for row in rows
        }
        yield _panel(title, f"{precision}, {_tuning(rows)}, CUDA graphs", results.card, speed_ups)


def _of_calls(results: Results) -> Panel:
    speed_ups = {}
    for case, rows in results.by_case().items():
        times = {name: row.figures.get("run_ms") for name, row in rows.items() if not row.failure}
        if stock := times.get(_STOCK_CALL):
            ours = {label: times.get(name) for label, name in _OUR_CALLS.items()}
            speed_ups[case] = {label: time and stock / time for label, time in ours.items()}
    return _panel(_CALLS, "run() on arrays, fp32 files", results.card, speed_ups)


def _panel(title: str, conditions: str, card: str, speed_ups: _SpeedUps) -> Panel:
    shown = {case: ratios for case, ratios in speed_ups.items() if any(ratios.values())}
    batches = Counter(case.model for case in shown)
    rows = [title_of(case) + f", batch {case.batch}" * (batches[case.model] > 1) for case in shown]
    labels = dict.fromkeys(label for ratios in shown.values() for label in ratios)
    series = [
        Series(label, {row: x for row, ratios in enumerate(shown.values()) if (x := ratios[label])})
        for label in labels
    ]
    return Panel(title, conditions, card, rows, [each for each in series if each.speed_ups])


def _group_of(case: CaseName) -> str:
    name = (match := _ZOO_LABEL.fullmatch(case.model)) and match["name"]
    return next((title for title, table in _TABLES.items() if name in table), _FILES)


def _tuning(rows: Sequence[Standing]) -> str:
    if not any(row.is_untuned for row in rows):
        return "tuned"
    return "partly untuned" if any(row.tuned for row in rows) else "untuned"
