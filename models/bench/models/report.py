"""A benchmark's results as tables: for a terminal, and as Markdown for publishing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from statistics import geometric_mean

from ....graph_rewrites.report import printable
from ...table import MARKDOWN, NOTHING, PLAIN, Style, format_table, number
from .profiles import format_profile
from .results import NOT_REACHED, Results, Timing
from .standings import Standing, problems, ratio, standings


def summarise(results: Results) -> str:
    sections = [format_profile(profile) for profile in results.profiles if not profile.failure]
    sections += [printable(results.heading), _timings(results)]
    for precision, rows in _by_precision(results):
        if any(row.ours or row.without_graph for row in rows):
            sections += [printable(f"{precision}. {_legend(rows)}"), _speed(rows, PLAIN)]
    return "\n\n".join(filter(None, [*sections, "\n".join(problems(results))]))


def format_markdown(results: Results) -> str:
    """For each precision, a table of speed and one of error and memory."""
    escape = MARKDOWN.escape
    sections = [escape(results.heading)]
    for precision, rows in _by_precision(results):
        sections += [
            f"### {escape(precision)}",
            _legend(rows),
            _speed(rows, MARKDOWN),
            _costs(rows),
        ]
    sections.append("\n".join(f"- {escape(problem)}" for problem in problems(results)))
    return "\n\n".join(filter(None, sections))


def _timings(results: Results) -> str:
    def cells(row: Timing) -> list[str]:
        return [
            *(row.case.model, row.case.weights, row.case.precision, str(row.case.batch)),
            row.contender,
            "FAILED" if row.failure else number(row.median_ms, ".3f"),
            NOTHING if row.failure else f"{row.p10_ms:.3f}-{row.p90_ms:.3f}",
            number(row.error, ".1e"),
            number(row.cosine, ".6f"),
            number(row.first_run_seconds, ".1f", " s"),
            number(row.tuning_seconds, ".0f", " s"),
            number(row.peak_mib, ".0f"),
        ]

    headings = ["model", "weights", "precision", ">batch", "contender", ">ms", ">p10-p90"]
    headings += [">error", ">cosine", ">first run", ">tuning", ">GPU MiB"]
    return format_table(headings, (cells(t) for t in results.timings if t.failure != NOT_REACHED))


def _by_precision(results: Results) -> Iterator[tuple[str, list[Standing]]]:
    rows = standings(results)
    for precision in dict.fromkeys(row.case.precision for row in rows):
        yield precision, [row for row in rows if row.case.precision == precision]


def _legend(rows: Sequence[Standing]) -> str:
    legend = "Median milliseconds. A ratio is the other's time over ours."
    if any(row.tuned for row in rows) and any(row.is_untuned for row in rows):
        legend += " In the rows marked †, ours is untuned."
    elif any(row.is_untuned for row in rows):
        legend += " Ours is untuned throughout."
    return legend


def _speed(rows: Sequence[Standing], style: Style) -> str:
    def milliseconds(role: str) -> list[str]:
        return [*_figures(rows, role, "median_ms", ".3f"), "", ""]

    def ratios(above: str, below: str, worst: Callable[..., float] = min) -> list[str]:
        values = [ratio(*attrgetter(above, below)(row)) for row in rows]
        if not (known := [value for value in values if value]):
            return []
        share = f" ({len(known)} of {len(values)})" if len(known) < len(values) else ""
        mean, last = (style.bold(f"{each:.2f}x") for each in (geometric_mean(known), worst(known)))
        return [*(number(value, ".2f", "x") for value in values), mean + share, last]

    return style.of_columns(
        {
            "Model": [*_labels(rows, style), *map(style.bold, ("Geometric mean", "Worst row"))],
            ">Batch": [*(str(row.case.batch) for row in rows), "", ""],
            ">Ours": milliseconds("ours"),
            ">Untuned": milliseconds("before_tuning"),
            ">Ours, no graph": milliseconds("without_graph"),
            ">ORT best": milliseconds("ort_best"),
            ">ORT default": milliseconds("ort_default"),
            ">torch.compile": milliseconds("torch"),
            ">vs ORT best": ratios("ort_best", "ours"),
            ">vs torch.compile": ratios("torch", "ours"),
            ">No graph vs ORT default": ratios("ort_default", "without_graph"),
            ">Untuned / tuned": ratios("untuned", "tuned", max),
        }
    )


def _costs(rows: Sequence[Standing]) -> str:
    return MARKDOWN.of_columns(
        {
            "Model": _labels(rows, MARKDOWN),
            ">Batch": [str(row.case.batch) for row in rows],
            ">Our error": _figures(rows, "ours", "error", ".1e"),
            ">ORT's error": _figures(rows, "stock", "error", ".1e"),
            ">Our cosine": _figures(rows, "ours", "cosine", ".6f"),
            ">Our MiB": _figures(rows, "ours", "peak_mib", ".0f"),
            ">ORT default's MiB": _figures(rows, "ort_default", "peak_mib", ".0f"),
            ">ORT best's MiB": _figures(rows, "ort_best", "peak_mib", ".0f"),
            "ORT best is": [*map(MARKDOWN.escape, _figures(rows, "ort_best", "contender", "s"))],
        }
    )


def _labels(rows: Sequence[Standing], style: Style) -> list[str]:
    mixed = any(row.tuned for row in rows)
    return [style.escape(row.title) + " †" * (mixed and row.is_untuned) for row in rows]


def _figures(rows: Sequence[Standing], role: str, field: str, spec: str) -> list[str]:
    return [number(getattr(getattr(row, role), field, None), spec) for row in rows]
