"""Measure how large each value becomes in fp32, to find those that do not fit fp16."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..files.saving import save_model
from ..graph.values import add_constant, constant_of, unique_name, values_in
from ..report import Report
from ..runtime.disputed_shapes import disputes_guarded
from ..shapes.inference import TypedInserter
from .magnitudes import Misfit, misfit_of
from .op_kinds import is_fp32

Feeds = Mapping[str, Any]

_HEADROOM = 4
"""The next request may be larger than the one that was measured."""


def add_probes(model: ir.Model, names: Set[str | None], output: str) -> list[str]:
    """Add an output with the largest magnitude in each of these fp32 values. Returns its order."""
    graph = model.graph
    with disputes_guarded(model, Report()):  # No fusion follows, which would see to it.
        values = [value for value in values_in(graph) if value.name in names and is_fp32(value)]
    flat = add_constant(graph, "flat", np.array([-1], np.int64))
    zero = add_constant(graph, "zero", np.zeros(1, np.float32))
    peaks = ir.val(output, ir.DataType.FLOAT, ir.Shape([len(values) + 1]))
    last = ir.node("Concat", [zero] * (len(values) + 1), {"axis": 0}, outputs=[peaks])
    graph.append(last)
    graph.outputs.append(peaks)
    following = dict(zip([None, *graph], graph, strict=False))
    for index, value in enumerate(values):
        op = TypedInserter(following[value.producer()])
        elements = op.Concat(op.Reshape(value, flat), zero, axis=0)  # It may be empty.
        last.replace_input_with(index, op.ReduceMax(op.Abs(elements)))
    return [value.name or "" for value in values]


def misfits_among(names: Sequence[str], peaks: Iterable[float]) -> dict[str, Misfit]:
    """An infinity comes from an input or a mask, and says nothing of a value's range."""
    return {
        name: kind
        for name, peak in zip(names, peaks, strict=False)  # The last peak is only padding.
        if np.isfinite(peak) and (kind := misfit_of(float(peak) * _HEADROOM))
    }


def measure(model: ir.Model, samples: Sequence[Feeds]) -> dict[str, Misfit]:
    """Run a copy of the model on ONNX Runtime's CPU provider."""
    import onnxruntime as ort

    probed = model.clone()
    graph = probed.graph
    graph.meta.clear()
    output = unique_name(graph, "peaks")
    computed = {value.name for value in values_in(graph) if constant_of(value) is None}
    names = add_probes(probed, computed, output)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # Frees each value once measured.
    with tempfile.TemporaryDirectory(prefix="ort-triton-") as folder:
        save_model(probed, path := Path(folder, "probed.onnx"))
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)
        peaks = [session.run([output], dict(feeds))[0] for feeds in samples]
    return misfits_among(names, np.nan_to_num(peaks, posinf=0).max(axis=0))
