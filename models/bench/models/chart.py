"""A benchmark's results as a picture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from ....ops.files import replacing
from ...zoo.catalog import require_extra
from ..results import Figures, Results
from .standings import MOST_GAIN, Standing, ratio, standings

_INK, _FAINT = "#1f2933", "#616e7c"


@dataclass(frozen=True)
class _Series:
    label: str
    colour: str
    pick: Callable[[Standing], Figures]


_OURS = _Series("ort-triton", "#0b6fc2", lambda row: row.ours)
_SERIES = (
    _OURS,
    _Series("torch.compile", "#f0b45b", lambda row: row.torch),
    _Series("ONNX Runtime at its best", "#c3cad2", lambda row: row.ort_best),
)


def draw_chart(results: Results, path: Path) -> None:
    """A panel for each precision and batch size. The last series that ran has a speed of 1."""
    require_extra("matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.patches import Patch

    rows = standings(results)
    series = [each for each in _SERIES if any(map(each.pick, rows))]
    if not series:
        raise ValueError("there is nothing to chart: no contender with a CUDA graph was timed")
    base = series[-1]
    rows = [row for row in rows if base.pick(row)]
    titles = list(dict.fromkeys(row.title for row in rows))
    panels = list(dict.fromkeys((row.case.precision, row.case.batch) for row in rows))

    size = (max(8.0, 5.0 * len(panels)), 2.0 + 0.17 * len(titles) * (len(series) + 0.9))
    figure = Figure(figsize=size, dpi=160, layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.12))
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, panel in zip(all_axes, panels, strict=True):
        shown = [row for row in rows if (row.case.precision, row.case.batch) == panel]
        _draw_panel(axes, shown, series, titles)
    longest = max(ratio(base.pick(row), each.pick(row)) or 0 for row in rows for each in series)
    all_axes[0].set_xlim(0, 1.3 * longest)
    all_axes[0].set_ylim(len(titles) - 0.5, -0.55)
    all_axes[0].set_yticks(range(len(titles)), titles, parse_math=False, color=_INK)

    heading = f"Speed relative to {base.label} (longer is faster)"
    figure.suptitle(heading, fontsize=13, fontweight="bold", color=_INK)
    handles = [
        Patch(color=each.colour, label=each.label + _tuning_note(rows) * (each is _OURS))
        for each in series
    ]
    legend = figure.legend(
        handles=handles, loc="outside lower center", ncols=len(series), frameon=False
    )
    legend.set_title(f"Median latency with CUDA graphs on {results.card}")
    legend.get_title().set(color=_FAINT, fontsize=9, parse_math=False)
    with replacing(path) as partial:
        figure.savefig(partial)


def _draw_panel(
    axes: Any, rows: Sequence[Standing], series: Sequence[_Series], titles: Sequence[str]
) -> None:
    base, height = series[-1], 1 / (len(series) + 0.9)
    heading = f"{rows[0].case.precision}, batch {rows[0].case.batch}"
    for index, each in enumerate(series):
        offset, speeds = (index - (len(series) - 1) / 2) * height, []
        for row in rows:
            if not (speed := ratio(base.pick(row), timing := each.pick(row))):
                continue
            speeds.append(min(speed, MOST_GAIN))
            bar = axes.barh(
                titles.index(row.title) + offset, speed, height * 0.92, color=each.colour
            )
            text = f"{timing['median_ms']:.2f} ms"
            if each is _OURS:
                style = {"fontsize": 8.5, "color": each.colour, "fontweight": "bold"}
                axes.bar_label(bar, [f"{speed:.2f}x   {text}"], padding=4, **style)
            else:
                axes.bar_label(bar, [text], padding=4, fontsize=8, color=_FAINT)
        if each is _OURS and each is not base and len(speeds) > 1:
            heading += f": {geometric_mean(speeds):.2f}x as a geometric mean"
    axes.set_title(heading, fontsize=10.5, loc="left", color=_INK)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(_FAINT)
    axes.tick_params(length=0, labelbottom=False, pad=6)


def _tuning_note(rows: Sequence[Standing]) -> str:
    if not any(row.is_untuned for row in rows):
        return ""
    return ", partly untuned" if any(row.tuned for row in rows) else ", untuned"
