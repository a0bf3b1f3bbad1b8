"""Measure how large each value becomes in fp32, to find those that do not fit fp16."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..files.saving import save_model
from ..graph.scopes import as_model, closed_nodes, scopes_in
from ..graph.values import add_constant, constant_of, subgraphs_of, unique_name, values_in
from ..nodes.dequantizers import spell_dequantizers
from ..report import Report
from ..runtime.disputed_shapes import disputes_guarded
from ..shapes.inference import TypedInserter
from ..subgraphs.closures import clone_of, reopen_subgraphs
from ..subgraphs.exports import export
from .magnitudes import Misfit, misfit_of
from .op_kinds import is_fp32

Feeds = Mapping[str, Any]

_HEADROOM = 4
"""The next request may be larger than the one that was measured."""


def add_probes(model: ir.Model, names: Set[str | None], output: str) -> list[str]:
    """Add an output with the largest magnitude in each of these fp32 values. Returns its order."""
    peaks, order = _probe(model, names)
    spell_dequantizers(model.graph)
    peaks.name = output
    model.graph.outputs.append(peaks)
    return order


def _probe(model: ir.Model, names: Set[str | None]) -> tuple[ir.Value, list[str]]:
    """The peaks of a scope and of those inside it, over all iterations. Padding has no name."""
    graph, parts, order = model.graph, [], []
    for node in closed_nodes(graph):
        for scope in subgraphs_of(node):
            inner, inner_order = _probe(as_model(model, scope), names)
            parts.append(export(node, {scope: inner}, "Max"))
            order += inner_order
    with disputes_guarded(model, Report()):  # No fusion follows, which would see to it.
        values = [value for value in values_in(graph) if value.name in names and is_fp32(value)]
    flat = add_constant(graph, "flat", np.array([-1], np.int64))
    zero = add_constant(graph, "zero", np.zeros(1, np.float32))
    order += [*(value.name or "" for value in values), ""]
    peaks = ir.val(unique_name(graph, "peaks"), ir.DataType.FLOAT, ir.Shape([len(order)]))
    last = ir.node("Concat", [*parts, *[zero] * (len(values) + 1)], {"axis": 0}, outputs=[peaks])
    graph.append(last)
    following = dict(zip([None, *graph], graph, strict=False))
    for index, value in enumerate(values, len(parts)):
        op = TypedInserter(following[value.producer()])
        elements = op.Concat(op.Reshape(value, flat), zero, axis=0)  # It may be empty.
        last.replace_input_with(index, op.ReduceMax(op.Abs(elements)))
    return peaks, order


def misfits_among(names: Sequence[str], peaks: Iterable[float]) -> dict[str, Misfit]:
    """An infinity comes from an input or a mask, and says nothing of a value's range."""
    return {
        name: kind
        for name, peak in zip(names, peaks, strict=True)
        if np.isfinite(peak) and (kind := misfit_of(float(peak) * _HEADROOM))
    }


def measure(model: ir.Model, samples: Sequence[Feeds]) -> dict[str, Misfit]:
    """Run a copy of the model on ONNX Runtime's CPU provider."""
    import onnxruntime as ort

    probed = clone_of(model)
    output = unique_name(probed.graph, "peaks")
    values = (value for graph in scopes_in(probed.graph) for value in values_in(graph))
    names = add_probes(probed, {v.name for v in values if constant_of(v) is None}, output)
    reopen_subgraphs(probed, Report())
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # Frees each value once measured.
    with tempfile.TemporaryDirectory(prefix="ort-triton-") as folder:
        save_model(probed, path := Path(folder, "probed.onnx"))
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)
        peaks = [session.run([output], dict(feeds))[0] for feeds in samples]
    return misfits_among(names, np.nan_to_num(peaks, posinf=0).max(axis=0))
