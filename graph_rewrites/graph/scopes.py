"""The subgraphs of If, Loop and Scan, in the form in which each is a model of its own.

While the passes run, such a node is *closed*: what its subgraphs captured are further inputs of
the node, and of each subgraph. So no value is read outside its own graph, or *scope*, and a pass
that is written for one graph is right in all. `subgraphs.closures` makes this form.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from .values import attribute_of, given_inputs, is_read, subgraphs_of

CAPTURES = "captures"
"""The attribute of a closed node that counts its further inputs."""

DEPTH = "depth"
"""The key in the `meta` of a closed node's subgraphs of how deeply the file nests them."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Link(NamedTuple):
    """A value that becomes another, as it enters or leaves a scope or goes round a loop."""

    source: ir.Value
    target: ir.Value


class Carried(NamedTuple):
    """A loop's state."""

    initial: ir.Value
    before: ir.Value
    after: ir.Value
    final: ir.Value


class Ports(NamedTuple):
    """How a subgraph is joined to its node, apart from a Loop's counter and condition."""

    captured: list[Link]
    carried: list[Carried]
    scanned: list[Link]
    results: list[Link]
    """Those of a loop are stacked."""

    @classmethod
    def of(cls, node: ir.Node, graph: ir.Graph) -> Ports:
        """Raises ValueError if the two do not fit."""
        is_loop, count = node.op_type == "Loop", attribute_of(node, CAPTURES, 0)
        outer = node.inputs[{"If": 1, "Loop": 2, "Scan": 0}[node.op_type] :]
        pairs = zip(outer, graph.inputs[2 * is_loop :], strict=True)
        entries = [Link(source, target) for source, target in pairs if source]
        exits = [Link(*pair) for pair in zip(graph.outputs[is_loop:], node.outputs, strict=True)]
        own = len(entries) - count
        states = own - attribute_of(node, "num_scan_inputs", 0)
        if len(entries) < len(outer) or not 0 <= states <= min(own, len(exits)):
            raise ValueError("a state is missing")
        carried = [Carried(*entries[index], *exits[index]) for index in range(states)]
        return cls(entries[own:], carried, entries[states:own], exits[states:])


def is_closed(node: ir.Node) -> bool:
    return CAPTURES in node.attributes and node.domain == ""


def depth_of(graph: ir.Graph | None) -> int:
    return 0 if graph is None else graph.meta.get(DEPTH, 0)


def is_inner(graph: ir.Graph | None) -> bool:
    return depth_of(graph) > 0


def closed_nodes(graph: ir.Graph) -> list[ir.Node]:
    return list(filter(is_closed, graph))


def scopes_in(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Outermost first. The caller may change each before those inside it are looked for."""
    yield graph
    for node in closed_nodes(graph):
        for inner in subgraphs_of(node):
            inner.opset_imports.update(graph.opset_imports)
            yield from scopes_in(inner)


def as_model(model: ir.Model, graph: ir.Graph) -> ir.Model:
    """A scope with the model's own functions and `meta`."""
    if graph is model.graph:
        return model
    assert model.meta is not None  # It is made on first use, which must precede the copy.
    scope = copy.copy(model)
    scope.graph = graph
    return scope


def whole_model(run_pass: _Function) -> _Function:
    """Mark a pass that runs once. Any other runs on each scope, as if that were the model."""
    run_pass.__dict__["sees_whole_model"] = True
    return run_pass


def sees_whole_model(run_pass: Callable[..., Any]) -> bool:
    return hasattr(getattr(run_pass, "func", run_pass), "sees_whole_model")


def captures_of(node: ir.Node) -> Sequence[ir.Value]:
    values = given_inputs(node)
    return values[len(values) - node.attributes[CAPTURES].as_int() :]


def pass_constants(node: ir.Node) -> None:
    """Let each subgraph have the captured constants as its own, which share their data.

    The node then drops the captures that no subgraph reads.
    """
    graphs, outer = list(subgraphs_of(node)), captures_of(node)
    inner = [graph.inputs[len(graph.inputs) - len(outer) :] for graph in graphs]
    is_kept = [
        not _is_constant(value) and any(map(is_read, copies))
        for value, *copies in zip(outer, *inner, strict=True)
    ]
    if all(is_kept):
        return
    for graph, values in zip(graphs, inner, strict=True):
        for _ in values:
            graph.inputs.pop()
        for source, value, keep in zip(outer, values, is_kept, strict=True):
            if keep:
                graph.inputs.append(value)
            elif is_read(value):
                value.type, value.shape = source.type, source.shape
                value.const_value = source.const_value
                graph.register_initializer(value)
    set_captures(node, [value for value, keep in zip(outer, is_kept, strict=True) if keep])


def set_captures(node: ir.Node, values: Sequence[ir.Value]) -> None:
    own = len(node.inputs) - attribute_of(node, CAPTURES, 0)
    node.resize_inputs(own + len(values))
    for index, value in enumerate(values, own):
        node.replace_input_with(index, value)
    node.attributes[CAPTURES] = ir.AttrInt64(CAPTURES, len(values))


def _is_constant(value: ir.Value) -> bool:
    return value.const_value is not None and not value.is_graph_input()


class Flow:
    """All scopes as one sequence, in which a closed node gives way to its links and its nodes."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graphs = list(scopes_in(graph))
        self._states: list[ir.Value] = []
        self._steps = list(self._walk(graph))
        self.nodes = [step for step in self._steps if isinstance(step, ir.Node)]

    def sweep(
        self, fact_of: Callable[[ir.Value], object], backwards: bool = False
    ) -> Iterator[ir.Node | Link]:
        """The steps, again and again until the facts about the loops' states stay the same."""
        facts = None
        while facts != (facts := list(map(fact_of, self._states))):
            yield from reversed(self._steps) if backwards else self._steps

    def _walk(self, graph: ir.Graph) -> Iterator[ir.Node | Link]:
        for node in graph:
            if not is_closed(node):
                yield node
                continue
            for inner in subgraphs_of(node):
                captured, carried, scanned, results = Ports.of(node, inner)
                yield from (*captured, *scanned, *(Link(it.initial, it.before) for it in carried))
                yield from self._walk(inner)
                for state in carried:
                    yield from (Link(state.after, state.before), Link(state.before, state.final))
                    self._states += state.before, state.after
                yield from results
