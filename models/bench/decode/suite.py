"""Time a step of decoders on ort-triton, stock ONNX Runtime and torch.compile.

A row's steps make its model and its reference, rewrite it, tune it, and time each contender.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnxruntime as ort

from .... import ep
from ...workers.gpu_memory import open_gauge
from ...workers.process import Job
from ...workers.run import Settings
from ...zoo.catalog import slow_imports
from ..host import measure_ceilings
from ..models.contenders import CONTENDERS, NODES, Contender
from ..results import Figures, Results
from ..steps import Benchmark, Step
from .measure import Trial
from .report import CARD, CEILINGS, KERNELS
from .runners import Answer
from .workloads import Workload


@dataclass(frozen=True)
class Method:
    session_class: Callable[..., ort.InferenceSession]
    device: str = "cuda"
    runs: int = 200
    traced: Sequence[str] = ()
    """The contenders whose kernels are listed."""
    times_nodes: bool = False


def run_decode_benchmark(
    entries: Sequence[tuple[Workload, Sequence[str]]], method: Method, settings: Settings
) -> Results:
    on_gpu = method.device == "cuda"
    if on_gpu and ep.execution_mode() is not ep.Mode.CUDA:
        raise RuntimeError("bench-decode needs an NVIDIA GPU, with TRITON_INTERPRET unset")
    with Benchmark(
        "bench-decode", method.device, settings, open_gauge() if on_gpu else None
    ) as run:
        run.results.settings["runs"] = method.runs
        steps = [Step(CARD, CEILINGS, Job(partial(measure_ceilings, method.device, "fp16")))]
        for index, (workload, names) in enumerate(entries):
            trial = Trial(workload, run.new_folder(), method.device, method.session_class)
            steps.append(_Chain(run, method, trial, [CONTENDERS[n] for n in names], index).start())
        run.take(steps, [*slow_imports([]), __name__, method.session_class.__module__])
    return run.results


@dataclass
class _Chain:
    """The steps of one row."""

    run: Benchmark
    method: Method
    trial: Trial
    contenders: Sequence[Contender]
    index: int
    facts: Figures = field(default_factory=dict)
    reference: Answer = field(default_factory=list)

    def start(self) -> Step:
        return self._prepare("making the model", self.trial.make_model, self._made, self.contenders)

    def _made(self, facts: Figures) -> Iterator[Step]:
        self.facts = facts
        yield self._prepare(
            "reference", self.trial.make_reference, self._referenced, self.contenders
        )

    def _referenced(self, reference: Answer) -> Iterator[Step]:
        self.reference = reference
        if ours := [each for each in self.contenders if each.runtime == "ours"]:
            yield self._prepare(
                "rewriting", self.trial.rewrite, partial(self._rewritten, ours), ours
            )
        yield from self._measure([each for each in self.contenders if each not in ours], {})

    def _rewritten(self, ours: Sequence[Contender], facts: Figures) -> Iterator[Step]:
        tuned = [each for each in ours if each.tuned]
        yield from self._measure([each for each in ours if not each.tuned], facts, not tuned)
        if tuned:
            yield self._prepare(
                "tuning", self.trial.tune, lambda _: self._measure(tuned, facts, True), tuned
            )

    def _measure(
        self, who: Sequence[Contender], facts: Figures, with_nodes: bool = False
    ) -> Iterator[Step]:
        case = self.trial.workload.case
        for each in who:
            work = partial(self.trial.time, each, self.reference, self.method.runs)
            yield Step(case, each.name, self._job(work, each), facts=self.facts | facts)
            if each.name in self.method.traced:
                job = self._job(partial(self.trial.trace, each), each)
                yield Step(case, KERNELS.format(each.name), job)
        if with_nodes and self.method.times_nodes:
            yield Step(case, NODES, self._job(self.trial.time_nodes, who[0]))

    def _prepare(
        self, label: str, work: Callable[[], Any], then: Callable, who: Sequence[Contender]
    ) -> Step:
        job = Job(work, self._cache(who[0]), rank=(0, self.index))
        return Step(self.trial.workload.case, label, job, then, [each.name for each in who])

    def _job(self, work: Callable[[], Any], who: Contender) -> Job:
        """torch.compile takes longest, so it starts first."""
        return Job(work, self._cache(who), rank=(who.runtime != "torch", self.index))

    def _cache(self, who: Contender) -> dict[str, str]:
        """These models are gigabytes that nobody opens again, so they are not kept."""
        cache = {} if who.tuned else self.run.cache_without_tuning()
        return cache | {"ORT_TRITON_CACHE_MODELS": "none"}
