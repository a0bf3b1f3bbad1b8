"""Time models on ort-triton, stock ONNX Runtime and torch.compile, each in its own process.

A case is a chain of jobs: prepare it, make each form of its model once, tune, and time each
contender. Earlier cases go first at every step, so a run that is cut short has whole cases.
"""

from __future__ import annotations

import itertools
import math
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from .... import ep
from ....ep.compile import cache
from ....graph_rewrites.report import printable
from ...workers.gpu_memory import open_gauge
from ...workers.pool import Job, Outcome, Pool
from ...zoo.catalog import ZooModel, name_and_weights, slow_imports
from ..versions import library_versions
from .cases import Case, file_case, zoo_case
from .contenders import CONTENDERS, REWRITTEN, USUAL, Contender
from .forms import FORMS, applies
from .measure import profile_case, time_contender, tune_case
from .results import NOT_REACHED, CaseName, Profile, Results, Timing

_Then = Callable[[Outcome], None]

_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
_CORES_FOR_TUNING = 8


@dataclass(frozen=True)
class Suite:
    """Each model at each precision and batch size, or with each file of `inputs`."""

    models: Sequence[ZooModel | Path]
    contenders: Sequence[Contender]
    precisions: Sequence[str] = ("fp16",)
    batches: Sequence[int] = (1,)
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    inputs: Sequence[Path] = ()
    exporter: str = "dynamo"
    profile_nodes: bool = False


@dataclass(frozen=True)
class Benchmark:
    suites: Sequence[Suite]
    device: str = "cuda"
    runs: int = 200
    jobs: int = 1
    timeout: float | None = None
    time_limit: float | None = None
    keep_caches: bool = False
    verbose: bool = False


def run_benchmark(benchmark: Benchmark, json_path: Path | None = None) -> Results:
    """The JSON file is current after each measurement, so an interrupted run keeps its rows."""
    started, on_gpu = time.monotonic(), benchmark.device == "cuda"
    if on_gpu and ep.execution_mode() is not ep.Mode.CUDA:
        raise RuntimeError(
            "bench needs an NVIDIA GPU, with TRITON_INTERPRET unset; "
            "`--from RESULTS.json` shows stored results without one"
        )
    imports = slow_imports([model for suite in benchmark.suites for model in suite.models])
    gauge = open_gauge() if on_gpu else None
    with (
        tempfile.TemporaryDirectory(prefix="ort-triton-bench-") as scratch,
        closing(Pool[_Then](benchmark.jobs, benchmark.timeout, imports, gauge)) as pool,
    ):
        run = _Run(benchmark, pool, _describe_host(benchmark), Path(scratch), started)
        ranks = itertools.count()
        for suite in benchmark.suites:
            sizes: Sequence[int | Path] = suite.inputs or suite.batches
            for wanted in itertools.product(suite.models, suite.precisions, sizes):
                _Chain(run, suite, next(ranks), *wanted).start()
        for then, outcome in pool.outcomes(started + (benchmark.time_limit or math.inf)):
            then(outcome)
            if json_path:
                run.results.save(json_path)
    return run.results


@dataclass
class _Run:
    benchmark: Benchmark
    pool: Pool[_Then]
    results: Results
    scratch: Path
    started: float
    ranks: dict[CaseName, int] = field(default_factory=dict)

    def record(self, timing: Timing) -> None:
        """Put a row in its place, which may be that of one not yet reached."""
        rows = {(row.case, row.contender): row for row in [*self.results.timings, timing]}
        self.results.timings = sorted(
            rows.values(),
            key=lambda row: (self.ranks[row.case], list(CONTENDERS).index(row.contender)),
        )

    def announce(self, case: CaseName, label: str, outcome: Outcome, verdict: str = "done") -> None:
        verdict = f"FAILED: {outcome.failure}" if outcome.failure else verdict
        elapsed = time.monotonic() - self.started
        print(printable(f"[{elapsed:4.0f} s] {case}, {label}: {verdict}"), file=sys.stderr)
        if self.benchmark.verbose:
            print(outcome.log, end="", file=sys.stderr)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def caches(self, tuned: bool) -> dict[str, str]:
        """Empty ones, unless they are kept. Even then the untuned must find no tuning results."""
        folder = self.new_folder()
        if not self.benchmark.keep_caches:
            names = ("ORT_TRITON_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
            return {name: str(folder / name) for name in names}
        if tuned:
            return {}
        (kernels := cache.folder().resolve() / "kernels").mkdir(parents=True, exist_ok=True)
        (folder / kernels.name).symlink_to(kernels)
        return {"ORT_TRITON_CACHE": str(folder)}


class _Chain:
    """The jobs of one case. Each is submitted when the one that it needs has ended."""

    def __init__(
        self,
        run: _Run,
        suite: Suite,
        rank: int,
        model: ZooModel | Path,
        precision: str,
        inputs: int | Path,
    ) -> None:
        self._run, self._suite, self._rank = run, suite, rank
        self._folder, self._device = run.new_folder(), run.benchmark.device
        self._tuning_seconds: float | None = None
        batch, exporter = inputs if isinstance(inputs, int) else 0, None
        self._prepare: Callable[[], Case]
        if isinstance(model, Path):
            sizes = (inputs, suite.dims, suite.shapes)
            self._prepare = partial(file_case, model, precision, *sizes, self._folder)
        else:
            exporter = None if model.published else suite.exporter
            self._prepare = partial(zoo_case, model, precision, batch, suite.exporter, self._folder)
        label, weights = name_and_weights(model)
        if isinstance(inputs, Path):
            label += f" on {inputs.name}"
        self._name = CaseName(label, weights, precision, batch, exporter)

    def start(self) -> None:
        self._submit(self._prepare, _NO_GPU, self._prepared)

    def _prepared(self, outcome: Outcome) -> None:
        contenders, case = self._suite.contenders, outcome.value
        if case:  # A user's file may have fixed both for itself.
            self._name = replace(self._name, precision=case.precision, batch=case.batch)
            contenders = [contender for contender in contenders if applies(contender, case)]
        if self._run.ranks.setdefault(self._name, self._rank) != self._rank:
            return
        self._run.announce(self._name, "preparing", outcome)
        self._fail(contenders, outcome.failure or NOT_REACHED)
        if outcome.failure:
            return
        forms = [REWRITTEN] * self._suite.profile_nodes + [each.form for each in contenders]
        for form in dict.fromkeys(forms):
            users = [contender for contender in contenders if contender.form == form]
            if form == USUAL:
                for contender in users:
                    self._time(contender, case, case.stock, self._run.caches(tuned=False))
            else:
                work = partial(FORMS[form], case, self._folder / f"{form}.onnx")
                self._submit(work, _NO_GPU, partial(self._made, form, case, users))

    def _made(self, form: str, case: Case, users: Sequence[Contender], outcome: Outcome) -> None:
        self._run.announce(self._name, f"making the {form} model", outcome)
        if outcome.failure:
            self._fail(users, outcome.failure)
            if form == REWRITTEN and self._suite.profile_nodes:
                self._profiled(outcome)
        elif form == REWRITTEN:
            self._run_ours(case, outcome.value, users)
        else:
            for contender in users:
                self._time(contender, case, outcome.value, {})

    def _run_ours(self, case: Case, model: Path, contenders: Sequence[Contender]) -> None:
        """One after another, so that with kept caches each kernel is compiled once."""
        if untuned := next((each for each in contenders if not each.tuned), None):
            rest = [each for each in contenders if each is not untuned]
            then = partial(self._run_ours, case, model, rest)
            return self._time(untuned, case, model, self._run.caches(tuned=False), then)
        caches = self._run.caches(tuned=bool(contenders))

        def profile() -> None:
            if self._suite.profile_nodes:
                work = partial(profile_case, case, model, self._device, bool(contenders))
                self._submit(work, caches, self._profiled)

        def tuned(outcome: Outcome) -> None:
            self._run.announce(self._name, "tuning", outcome)
            if outcome.failure:
                return self._fail(contenders, f"tuning failed: {outcome.failure}")
            self._tuning_seconds = outcome.value
            for contender in contenders:
                self._time(contender, case, model, caches)
            profile()

        if contenders:
            work = partial(tune_case, case, model, self._device)
            self._run.pool.submit(Job(work, caches, self._rank, _CORES_FOR_TUNING), tuned)
        else:
            profile()

    def _time(
        self,
        contender: Contender,
        case: Case,
        model: Path,
        caches: Mapping[str, str],
        then: Callable[[], None] = lambda: None,
    ) -> None:
        def timed(outcome: Outcome) -> None:
            timing, verdict = Timing(self._name, contender.name, failure=outcome.failure), ""
            if not outcome.failure:
                timing = replace(timing, **outcome.value, peak_bytes=outcome.peak_bytes)
                verdict = f"{timing.median_ms:.3f} ms, error {timing.error:.1e}"
                if self._run.benchmark.keep_caches:  # It would depend on what ran before.
                    timing = replace(timing, first_run_seconds=None)
                elif contender.tuned:
                    timing = replace(timing, tuning_seconds=self._tuning_seconds)
            self._run.record(timing)
            self._run.announce(self._name, contender.name, outcome, verdict)
            then()

        runs = self._run.benchmark.runs
        work = partial(time_contender, contender, case, model, self._device, runs)
        self._submit(work, caches, timed)

    def _profiled(self, outcome: Outcome) -> None:
        fields = outcome.value or {"failure": outcome.failure}
        self._run.results.profiles.append(Profile(self._name, **fields))
        self._run.announce(self._name, "nodes", outcome)

    def _fail(self, contenders: Sequence[Contender], failure: str) -> None:
        for contender in contenders:
            self._run.record(Timing(self._name, contender.name, failure=failure))

    def _submit(self, work: Callable[[], Any], environment: Mapping[str, str], then: _Then) -> None:
        self._run.pool.submit(Job(work, environment, self._rank), then)


def _describe_host(benchmark: Benchmark) -> Results:
    import torch

    on_gpu = benchmark.device == "cuda"
    return Results(
        card=torch.cuda.get_device_name() if on_gpu else "the CPU, with no GPU kernels or graphs",
        date=datetime.now(UTC).date().isoformat(),
        versions=library_versions(on_gpu) | {"python": platform.python_version()},
        settings={
            "cores": len(os.sched_getaffinity(0)),
            "jobs": benchmark.jobs,
            "runs": benchmark.runs,
            "empty_caches": not benchmark.keep_caches,
        },
    )
