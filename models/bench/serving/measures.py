"""What the workers of the serving benchmark measure. Each returns plain figures."""

from __future__ import annotations

import importlib
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .... import ep
from ....ep.compile import cache
from ....graph_rewrites import rewrite_model
from ....ops.planning.registry import registered_ops
from ...feeds import Feeds, random_feeds
from ...sessions import check_that_kernels_ran, default_device, open_session
from ...synthetic import synthetic_model
from ..results import Figures
from .bundles import time_bundle

SessionClass = Callable[..., Any]
"""`ort_triton.InferenceSession`, which lies above this folder."""

SOAK_SHAPES = 500
_SWEEPS = 5
_TIMED_RUNS = 200
_MIB = 2**20
_WIDTH = 32


@dataclass(frozen=True)
class Served:
    """A model, and the size that changes between its requests."""

    path: Path
    dims: Mapping[str, int]
    lengths: Sequence[str]
    """Its open axes besides the batch, which change together. If there is none, the batch does."""

    @property
    def sizes(self) -> range:
        return range(1, 513 if self.lengths else 65)

    @property
    def usual(self) -> int:
        return 128 if self.lengths else 1

    @property
    def neighbours(self) -> Sequence[int]:
        """New sizes to time. They are close, so that few kernels must be compiled for them."""
        return range(127, 123, -1) if self.lengths else range(15, 11, -1)

    def sizing(self, size: int) -> dict[str, Any]:
        dims = {**self.dims, **dict.fromkeys(self.lengths, size)}
        return {"dims": dims, "batch": 1 if self.lengths else size}

    def usual_feeds(self) -> Feeds:
        declared = onnx.load(self.path, load_external_data=False)
        return random_feeds(declared, **self.sizing(self.usual))


def first_answer(served: Served, session_class: SessionClass | None) -> Figures:
    """Without a class, stock ONNX Runtime's."""
    return _first_answer(served, session_class)[0]


def first_answer_of_file(served: Served, path: Path, session_class: SessionClass) -> Figures:
    """From a file rewritten beforehand. It then caches the kernels that `warm_serving` needs."""
    rewrite_model(served.path, path)
    figures, session = _first_answer(replace(served, path=path), session_class)
    _new_sizes_ms(served, session)
    return figures


def warm_serving(served: Served, session_class: SessionClass) -> Figures:
    """The first answer, then new sizes, then steady runs with and without a graph."""
    figures, session = _first_answer(served, session_class)
    kernels, _ = cache.usage("kernels")
    new_sizes = _new_sizes_ms(served, session)
    figures["kernels_compiled"] += cache.usage("kernels")[0] - kernels

    feeds = random_feeds(session, **served.sizing(served.usual))
    with warnings.catch_warnings(record=True, action="always") as said:
        graphed = session_class(served.path, cuda_graph=True)
        run_ms, graph_run_ms = (_steady_ms(each, feeds) for each in (session, graphed))
    if _last_answer(session, feeds) != _last_answer(graphed, feeds):
        raise RuntimeError("the answers with and without cuda_graph differ")
    replayed = graphed.cuda_graphs is not None and graphed.cuda_graphs.replays > _TIMED_RUNS
    return figures | {
        "new_sizes_ms": new_sizes,
        "slowest_new_size_ms": max(new_sizes),
        "run_ms": run_ms,
        "graph_run_ms": graph_run_ms if replayed else None,
        "warnings": [str(warning.message) for warning in said],
    }


def _first_answer(served: Served, session_class: SessionClass | None) -> tuple[Figures, Any]:
    ep.preload_cuda_libraries()
    importlib.import_module(".bridge.answers", ep.__name__)
    registered_ops()
    feeds = served.usual_feeds()
    kernels, _ = cache.usage("kernels")
    start = time.perf_counter()
    session = (
        session_class(served.path) if session_class else open_session(served.path, default_device())
    )
    opened = time.perf_counter()
    session.run(None, feeds)
    figures = {"first_answer_s": time.perf_counter() - start, "opening_s": opened - start}
    if session_class:
        check_that_kernels_ran()
    return figures | {"kernels_compiled": cache.usage("kernels")[0] - kernels}, session


def _new_sizes_ms(served: Served, session: Any) -> list[float]:
    requests = (random_feeds(session, **served.sizing(size)) for size in served.neighbours)
    return [_seconds(session.run, None, feeds) * 1e3 for feeds in requests]


def bundle(served: Served, folder: Path, compile_model: Callable[..., Any]) -> Figures:
    """Compile a bundle for the usual size on this GPU, and time it."""
    if default_device() != "cuda":
        raise RuntimeError("timing a bundle needs an NVIDIA GPU, with TRITON_INTERPRET unset")
    feeds = served.usual_feeds()
    compile_model(served.path, folder / "bundle", feeds=[feeds])
    return time_bundle(folder / "bundle", feeds, folder)


def count_variants(
    served: Served, folder: Path, gpu: str | None, plan: Callable[..., Any]
) -> Figures:
    """By planning alone: `plan` is the dry run that bundles are made from."""
    from ....ep.cuda.targets import target
    from ....ep.host.executable import variants_of

    device, path = target(gpu), folder / "planned.onnx"
    rewrite_model(served.path, path)
    calls, _ = plan(path, device, [served.sizing(size) for size in served.sizes], ())
    # Layers that compute alike are one kind. Their weights tell them apart.
    layers: dict[object, set[str]] = {}
    for kind, of_kind in calls.items():
        for _, call in of_kind.values():
            fixed = tuple(tuple(n for n in x.shape if type(n) is int) for x in call.inputs)
            layers.setdefault((kind, fixed), set()).update(v.key for v in variants_of(call.plan()))
    counts = [len(keys) for keys in layers.values()]
    return {
        "gpu": device.name,
        "sizes": f"{'lengths' if served.lengths else 'batches'} 1 to {served.sizes[-1]}",
        "most_per_layer": max(counts, default=0),
        "median_per_layer": statistics.median(counts or [0]),
        "in_all": len(set().union(*layers.values())),
    }


def soak(
    session_class: SessionClass, runs: int, shapes: int = SOAK_SHAPES, served: Served | None = None
) -> Figures:
    """Watch memory while a model, or else one layer, sweeps many shapes with and without graphs.

    The first two sweeps fill the caches, so growth counts from the end of the second.
    """
    model = served.path if served else _chain(4, "batch, length")
    repeats, host, gpu, seconds = -(-runs // (_SWEEPS * shapes)), [], [], []
    disagreements = 0
    with warnings.catch_warnings(record=True) as said:
        sessions = [session_class(model, cuda_graph=graph) for graph in (False, True)]
        inputs = [
            random_feeds(sessions[0], **served.sizing(1 + i))
            if served
            else {"x": np.ones((1 + i // 25, 1 + i % 25, _WIDTH), np.float32)}
            for i in reversed(range(shapes))  # A larger shape would drop the graphs.
        ]
        for _ in range(_SWEEPS):
            start = time.perf_counter()
            for feeds in inputs:
                usual, graphed = (_last_answer(each, feeds, repeats) for each in sessions)
                disagreements += usual != graphed
            seconds.append(time.perf_counter() - start)
            host.append(_memory("VmRSS") / _MIB)
            gpu.append(_gpu_memory() / _MIB)
    check_that_kernels_ran()
    graphs = sessions[1].cuda_graphs
    return {
        "runs_of_each_session": repeats * _SWEEPS * shapes,
        "shapes": shapes,
        "replays": 0 if graphs is None else graphs.replays,
        "answers_changed_by_graphs": disagreements,
        "sweep_s": seconds,
        "host_mib": host,
        "gpu_mib": gpu,
        "host_growth_mib": host[-1] - host[1],
        "gpu_growth_mib": gpu[-1] - gpu[1],
        "warnings": [str(warning.message) for warning in said],
    }


def rewriting(path: Path, folder: Path) -> Figures:
    before, start = _memory("VmRSS"), time.process_time()
    rewrite_model(path, folder / "rewritten.onnx")
    seconds, peak = time.process_time() - start, _memory("VmHWM") - before
    size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    return {"cpu_s": seconds, "peak_memory_over_model": peak / size}


def rewriting_growth(counts: Sequence[int] = (1_000, 10_000)) -> Figures:
    rewrite_model(_chain(4, "1"))  # Loads ONNX's schemas.
    figures = {}
    for count in counts:
        model, start = _chain(count, "1"), time.process_time()
        rewrite_model(model)
        figures[f"cpu_s_for_{count}_nodes"] = time.process_time() - start
    return figures


def _chain(nodes: int, leading_dims: str) -> onnx.ModelProto:
    """Residual layers of four nodes, each with weights of its own."""
    layers, names = range(nodes // 4), ["x", *(f"h{i}" for i in range(nodes // 4 - 1)), "y"]
    body = "".join(
        f"p{i} = MatMul({names[i]}, w{i}) q{i} = Add(p{i}, b{i}) r{i} = Tanh(q{i}) "
        f"{names[i + 1]} = Add(r{i}, {names[i]}) "
        for i in layers
    )
    kind = f"float[{leading_dims}, {_WIDTH}]"
    weights = {f"w{i}": (_WIDTH, _WIDTH) for i in layers} | {f"b{i}": (_WIDTH,) for i in layers}
    return synthetic_model(f"({kind} x) => ({kind} y) {{ {body} }}", weights)


def _last_answer(session: Any, feeds: Feeds, runs: int = 1) -> list[bytes]:
    for _ in range(runs):
        outputs = session.run(None, feeds)
    return [output.tobytes() for output in outputs]


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def _steady_ms(session: Any, feeds: Mapping[str, np.ndarray]) -> float:
    """The median of the later half of the runs."""
    seconds = [_seconds(session.run, None, feeds) for _ in range(2 * _TIMED_RUNS)]
    return statistics.median(seconds[_TIMED_RUNS:]) * 1e3


def _memory(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def _gpu_memory() -> int:
    if default_device() != "cuda":
        return 0
    import torch

    free, total = torch.cuda.mem_get_info()
    return total - free
