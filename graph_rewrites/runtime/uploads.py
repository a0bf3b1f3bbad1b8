"""Bring sizes to the GPU as a kernel's argument, and not as a copy.

ONNX Runtime computes sizes on the host, and puts a Memcpy node before any reader on the GPU, which
rules out a CUDA graph. Range reads its bounds on the host and writes on the GPU, so
`Range(n, n + 1, 1)` does the same job without one.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.values import is_op
from ..report import Report
from ..shapes.host_sizes import host_values
from ..shapes.inference import TypedInserter
from ..shapes.rules import BROADCASTING

_RANGE_SINCE = 11


def upload_sizes(model: ir.Model, report: Report) -> None:
    """For single sizes that meet a tensor on the GPU, as in `batches * length + positions`."""
    graph = model.graph
    if graph.opset_imports.get("", 0) < _RANGE_SINCE:
        return
    on_host = host_values(graph)
    copies: dict[ir.Value, ir.Value] = {}
    for node in graph:
        if not is_op(node, *BROADCASTING, "Gather") or node.outputs[0] in on_host:
            continue
        for index, value in enumerate(node.inputs):
            is_single = dims_of(value) in ((), (1,))
            if value and value in on_host and is_single and value.dtype == ir.DataType.INT64:
                if value not in copies:
                    copies[value] = uploaded(TypedInserter(node), value)
                    report.simplified["size passed to the GPU without a copy"] += 1
                node.replace_input_with(index, copies[value])


def uploaded(op: TypedInserter, size: ir.Value) -> ir.Value:
    """A scalar, or a vector of one element."""
    if size.const_value is not None:
        return size
    is_vector = bool(dims_of(size))
    start, one = op.Reshape(size, []) if is_vector else size, op.value(1)
    vector = op.Range(start, op.Add(start, one), one)
    return vector if is_vector else op.Reshape(vector, [])
