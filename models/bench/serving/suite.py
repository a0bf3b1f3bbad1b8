"""The jobs of each part of the serving benchmark, and its table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ....graph_rewrites import load_model
from ...sessions import default_device
from ...table import NOTHING, format_table
from ...validate.requests import Request
from ...workers.process import Job
from ...workers.run import Run, Settings, usable_cores
from ...zoo.catalog import name_and_weights
from ..host import Host
from . import measures
from .measures import Figures, Served, SessionClass

_Step = tuple[str, str, Job]
"""A model's name, the measurement's, and its job."""


@dataclass(frozen=True)
class ServingBenchmark:
    requests: Sequence[Request]
    parts: Collection[str]
    gpu: str | None
    soak_runs: int
    session_class: SessionClass
    compile_model: Callable[..., Any]
    dry_run: Callable[..., Any]


def run_serving_benchmark(benchmark: ServingBenchmark, settings: Settings) -> dict[str, Any]:
    """The parts `start` and `bundle` are timed by the clock, so they run one at a time."""
    host = asdict(Host.here(default_device())) | {"cores": len(usable_cores())}
    results: dict[str, Any] = {"host": host, "figures": {}, "failures": {}}
    served: dict[str, Served] = {}

    async def measure(model: str, label: str, job: Job) -> None:
        outcome = await run.do(f"{model}, {label}", job)
        if outcome.failure:
            results["failures"][f"{model}, {label}"] = outcome.failure
        elif isinstance(outcome.value, Served):
            served[model] = outcome.value
        else:
            results["figures"].setdefault(model, {})[label] = outcome.value
        run.save(results)

    def complete(steps: Iterable[_Step], imports: Sequence[str] = (), jobs: int = 0) -> None:
        run.complete([measure(*step) for step in steps], imports, jobs)

    with Run(settings) as run:
        complete(_opening_steps(benchmark, run))
        unknown = {name for request in benchmark.requests for name in request.dims}
        unknown.difference_update(*(each.dims for each in served.values()))
        if unknown and len(served) == len(benchmark.requests):
            raise ValueError(f"no model has an open axis named {min(unknown)!r}")
        imports = "torch", benchmark.session_class.__module__, "triton"
        complete(_timed_steps(benchmark, served, run), imports, jobs=1)
        complete(_cpu_steps(benchmark, served, run))
    return results


def format_serving_results(results: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4g}"
        if isinstance(value, list):
            return ", ".join(map(text, value)) or NOTHING
        return NOTHING if value is None else str(value)

    rows = [
        (model, label, name, text(value))
        for model, measurements in results["figures"].items()
        for label, figures in measurements.items()
        for name, value in figures.items()
    ]
    failures = [f"FAILED {what}: {cause}" for what, cause in results["failures"].items()]
    return "\n".join([format_table(["Model", "Measurement", "Figure", "Value"], rows), *failures])


def _opening_steps(benchmark: ServingBenchmark, run: Run) -> Iterator[_Step]:
    """Exporting needs no GPU, so the one-layer soak runs beside it."""
    if "soak" in benchmark.parts:
        work = partial(measures.soak, benchmark.session_class, benchmark.soak_runs)
        yield "one layer", "soak", Job(work, run.empty_caches())
    for request in benchmark.requests:
        prepare = partial(_prepare, request, benchmark.parts, run.new_folder())
        yield name_and_weights(request.model)[0], "preparing", Job(prepare)


def _timed_steps(
    benchmark: ServingBenchmark, models: Mapping[str, Served], run: Run
) -> Iterator[_Step]:
    ours = benchmark.session_class
    for name, served in models.items():
        caches, folder = run.empty_caches(), run.new_folder()
        works: dict[str, Callable[[], Figures]] = {}
        if "start" in benchmark.parts:
            file = folder / "rewritten.onnx"
            works = {
                "empty cache": partial(measures.first_answer, served, ours),
                "stock": partial(measures.first_answer, served, None),
                "warm, rewritten file": partial(measures.first_answer_of_file, served, file, ours),
                "warm": partial(measures.warm_serving, served, ours),
            }
        if "bundle" in benchmark.parts:
            works["bundle"] = partial(measures.bundle, served, folder, benchmark.compile_model)
        if "soak" in benchmark.parts and served.lengths:
            works["soak"] = partial(measures.soak, ours, benchmark.soak_runs, served=served)
        yield from ((name, label, Job(work, caches)) for label, work in works.items())


def _cpu_steps(
    benchmark: ServingBenchmark, models: Mapping[str, Served], run: Run
) -> Iterator[_Step]:
    for name, served in models.items():
        if "variants" in benchmark.parts:
            arguments = served, run.new_folder(), benchmark.gpu, benchmark.dry_run
            yield name, "variants", Job(partial(measures.count_variants, *arguments))
        if "rewriting" in benchmark.parts:
            yield name, "rewriting", Job(partial(measures.rewriting, served.path, run.new_folder()))
    if "rewriting" in benchmark.parts:
        yield "a chain", "rewriting", Job(measures.rewriting_growth)


def _prepare(request: Request, parts: Collection[str], folder: Path) -> Served:
    """Stock ONNX Runtime and we are given the same file."""
    path = request.files(folder).stock
    shapes = [x.shape or () for x in load_model(path).graph.inputs if not x.is_initializer()]
    axes = {
        (dim.value, index > 0)
        for shape in shapes
        for index, dim in enumerate(shape)
        if not isinstance(dim, int)
    }
    dims = {name: size for name, size in request.dims.items() if name in dict(axes)}
    if {"start", "variants"} & set(parts) and all(name in dims for name, _ in axes):
        raise ValueError("the model's inputs have no open size")
    lengths = sorted(name for name, is_inner in axes if is_inner and name and name not in dims)
    return Served(path, dims, lengths)
