"""Raise an old model's opset to the first in which nodes are fused.

Only nodes change, in place and subgraphs included, so no weight is copied and other domains do not
matter. If any node could then mean something else to ONNX Runtime, nothing changes at all.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.builder import find_schema
from ..graph.values import add_constant, attribute_of, graphs_in, is_op
from ..report import Report, name_of

OLDEST_OPSET = 9
"""In older ones nothing is fused."""

_SAME_SINCE = {
    **dict.fromkeys(("Constant", "Flatten", "MatMul", "MaxPool"), 1),
    **dict.fromkeys(("Cast", "Max", "Mean", "Min", "Sum"), 6),
    **dict.fromkeys(("BatchNormalization", "Gemm", "Greater", "Less", "PRelu", "Upsample"), 7),
}
"""Later versions only take more types, shapes or outputs, but for what `_respell` does.

ONNX Runtime has no kernels for earlier ones, such as those with `broadcast` and `axis`.
"""


def upgrade_opset(model: ir.Model, report: Report) -> None:
    opset = model.opset_imports.get("", OLDEST_OPSET)
    if opset >= OLDEST_OPSET:
        return
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        if obstacle := _obstacle(model, node, opset):
            subject = f"the {node.op_type} node {name_of(node)!r}"
            report.notes.append(f"The opset stays {opset}, because {subject} {obstacle}.")
            return
    for node in nodes:
        _respell(model.graph, node)
    for graph in graphs_in(model):
        graph.opset_imports[""] = OLDEST_OPSET
    report.simplified[f"opset {opset} upgraded to {OLDEST_OPSET}"] += 1


def _obstacle(model: ir.Model, node: ir.Node, opset: int) -> str | None:
    if node.op_identifier() in model.functions:
        return "has a body that is written for it"
    if node.domain:
        return None
    if is_op(node, "BatchNormalization") and attribute_of(node, "spatial", 1) != 1:
        return "has statistics for each element, which later opsets lack"
    old, new = (find_schema(node.op_type, version) for version in (opset, OLDEST_OPSET))
    if new is None or (old and old.since_version == new.since_version):
        return None
    is_same = opset >= _SAME_SINCE.get(node.op_type, OLDEST_OPSET)
    return None if is_same else f"has another definition in opset {OLDEST_OPSET}"


def _respell(main: ir.Graph, node: ir.Node) -> None:
    if is_op(node, "BatchNormalization"):
        node.attributes.pop("spatial", None)
    elif is_op(node, "Upsample") and "scales" in node.attributes:
        scales = np.array(node.attributes.pop("scales").value, np.float32)
        node.resize_inputs(2)
        node.replace_input_with(1, add_constant(main, "scales", scales))
