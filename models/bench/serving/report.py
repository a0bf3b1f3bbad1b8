"""The tables of the serving benchmark, and its figures beside their targets."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...table import NOTHING, Line, escape, format_table, number
from ..results import CaseName, Figures, Results
from .machine import MIB

COLD, WARM, STOCK = "empty cache", "warm", "stock"
STOCK_SEARCHES = {"stock, HEURISTIC": "HEURISTIC", "stock, DEFAULT": "DEFAULT"}
"""Values of `cudnn_conv_algo_search`."""
ORT_DEFAULT, OURS, OURS_FP16 = "ort-default", "ours", "ours-fp16"
SOAK, OUR_MEMORY, STOCK_MEMORY = "soak", "memory, ours", "memory, stock"

_STREAMS = (COLD, WARM, STOCK, *STOCK_SEARCHES)
_CALLS = (ORT_DEFAULT, OURS, OURS_FP16)
_SPEED_UPS = {OURS: ("no options", 2.8, 1.3), OURS_FP16: ("fp16", 4.5, 2.0)}
"""The targets for the geometric mean, and for the worst model."""
_MOST_COUNTED = 5.0
_FLAT_MIB = 8

Cases = Mapping[CaseName, Mapping[str, Figures]]


@dataclass(frozen=True)
class Target:
    subject: str
    what: str
    value: float
    bound: float
    unit: str
    is_floor: bool = False

    @property
    def is_met(self) -> bool:
        return self.value >= self.bound if self.is_floor else self.value <= self.bound


def targets(results: Results) -> list[Target]:
    """The times of a row that failed do not count."""
    cases = {
        name: {label: row.figures for label, row in rows.items() if not row.failure}
        for name, rows in results.by_case().items()
    }
    return [*_stream_targets(cases), *_call_targets(cases), *_memory_targets(cases)]


def format_serving_results(results: Results) -> str:
    rows = results.timings
    streams = (
        _stream_line(row.case, row.contender, row.figures)
        for row in rows
        if row.contender in _STREAMS and row.figures
    )
    calls = (
        _call_line(name, {label: row.figures for label, row in of_case.items()})
        for name, of_case in results.by_case().items()
        if any(of_case[label].figures for label in _CALLS if label in of_case)
    )
    others = (
        {
            "Model": str(row.case),
            "Measurement": row.contender,
            "Figure": name,
            "Value": _text(value),
        }
        for row in rows
        if row.contender not in (*_STREAMS, *_CALLS)
        for name, value in row.figures.items()
        if name != "warnings"
    )
    notes = [
        escape(f"{row.case}, {row.contender}: {note}")
        for row in rows
        for note in _notes(row.figures)
    ]
    tables = map(format_table, (streams, calls, others, map(_target_line, targets(results))))
    return results.report([*tables, "\n".join(notes)])


def _stream_targets(cases: Cases) -> Iterator[Target]:
    for name, rows in cases.items():
        target = partial(Target, str(name))
        stock = [rows[label]["new_ms"] for label in STOCK_SEARCHES if label in rows]
        for label in (WARM, COLD):
            if new := rows.get(label, {}).get("new_ms"):
                yield target(f"{label}: new over seen shape", new / rows[label]["seen_ms"], 2, "x")
                if stock:
                    yield target(
                        f"{label}: new shape, vs ORT's best", min(stock) / new, 20, "x", True
                    )
        if worst := rows.get(COLD, {}).get("worst_ms"):
            yield target(f"{COLD}: worst request", worst, 150, " ms")
        if WARM in rows and STOCK in rows:
            lag = rows[WARM]["first_answer_s"] - rows[STOCK]["first_answer_s"]
            yield target(f"{WARM}: first answer, after ORT's", lag, 0.3, " s")


def _call_targets(cases: Cases) -> Iterator[Target]:
    for label, (title, least_mean, least) in _SPEED_UPS.items():
        ratios = {name: r for name, rows in cases.items() if (r := _speed_up(rows, label))}
        if ratios:
            subject = f"{len(ratios)} model{'s' * (len(ratios) > 1)}"
            plain = statistics.geometric_mean(ratios.values())
            capped = statistics.geometric_mean(min(r, _MOST_COUNTED) for r in ratios.values())
            worst = min(ratios, key=ratios.__getitem__)
            yield Target(subject, f"{title}: geometric mean", plain, least_mean, "x", True)
            what = f"{title}: the same, each at most {_MOST_COUNTED:g}x"
            yield Target(subject, what, capped, least_mean, "x", True)
            yield Target(str(worst), f"{title}: the worst", ratios[worst], least, "x", True)


def _memory_targets(cases: Cases) -> Iterator[Target]:
    for name, rows in cases.items():
        target = partial(Target, str(name))
        if soak := rows.get(SOAK):
            yield target(f"wrong answers in {soak['runs']} runs", soak["wrong_answers"], 0, "")
            for kind in ("host", "pinned", "gpu"):
                yield target(f"{kind} growth", soak[f"{kind}_growth_mib"], _FLAT_MIB, " MiB")
        ours, stock = (_gpu_mib(rows.get(label, {})) for label in (OUR_MEMORY, STOCK_MEMORY))
        if ours and stock:
            yield target("GPU memory over ORT's", ours - stock, 0, " MiB")


def _target_line(target: Target) -> Line:
    return {
        "Model": target.subject,
        "Figure": target.what,
        ">Value": f"{target.value:.2f}".removesuffix(".00") + target.unit,
        "Target": f"{'>=' if target.is_floor else '<='} {target.bound:g}{target.unit}",
        "Met": "yes" if target.is_met else "NO",
    }


def _stream_line(name: CaseName, label: str, figures: Figures) -> Line:
    return {
        "Model": str(name),
        "Session": label,
        ">First answer s": number(figures.get("first_answer_s"), ".2f"),
        ">Requests": number(figures.get("requests"), "d"),
        ">New ms": number(figures.get("new_ms"), ".2f"),
        ">Again ms": number(figures.get("again_ms"), ".2f"),
        ">Seen ms": number(figures.get("seen_ms"), ".2f"),
        ">Worst ms": number(figures.get("worst_ms"), ".1f"),
        ">Background s": number(figures.get("background_s"), ".1f"),
        ">Error": number(figures.get("error"), ".0e"),
    }


def _call_line(name: CaseName, rows: Mapping[str, Figures]) -> Line:
    stock, ours, fp16 = every = [rows.get(label, {}) for label in _CALLS]
    memory = list(map(_gpu_mib, every))
    return {
        "Model": str(name),
        ">ORT ms": number(stock.get("run_ms"), ".2f"),
        ">Ours ms": number(ours.get("run_ms"), ".2f"),
        ">vs ORT": number(_speed_up(rows, OURS), ".2f", "x"),
        ">Error": number(ours.get("error"), ".0e"),
        ">fp16 ms": number(fp16.get("run_ms"), ".2f"),
        ">fp16 vs ORT": number(_speed_up(rows, OURS_FP16), ".2f", "x"),
        ">fp16 error": number(fp16.get("error"), ".0e"),
        "GPU MiB of each": ", ".join(number(m, ".0f") for m in memory) if any(memory) else NOTHING,
    }


def _speed_up(rows: Mapping[str, Figures], label: str) -> float | None:
    stock, ours = (rows.get(each, {}).get("run_ms") for each in (ORT_DEFAULT, label))
    return stock / ours if stock and ours else None


def _gpu_mib(figures: Figures) -> float | None:
    return figures["peak_bytes"] / MIB if "peak_bytes" in figures else None


def _notes(figures: Figures) -> Iterator[str]:
    yield from dict.fromkeys(figures.get("warnings", ()))
    if figures.get("background_ended") is False:
        yield "it was timed while its background work went on"


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(_text, value)) or NOTHING
    return NOTHING if value is None else str(value)
