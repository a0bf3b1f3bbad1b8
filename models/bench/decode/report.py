"""The decode benchmark's tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import fmean

from ...table import NOTHING, Line, format_table, number
from ..models.contenders import NODES
from ..models.standings import Standing, judged, ratio, standings
from ..results import CaseName, Figures, Results

CARD, CEILINGS = CaseName("the card"), "ceilings"
KERNELS = "kernels of {}"

_LONGEST_NAME = 70
_LONGEST_LAYER = 32
"""In launches."""


def format_decode_results(results: Results) -> str:
    cases = {each.case: each for each in standings(results)}
    bandwidth = cases.pop(CARD).rows[CEILINGS].figures.get("bytes_per_second")
    sections = [
        format_table(_times(each) for each in cases.values()),
        format_table(_standing(each, bandwidth) for each in cases.values()),
        f"A copy moves {bandwidth / 1e9:.0f} GB/s." if bandwidth else "",
    ]
    for each in cases.values():
        for name, row in each.rows.items():
            if kernels := row.figures.get("kernels"):
                title = f"{each.title}, {name}: {len(kernels)} launches"
                sections += [title, format_table(_kernels(kernels))]
            elif name == NODES and not row.failure:
                sections += [f"{each.title}, {name}", format_table(map(_node, row.figures[NODES]))]
    return judged(results).report(sections)


def _times(standing: Standing) -> Line:
    columns = "ours-graph", "ours", "untuned-graph", "untuned", "ort-graph", "ort-default"
    figures = {name: row.figures for name, row in standing.rows.items() if not row.failure}
    return {"row, in ms": standing.title} | {
        f">{name}": number(figures.get(name, {}).get("median_ms"), ".3f")
        for name in (*columns, "torch-compile")
    }


def _standing(standing: Standing, bandwidth: float | None) -> Line:
    ours = _fastest(standing.ours, standing.without_graph)
    stock, rewrite = _fastest(standing.ort_best, standing.ort_default), standing.rewrite or {}
    share = ours["bytes"] / (ours["median_ms"] / 1e3) / bandwidth if ours and bandwidth else None
    left = ", ".join(f"{op} {count}" for op, count in rewrite.get("left", {}).items())
    return {
        "row": standing.title,
        ">vs ORT best": number(ratio(stock, ours), ".2f", "x"),
        ">vs torch.compile": number(ratio(standing.torch, ours), ".2f", "x"),
        ">of bandwidth": number(share, ".0%"),
        ">launches": number(rewrite.get("launches"), "d"),
        ">error": number(ours.get("error"), ".1e"),
        ">ORT's": number(stock.get("error"), ".1e"),
        "left on ORT": left or NOTHING,
    }


def _fastest(*contenders: Figures) -> Figures:
    return min(filter(None, contenders), key=lambda figures: figures["median_ms"], default={})


def _kernels(kernels: Sequence[Figures]) -> Iterator[Line]:
    """In order. Where a sequence repeats, as the layers do, each of its places has one line."""
    names, start = [kernel["name"] for kernel in kernels], 0
    while start < len(names):
        period, repeats = _longest_repetition(names[start:])
        for first in range(start, start + period):
            times = [kernel["us"] for kernel in kernels[first::period][:repeats]]
            yield {
                "kernel": names[first][:_LONGEST_NAME],
                ">times": str(repeats),
                ">us each": f"{fmean(times):.1f}",
                ">us in all": f"{sum(times):.1f}",
            }
        start += period * repeats


def _longest_repetition(names: Sequence[str]) -> tuple[int, int]:
    """The length of a sequence that `names` start with, and how often it comes in a row."""
    best = 1, 1
    for period in range(1, min(_LONGEST_LAYER, len(names) // 2) + 1):
        repeats = 1
        while names[repeats * period :][:period] == names[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best[0] * best[1]:
            best = period, repeats
    return best


def _node(node: Figures) -> Line:
    seconds = node["seconds"]
    return {
        "op": node["op_type"],
        "shapes": node["description"],
        ">times": str(node["count"]),
        ">us each": f"{1e6 * seconds:.1f}",
        ">GB/s": number(node["bytes"] / seconds / 1e9 if seconds else None, ".0f"),
        "choice": node["choice"] or NOTHING,
    }
