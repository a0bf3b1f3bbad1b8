"""`ort-triton bench-serving`: start-up, changing shapes, bundles, memory and rewriting."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from ....ep.cuda.devices import device_at
from ....graph_rewrites import load_model
from ...files import write_json
from ...sessions import default_device
from ...table import format_table
from ...validate.precisions import files_for
from ...workers.pool import Job, run_together
from ...zoo.catalog import ZooModel, name_and_weights
from ...zoo.export import exported, must_convert
from ..versions import library_versions
from . import measures
from .measures import Figures, Served, SessionClass

_TIMEOUT_SECONDS = 900

_Jobs = dict[tuple[str, str], Job]
"""By model and measurement."""


@dataclass(frozen=True)
class ServingBenchmark:
    models: Sequence[ZooModel | Path]
    parts: Collection[str]
    precision: str
    exporter: str
    dims: Mapping[str, int]
    gpu: str | None
    soak_runs: int
    session_class: SessionClass
    compile_model: Callable[..., Any]
    dry_run: Callable[..., Any]


def run_serving_benchmark(benchmark: ServingBenchmark, json_path: Path | None) -> dict[str, Any]:
    """The parts `start` and `bundle` are timed by the clock, so they run one at a time."""
    results: dict[str, Any] = {"host": _describe_host(), "figures": {}, "failures": {}}

    def run(jobs: _Jobs, limit: int, imports: Sequence[str] = ()) -> dict[str, Served]:
        prepared = {}
        outcomes = run_together([*jobs.values()], limit, _TIMEOUT_SECONDS, imports) if jobs else ()
        for index, outcome in outcomes:
            model, label = list(jobs)[index]
            if outcome.failure:
                results["failures"][f"{model}, {label}"] = outcome.failure
            elif isinstance(outcome.value, Served):
                prepared[model] = outcome.value
            else:
                results["figures"].setdefault(model, {})[label] = outcome.value
            if json_path:
                write_json(json_path, results)
        return prepared

    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(prefix="ort-triton-") as folder:
        scratch = Path(folder)
        served = run(dict(_opening_jobs(benchmark, scratch)), cores)
        unknown = set(benchmark.dims).difference(*(each.dims for each in served.values()))
        if unknown and len(served) == len(benchmark.models):
            raise ValueError(f"no model has an open axis named {min(unknown)!r}")
        imports = "torch", benchmark.session_class.__module__, "triton"
        run(dict(_timed_jobs(benchmark, served, scratch)), 1, imports)
        run(dict(_cpu_jobs(benchmark, served, scratch)), cores)
    return results


def format_serving_results(results: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(text, value)) or "-"
        return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [
        (model, label, name, text(value))
        for model, measurements in results["figures"].items()
        for label, figures in measurements.items()
        for name, value in figures.items()
    ]
    failures = [f"FAILED {what}: {cause}" for what, cause in results["failures"].items()]
    return "\n".join([format_table(["Model", "Measurement", "Figure", "Value"], rows), *failures])


def _opening_jobs(
    benchmark: ServingBenchmark, scratch: Path
) -> Iterator[tuple[tuple[str, str], Job]]:
    """Exporting needs no GPU, so the one-layer soak runs beside it."""
    if "soak" in benchmark.parts:
        work = partial(measures.soak, benchmark.session_class, benchmark.soak_runs)
        yield ("one layer", "soak"), Job(work, _empty_caches(scratch))
    for model in benchmark.models:
        prepare = partial(_prepare, model, benchmark, _new(scratch))
        yield (name_and_weights(model)[0], "preparing"), Job(prepare)


def _timed_jobs(
    benchmark: ServingBenchmark, models: Mapping[str, Served], scratch: Path
) -> Iterator[tuple[tuple[str, str], Job]]:
    ours = benchmark.session_class
    for name, served in models.items():
        caches, folder = _empty_caches(scratch), _new(scratch)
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
        yield from (((name, label), Job(work, caches)) for label, work in works.items())


def _cpu_jobs(
    benchmark: ServingBenchmark, models: Mapping[str, Served], scratch: Path
) -> Iterator[tuple[tuple[str, str], Job]]:
    for name, served in models.items():
        if "variants" in benchmark.parts:
            arguments = served, _new(scratch), benchmark.gpu, benchmark.dry_run
            yield (name, "variants"), Job(partial(measures.count_variants, *arguments))
        if "rewriting" in benchmark.parts:
            yield (name, "rewriting"), Job(partial(measures.rewriting, served.path, _new(scratch)))
    if "rewriting" in benchmark.parts:
        yield ("a chain", "rewriting"), Job(measures.rewriting_growth)


def _prepare(model: ZooModel | Path, benchmark: ServingBenchmark, folder: Path) -> Served:
    """Stock ONNX Runtime and we are given the same file."""
    precision, exporter = benchmark.precision, benchmark.exporter
    if isinstance(model, ZooModel) and not must_convert(model, exporter):
        path = exported(model, precision, None, exporter)
    else:
        source = model if isinstance(model, Path) else exported(model, "fp32", None, exporter)
        path = files_for(source, precision, folder).stock
    shapes = [x.shape or () for x in load_model(path).graph.inputs if not x.is_initializer()]
    axes = {
        (dim.value, index > 0)
        for shape in shapes
        for index, dim in enumerate(shape)
        if not isinstance(dim, int)
    }
    dims = {name: size for name, size in benchmark.dims.items() if name in dict(axes)}
    if {"start", "variants"} & set(benchmark.parts) and all(name in dims for name, _ in axes):
        raise ValueError("the model's inputs have no open size")
    lengths = sorted(name for name, is_inner in axes if is_inner and name and name not in dims)
    return Served(path, dims, lengths)


def _empty_caches(scratch: Path) -> dict[str, str]:
    return {name: str(_new(scratch)) for name in ("ORT_TRITON_CACHE", "TRITON_CACHE_DIR")}


def _new(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch))


def _describe_host() -> dict[str, Any]:
    on_gpu = default_device() == "cuda"
    return {
        "card": device_at(0, True).name if on_gpu else "none: no GPU kernel or graph ran",
        "cores": len(os.sched_getaffinity(0)),
        "date": datetime.now(UTC).date().isoformat(),
        "versions": library_versions(on_gpu),
    }
