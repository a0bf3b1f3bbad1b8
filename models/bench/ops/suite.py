"""Time single ops beside ONNX Runtime's kernels, or PyTorch's where it has none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from ...table import NOTHING, Line, format_table, number
from ...workers.process import Job
from ...workers.run import Settings
from ...zoo.catalog import slow_imports
from ..host import measure_ceilings
from ..results import CaseName, Figures, Results
from ..steps import Benchmark, Step
from .cases import OpCase
from .measure import time_case

_CARD = CaseName("the card")
_MOST_JOBS = 8
"""Each takes about 2 GB of GPU memory while it prepares."""


def run_op_benchmark(cases: Sequence[OpCase], device: str, settings: Settings) -> Results:
    """In Triton's interpreter this is a rehearsal, with no tuning and meaningless times."""
    with Benchmark("bench-ops", device, settings) as run:
        steps = [Step(_CARD, "ceilings", Job(partial(measure_ceilings, device, "fp16")))]
        for case in cases:
            job = Job(partial(time_case, case, device), run.cache_without_tuning())
            steps.append(Step(CaseName(case.name), "plan", job, then=iter))
        run.take(steps, slow_imports([]), min(settings.jobs, _MOST_JOBS))
    return run.results


def format_op_results(results: Results) -> str:
    cases = {
        case: {name: row.figures for name, row in rows.items() if not row.failure}
        for case, rows in results.by_case().items()
    }
    sections = []
    if ceilings := cases.pop(_CARD).get("ceilings", {}):
        sections.append(
            f"Measured ceilings: {ceilings['bytes_per_second'] / 1e9:.0f} GB/s copying, "
            f"{ceilings['flops_per_second'] / 1e12:.0f} TFLOP/s in fp16."
        )
    timed = {case: rows for case, rows in cases.items() if rows.keys() & {"untuned", "tuned"}}
    sections.append(format_table(_line(case, rows, ceilings) for case, rows in timed.items()))
    if any(row.figures.get("held_up") for row in results.timings):
        sections.append("* The host fell behind the GPU, so this may include launch overhead.")
    return results.report(sections)


def _line(case: CaseName, rows: Mapping[str, Figures], ceilings: Figures) -> Line:
    """Rates and the speed-up are those of the tuned time, if there is one."""

    def microseconds(row: Figures | None) -> str:
        return f"{'*' * row['held_up']}{row['seconds'] * 1e6:.1f}" if row else NOTHING

    baseline, ours = rows.get("baseline"), rows.get("tuned") or rows["untuned"]
    bandwidth, rate = (rows["plan"][amount] / ours["seconds"] for amount in ("bytes", "flops"))
    return {
        "case": case.model,
        ">baseline us": microseconds(baseline),
        ">untuned us": microseconds(rows.get("untuned")),
        ">tuned us": microseconds(rows.get("tuned")),
        ">speed-up": f"{baseline['seconds'] / ours['seconds']:.2f}x" if baseline else NOTHING,
        ">GB/s": f"{bandwidth / 1e9:.0f}",
        ">of copy": f"{bandwidth / ceilings['bytes_per_second']:.0%}" if ceilings else NOTHING,
        ">TFLOP/s": number(rate / 1e12 or None, ".0f"),
        "baseline": baseline["what"] if baseline else NOTHING,
        "candidate": ours["what"],
    }
