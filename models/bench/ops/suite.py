"""Time single ops beside ONNX Runtime's kernels, or PyTorch's where it has none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

from ....graph_rewrites.report import printable
from ...table import NOTHING, format_table, number
from ...workers.process import Job
from ...workers.run import Run, Settings
from ...zoo.catalog import slow_imports
from ..host import Host, measure_ceilings
from .cases import OpCase
from .measure import Row, time_case

_MOST_JOBS = 8
"""Each takes about 2 GB of GPU memory while it prepares."""


@dataclass
class OpResults(Host):
    bytes_per_second: float = 0.0
    flops_per_second: float = 0.0
    rows: list[Row] = field(default_factory=list)


def run_op_benchmark(cases: Sequence[OpCase], device: str, settings: Settings) -> OpResults:
    """In Triton's interpreter this is a rehearsal, with no tuning and meaningless times."""
    results = OpResults.here(device, rows=[Row.of(case) for case in cases])

    async def measure_card() -> None:
        outcome = await run.do("ceilings", Job(partial(measure_ceilings, device, "fp16")))
        if outcome.failure:
            raise RuntimeError(f"cannot measure the card: {outcome.failure}")
        vars(results).update(outcome.value)
        run.save(asdict(results))

    async def measure(index: int, case: OpCase) -> None:
        # With the usual cache, "untuned" would use the winners of an earlier tuning.
        job = Job(partial(time_case, case, device), {"ORT_TRITON_CACHE": str(run.new_folder())})
        outcome = await run.do(case.name, job, lambda row: "FAILED" if row.failures else "done")
        results.rows[index] = outcome.value or Row.of(case, failures=[outcome.failure])
        run.save(asdict(results))

    with Run(settings) as run:
        tasks = [measure_card(), *(measure(*each) for each in enumerate(cases))]
        run.complete(tasks, slow_imports([]), min(settings.jobs, _MOST_JOBS))
    return results


def format_op_results(results: OpResults) -> str:
    """Rates and the speed-up are those of the tuned time, if there is one."""
    lines = []
    for row in results.rows:
        timings = (row.baseline, row.untuned, row.tuned)
        cells = [f"{'*' * t.held_up}{t.seconds * 1e6:.1f}" if t else NOTHING for t in timings]
        if ours := row.tuned or row.untuned:
            bandwidth = row.bytes / ours.seconds
            cells += [
                number(row.baseline.seconds / ours.seconds if row.baseline else None, ".2f", "x"),
                f"{bandwidth / 1e9:.0f}",
                f"{bandwidth / results.bytes_per_second:.0%}",
                number(row.flops / ours.seconds / 1e12 or None, ".0f"),
            ]
        else:
            cells += [NOTHING] * 4
        lines.append([row.name, *cells, *(t.what if t else NOTHING for t in (row.baseline, ours))])
    headings = ["case", ">baseline us", ">untuned us", ">tuned us", ">speed-up", ">GB/s"]
    headings += [">of copy", ">TFLOP/s", "baseline", "candidate"]
    report = [
        f"{printable(results.heading)} Measured ceilings: {results.bytes_per_second / 1e9:.0f} "
        f"GB/s copying, {results.flops_per_second / 1e12:.0f} TFLOP/s in fp16.",
        format_table(headings, lines),
    ]
    if any(cell.startswith("*") for line in lines for cell in line):
        report.append("* The host fell behind the GPU, so this may include launch overhead.")
    report += [f"FAILED {row.name}, {why}" for row in results.rows for why in row.failures]
    return "\n".join(report)
