"""What `bench-ops` measured, and its table."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...table import format_table, number


@dataclass(frozen=True)
class Timing:
    what: str
    """The baseline's kernels, or our candidate."""
    seconds: float
    held_up: bool
    """The GPU started before all runs were queued, so launch overhead may be included."""
    error: float = 0.0


@dataclass
class Row:
    name: str
    shapes: dict[str, tuple[int, ...]]
    bytes: int = 0
    """The least that must cross memory: each input and the output once."""
    flops: int = 0
    baseline: Timing | None = None
    untuned: Timing | None = None
    tuned: Timing | None = None
    failures: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def attempting(self, stage: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(f"{stage}: {type(error).__name__}: {str(error).strip()}")


@dataclass
class OpResults:
    card: str
    date: str
    versions: dict[str, str]
    bytes_per_second: float
    flops_per_second: float
    rows: list[Row]
    stage_seconds: dict[str, float] = field(default_factory=dict)


def format_op_results(results: OpResults) -> str:
    """Rates and the speed-up are those of the tuned time, if there is one."""
    lines = []
    for row in results.rows:
        timings = (row.baseline, row.untuned, row.tuned)
        cells = [
            f"{'*' * timing.held_up}{timing.seconds * 1e6:.1f}" if timing else "-"
            for timing in timings
        ]
        if ours := row.tuned or row.untuned:
            bandwidth = row.bytes / ours.seconds
            cells += [
                number(row.baseline.seconds / ours.seconds if row.baseline else None, ".2f", "x"),
                f"{bandwidth / 1e9:.0f}",
                f"{bandwidth / results.bytes_per_second:.0%}",
                number(row.flops / ours.seconds / 1e12 or None, ".0f"),
            ]
        else:
            cells += ["-"] * 4
        lines.append([row.name, *cells, *(t.what if t else "-" for t in (row.baseline, ours))])
    headings = ["case", ">baseline us", ">untuned us", ">tuned us", ">speed-up", ">GB/s"]
    headings += [">of copy", ">TFLOP/s", "baseline", "candidate"]
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    report = [
        f"{results.card}; {versions}. Measured ceilings: {results.bytes_per_second / 1e9:.0f} GB/s "
        f"copying, {results.flops_per_second / 1e12:.0f} TFLOP/s in fp16.",
        format_table(headings, lines),
    ]
    if any(cell.startswith("*") for line in lines for cell in line):
        report.append("* The host fell behind the GPU, so this may include launch overhead.")
    report += [f"FAILED {row.name}, {why}" for row in results.rows for why in row.failures]
    return "\n".join(report)
