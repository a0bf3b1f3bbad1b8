"""The steps of the serving benchmark, in stages that do not disturb each other's clocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...sessions import default_device, open_session
from ...validate.requests import Request
from ...workers.gpu_memory import open_gauge
from ...workers.process import Job
from ...workers.run import Settings, usable_cores
from ...workers.turns import Need
from ...zoo.catalog import ZooModel, name_and_weights, slow_imports
from ..results import CaseName, Results
from ..steps import Benchmark, Step
from . import calls, cpu_parts, report, soak, streams
from .bundles import time_bundle
from .calls import Call
from .served import Opener, Served, Sizes, with_sizes
from .streams import Stream


@dataclass(frozen=True)
class Group:
    """Models that share their options."""

    models: Sequence[Request]
    parts: frozenset[str]
    dims: Mapping[str, Sizes]
    shapes: Mapping[str, Sequence[Sizes]]
    requests: int


@dataclass(frozen=True)
class ServingBenchmark:
    groups: Sequence[Group]
    gpu: str | None
    soak_runs: int
    session_class: Opener
    """This and the next two lie above this folder."""
    compile_model: Callable[..., Any]
    dry_run: Callable[..., Any]


@dataclass(frozen=True)
class _Model:
    name: CaseName
    group: Group
    served: Served
    streams: tuple[Stream, Stream]
    """For the process with an empty cache, and for all others."""


def run_serving_benchmark(benchmark: ServingBenchmark, settings: Settings) -> Results:
    device, groups = default_device(), benchmark.groups
    gauge = open_gauge() if device == "cuda" else None
    with Benchmark("bench-serving", device, settings, gauge) as run:
        stages = _Stages(benchmark, run, device)
        models = [request.model for group in groups for request in group.models]
        run.take(stages.preparing(), slow_imports(models))
        for group in groups:
            _check_names(group, [each.served for each in stages.models if each.group is group])
        imports = "torch", benchmark.session_class.__module__, "triton", __name__
        run.take(stages.starting(), imports)
        run.take(stages.calling(), imports)
        run.take(stages.counting())
    return run.results


class _Stages:
    def __init__(self, benchmark: ServingBenchmark, run: Benchmark, device: str) -> None:
        self._benchmark, self._run, self._device = benchmark, run, device
        self._ours = benchmark.session_class
        self._prepared: dict[int, _Model] = {}
        self._calls: dict[int, tuple[CaseName, Call]] = {}

    @property
    def models(self) -> list[_Model]:
        return [model for _, model in sorted(self._prepared.items())]

    def preparing(self) -> Iterator[Step]:
        """Exports and references need no GPU, so the soak runs beside them."""
        run, groups = self._run, self._benchmark.groups
        if any("soak" in group.parts for group in groups):
            seconds = (run.settings.timeout or math.inf) / 2  # It stops before it would be stopped.
            work = partial(soak.soak, self._ours, self._benchmark.soak_runs, seconds)
            yield Step(CaseName("two layers"), report.SOAK, Job(work, run.empty_caches()))

        def keep(kept: dict[int, Any], index: int, value: Any) -> list[Step]:
            kept[index] = value
            return []

        pairs = [(group, request) for group in groups for request in group.models]
        for index, (group, request) in enumerate(pairs):
            name = CaseName(name_and_weights(request.model)[0])
            if group.parts - {"calls"} or isinstance(request.model, Path):
                job = Job(partial(_prepare, name, request, group, run.new_folder()))
                yield Step(name, "preparing", job, partial(self._keep_model, index, group))
            if "calls" in group.parts:
                job = Job(partial(_prepare_call, name, request, group, run.new_folder()))
                yield Step(name, "preparing to call", job, partial(keep, self._calls, index))

    def starting(self) -> Iterator[Step]:
        """Each of these has the machine from before it opens its session."""
        for model in self.models:
            name, served, parts = model.name, model.served, model.group.parts
            folder, caches = self._run.new_folder(), self._run.empty_caches()
            step = partial(_step_with_all_cores, name, caches)
            if parts & {"start", "shapes"}:
                serve = partial(streams.serve_ours, served, self._ours, folder / "our imports")
                cold, warm = (partial(serve, stream) for stream in model.streams)
                yield replace(step(report.COLD, cold), regardless=[step(report.WARM, warm)])
            if "start" in parts:
                # A rehearsal brings cuDNN's libraries from the disk, and learns the imports.
                start = partial(streams.start_stock, served, self._stock(), folder / "its imports")
                timed = step(report.STOCK, partial(start, Need.WHOLE_MACHINE))
                rehearsal = step("rehearsing", partial(start, Need.SHARED_GPU))
                yield replace(rehearsal, then=lambda _: [], regardless=[timed])
            for label, search in report.STOCK_SEARCHES.items() if "shapes" in parts else ():
                stock = self._stock(cudnn_conv_algo_search=search)
                yield step(label, partial(streams.serve_stock, served, stock, model.streams[1]))
            if "bundle" in parts:
                work = partial(time_bundle, served, folder, self._benchmark.compile_model)
                yield _step_with_all_cores(name, self._run.empty_caches(), "bundle", work)

    def calling(self) -> Iterator[Step]:
        """Stock sessions have their turns first, so that all of ours compile side by side."""
        caches = self._run.empty_caches()
        for _, (name, call) in sorted(self._calls.items()):
            ours = [
                Step(name, label, Job(partial(calls.time_ours, call, opener), caches))
                for label, opener in (
                    (report.OURS, self._ours),
                    (report.OURS_FP16, partial(self._ours, precision="fp16")),
                )
            ]
            job = Job(partial(calls.time_stock, call, self._stock()))
            yield Step(name, report.ORT_DEFAULT, job, regardless=ours)
        for model in self.models:
            if "soak" in model.group.parts:
                fill = partial(soak.fill_memory, model.served, requests=model.group.requests)
                stock = self._stock(cudnn_conv_algo_search="HEURISTIC")
                yield Step(model.name, report.OUR_MEMORY, Job(partial(fill, self._ours), caches))
                yield Step(model.name, report.STOCK_MEMORY, Job(partial(fill, stock)))

    def counting(self) -> Iterator[Step]:
        benchmark, new_folder = self._benchmark, self._run.new_folder
        for model in self.models:
            if "variants" in model.group.parts:
                arguments = model.served, new_folder(), benchmark.gpu, benchmark.dry_run
                job = Job(partial(cpu_parts.count_variants, *arguments))
                yield Step(model.name, "variants", job)
            if "rewriting" in model.group.parts:
                job = Job(partial(cpu_parts.rewriting, model.served.path, new_folder()))
                yield Step(model.name, "rewriting", job)
        if any("rewriting" in group.parts for group in benchmark.groups):
            yield Step(CaseName("a chain"), "rewriting", Job(cpu_parts.rewriting_growth))

    def _keep_model(self, index: int, group: Group, model: _Model) -> list[Step]:
        self._prepared[index] = replace(model, group=group)
        return []

    def _stock(self, **cuda_options: str) -> Opener:
        return partial(open_session, device=self._device, cuda_options=cuda_options)


def _step_with_all_cores(
    name: CaseName, caches: Mapping[str, str], label: str, work: Callable[[], Any]
) -> Step:
    return Step(name, label, Job(work, caches, cores=len(usable_cores())))


def _prepare(name: CaseName, request: Request, group: Group, folder: Path) -> _Model:
    """Stock ONNX Runtime and we are given the same file."""
    if group.parts == {"calls"}:
        request = replace(request, precision="fp32")
    files = request.files(folder)
    served = with_sizes(files.stock, _usual_dims(request) | dict(group.dims), group.shapes)
    if group.parts & {"shapes", "variants"} and served.count == 1:
        raise ValueError("the model's inputs have no open size")
    both = Stream(), Stream()
    if "shapes" in group.parts:
        both = streams.two_streams(served, files.reference or files.stock, group.requests)
    return _Model(replace(name, precision=files.precision), group, served, both)


def _prepare_call(
    name: CaseName, request: Request, group: Group, folder: Path
) -> tuple[CaseName, Call]:
    if isinstance(model := request.model, ZooModel):
        return replace(name, batch=model.architecture.batch or 1), calls.call_of_zoo(model, folder)
    return name, calls.call_of_file(with_sizes(model, group.dims, group.shapes), folder)


def _usual_dims(request: Request) -> dict[str, Sizes]:
    """The field's images and sounds cannot be as short as a text, so they keep their size."""
    if not (request.module and request.fixed_batch) or request.module.architecture.text:
        return {}
    architecture = request.module.architecture
    return {name: [architecture.sample_shape[i - 1]] for i, name in architecture.open_axes.items()}


def _check_names(group: Group, models: Sequence[Served]) -> None:
    if len(models) < len(group.models):  # One that failed may have had the name.
        return
    for name in sorted(group.dims.keys() - {name for each in models for name in each.sizes}):
        raise ValueError(f"no model has an open axis named {name!r}")
    for name in sorted(group.shapes.keys() - {name for each in models for name in each.axes}):
        raise ValueError(f"no model has an input named {name!r}")
