"""Time models on ort-triton, stock ONNX Runtime and torch.compile, each in its own process.

A case's steps prepare it, make each form of its model once, tune, and time each contender.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from .... import ep
from ...validate.requests import Request
from ...workers.gpu_memory import open_gauge
from ...workers.process import Job
from ...workers.run import Settings
from ...zoo.catalog import name_and_weights, slow_imports
from ..results import CaseName, Figures, Results
from ..steps import Benchmark, Step
from .cases import Case, prepare_case
from .contenders import AUTOTUNED_BEST, NODES, USUAL, Contender
from .forms import applies, make_form
from .measure import profile_case, time_contender, tune_case

_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
_CORES_FOR_TUNING = 8

_PREPARING, _SLOW_CONTENDERS, _QUICK_CONTENDERS = range(3)
"""A round of timings waits for its slowest worker, so jobs start beside others of their kind."""


@dataclass(frozen=True)
class Method:
    device: str = "cuda"
    runs: int = 200
    keep_caches: bool = False


_Entry = tuple[Request, Sequence[Contender]]


def run_benchmark(entries: Sequence[_Entry], method: Method, settings: Settings) -> Results:
    on_gpu = method.device == "cuda"
    if on_gpu and ep.execution_mode() is not ep.Mode.CUDA:
        raise RuntimeError(
            "bench needs an NVIDIA GPU, with TRITON_INTERPRET unset; "
            "`--from RESULTS.json` shows stored results without one"
        )
    with Benchmark("bench", method.device, settings, open_gauge() if on_gpu else None) as run:
        run.results.settings |= {"runs": method.runs, "empty_caches": not method.keep_caches}
        seen: set[CaseName] = set()
        indices = itertools.count()
        steps = [
            _Chain(run, method, seen, next(indices)).prepare(request, inputs, contenders)
            for request, contenders in _with_float_models(entries)
            for inputs in request.inputs or request.batches
        ]
        run.take(steps, slow_imports([request.model for request, _ in entries]))
    return run.results


def _with_float_models(entries: Sequence[_Entry]) -> Iterator[_Entry]:
    """After each quantised model of the zoo, ours on its original in fp16, unless that is there."""
    taken = {(each.model, each.precision, batch) for each, _ in entries for batch in each.batches}
    for request, contenders in entries:
        yield request, contenders
        if isinstance(request.model, Path) or not request.model.quantization:
            continue
        model = replace(request.model, quantization=None)
        batches = [batch for batch in request.batches if (model, "fp16", batch) not in taken]
        if ours := [each for each in contenders if each.runtime == "ours" and each.cuda_options]:
            taken.update((model, "fp16", batch) for batch in batches)
            yield replace(request, model=model, precision="fp16", batches=batches), ours


@dataclass
class _Chain:
    """The steps of one case."""

    run: Benchmark
    method: Method
    seen: set[CaseName]
    index: int
    name: CaseName = field(init=False)
    case: Case = field(init=False)

    def prepare(self, request: Request, inputs: int | Path, who: Sequence[Contender]) -> Step:
        label, weights = name_and_weights(request.model)
        if isinstance(inputs, Path):
            label += f" on {inputs.name}"
        batch = inputs if isinstance(inputs, int) else 0
        exporter = request.exporter if _is_exported(request) else None
        self.name = CaseName(label, weights, request.precision, batch, exporter)
        job = self._job(partial(prepare_case, request, inputs, self.run.new_folder()), _NO_GPU)
        return Step(self.name, "preparing", job, partial(self._make_forms, who), _names(who))

    def _make_forms(self, contenders: Sequence[Contender], case: Case) -> Iterator[Step]:
        # A user's file may have fixed both for itself.
        self.name = replace(self.name, precision=case.files.precision, batch=case.batch)
        if self.name in self.seen:
            return
        self.seen.add(self.name)
        self.case = case
        entered = (contender for contender in contenders if applies(contender, case))
        for form, group in itertools.groupby(entered, lambda contender: contender.form):
            who = list(group)
            if form == USUAL:
                yield from self._tune_and_time(who, (case.files.stock, {}))
            else:
                work = partial(make_form, form, case, self.run.new_folder() / f"{form}.onnx")
                job, then = self._job(work, _NO_GPU), partial(self._tune_and_time, who)
                yield Step(self.name, f"making the {form} model", job, then, _names(who))

    def _tune_and_time(self, who: Sequence[Contender], form: tuple[Path, Figures]) -> list[Step]:
        model, facts = form
        untuned = [self._time(c, model, self._caches(False), facts) for c in who if not c.tuned]
        if not (tuned := [contender for contender in who if contender.tuned]):
            return untuned
        caches = self._caches(True)

        def time_tuned(seconds: float) -> list[Step]:
            return [
                self._time(c, model, caches, facts | {"tuning_seconds": seconds}) for c in tuned
            ]

        # Tuning goes first, so that with kept caches each kernel is compiled once.
        job = self._job(partial(tune_case, self.case, model, self.method.device), caches)
        job = replace(job, cores=_CORES_FOR_TUNING)
        return [Step(self.name, "tuning", job, time_tuned, _names(tuned), untuned, facts)]

    def _time(self, who: Contender, model: Path, caches: Mapping[str, str], facts: Figures) -> Step:
        trial = who, self.case, model, self.method.device
        work = partial(time_contender, *trial, self.method.runs)
        if who.name == NODES:
            work = partial(profile_case, *trial)
        kind = _SLOW_CONTENDERS if who.runtime == "torch" else _QUICK_CONTENDERS
        if self.method.keep_caches:  # They would depend on what ran before.
            facts = facts | {"first_run_seconds": None, "tuning_seconds": None}
        # A busy host could mislead max-autotune's search, which would flatter us.
        job = replace(self._job(work, caches, kind), is_solitary=who.name in AUTOTUNED_BEST)
        return Step(self.name, who.name, job, facts=facts)

    def _job(
        self, work: Callable[[], Any], environment: Mapping[str, str], kind: int = _PREPARING
    ) -> Job:
        # Cases go in groups, so that a long run that is cut short has whole ones.
        group = self.index // (2 * self.run.settings.jobs)
        return Job(work, environment, rank=(group, kind, self.index))

    def _caches(self, tuned: bool) -> dict[str, str]:
        """Empty ones, unless they are kept. Even then the untuned must find no tuning results."""
        if not self.method.keep_caches:
            return self.run.empty_caches()
        return {} if tuned else self.run.cache_without_tuning()


def _is_exported(request: Request) -> bool:
    return not isinstance(request.model, Path) and not request.model.published


def _names(contenders: Sequence[Contender]) -> list[str]:
    return [contender.name for contender in contenders]
