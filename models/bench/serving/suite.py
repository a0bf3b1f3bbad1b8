"""The steps of each part of the serving benchmark, and its table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ....graph_rewrites import load_model
from ...sessions import default_device
from ...table import NOTHING, format_table
from ...validate.requests import Request
from ...workers.process import Job
from ...workers.run import Settings
from ...zoo.catalog import name_and_weights
from ..results import CaseName, Figures, Results
from ..steps import Benchmark, Step
from . import measures
from .measures import Served, SessionClass


@dataclass(frozen=True)
class ServingBenchmark:
    requests: Sequence[Request]
    parts: Collection[str]
    gpu: str | None
    soak_runs: int
    session_class: SessionClass
    compile_model: Callable[..., Any]
    dry_run: Callable[..., Any]


def run_serving_benchmark(benchmark: ServingBenchmark, settings: Settings) -> Results:
    """The parts `start` and `bundle` are timed by the clock, so they run one at a time."""
    served: dict[CaseName, Served] = {}
    with Benchmark("bench-serving", default_device(), settings) as run:
        run.take(_opening_steps(benchmark, served, run))
        unknown = {name for request in benchmark.requests for name in request.dims}
        unknown.difference_update(*(each.dims for each in served.values()))
        if unknown and len(served) == len(benchmark.requests):
            raise ValueError(f"no model has an open axis named {min(unknown)!r}")
        imports = "torch", benchmark.session_class.__module__, "triton"
        run.take(_timed_steps(benchmark, served, run), imports, jobs=1)
        run.take(_cpu_steps(benchmark, served, run))
    return run.results


def format_serving_results(results: Results) -> str:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4g}"
        if isinstance(value, list):
            return ", ".join(map(text, value)) or NOTHING
        return NOTHING if value is None else str(value)

    lines = (
        {
            "Model": row.case.model,
            "Measurement": row.contender,
            "Figure": name,
            "Value": text(value),
        }
        for row in results.timings
        for name, value in row.figures.items()
    )
    return results.report([format_table(lines)])


def _opening_steps(
    benchmark: ServingBenchmark, models: dict[CaseName, Served], run: Benchmark
) -> Iterator[Step]:
    """They fill `models`. Exporting needs no GPU, so the one-layer soak runs beside it."""

    def keep(name: CaseName, served: Served) -> list[Step]:
        models[name] = served
        return []

    if "soak" in benchmark.parts:
        work = partial(measures.soak, benchmark.session_class, benchmark.soak_runs)
        yield Step(CaseName("one layer"), "soak", Job(work, run.empty_caches()))
    for request in benchmark.requests:
        name = CaseName(name_and_weights(request.model)[0])
        prepare = partial(_prepare, request, benchmark.parts, run.new_folder())
        yield Step(name, "preparing", Job(prepare), partial(keep, name))


def _timed_steps(
    benchmark: ServingBenchmark, models: Mapping[CaseName, Served], run: Benchmark
) -> Iterator[Step]:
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
        yield from (Step(name, label, Job(work, caches)) for label, work in works.items())


def _cpu_steps(
    benchmark: ServingBenchmark, models: Mapping[CaseName, Served], run: Benchmark
) -> Iterator[Step]:
    for name, served in models.items():
        if "variants" in benchmark.parts:
            arguments = served, run.new_folder(), benchmark.gpu, benchmark.dry_run
            yield Step(name, "variants", Job(partial(measures.count_variants, *arguments)))
        if "rewriting" in benchmark.parts:
            work = partial(measures.rewriting, served.path, run.new_folder())
            yield Step(name, "rewriting", Job(work))
    if "rewriting" in benchmark.parts:
        yield Step(CaseName("a chain"), "rewriting", Job(measures.rewriting_growth))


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
