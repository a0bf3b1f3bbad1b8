"""Settle the Reshapes whose sizes follow from what has to hold for the model to run.

Exporters split and merge heads with targets such as [batch, sequence, -1, 64], and take those
sizes from any input that should have them. Shape inference alone cannot say what the -1 is.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from .arrangements import exact_quotient, substituted
from .declared_shapes import declared_names
from .description import given_inputs
from .dims import Dim, Dims, dims_of, product, static
from .report import Report
from .reshapes import replace_by_reshape
from .simplify import simplify
from .values import WEIGHTED, constant_of, input_of, is_op


def settle_reshapes(model: ir.Model, report: Report) -> None:
    """Give a constant target to each Reshape that only regroups fixed trailing axes."""
    graph = model.graph
    implied, attended, names = _implied_sizes(graph), _attended(graph), declared_names(model)

    def resolved(value: ir.Value) -> Dims:
        return tuple(substituted(dim, implied) for dim in dims_of(value) or ())

    count = 0
    for node in graph:
        source = input_of(node, 0) if is_op(node, "Reshape") else None
        if source is None or constant_of(input_of(node, 1)) is not None:
            continue
        have, wanted = resolved(source), resolved(node.outputs[0])
        target = _regrouping(have, wanted)
        if target is None and node in attended:
            target = _head_split(have, wanted, names)
        if target is not None:
            replace_by_reshape(node, source, target)
            count += 1
    if count:
        report.simplified["Reshape target made constant"] += count
        simplify(model, report)


def _implied_sizes(graph: ir.Graph) -> dict[str, int]:
    """A product runs only if its factors agree on their depth."""
    implied = {}
    for node in (node for node in graph if is_op(node, "MatMul")):
        left, right = (dims_of(input_of(node, index)) for index in (0, 1))
        if left and right and isinstance(left[-1], str):
            name = left[-1].rpartition("*")[-1]
            size = exact_quotient(right[-2:][0], substituted(left[-1], {name: 1}))
            if isinstance(size, int) and isinstance(right[-2:][0], int):
                implied[name] = size
    return implied


def _regrouping(have: Dims, wanted: Dims) -> list[int] | None:
    kept = max((axis + 1 for axis, dim in enumerate(wanted) if isinstance(dim, str)), default=0)
    before, after = static(have[kept:]), static(wanted[kept:])
    if not kept or not before or not after or 0 in after or product(before) != product(after):
        return None
    # The number of elements stays. That settles one axis, or all of them if none can grow.
    pairs = [(a, b) for a, b in zip(have[:kept], wanted[:kept], strict=True) if a != b]
    none_grows = all(_members(new) <= _members(old) for old, new in pairs)
    return [0] * kept + list(after) if none_grows or len(pairs) == 1 else None


def _attended(graph: ir.Graph) -> set[ir.Node]:
    """The nodes between a layer and a product of two activations, such as attention's."""
    found: set[ir.Node | None] = set()
    for node in reversed(graph):
        inputs = given_inputs(node)
        attends = is_op(node, "Attention", "MatMul") and all(v.producer() for v in inputs[:2])
        if attends or (node in found and not is_op(node, *WEIGHTED)):
            found.update(value.producer() for value in inputs)
    return {node for node in found if node}


def _head_split(have: Dims, wanted: Dims, names: Mapping[str, str]) -> list[int] | None:
    """The one place that trusts inputs' dims of one name to be equal.

    If they were not, this Reshape would cut a token's features into another number of heads.
    """
    if len(have) != 3 or len(wanted) != 4 or not (sizes := static((have[-1], wanted[-1]))):
        return None
    for pair in zip(have[:2], wanted[:2], strict=True):
        old, new = ({names.get(name, name) for name in _members(dim)} for dim in pair)
        if not new <= old:
            return None
    heads = exact_quotient(*sizes)
    return [0, 0, heads, sizes[1]] if isinstance(heads, int) and heads else None


def _members(dim: Dim) -> set[str]:
    """The sizes that were broadcast together to give this one."""
    return {str(dim)} if "*" in str(dim) else set(str(dim).split("|"))
