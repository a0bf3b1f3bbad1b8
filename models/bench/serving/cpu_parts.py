"""The parts that need no GPU: how many kernels a model's sizes take, and what a rewrite costs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx

from ....graph_rewrites import rewrite_model
from ...synthetic import synthetic_model
from ..results import Figures
from .machine import process_bytes
from .served import Served

_MOST_PLANNED = 512
_WIDTH = 32


def count_variants(
    served: Served, folder: Path, gpu: str | None, plan: Callable[..., Any]
) -> Figures:
    """By planning alone: `plan` is the dry run that bundles are made from."""
    from ....ep.cuda.targets import target
    from ....ep.host.executable import variants_of

    device, path = target(gpu), folder / "planned.onnx"
    rewrite_model(served.path, path)
    every = [served.usual, *served.others(_MOST_PLANNED - 1)]
    drafts = plan(path, device, {name: [each[name] for each in every] for name in served.usual})
    # Layers that compute alike are one kind. Their weights tell them apart.
    layers: dict[object, set[str]] = {}
    for kind, of_kind in drafts.items():
        for call, made in (draft.plans[-1] for draft in of_kind):
            fixed = tuple(tuple(n for n in x.shape if type(n) is int) for x in call.inputs)
            layers.setdefault((kind, fixed), set()).update(v.key for v in variants_of(made))
    counts = [len(keys) for keys in layers.values()]
    return {
        "gpu": device.name,
        "sizes": served.describe_sizes(),
        "most_per_layer": max(counts, default=0),
        "median_per_layer": statistics.median(counts or [0]),
        "in_all": len(set().union(*layers.values())),
    }


def rewriting(path: Path, folder: Path) -> Figures:
    before, start = process_bytes("VmRSS"), time.process_time()
    rewrite_model(path, folder / "rewritten.onnx")
    seconds, peak = time.process_time() - start, process_bytes("VmHWM") - before
    size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    return {"cpu_s": seconds, "peak_memory_over_model": peak / size}


def rewriting_growth(counts: Sequence[int] = (1_000, 10_000)) -> Figures:
    rewrite_model(_chain(4))  # Loads ONNX's schemas.
    figures = {}
    for count in counts:
        model, start = _chain(count), time.process_time()
        rewrite_model(model)
        figures[f"cpu_s_for_{count}_nodes"] = time.process_time() - start
    return figures


def _chain(nodes: int) -> onnx.ModelProto:
    """Residual layers of four nodes, each with weights of its own."""
    layers, names = range(nodes // 4), ["x", *(f"h{i}" for i in range(nodes // 4 - 1)), "y"]
    body = "".join(
        f"p{i} = MatMul({names[i]}, w{i}) q{i} = Add(p{i}, b{i}) r{i} = Tanh(q{i}) "
        f"{names[i + 1]} = Add(r{i}, {names[i]}) "
        for i in layers
    )
    kind = f"float[1, {_WIDTH}]"
    weights = {f"w{i}": (_WIDTH, _WIDTH) for i in layers} | {f"b{i}": (_WIDTH,) for i in layers}
    return synthetic_model(f"({kind} x) => ({kind} y) {{ {body} }}", weights)
