"""Find the standard nodes that a CUDA graph cannot replay.

A replay repeats the GPU's work of one run, and none of the host's.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ...ops.spec.node_format import DOMAIN
from ..graph.values import RANDOM, descendants, input_of, may_be_nonzero
from ..report import Report, printable
from ..shapes.host_sizes import is_read_on_host

_DATA_DEPENDENT = "has a shape that depends on the data"
_RANDOM = "would give the same random numbers in every replay"
_NEVER = {
    **dict.fromkeys(("If", "Loop", "Scan", "SequenceMap"), "decides on the host what runs next"),
    **dict.fromkeys(("Compress", "NonMaxSuppression", "NonZero", "Unique"), _DATA_DEPENDENT),
    **dict.fromkeys(RANDOM, _RANDOM),
}

_GATHER_ND_MENDED = (1, 32)


def capture_obstacle(model: ir.Model, ort_version: tuple[int, ...] = ()) -> str | None:
    """Why a replay would be wrong on this version of ONNX Runtime or, by default, on any."""
    bodies = [function.graph for function in model.functions.values() if function.domain != DOMAIN]
    found = (text for graph in (model.graph, *bodies) for text in _obstacles(graph, ort_version))
    return next(map(printable, found), None)


def note_capture_obstacle(model: ir.Model, report: Report) -> None:
    if obstacle := capture_obstacle(model):
        report.notes.append(f"Do not run this model as a CUDA graph: {obstacle}.")


def _obstacles(graph: ir.Graph, ort_version: tuple[int, ...]) -> Iterator[str]:
    varying = descendants(graph, (value for value in graph.inputs if not value.is_initializer()))
    for node in graph:
        if node.domain == "" and (reason := _reason(node, varying, ort_version)):
            yield f"the {node.op_type} node that makes '{node.outputs[0].name}' {reason}"


def _reason(node: ir.Node, varying: set[ir.Value], ort_version: tuple[int, ...]) -> str | None:
    """`varying` holds the values that can differ between two runs with the same shapes."""
    if node.op_type in _NEVER:
        return _NEVER[node.op_type]
    if node.op_type == "GatherND" and ort_version < _GATHER_ND_MENDED:
        return "would read freed host memory in ONNX Runtime before 1.32"
    if node.op_type == "Dropout" and may_be_nonzero(input_of(node, 2)):  # Training mode.
        return _RANDOM
    for index, value in enumerate(node.inputs):
        if value and value in varying and is_read_on_host(node, index):
            return f"reads '{value.name}' on the host, and that depends on the inputs' values"
    return None
