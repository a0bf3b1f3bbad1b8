"""A benchmark's results as tables: for a terminal, and as Markdown for publishing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from ...table import NOTHING, Line, escape, format_table, number
from ...workers.process import NOT_REACHED
from ..results import Figures, Results, Row
from .contenders import NODES
from .standings import MOST_GAIN, Standing, judged, ratio, standings


class _Ratio(NamedTuple):
    of: Callable[[Standing], float | None]
    most: float = math.inf
    """The most that a row counts as in the mean."""
    worst: Callable[[list[float]], float] = min


_RATIOS = {
    ">vs ORT best": _Ratio(lambda row: ratio(row.ort_best, row.ours), MOST_GAIN),
    ">vs torch.compile": _Ratio(lambda row: ratio(row.torch, row.ours), MOST_GAIN),
    ">vs max-autotune": _Ratio(lambda row: ratio(row.torch_autotuned, row.ours), MOST_GAIN),
    ">vs our fp16": _Ratio(lambda row: ratio(row.in_fp16, row.ours)),
    ">No graph vs ORT default": _Ratio(lambda row: ratio(row.ort_default, row.without_graph)),
    ">Untuned / tuned": _Ratio(lambda row: ratio(row.untuned, row.tuned), worst=max),
}


def summarise(results: Results) -> str:
    rows = [row for row in results.timings if row.failure != NOT_REACHED]
    sections = [format_profile(row) for row in rows if row.contender == NODES and not row.failure]
    sections.append(format_table(_timing(row) for row in rows if row.contender != NODES))
    for precision, cases in _by_precision(results):
        if any(case.ours or case.without_graph for case in cases):
            sections += [escape(f"{precision}. {_legend(cases)}"), _speed(cases, markdown=False)]
        sections.append(_leftovers(cases, markdown=False))
    return judged(results).report(sections)


def format_markdown(results: Results) -> str:
    """For each precision, tables of speed, of error and memory, and of what is left."""
    sections = []
    for precision, cases in _by_precision(results):
        sections += [f"### {escape(precision, markdown=True)}", _legend(cases)]
        sections += [_speed(cases, markdown=True), _costs(cases), _leftovers(cases, markdown=True)]
    return judged(results).report(sections, markdown=True)


def format_profile(profile: Row) -> str:
    """A node's floor is the larger of its arithmetic and its traffic, each at the ceiling."""

    def times(seconds: float, floor: float) -> dict[str, str]:
        return {
            ">us": f"{seconds * 1e6:.1f}",
            ">floor": f"{floor * 1e6:.1f}",
            ">x floor": number(seconds / floor if floor else None, ".1f"),
        }

    figures = profile.figures
    rate, bandwidth = figures["flops_per_second"], figures["bytes_per_second"]
    lines, total, total_floor = [], 0.0, 0.0
    for node in figures["nodes"]:
        floor, bound = max((node["flops"] / rate, "math"), (node["bytes"] / bandwidth, "memory"))
        total, total_floor = total + node["seconds"], total_floor + floor
        label = {"node": node["name"], "op": node["op_type"], "shapes": node["description"]}
        remarks = {"bound": bound, "choice": node["choice"]}
        lines.append(label | times(node["seconds"], floor) | remarks)
    heading = (
        f"{profile.case}, {'tuned' if figures['tuned'] else 'untuned'}. "
        f"Measured ceilings: {bandwidth / 1e12:.2f} TB/s, {rate / 1e12:.0f} TFLOP/s."
    )
    table = format_table(lines, [{"node": "total"} | times(total, total_floor)])
    return f"{escape(heading)}\n{table}"


def _timing(row: Row) -> Line:
    figure = row.figures.get
    return {
        "model": row.case.model,
        "weights": str(row.case.weights),
        "precision": str(row.case.precision),
        ">batch": str(row.case.batch),
        "contender": row.contender,
        ">ms": "FAILED" if row.failure else _milliseconds(row.figures),
        ">p10-p90": NOTHING if row.failure else f"{figure('p10_ms'):.3f}-{figure('p90_ms'):.3f}",
        ">error": number(figure("error"), ".1e"),
        ">cosine": number(figure("cosine"), ".6f"),
        ">first run": number(figure("first_run_seconds"), ".1f", " s"),
        ">tuning": number(figure("tuning_seconds"), ".0f", " s"),
        ">GPU MiB": _mebibytes(row.figures),
    }


def _by_precision(results: Results) -> Iterator[tuple[str, list[Standing]]]:
    rows = standings(results)
    for precision in dict.fromkeys(row.case.precision for row in rows):
        yield str(precision), [row for row in rows if row.case.precision == precision]


def _legend(rows: Sequence[Standing]) -> str:
    legend = "Median milliseconds. A ratio is the other's time over ours."
    if any(row.tuned for row in rows) and any(row.is_untuned for row in rows):
        legend += " In the rows marked †, ours is untuned."
    elif any(row.is_untuned for row in rows):
        legend += " Ours is untuned throughout."
    if any((each.of(row) or 0) > each.most for each in _RATIOS.values() for row in rows):
        legend += (
            f" In the means against ORT best and torch.compile, none counts as over {MOST_GAIN:g}x."
        )
    return legend


def _speed(rows: Sequence[Standing], markdown: bool) -> str:
    means, worst = {"Model": "Geometric mean"}, {"Model": "Worst row"}
    for heading, column in _RATIOS.items():
        if known := list(filter(None, map(column.of, rows))):
            share = f" ({len(known)} of {len(rows)})" if len(known) < len(rows) else ""
            mean = geometric_mean(min(each, column.most) for each in known)
            means[heading] = f"{mean:.2f}x{share}"
            worst[heading] = f"{column.worst(known):.2f}x"
    lines = (
        {
            **_label(row, rows),
            ">Ours": _milliseconds(row.ours),
            ">Untuned": _milliseconds(row.tuned and row.untuned),
            ">Ours, no graph": _milliseconds(row.without_graph),
            ">ORT best": _milliseconds(row.ort_best),
            ">ORT default": _milliseconds(row.ort_default),
            ">ORT on the CPU": _milliseconds(row.ort_cpu),
            ">Our fp16": _milliseconds(row.in_fp16),
            ">torch.compile": _milliseconds(row.torch),
            ">max-autotune": _milliseconds(row.torch_autotuned),
            **{heading: number(each.of(row), ".2f", "x") for heading, each in _RATIOS.items()},
        }
        for row in rows
    )
    return format_table(lines, [means, worst], markdown)


def _costs(rows: Sequence[Standing]) -> str:
    lines = (
        {
            **_label(row, rows),
            ">Our error": number(row.ours.get("error"), ".1e"),
            ">ORT's error": number(row.stock.get("error"), ".1e"),
            ">Our cosine": number(row.ours.get("cosine"), ".6f"),
            ">Our MiB": _mebibytes(row.ours),
            ">ORT default's MiB": _mebibytes(row.ort_default),
            ">ORT best's MiB": _mebibytes(row.ort_best),
            "ORT best is": row.ort_best.get("contender", NOTHING),
        }
        for row in rows
    )
    return format_table(lines, markdown=True)


def _leftovers(rows: Sequence[Standing], markdown: bool) -> str:
    lines = (
        {
            **_label(row, rows),
            ">Nodes left on ORT": str(sum(facts["left"].values())),
            ">Movement, Softmax, MatMul": str(facts["core_left"]),
            "By op": ", ".join(f"{count} {op}" for op, count in facts["left"].items()) or NOTHING,
        }
        for row in rows
        if (facts := row.rewrite)
    )
    return format_table(lines, markdown=markdown)


def _label(row: Standing, among: Sequence[Standing]) -> Line:
    stands_out = row.is_untuned and any(other.tuned for other in among)
    return {"Model": row.title + " †" * stands_out, ">Batch": str(row.case.batch)}


def _milliseconds(figures: Figures) -> str:
    return number(figures.get("median_ms"), ".3f")


def _mebibytes(figures: Figures) -> str:
    return number((size := figures.get("peak_bytes")) and size / 2**20, ".0f")
