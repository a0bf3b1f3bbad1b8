"""Put a user's op in place of each match, where nothing else depends on the nodes that go.

This comes before any other change, so a pattern describes the nodes that the file has.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir

from ...ops.spec.node_format import DOMAIN
from ..files.loading import load_model
from ..files.saving import to_proto
from ..graph.scopes import DEPTH, depth_of, scopes_in, whole_model
from ..graph.values import (
    constant_of,
    discard_unread,
    given_inputs,
    is_op,
    nested_nodes,
    subgraphs_of,
    values_in,
)
from ..nodes.reserved import unfusable_nodes
from ..report import Refusal, Report, name_of, printable, require
from ..shapes.control_flow import infer_nested
from ..shapes.declared_shapes import set_declared_shapes_aside
from ..shapes.host_sizes import host_values
from ..standard.canonical_form import settle_initializers
from .matching import Match, Matcher, Miss
from .new_bodies import BodyWriter, find_bodies
from .pattern import COPIES, Pattern, PatternSource, array_of, registered_patterns
from .trials import Typed, objection_of

REPLACED_NAMES = "replaced_names"
"""The key in a new node's `meta` of the names of the nodes that it stands for."""


def replace_pattern(model: onnx.ModelProto, pattern: PatternSource) -> int:
    """Put your op in place of the nodes that match, in place, and return how often.

    Args:
        pattern: As for `register_pattern`, but it applies only here.

    Raises:
        ValueError: Nothing matches. It says what came closest, and the model is unchanged.
    """
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"expected a ModelProto, not {type(model).__name__}")
    parsed, working, report = Pattern.parse(pattern), load_model(model), Report()
    declared = {v: (v.type, v.shape) for graph in working.graphs() for v in values_in(graph)}
    output_shapes = [value.shape for value in _outputs(working)]
    settle_initializers(working, report)
    set_declared_shapes_aside(working, report)
    for reason in _apply(working, _open_scopes(working.graph), [parsed], report).values():
        raise ValueError(printable(f"the pattern of {parsed.name} matches nothing: {reason}"))
    for value in (value for graph in working.graphs() for value in values_in(graph)):
        if value in declared:
            value.type, value.shape = declared[value]
        elif value.shape is not None:  # Our names for open sizes mean nothing to other tools.
            value.shape = ir.Shape(dim if isinstance(dim, int) else None for dim in value.shape)
    for value, shape in zip(_outputs(working), output_shapes, strict=True):
        value.shape = shape
    model.CopyFrom(to_proto(working))
    return report.fused[parsed.name]


def _open_scopes(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`scopes_in` for subgraphs that are not closed, since closing moves their weights."""
    yield graph
    for inner in (inner for node in graph for inner in subgraphs_of(node)):
        inner.opset_imports.update(graph.opset_imports)
        inner.meta[DEPTH] = depth_of(graph) + 1
        yield from _open_scopes(inner)


def _outputs(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.outputs]


@whole_model
def replace_patterns(model: ir.Model, report: Report) -> None:
    """The registered ones. An op that the model had already is not missed."""
    if misses := _apply(model, scopes_in(model.graph), registered_patterns(), report):
        present = {node.op_type for node in model.graph.all_nodes() if node.domain == DOMAIN}
        report.unmatched = {name: why for name, why in misses.items() if name not in present}


def _apply(
    model: ir.Model, graphs: Iterable[ir.Graph], patterns: Sequence[Pattern], report: Report
) -> dict[str, str]:
    """Returns what came closest, for each op that has replaced nothing."""
    find_bodies(model)
    misses = {it.name: Miss(f"the model has no {it.root.op_type}") for it in patterns}
    for graph in graphs if patterns else ():
        _infer_as_it_is(graph)
        for pattern in patterns:
            matcher = Matcher(pattern, model.opset_imports.get("", 0), misses[pattern.name])
            _Replacer(model, graph, matcher, report).run()
    return {name: miss.reason for name, miss in misses.items() if not report.fused[name]}


def _infer_as_it_is(graph: ir.Graph) -> None:
    """Constant nodes stay, but their results show their data."""
    for node in graph:
        infer_nested(node)
        for name, attribute in node.attributes.items() if is_op(node, "Constant") else ():
            if name == "value":
                node.outputs[0].const_value = attribute.value
            elif name.startswith(("value_float", "value_int")):
                node.outputs[0].const_value = ir.tensor(array_of(attribute))


class _Replacer:
    def __init__(self, model: ir.Model, graph: ir.Graph, matcher: Matcher, report: Report) -> None:
        self.model, self.matcher, self.report = model, matcher, report
        self.graph, self.pattern = graph, matcher.pattern
        self.reserved, self.on_host = unfusable_nodes(graph), host_values(graph)
        self.order: dict[ir.Node | None, float] = {node: i for i, node in enumerate(graph)}
        self.owners = {inner: node for node in graph for inner in nested_nodes(node)}

    def run(self) -> None:
        refusals = [reason for root in self.graph if (reason := self.replace_at(root))]
        if refusals:
            self.matcher.closest.consider(math.inf, refusals[0])
        if refusals and self.report.fused[name := self.pattern.name]:
            self.report.notes.append(
                f"Matches of {name} that were left as they are: {len(refusals)}. For one, "
                f"{refusals[0]}."
            )
        if len(self.pattern.function.outputs) > 1:  # New nodes may have gone to the same place.
            self.graph.sort()

    def replace_at(self, root: ir.Node) -> str | None:
        """Returns the reason if there is a match that has to stay."""
        reason = None
        for match in self.matcher.matches_at(root):
            try:
                self.replace(root, match)
            except Refusal as refusal:
                reason = reason or f"it fits at {name_of(root)!r}, but {refusal}"
            else:
                return None
        return reason

    def replace(self, root: ir.Node, match: Match) -> None:
        function = self.pattern.function
        require(match.values.keys() >= set(function.outputs), "it lacks one of the outputs")
        inputs = [match.values[value] for value in function.inputs]
        outputs = [match.values[value] for value in function.outputs]
        nodes = self.between([*inputs, *match.constants], outputs)
        self.check_operands(root, inputs, outputs, nodes)
        place = self.place_for(root, inputs, outputs, nodes)
        typed = [*map(Typed.of, inputs)], [*map(Typed.of, outputs)]
        if objection := objection_of(self.pattern.op, match.attributes, *typed):
            raise Refusal(objection)

        results = [ir.Value(name=old.name, type=old.type, shape=old.shape) for old in outputs]
        attributes = map(self.pattern.attribute, match.attributes, match.attributes.values())
        node = ir.Node(DOMAIN, function.name, inputs, attributes, outputs=results)
        node.name, node.meta[REPLACED_NAMES] = name_of(root), {each.name for each in nodes}
        body = BodyWriter(self.model, inputs, place)
        body.copy(nodes, match.constants)
        body.give_to(node, outputs)
        self.graph.insert_before(place, node)
        self.order[node] = self.order[place]
        for old, new in zip(outputs, results, strict=True):
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        discard_unread(*outputs)
        self.report.fused[function.name] += 1

    def between(self, sources: Sequence[ir.Value], outputs: Iterable[ir.Value]) -> list[ir.Node]:
        """The matched nodes with the copies among them, in order."""
        nodes, pending = set[ir.Node](), list(outputs)
        while pending:
            node = (value := pending.pop()).producer()
            if value not in sources and node is not None and node not in nodes:
                nodes.add(node)
                pending += given_inputs(node)[: 1 if is_op(node, "CastLike") else None]
        return sorted(nodes, key=self.order.__getitem__)

    def check_operands(
        self,
        root: ir.Node,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        nodes: Sequence[ir.Node],
    ) -> None:
        if root in self.reserved:
            raise Refusal(self.reserved[root])
        for value in (*inputs, *outputs):
            is_known = value.dtype is not None and isinstance(value.type, ir.TensorType)
            require(is_known, f"{value.name!r} is no tensor of a known type")
        require(self.on_host.isdisjoint(inputs), "one of its inputs is a size, on the CPU")
        require(any(constant_of(value) is None for value in inputs), "its inputs are constants")
        require(len({*inputs, *outputs}) == len({*inputs}) + len(outputs), "an output is repeated")
        shared = set(inputs)  # What is merely a copy of an input, or its shape, may stay.
        for node in nodes:
            if is_op(node, *COPIES, "Shape") and node.inputs[0] in shared:
                shared.update(node.outputs)
                continue
            for value in (value for value in node.outputs if value not in outputs):
                readers = {n for n, index in value.uses() if not (index and is_op(n, "CastLike"))}
                is_private = not value.is_graph_output() and readers.issubset(nodes)
                require(is_private and value not in inputs, f"something else reads {value.name!r}")

    def place_for(
        self,
        root: ir.Node,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        nodes: Sequence[ir.Node],
    ) -> ir.Node:
        """The node to go before: the last that is replaced, unless an output is read sooner."""
        readers = [self.owners.get(n, n) for v in outputs for n in v.consumers() if n not in nodes]
        place = min([root, *readers], key=self.order.__getitem__)
        last = max(self.order.get(value.producer(), -math.inf) for value in inputs)
        require(
            place is root or last < self.order[place], "an output is read before an input exists"
        )
        return place
