"""Stored results as Markdown: for each precision, a table of speed and one of error and memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean

from ....graph_rewrites.report import printable
from ...table import number
from .results import Results, Timing
from .standings import Standing, ratio, standings
from .summary import problems

_Columns = Mapping[str, Sequence[str]]
_NOTHING = "-"


def format_markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    sections = [_escape(f"{results.card}, {results.date}. {versions}.")]
    everything = standings(results)
    for precision in dict.fromkeys(row.case.precision for row in everything):
        rows = [row for row in everything if row.case.precision == precision]
        sections += [f"### {_escape(precision)}", _legend(rows), _speed(rows), _costs(rows)]
    sections.append("\n".join(f"- {_escape(problem)}" for problem in problems(results)))
    return "\n\n".join(filter(None, sections))


def _legend(rows: Sequence[Standing]) -> str:
    legend = "Median milliseconds. A ratio is the other's time over ours."
    if any(row.tuned for row in rows) and any(row.is_untuned for row in rows):
        legend += " In the rows marked †, ours is untuned."
    elif any(row.is_untuned for row in rows):
        legend += " Ours is untuned throughout."
    return legend


def _speed(rows: Sequence[Standing]) -> str:
    def milliseconds(pick: Callable[[Standing], Timing | None]) -> list[str]:
        return [*_cells(rows, pick, "median_ms", ".3f"), "", ""]

    def ratios(values: list[float | None], worst: Callable[..., float] = min) -> list[str]:
        if not (known := [value for value in values if value]):
            return []
        share = f" ({len(known)} of {len(values)})" if len(known) < len(values) else ""
        totals = [f"**{geometric_mean(known):.2f}x**{share}", f"**{worst(known):.2f}x**"]
        return [*(number(value, ".2f", "x") for value in values), *totals]

    return _table(
        {
            "Model": [*_labels(rows), "**Geometric mean**", "**Worst row**"],
            ">Batch": [*(str(row.case.batch) for row in rows), "", ""],
            ">Ours": milliseconds(lambda row: row.ours),
            ">Untuned": milliseconds(lambda row: row.tuned and row.untuned),
            ">Ours, no graph": milliseconds(lambda row: row.without_graph),
            ">ORT best": milliseconds(lambda row: row.ort_best),
            ">ORT default": milliseconds(lambda row: row.ort_default),
            ">torch.compile": milliseconds(lambda row: row.torch),
            ">vs ORT best": ratios([ratio(row.ort_best, row.ours) for row in rows]),
            ">vs torch.compile": ratios([ratio(row.torch, row.ours) for row in rows]),
            ">No graph vs ORT default": ratios(
                [ratio(row.ort_default, row.without_graph) for row in rows]
            ),
            ">Untuned / tuned": ratios([ratio(row.untuned, row.tuned) for row in rows], max),
        }
    )


def _costs(rows: Sequence[Standing]) -> str:
    def mebibytes(pick: Callable[[Standing], Timing | None]) -> list[str]:
        peaks = [getattr(pick(row), "peak_bytes", None) for row in rows]
        return [number(peak and peak / 2**20, ".0f") for peak in peaks]

    return _table(
        {
            "Model": _labels(rows),
            ">Batch": [str(row.case.batch) for row in rows],
            ">Our error": _cells(rows, lambda row: row.ours, "error", ".1e"),
            ">ORT's error": _cells(rows, lambda r: r.ort_default or r.ort_best, "error", ".1e"),
            ">Our cosine": _cells(rows, lambda row: row.ours, "cosine", ".6f"),
            ">Our MiB": mebibytes(lambda row: row.ours),
            ">ORT default's MiB": mebibytes(lambda row: row.ort_default),
            ">ORT best's MiB": mebibytes(lambda row: row.ort_best),
            "ORT best is": [
                _escape(row.ort_best.contender) if row.ort_best else _NOTHING for row in rows
            ],
        }
    )


def _labels(rows: Sequence[Standing]) -> list[str]:
    mixed = any(row.tuned for row in rows)
    return [_escape(row.title) + " †" * (mixed and row.is_untuned) for row in rows]


def _cells(
    rows: Sequence[Standing], pick: Callable[[Standing], Timing | None], field: str, spec: str
) -> list[str]:
    return [number(getattr(pick(row), field, None), spec) for row in rows]


def _table(columns: _Columns) -> str:
    """Empty columns are left out. Those whose heading starts with ">" are aligned to the right."""
    columns = {name: cells for name, cells in columns.items() if set(cells) - {"", _NOTHING}}
    lines = [
        [name.removeprefix(">") for name in columns],
        ["---:" if name.startswith(">") else "---" for name in columns],
        *zip(*columns.values(), strict=True),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape(text: str) -> str:
    return re.sub(r"[\\`*|<>\[\]]", r"\\\g<0>", printable(text))
