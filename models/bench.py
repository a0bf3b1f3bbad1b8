"""Time models on ort-triton, stock ONNX Runtime and torch.compile, each in its own process."""

from __future__ import annotations

import itertools
import os
import platform
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from .. import ep
from ..graph_rewrites.report import printable
from .cases import Case, file_case, zoo_case
from .contenders import Contender
from .measure import profile_case, time_contender, tune_case
from .results import CaseName, Profile, Results, Timing
from .versions import library_versions
from .workers import Job, Outcome, run_in_turns, run_together
from .zoo import ZooModel, name_and_weights


@dataclass(frozen=True)
class Benchmark:
    models: Sequence[ZooModel | Path]
    contenders: Sequence[Contender]
    precisions: Sequence[str] = ("fp16",)
    batches: Sequence[int] = (1,)
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    exporter: str = "dynamo"
    device: str = "cuda"
    runs: int = 200
    jobs: int = 1
    timeout: float | None = None
    profile_nodes: bool = False
    keep_caches: bool = False
    verbose: bool = False


@dataclass(frozen=True)
class _Step:
    case: CaseName
    label: str
    """A contender's name, "tuning" or "nodes"."""
    job: Job
    stage: int
    """Workers that prepare together wait for the slowest, so like runs with like."""


_STAGES = {"torch": 0, "ours": 1, "ort": 2, "tuned": 3}


def run_benchmark(benchmark: Benchmark, json_path: Path | None = None) -> Results:
    """The JSON file is current after each measurement, so an interrupted run keeps its rows."""
    started = time.monotonic()
    results = _describe_host(benchmark)
    names: list[CaseName] = []
    contenders = [contender.name for contender in benchmark.contenders]

    def record(case: CaseName, label: str, outcome: Outcome) -> None:
        fields = {"failure": outcome.failure} if outcome.failure else outcome.value
        verdict = f"FAILED: {outcome.failure}" if outcome.failure else "done"
        if label == "nodes":
            results.profiles.append(Profile(case, **fields))
        elif label in contenders:
            timing = Timing(case, label, **fields)
            if not timing.failure:
                timing = replace(timing, peak_bytes=outcome.peak_bytes)
                verdict = f"{timing.median_ms:.3f} ms, error {timing.error:.1e}"
            results.timings.append(timing)
            results.timings.sort(key=lambda t: (names.index(t.case), contenders.index(t.contender)))
        if json_path:
            results.save(json_path)
        elapsed = time.monotonic() - started
        print(printable(f"[{elapsed:4.0f} s] {case}, {label}: {verdict}"), file=sys.stderr)
        if benchmark.verbose:
            print(outcome.log, end="", file=sys.stderr)

    with tempfile.TemporaryDirectory(prefix="ort-triton-bench-") as scratch:
        steps: list[_Step] = []
        for name, outcome in _prepare_cases(benchmark, Path(scratch)).items():
            names.append(name)
            if outcome.failure:
                for contender in contenders:
                    record(name, contender, outcome)
            else:
                steps += _steps(benchmark, name, outcome.value, Path(scratch))
        steps.sort(key=lambda step: step.stage)
        gauge = _gpu_bytes_in_use if benchmark.device == "cuda" else None
        if gauge:
            gauge()  # The first call makes this process's own context.
        jobs = [step.job for step in steps]
        for index, outcome in run_in_turns(jobs, benchmark.jobs, benchmark.timeout, gauge):
            record(steps[index].case, steps[index].label, outcome)
    return results


def _prepare_cases(benchmark: Benchmark, scratch: Path) -> dict[CaseName, Outcome]:
    wanted = list(itertools.product(benchmark.models, benchmark.precisions, benchmark.batches))
    jobs = [
        Job(
            partial(zoo_case, model, precision, batch, benchmark.exporter)
            if isinstance(model, ZooModel)
            else partial(
                file_case, model, precision, batch, benchmark.dims, benchmark.shapes, _new(scratch)
            ),
        )
        for model, precision, batch in wanted
    ]
    outcomes = dict(run_together(jobs, benchmark.jobs, benchmark.timeout))

    cases = {}
    for index, (model, precision, batch) in enumerate(wanted):
        if case := outcomes[index].value:  # A user's file may have fixed both for itself.
            precision = case.precision
            batch = next((len(array) for array in case.feeds.values() if array.ndim), 1)
        cases[CaseName(*name_and_weights(model), precision, batch)] = outcomes[index]
    return cases


def _steps(benchmark: Benchmark, name: CaseName, case: Case, scratch: Path) -> Iterator[_Step]:
    device, tuning_folder = benchmark.device, _new(scratch)

    def environment(folder: Path, tuned: bool) -> dict[str, str]:
        """Empty caches, except that whatever follows tuning shares the tuner's."""
        caches = ["ORT_TRITON_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"]
        if benchmark.keep_caches:
            caches = [] if tuned else ["ORT_TRITON_CACHE"]
        return {cache: str((tuning_folder if tuned else folder) / cache) for cache in caches}

    tuning = any(contender.tuned for contender in benchmark.contenders)
    if tuning:
        folder = _new(scratch)
        work = partial(tune_case, case, device, folder, tuning_folder)
        yield _Step(name, "tuning", Job(work, environment(folder, True)), _STAGES["tuned"])
    for contender in benchmark.contenders:
        if contender.runtime == "torch" and isinstance(case.model, Path):
            continue
        folder = _new(scratch)
        job = Job(
            partial(time_contender, contender, case, device, benchmark.runs, folder, tuning_folder),
            environment(folder, contender.tuned),
        )
        stage = _STAGES["tuned" if contender.tuned else contender.runtime]
        yield _Step(name, contender.name, job, stage)
    if benchmark.profile_nodes:
        folder = _new(scratch)
        job = Job(
            partial(profile_case, case, device, folder, tuning_folder), environment(folder, tuning)
        )
        yield _Step(name, "nodes", job, _STAGES["tuned"])


def _new(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch))


def _gpu_bytes_in_use() -> int:
    import torch

    free, total = torch.cuda.mem_get_info()
    return total - free


def _describe_host(benchmark: Benchmark) -> Results:
    on_gpu = benchmark.device == "cuda"
    if on_gpu and ep.execution_mode() is not ep.Mode.CUDA:
        raise RuntimeError(
            "bench needs an NVIDIA GPU, with TRITON_INTERPRET unset; "
            "`--from RESULTS.json` shows stored results without one"
        )
    import torch

    return Results(
        card=torch.cuda.get_device_name() if on_gpu else "the CPU, with no GPU kernels or graphs",
        date=datetime.now(UTC).date().isoformat(),
        versions=library_versions(on_gpu) | {"python": platform.python_version()},
        settings={
            "cores": len(os.sched_getaffinity(0)),
            "jobs": benchmark.jobs,
            "runs": benchmark.runs,
            "exporter": benchmark.exporter,
            "empty_caches": not benchmark.keep_caches,
        },
    )
