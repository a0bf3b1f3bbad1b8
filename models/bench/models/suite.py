"""Time models on ort-triton, stock ONNX Runtime and torch.compile, each in its own process.

A case is a chain of jobs: prepare it, make each form of its model once, tune, and time each
contender.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from .... import ep
from ....ep.compile import cache
from ...validate.requests import Request
from ...workers.gpu_memory import open_gauge
from ...workers.process import Job, Outcome
from ...workers.run import Run, Settings, usable_cores
from ...zoo.catalog import ZooModel, name_and_weights, slow_imports
from .cases import Case, prepare_case
from .contenders import REWRITTEN, USUAL, Contender
from .forms import FORMS, applies
from .measure import profile_case, time_contender, tune_case
from .results import NOT_REACHED, CaseName, Profile, Results, Timing

_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
_CORES_FOR_TUNING = 8

_PREPARING, _SLOW_CONTENDERS, _QUICK_CONTENDERS = range(3)
"""A round of timings waits for its slowest worker, so jobs start beside others of their kind."""


@dataclass(frozen=True)
class Suite:
    requests: Sequence[Request]
    contenders: Sequence[Contender]
    profile_nodes: bool = False


@dataclass(frozen=True)
class Benchmark:
    suites: Sequence[Suite]
    device: str = "cuda"
    runs: int = 200
    keep_caches: bool = False


def run_benchmark(benchmark: Benchmark, settings: Settings) -> Results:
    on_gpu = benchmark.device == "cuda"
    if on_gpu and ep.execution_mode() is not ep.Mode.CUDA:
        raise RuntimeError(
            "bench needs an NVIDIA GPU, with TRITON_INTERPRET unset; "
            "`--from RESULTS.json` shows stored results without one"
        )
    with Run(settings, open_gauge() if on_gpu else None) as run:
        facts = {"cores": len(usable_cores()), "jobs": settings.jobs, "runs": benchmark.runs}
        facts["empty_caches"] = not benchmark.keep_caches
        results = Results.here(benchmark.device, settings=facts)
        rows: _Rows = {}
        chain = partial(_Chain, run, benchmark, results, rows)
        cases = [
            (suite, request, inputs)
            for suite in benchmark.suites
            for request in suite.requests
            for inputs in request.inputs or request.batches
        ]
        tasks = [
            chain(i, suite).go(request, inputs) for i, (suite, request, inputs) in enumerate(cases)
        ]
        run.complete(tasks, slow_imports([request.model for _, request, _ in cases]))
    return results


_Rows = dict[int, dict[str, Timing]]
"""By the case's index and the contender."""


@dataclass
class _Chain:
    """The jobs of one case."""

    run: Run
    benchmark: Benchmark
    results: Results
    rows: _Rows
    index: int
    suite: Suite
    name: CaseName = field(init=False)
    case: Case = field(init=False)

    async def go(self, request: Request, inputs: int | Path) -> None:
        suite, model, contenders = self.suite, request.model, self.suite.contenders
        label, weights = name_and_weights(model)
        label, batch = (
            (f"{label} on {inputs.name}", 0) if isinstance(inputs, Path) else (label, inputs)
        )
        exporter = request.exporter if isinstance(model, ZooModel) and not model.published else None
        self.name = CaseName(label, weights, request.precision, batch, exporter)

        prepare = partial(prepare_case, request, inputs, self.run.new_folder())
        prepared = await self._do("preparing", prepare, _NO_GPU)
        if case := prepared.value:  # A user's file may have fixed both for itself.
            self.name = replace(self.name, precision=case.files.precision, batch=case.batch)
            contenders = [contender for contender in contenders if applies(contender, case)]
        if self.name in self.results.cases():
            return
        self._record(contenders, failure=prepared.failure or NOT_REACHED)
        if case:
            self.case = case
            forms: dict[str, list[Contender]] = {REWRITTEN: []} if suite.profile_nodes else {}
            for contender in contenders:
                forms.setdefault(contender.form, []).append(contender)
            await asyncio.gather(*itertools.starmap(self._run_form, forms.items()))

    async def _run_form(self, form: str, contenders: Sequence[Contender]) -> None:
        model = self.case.files.stock
        if form != USUAL:
            work = partial(FORMS[form], self.case, self.run.new_folder() / f"{form}.onnx")
            made = await self._do(f"making the {form} model", work, _NO_GPU)
            if made.failure:
                if form == REWRITTEN and self.suite.profile_nodes:
                    self.results.profiles.append(Profile(self.name, failure=made.failure))
                return self._record(contenders, failure=made.failure)
            model = made.value

        # Tuning goes first, so that with kept caches each kernel is compiled once.
        tuned = [contender for contender in contenders if contender.tuned]
        caches, tuning = self._caches(bool(tuned)), Outcome()
        if tuned:
            tune = partial(tune_case, self.case, model, self.benchmark.device)
            tuning = await self._do("tuning", tune, caches, cores=_CORES_FOR_TUNING)
        rest = [self._time(c, model, self._caches(False)) for c in contenders if not c.tuned]
        if tuning.failure:
            self._record(tuned, failure=f"tuning failed: {tuning.failure}")
        else:
            rest += [self._time(contender, model, caches, tuning.value) for contender in tuned]
            if form == REWRITTEN and self.suite.profile_nodes:
                rest.append(self._profile(model, caches, bool(tuned)))
        await asyncio.gather(*rest)

    async def _time(
        self, who: Contender, model: Path, caches: Mapping[str, str], tuning: float | None = None
    ) -> None:
        device, runs = self.benchmark.device, self.benchmark.runs
        work = partial(time_contender, who, self.case, model, device, runs)
        kind = _SLOW_CONTENDERS if who.runtime == "torch" else _QUICK_CONTENDERS
        timed = await self._do(who.name, work, caches, kind)
        if timed.failure:
            return self._record([who], failure=timed.failure)
        fields = timed.value | {"peak_bytes": timed.peak_bytes, "tuning_seconds": tuning}
        if self.benchmark.keep_caches:  # They would depend on what ran before.
            fields |= {"first_run_seconds": None, "tuning_seconds": None}
        self._record([who], **fields)

    async def _profile(self, model: Path, caches: Mapping[str, str], tuned: bool) -> None:
        work = partial(profile_case, self.case, model, self.benchmark.device, tuned)
        outcome = await self._do("nodes", work, caches, _QUICK_CONTENDERS)
        fields = outcome.value or {"failure": outcome.failure}
        self.results.profiles.append(Profile(self.name, **fields))
        self.run.save(asdict(self.results))

    async def _do(
        self,
        label: str,
        work: Callable[[], Any],
        environment: Mapping[str, str],
        kind: int = _PREPARING,
        cores: int = Job.cores,
    ) -> Outcome:
        # Cases go in groups, so that a long run that is cut short has whole ones.
        rank = self.index // (2 * self.run.settings.jobs), kind, self.index
        job = Job(work, environment, rank, cores)
        return await self.run.do(f"{self.name}, {label}", job, _verdict)

    def _record(self, contenders: Sequence[Contender], **fields: Any) -> None:
        """Put rows in their places, which may be those of rows not yet reached."""
        own = self.rows.setdefault(self.index, {})
        own |= {each.name: Timing(self.name, each.name, **fields) for each in contenders}
        self.results.timings = [row for i in sorted(self.rows) for row in self.rows[i].values()]
        self.run.save(asdict(self.results))

    def _caches(self, tuned: bool) -> dict[str, str]:
        """Empty ones, unless they are kept. Even then the untuned must find no tuning results."""
        if not self.benchmark.keep_caches:
            return self.run.empty_caches()
        if tuned:
            return {}
        (kernels := cache.folder().resolve() / "kernels").mkdir(parents=True, exist_ok=True)
        ((folder := self.run.new_folder()) / kernels.name).symlink_to(kernels)
        return {"ORT_TRITON_CACHE": str(folder)}


def _verdict(value: Any) -> str:
    is_timing = isinstance(value, dict) and "median_ms" in value
    return f"{value['median_ms']:.3f} ms, error {value['error']:.1e}" if is_timing else "done"
