"""Count the heads that an exporter left as a -1 beside the sizes of another input.

The count is fixed only if those sizes equal the tensor's own, or else the Reshape would cut a
token's features into another number of heads. Dims of one name suggest it, and each run checks.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile

import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import Dim, Dims, alternatives, dims_of, exact_quotient, static
from ..graph.quantized import is_layer_weight
from ..graph.values import LAYERS, constant_of, given_inputs, input_of, is_op, supersede
from ..report import Report, printable
from ..shapes.arithmetic import listed_elements
from ..shapes.declared_shapes import declared_names
from ..shapes.inference import TypedInserter
from ..shapes.size_checks import require_equal
from ..shapes.zero_sizes import ZeroSizes
from .simplify import simplify


def count_heads(model: ir.Model, report: Report) -> None:
    """Give each Reshape from [B, S, width] to [B, S, -1, size] before attention a fixed target."""
    checks, zero_sizes = _Checks(model.graph), ZeroSizes.of(model.graph)
    lifted = zero_sizes.doubts_lifted
    targets = _checked_targets(model, checks)
    if zero_sizes.doubts_lifted > lifted:
        simplify(model, report)  # The Reshapes that merge these heads can now be made constant.
        targets = _checked_targets(model, checks)
    for node, target in targets.items():
        supersede(node, Inserter(node).Reshape(node.inputs[0], target))
    if targets:
        report.simplified["Reshape target made constant"] += len(targets)
        simplify(model, report)


def _checked_targets(model: ir.Model, checks: _Checks) -> dict[ir.Node, list[int]]:
    attended, names = _before_attention(model.graph), declared_names(model)
    targets = {}
    for node in model.graph:
        source = input_of(node, 0) if node in attended and is_op(node, "Reshape") else None
        if source is None or constant_of(input_of(node, 1)) is not None:
            continue
        wanted = _asked_for(node)
        if target := _target(dims_of(source) or (), wanted, names):
            checks.require_tokens(node, source, wanted[:2])
            targets[node] = target
    return targets


def _before_attention(graph: ir.Graph) -> set[ir.Node | None]:
    """The nodes between a layer and a product of two activations."""
    found: set[ir.Node | None] = set()
    for node in reversed(graph):
        inputs = given_inputs(node)
        attends = is_op(node, "Attention", "MatMul") and all(map(_is_computed, inputs[:2]))
        if attends or (node in found and not is_op(node, *LAYERS)):
            found.update(value.producer() for value in inputs)
    return found


def _is_computed(value: ir.Value) -> bool:
    return value.producer() is not None and not is_layer_weight(value)


def _asked_for(reshape: ir.Node) -> Dims:
    """The result's dims, but with each computed size taken at its word, even if it is 0."""
    sizes, dims = listed_elements(input_of(reshape, 1)), dims_of(reshape.outputs[0])
    pairs = zip(sizes or (), dims or (), strict=False)
    return tuple(size if isinstance(size, str) else dim for size, dim in pairs)


def _target(have: Dims, wanted: Dims, names: Mapping[str, str]) -> list[int] | None:
    if len(have) != 3 or len(wanted) != 4 or not (sizes := static((have[-1], wanted[-1]))):
        return None

    def as_declared(dim: Dim) -> set[Dim]:
        return {names.get(str(member), member) for member in alternatives(dim)}

    heads = exact_quotient(*sizes)
    stays = all(as_declared(wanted[axis]) <= as_declared(have[axis]) for axis in (0, 1))
    return [0, 0, heads, sizes[1]] if stays and isinstance(heads, int) and heads else None


class _Checks:
    """One for each pair of [B, S] that are not proven equal, however many layers have it."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._made: set[tuple[Dims, Dims]] = set()

    def require_tokens(self, reshape: ir.Node, source: ir.Value, wanted: Dims) -> None:
        have = _tokens(source)
        pair = have, wanted
        if have == wanted or pair in self._made:
            return
        self._made.add(pair)
        ZeroSizes.of(self._graph).rule_out(*wanted)  # The -1 has no solution in an empty tensor.
        axes = [axis for axis in (0, 1) if have[axis] != wanted[axis]]
        op, stored = TypedInserter(reshape), self._stored_before(reshape)
        own = op.Shape(stored.get(have, source))
        target = op.Shape(stored[wanted]) if wanted in stored else given_inputs(reshape)[1]
        left, right = op.Gather(own, indices := op.value(axes)), op.Gather(target, indices)
        dims = {member for axis in axes for side in pair for member in alternatives(side[axis])}
        names = (repr(v.name) for v in self._graph.inputs if dims & set(dims_of(v) or ()))
        requirement = f"the inputs {', '.join(names)} agree in their batch size and length"
        require_equal(reshape, left, right, printable(requirement))

    def _stored_before(self, node: ir.Node) -> dict[Dims, ir.Value]:
        """For each [B, S], the first tensor that starts so and that fusion cannot remove."""
        earlier = takewhile(lambda other: other is not node, self._graph)
        layers = (given_inputs(other)[0] for other in earlier if is_op(other, *LAYERS))
        return {_tokens(value): value for value in reversed([*self._graph.inputs, *layers])}


def _tokens(value: ir.Value) -> Dims:
    return (dims_of(value) or ())[:2]
