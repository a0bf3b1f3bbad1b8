"""A benchmark's results as tables: the times, the ratios between them, and what went wrong."""

from __future__ import annotations

from dataclasses import replace
from statistics import geometric_mean

from ....graph_rewrites.report import printable
from ...table import format_table, number
from ...validate.accuracy import ROUNDOFF, cosine_problem, error_limit
from .contenders import CONTENDERS, ORT_BEST, TORCH_BEST
from .profiles import format_profile
from .results import NOT_REACHED, CaseName, Results, Timing

_Columns = dict[str, tuple[tuple[str, ...], ...]]
"""For each heading, the contenders above and below the line. The fastest of each counts."""

_RATIOS: _Columns = {
    "ORT best / ours": (ORT_BEST, ("ours-graph",)),
    "torch.compile / ours": (TORCH_BEST, ("ours-graph",)),
    "ORT default / ours, no graph": (("ort-default",), ("ours",)),
    "untuned / ours": (("untuned-graph",), ("ours-graph",)),
}
_UNTUNED_RATIOS: _Columns = {
    "ORT best / untuned": (ORT_BEST, ("untuned-graph",)),
    "torch.compile / untuned": (TORCH_BEST, ("untuned-graph",)),
    "ORT default / untuned, no graph": (("ort-default",), ("untuned",)),
}


def summarise(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    sections = [
        *(format_profile(profile) for profile in results.profiles if not profile.failure),
        printable(f"{results.card}, {results.date}. {versions}."),
        _timings(results),
        _ratios(results, _RATIOS) or _ratios(results, _UNTUNED_RATIOS),
        "\n".join(problems(results)),
    ]
    return "\n\n".join(filter(None, sections))


def problems(results: Results) -> list[str]:
    """Every failure, and every time that our error was too far above stock ONNX Runtime's."""
    found = [f"{each.case}, nodes: {each.failure}" for each in results.profiles if each.failure]
    for timing in results.timings:
        if timing.failure == NOT_REACHED:
            found.append(f"{timing.case}: the run ended before all its contenders were timed")
        elif problem := timing.failure or _inaccuracy(results, timing):
            found.append(f"{timing.case}, {timing.contender}: {problem}")
    return [printable(problem) for problem in dict.fromkeys(found)]


def has_failed(results: Results) -> bool:
    """Not every variant of ORT best runs every model, so one of them is enough."""
    needed = [
        timing
        for timing in results.timings
        if not (timing.failure and timing.contender in ORT_BEST)
        or not results.fastest(timing.case, ORT_BEST)
    ]
    return bool(problems(replace(results, timings=needed)))


def _inaccuracy(results: Results, timing: Timing) -> str | None:
    ours = [name for name, contender in CONTENDERS.items() if contender.runtime == "ours"]
    stock = results.fastest(timing.case, ["ort-default"]) or results.fastest(timing.case, ORT_BEST)
    precision = timing.case.precision
    if timing.contender not in ours or timing.error is None:
        return None
    if problem := cosine_problem(timing.cosine, precision):
        return problem
    if not stock or stock.error is None:
        return None
    limit = error_limit(stock.error, ROUNDOFF["tf32" if precision == "fp32" else precision])
    if timing.error <= limit:
        return None
    return f"its error of {timing.error:.2e} is above the limit of {limit:.2e}"


def _timings(results: Results) -> str:
    headings = ["model", "weights", "precision", ">batch", "contender", ">ms", ">p10-p90"]
    return format_table(
        [*headings, ">error", ">cosine", ">first run", ">tuning", ">GPU MiB"],
        [
            [
                timing.case.model,
                timing.case.weights,
                timing.case.precision,
                str(timing.case.batch),
                timing.contender,
                "FAILED" if timing.failure else number(timing.median_ms, ".3f"),
                "-" if timing.failure else f"{timing.p10_ms:.3f}-{timing.p90_ms:.3f}",
                number(timing.error, ".1e"),
                number(timing.cosine, ".6f"),
                number(timing.first_run_seconds, ".1f", " s"),
                number(timing.tuning_seconds, ".0f", " s"),
                number(timing.peak_bytes and timing.peak_bytes / 2**20, ".0f"),
            ]
            for timing in results.timings
            if timing.failure != NOT_REACHED
        ],
    )


def _ratios(results: Results, columns: _Columns) -> str:
    def ratio(case: CaseName, sides: tuple[tuple[str, ...], ...]) -> float | None:
        above, below = (results.milliseconds(case, side) for side in sides)
        return above / below if above and below else None

    cases = results.cases()
    cells = {}
    for heading, sides in columns.items():
        ratios = [ratio(case, sides) for case in cases]
        if known := [each for each in ratios if each]:
            mean = f"{geometric_mean(known):.2f}x"
            if len(known) < len(cases):
                mean += f" ({len(known)} of {len(cases)})"
            cells[f">{heading}"] = [*(number(each, ".2f", "x") for each in ratios), mean]
    if not cells:
        return ""
    labels = [*map(str, cases), "geometric mean"]
    return format_table(["", *cells], zip(labels, *cells.values(), strict=True))
