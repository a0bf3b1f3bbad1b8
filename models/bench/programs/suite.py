"""Replay each recording under `install`, and on ONNX Runtime in each of its settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from ...sessions import default_device
from ...table import Line, format_table, number
from ...workers.process import Job
from ...workers.run import Settings, usable_cores
from ...zoo.catalog import slow_imports
from ..results import CaseName, Figures, Results
from ..steps import Benchmark, Step
from .recording import Recording
from .replay import Replay

_OURS = {"ours, fp32": None, "ours, fp16": "fp16"}
_ON_THE_CPU = "ORT, CPU provider"
_SEARCH = "cudnn_conv_algo_search"
_SETTINGS: dict[str, dict[str, str]] = {
    "ORT, HEURISTIC": {_SEARCH: "HEURISTIC"},
    "ORT, DEFAULT": {_SEARCH: "DEFAULT"},
    "ORT, the program's own": {},
    "ORT, HEURISTIC, NHWC": {_SEARCH: "HEURISTIC", "prefer_nhwc": "1"},
}
_PASSES = {"new_ms": "new", "again_ms": "again"}


def run_program_benchmark(
    recordings: Sequence[Recording],
    models: Path,
    precisions: Sequence[str],
    install: Callable[..., None],
    settings: Settings,
) -> Results:
    """With no GPU this is a rehearsal, whose times mean nothing."""
    for name in (name for each in recordings for name in each.cuda_options):
        if not (models / name).is_file():
            raise ValueError(f"{models} has no {name}")
    device = default_device()

    def steps(replay: Replay) -> Iterator[Step]:
        case = CaseName(replay.recording.name)
        for label in dict.fromkeys(f"ours, {precision}" for precision in precisions):
            work = partial(replay.time_ours, partial(install, precision=_OURS[label]))
            yield Step(case, label, Job(work, run.empty_caches(), cores=len(usable_cores())))
        settings = _distinct_settings(replay.recording) if device == "cuda" else ()
        for rank, (label, setting) in enumerate(settings):  # The slowest to measure go last.
            yield Step(case, label, Job(partial(replay.time_stock, device, setting), rank=(rank,)))
        work = partial(replay.time_stock, "cpu", {})
        yield Step(case, _ON_THE_CPU, Job(work, cores=len(usable_cores())))

    def first_step(recording: Recording) -> Step:
        replay = Replay(recording, models, run.new_folder() / "answers")
        job = Job(replay.make_reference)
        return Step(CaseName(recording.name), "reference", job, then=lambda _: steps(replay))

    with Benchmark("bench-programs", device, settings) as run:
        run.take(map(first_step, recordings), slow_imports([]))
    return run.results


def _distinct_settings(recording: Recording) -> Iterator[tuple[str, dict[str, str]]]:
    for label, setting in _SETTINGS.items():
        own = recording.cuda_options.values()
        if not setting or any(options | setting != options for options in own):
            yield label, setting


def format_program_results(results: Results) -> str:
    sections = []
    for case, rows in results.by_case().items():
        timed = {name: row.figures for name, row in rows.items() if not row.failure}
        sections += [f"{case}:", format_table(_line(name, timed) for name in timed)]
    return results.report(sections)


def _line(name: str, timed: Mapping[str, Figures]) -> Line:
    """A ratio is over the requests that both sides ran."""
    figures = timed[name]
    line = {"contender": name, ">requests": str(len(figures["new_ms"]))}
    for key, title in _PASSES.items():
        rivals = (timed[rival][key] for rival in timed if rival not in _OURS and name in _OURS)
        ratios = (sum(times) / sum(figures[key][: len(times)]) for times in rivals)
        line[f">{title} ms"] = number(fmean(figures[key]), ".1f")
        line[f">{title}, vs ORT best"] = number(min(ratios, default=None), ".2f", "x")
    line[">error"] = number(figures.get("error"), ".1e")
    return line | {">answers of another length": number(figures.get("other_lengths") or None, "d")}
