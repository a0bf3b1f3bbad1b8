"""Count the heads that an exporter left as a -1 beside the sizes of another input.

This is the one place that trusts two inputs' dims of one name to be equal. If they were not, the
Reshape would cut a token's features into another number of heads.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from ..graph.dims import Dim, alternatives, dims_of, exact_quotient, static
from ..graph.values import WEIGHTED, constant_of, given_inputs, input_of, is_op
from ..report import Report
from ..shapes.declared_shapes import declared_names
from .reshapes import replace_by_reshape
from .simplify import simplify


def count_heads(model: ir.Model, report: Report) -> None:
    """Give each Reshape from [B, S, width] to [B, S, -1, size] before attention a fixed target."""
    attended, names = _before_attention(model.graph), declared_names(model)
    count = 0
    for node in model.graph:
        source = input_of(node, 0) if node in attended and is_op(node, "Reshape") else None
        if source is None or constant_of(input_of(node, 1)) is not None:
            continue
        if target := _target(source, node.outputs[0], names):
            replace_by_reshape(node, source, target)
            count += 1
    if count:
        report.simplified["Reshape target made constant"] += count
        simplify(model, report)


def _before_attention(graph: ir.Graph) -> set[ir.Node | None]:
    """The nodes between a layer and a product of two activations."""
    found: set[ir.Node | None] = set()
    for node in reversed(graph):
        inputs = given_inputs(node)
        attends = is_op(node, "Attention", "MatMul") and all(v.producer() for v in inputs[:2])
        if attends or (node in found and not is_op(node, *WEIGHTED)):
            found.update(value.producer() for value in inputs)
    return found


def _target(source: ir.Value, result: ir.Value, names: Mapping[str, str]) -> list[int] | None:
    have, wanted = dims_of(source) or (), dims_of(result) or ()
    if len(have) != 3 or len(wanted) != 4 or not (sizes := static((have[-1], wanted[-1]))):
        return None

    def as_declared(dim: Dim) -> set[Dim]:
        return {names.get(str(member), member) for member in alternatives(dim)}

    heads = exact_quotient(*sizes)
    stays = all(as_declared(wanted[axis]) <= as_declared(have[axis]) for axis in (0, 1))
    return [0, 0, heads, sizes[1]] if stays and isinstance(heads, int) and heads else None
