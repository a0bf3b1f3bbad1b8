"""Carry types and shapes into the subgraphs of a closed If, Loop or Scan, and out again.

No declared shape is believed. A loop's state has a dim of its initial value only if one iteration
is proven to keep it, and a result of an If only a dim on which both branches agree.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from ..graph.dims import Dim, Dims, dims_of, symbol
from ..graph.scopes import Link, Ports, is_closed, pass_constants
from ..graph.values import attribute_of, given_inputs, subgraphs_of
from .arithmetic import share_elements
from .inference import infer_node

DECLARED_PORTS = "declared_ports"
"""The key in a subgraph's `meta` of the shapes that the file gives its inputs and outputs."""

_MOST_GUESSES = 8

_Guess = Sequence[Dim | None] | None
_Varying = dict[ir.Value, set[int] | None]
"""The axes on which a state was seen to change, or None if its rank may."""


def infer_nested(node: ir.Node) -> None:
    """`infer_node` for a node that may be closed, and then for all that is inside it."""
    _infer(node, {})


def infer_entries(node: ir.Node) -> None:
    """Give the subgraphs' inputs their types and shapes, from those of the node's inputs."""
    _enter(node, {})


def infer_results(node: ir.Node) -> None:
    """Set the node's outputs from the subgraphs' outputs."""
    ports = [Ports.of(node, graph) for graph in subgraphs_of(node)]
    for state in ports[0].carried:
        is_proven = [
            dim if dim == initial else None
            for dim, initial in zip(
                dims_of(state.before) or (), dims_of(state.initial) or (), strict=False
            )
        ]
        _assign(state.final, state.after, None if state.before.shape is None else is_proven)
    for index, links in enumerate(zip(*(each.results for each in ports), strict=True)):
        first, *others = (dims_of(link.source) for link in links)
        dims = _common(first, *others) if others else _stacked(node, ports[0], index, first)
        typed = next((link.source for link in links if link.source.type), links[0].source)
        _assign(links[0].target, typed, dims)


def _enter(node: ir.Node, varying: _Varying) -> None:
    pass_constants(node)
    for graph in subgraphs_of(node):
        ports, before = Ports.of(node, graph), list(map(dims_of, graph.inputs))
        for source, target in ports.captured:
            _assign(target, source, dims_of(source))
            share_elements(source, target)
        axes = attribute_of(node, "scan_input_axes", ())
        for (source, target), axis in zip(ports.scanned, _or_zeros(axes), strict=False):
            dims = dims_of(source) or ()
            kept = [dim for at, dim in enumerate(dims) if axis not in (at, at - len(dims))]
            _assign(target, source, kept if len(kept) < len(dims) else None)
        if before != list(map(dims_of, graph.inputs)):
            _forget(graph)
        if node.op_type != "If":
            _settle_states(node, graph, ports, varying)


def _settle_states(node: ir.Node, body: ir.Graph, ports: Ports, varying: _Varying) -> None:
    """Guess that the states keep their shapes, and give up each dim for which that is not proven.

    An inner loop goes on from what it gave up in earlier rounds, so rounds do not multiply.
    """
    states = [(it.initial, dims_of(it.initial), it.before, it.after) for it in ports.carried]
    if node.op_type == "Loop":
        counter, condition = body.inputs[:2]
        _assign(counter, counter, _first_shape(body, counter))
        states.append((condition, _first_shape(body, condition), condition, body.outputs[0]))
    for number in itertools.count(1):
        for typed, initial, before, _ in states:
            axes = varying.setdefault(before, set())
            guess = [None if at in (axes or ()) else dim for at, dim in enumerate(initial or ())]
            _assign(before, typed, None if axes is None or initial is None else guess)
        _infer_afresh(body, varying)
        if not [True for *_, before, after in states if _widen(before, after, varying)]:
            return
        if number == _MOST_GUESSES:
            varying.update(dict.fromkeys(before for *_, before, _ in states))


def _first_shape(body: ir.Graph, value: ir.Value) -> Dims | None:
    """ONNX Runtime makes a counter or a condition a scalar or a vector, as the body declares."""
    declared = body.meta[DECLARED_PORTS].get(value.name)
    return None if declared is None else (1,) * min(len(declared), 1)


def _widen(before: ir.Value, after: ir.Value, varying: _Varying) -> bool:
    """Returns whether the guess for this state was too bold."""
    guess, axes = dims_of(before), varying[before]
    if guess is None or axes is None:
        return False
    if (common := _common(guess, dims_of(after))) is None:
        varying[before] = None
        return True
    changed = {axis for axis, dim in enumerate(common) if dim is None} - axes
    axes |= changed
    return bool(changed)


def _infer(node: ir.Node, varying: _Varying) -> None:
    """Unlike `simplify`, this builds nothing on the shapes, so they may be guesses."""
    if not is_closed(node):
        infer_node(node)
        return
    _enter(node, varying)
    for branch in subgraphs_of(node) if node.op_type == "If" else ():
        _infer_afresh(branch, varying)
    infer_results(node)


def _infer_afresh(graph: ir.Graph, varying: _Varying) -> None:
    _forget(graph)
    for node in graph:
        _infer(node, varying)


def _forget(graph: ir.Graph) -> None:
    """What inference has learnt of a graph's dims holds only for the inputs that it had."""
    for key in ("equal_dims", "zero_sizes"):
        graph.meta.pop(key, None)


def _common(left: Dims | None, right: Dims | None) -> _Guess:
    if left is None or right is None or len(left) != len(right):
        return None
    return [dim if dim == other else None for dim, other in zip(left, right, strict=True)]


def _stacked(node: ir.Node, ports: Ports, index: int, dims: Dims | None) -> _Guess:
    """After no iterations, ONNX Runtime makes 0 of every dim that is not a number."""
    if dims is None:
        return None
    stacked: list[Dim | None] = [dim if isinstance(dim, int) else None for dim in dims]
    if node.op_type == "Loop":
        return [None, *stacked]
    outer = {dim for value in given_inputs(node) for dim in dims_of(value) or ()}
    stacked = [dim if dim in outer else number for dim, number in zip(dims, stacked, strict=True)]
    axis = next(
        itertools.islice(_or_zeros(attribute_of(node, "scan_output_axes", ())), index, None)
    )
    stacked.insert(axis % (len(dims) + 1), _length(node, ports.scanned[0]))
    return stacked


def _length(scan: ir.Node, first: Link) -> Dim | None:
    dims, axis = dims_of(first.source), next(_or_zeros(attribute_of(scan, "scan_input_axes", ())))
    return dims[axis] if dims and -len(dims) <= axis < len(dims) else None


def _or_zeros(axes: Sequence[int]) -> itertools.chain[int]:
    return itertools.chain(axes, itertools.repeat(0))


def _assign(value: ir.Value, typed: ir.Value, dims: _Guess) -> None:
    value.type = value.type or typed.type
    value.shape = None
    if dims is not None and type(value.type) is ir.TensorType:
        named = (symbol(value.name, axis) if dim is None else dim for axis, dim in enumerate(dims))
        value.shape = ir.Shape(named)
