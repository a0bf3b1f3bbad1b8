"""Benchmarks' results as a picture. Sizes are in points, and suit a page of about 900 pixels."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....ops.files import replacing
from ...zoo.catalog import require_extra
from ..results import Results
from .panels import AS_IT_IS, IN_FP16, VS_ORT_BEST, VS_TORCH, Panel, Series, panels_of
from .standings import MOST_GAIN

_INK, _FAINT, _RULE, _BAND, _LOSS = "#1f2933", "#616e7c", "#d9dee3", "#f4f6f8", "#c81e1e"
_COLOURS = {VS_ORT_BEST: "#0b6fc2", VS_TORCH: "#e08a12", AS_IT_IS: "#5bb8a4", IN_FP16: "#14705f"}

_MOST_COLUMNS = 3
_NARROWEST, _COLUMN, _NAMES, _MARGIN = 500, 250, 112, 10
_TOP, _HEADING, _LINE, _BAR, _ROW_GAP, _TICKS = 46, 30, 12, 8.5, 3.5, 26
_LEAST_SHOWN, _MOST_SHOWN = 0.25, 8.0
"""A longer bar is cut short, and only its label tells."""
_ROOM_FOR_LABEL = 1.95
_LETTERS_IN_LINE = 25


def draw_chart(runs: Sequence[Results], path: Path) -> None:
    """Bars grow from 1x on a scale of logarithms that all panels share, so a loss points left."""
    require_extra("matplotlib")
    from matplotlib.figure import Figure

    if not (panels := panels_of(runs)):
        raise ValueError(
            "there is nothing to chart: no case has our time with a CUDA graph beside ORT best's "
            "or torch.compile's, or our run() beside ORT's"
        )
    columns = _in_columns(panels)
    width, height = max(_NARROWEST, _COLUMN * len(columns)), _TOP + _tallest(columns)
    figure = Figure(figsize=(width / 72, height / 72), dpi=180)
    cards = list(dict.fromkeys(panel.card for panel in panels))
    heading = "How many times as fast ort-triton is" + f", on {cards[0]}" * (len(cards) == 1)
    _write(figure, _MARGIN, 17, heading, fontsize=12, fontweight="bold")
    key = f"Means are geometric, and count a row above {MOST_GAIN:g}x as {MOST_GAIN:g}x."
    _write(figure, _MARGIN, 31, key, color=_FAINT)

    every = [x for panel in panels for each in panel.series for x in each.speed_ups.values()]
    limits = _shown(min(*every, 1)) / 1.08, _shown(max(*every, 2)) * _ROOM_FOR_LABEL
    column_width = (width - _MARGIN) / len(columns)
    for index, column in enumerate(columns):
        left, top = _MARGIN + index * column_width, float(_TOP)
        for panel in column:
            _draw_heading(figure, panel, left, top, names_card=len(cards) > 1)
            bottom = top + _height(panel) - _TICKS
            corner = (left + _NAMES) / width, 1 - bottom / height
            size = (column_width - _NAMES - _MARGIN) / width, _body(panel) / height
            _draw_rows(figure.add_axes((*corner, *size), xscale="log", xlim=limits), panel)
            top += _height(panel)
    with replacing(path) as partial:
        figure.savefig(partial)


def _in_columns(panels: Sequence[Panel]) -> list[Sequence[Panel]]:
    """In their order, cut where that makes the picture lowest."""
    count = min(len(panels), _MOST_COLUMNS)
    layouts = (
        [panels[start:end] for start, end in itertools.pairwise((0, *cuts, len(panels)))]
        for cuts in itertools.combinations(range(1, len(panels)), count - 1)
    )
    return min(layouts, key=_tallest)


def _tallest(columns: Sequence[Sequence[Panel]]) -> float:
    return max(sum(map(_height, column)) for column in columns)


def _height(panel: Panel) -> float:
    return _HEADING + _LINE * len(panel.series) + _body(panel) + _TICKS


def _body(panel: Panel) -> float:
    return len(panel.rows) * _row_height(panel)


def _row_height(panel: Panel) -> float:
    return max(_BAR * len(panel.series), _LINE) + _ROW_GAP


def _shown(speed_up: float) -> float:
    return min(max(speed_up, _LEAST_SHOWN), _MOST_SHOWN)


def _write(figure: Any, left: float, baseline: float, text: str, **style: Any) -> None:
    width, height = figure.get_size_inches() * 72
    style = {"fontsize": 8.5, "color": _INK, "parse_math": False} | style
    figure.text(left / width, 1 - baseline / height, text, **style)


def _draw_heading(figure: Any, panel: Panel, left: float, top: float, names_card: bool) -> None:
    """It is the legend too."""
    _write(figure, left, top + 10, panel.title, fontsize=11, fontweight="bold")
    if names_card:
        right = left + _COLUMN - 2 * _MARGIN
        _write(figure, right, top + 10, panel.card, color=_FAINT, fontsize=7.5, ha="right")
    _write(figure, left, top + 22, panel.conditions, color=_FAINT)
    for index, series in enumerate(panel.series):
        baseline, count = top + _HEADING + 5 + index * _LINE, len(series.speed_ups)
        _write(figure, left, baseline, "■", color=_COLOURS[series.label])
        _write(figure, left + 11, baseline, series.label)
        mean = f"mean {series.mean:.2f}x"
        mean += f" ({count} of {len(panel.rows)})" * (count < len(panel.rows))
        _write(figure, left + _NAMES + _MARGIN, baseline, mean, fontweight="bold")


def _draw_rows(axes: Any, panel: Panel) -> None:
    for row in range(0, len(panel.rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color=_BAND, linewidth=0, zorder=0)
    thickness = _BAR / _row_height(panel)
    for index, series in enumerate(panel.series):
        _draw_bars(axes, series, (index - (len(panel.series) - 1) / 2) * thickness, thickness)
    axes.axvline(1, color=_INK, linewidth=0.9)

    low, high = map(math.log2, axes.get_xlim())
    ticks = [2.0**power for power in range(math.ceil(low), math.floor(high) + 1)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks], fontsize=8, color=_FAINT)
    names = ["\n".join(textwrap.wrap(name, _LETTERS_IN_LINE)[-2:]) for name in panel.rows]
    style = {"fontsize": 8, "color": _INK, "linespacing": 0.95, "parse_math": False}
    axes.set_yticks(range(len(names)), names, **style)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.minorticks_off()
    axes.tick_params(length=0, pad=3)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color=_RULE, linewidth=0.5)
    axes.set_axisbelow(True)


def _draw_bars(axes: Any, series: Series, offset: float, thickness: float) -> None:
    colour = _COLOURS[series.label]
    for row, speed_up in series.speed_ups.items():
        end, ink = _shown(speed_up), _LOSS if speed_up < 1 else _INK
        axes.barh(row + offset, end - 1, 0.88 * thickness, left=1, color=colour)
        style: dict[str, Any] = {"fontsize": 7.5, "color": ink, "va": "center_baseline"}
        text = f"{speed_up:.2f}x" if speed_up < 10 else f"{speed_up:.0f}x"
        if row == series.worst_row and len(series.speed_ups) > 1:
            text, style["fontweight"] = f"{text} worst", "bold"
        place = max(end, 1), row + offset
        axes.annotate(text, place, (3, 0), textcoords="offset points", **style)
