"""Make each attention one node and an anchor, so that it takes its neighbours as the others do."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ...ops.kernels.attention import ATTENTION, FACTORS
from ...ops.spec.node_format import DOMAIN
from ...ops.spec.program import ANCHOR, input_name
from ..contents.triangles import Triangles
from ..graph.dims import dims_of, product
from ..graph.layouts import identity
from ..graph.values import FLOATS, discard_unread, is_op, supersede
from ..nodes.anchor import Anchor
from ..nodes.description import Operand
from ..nodes.reserved import reserved_nodes
from ..precision.overflow import SHOWS_OVERFLOW
from ..report import Refusal, Report, require
from .appends import with_appends
from .body import Body
from .caches import postpone_readers, take_over_presents
from .factors import Factor, factors_of, origin_of
from .op_spelling import from_op
from .programs import Scores, scores_from, unsplit_scores, weighed_scores
from .scores import Terms, apply
from .softmax_spelling import around_softmax
from .spelling import PRODUCTS, Cache, Spelling, check_factors, matrix_dims

_LONGEST_DETOUR = 10
"""The most nodes between a Softmax and a product, for it to be worth a line in the report."""


@dataclass(frozen=True)
class Attention:
    spelling: Spelling
    factors: tuple[Factor, Factor, Factor]
    scores: Scores


def attention_anchors(
    graph: ir.Graph, reserved: Mapping[ir.Node, str], report: Report
) -> dict[ir.Node, Anchor]:
    """Each attention's nodes give way to one that has no meaning until it is fused."""
    replaced = {}
    for node, found in find_attention(graph, reserved):
        if isinstance(found, Refusal):
            report.leave_alone(node, found)
            continue
        replaced[_replace(found, node.name or None)] = found
    # Only now are their inputs settled, since one may read another's result.
    return {root: _anchor(root, found.spelling, found.scores) for root, found in replaced.items()}


def _replace(found: Attention, name: str | None) -> ir.Node:
    spelling, last = found.spelling, found.spelling.members[-1]
    inputs = [*(factor.unscaled(last) for factor in found.factors), *found.scores.operands]
    inputs += (value for values in _further_inputs(spelling).values() for value in values)
    count = 3 if spelling.cache else 1
    last.prepend(root := ir.Node(DOMAIN, ATTENTION.name, inputs, num_outputs=count, name=name))
    if spelling.cache:
        take_over_presents(root, spelling.cache)
    supersede(last, root.outputs[0])
    discard_unread(*(spelling.cache.presents if spelling.cache else ()))
    postpone_readers(root.outputs[1:])
    return root


def _further_inputs(spelling: Spelling) -> dict[str, Sequence[ir.Value]]:
    """Those after the operands of the scores, by the attribute that names them."""
    cache = spelling.cache or Cache((), ())
    given = {"cache": cache.pasts, "lengths": [spelling.lengths], "capacity": [cache.capacity]}
    return {name: list(filter(None, values)) for name, values in given.items() if any(values)}


def fused_guards(graph: ir.Graph) -> list[ir.Node]:
    """The guards against NaN that will be part of a fused node."""
    if not any(is_op(node, "IsNaN") for node in graph):
        return []
    return [each.guard for each in fusable_spellings(graph, reserved_nodes(graph)) if each.guard]


def fusable_spellings(graph: ir.Graph, reserved: Mapping[ir.Node, str]) -> list[Spelling]:
    """A look ahead, for the passes before fusion."""
    return [x.spelling for _, x in find_attention(graph, reserved) if isinstance(x, Attention)]


def find_attention(
    graph: ir.Graph, reserved: Mapping[ir.Node, str]
) -> Iterator[tuple[ir.Node, Attention | Refusal]]:
    """Each Softmax or Attention op, in order, with what it computes or why it is not fused."""
    candidates = list(filter(_resembles_attention, graph))
    if not candidates:
        return
    triangles = Triangles(graph)
    for node in candidates:
        try:
            spelling = around_softmax(node) if node.op_type == "Softmax" else from_op(node)
            _check(spelling, reserved)
            yield node, _described(spelling, triangles)
        except Refusal as refusal:
            yield node, refusal


def _resembles_attention(node: ir.Node) -> bool:
    if not is_op(node, "Softmax"):
        return is_op(node, "Attention")
    nodes = [node]
    for _ in range(_LONGEST_DETOUR):
        nodes = [reader for n in nodes for reader in n.outputs[0].consumers()][:_LONGEST_DETOUR]
        if any(is_op(reader, *PRODUCTS, "Einsum") for reader in nodes):
            return True
    return False


def _check(spelling: Spelling, reserved: Mapping[ir.Node, str]) -> None:
    factors = spelling.q, spelling.k, spelling.v
    check_factors(*factors, [matrix_dims(value)[-1] for value in factors[::2]])
    require(dims_of(spelling.result), "the shape of its result is unknown")
    # A mask may come from the host, as long as a computed input holds the node on the device.
    is_held = any(origin_of(value).producer() for value in factors)
    for member in spelling.members:
        if member in reserved and (member.op_type in PRODUCTS or not is_held):
            raise Refusal(reserved[member])


def _described(spelling: Spelling, triangles: Triangles) -> Attention:
    q, k, _ = factors = factors_of(spelling)
    terms, start = Terms(triangles, spelling.dims), apply("Mul", ANCHOR, q.scale * k.scale)
    if spelling.weights and (weights := spelling.weights(terms)) != ANCHOR:
        return Attention(spelling, factors, weighed_scores(spelling.scores(terms, start), weights))
    if spelling.counts_keys:
        parts = spelling.scores(terms, start), spelling.visible(terms)
        return Attention(spelling, factors, unsplit_scores(*parts, spelling.causal))
    scores = scores_from(
        lambda side: spelling.scores(replace(terms, side=side), start),
        lambda side: spelling.visible(replace(terms, side=side)),
        spelling.causal,
    )
    # A cache would move the diagonal.
    may_cache = not scores.causal and {spelling.k.dtype, spelling.v.dtype} <= {*FLOATS}
    if may_cache and (cached := with_appends(spelling, factors, scores.operands)):
        return Attention(*cached, scores)
    return Attention(spelling, factors, scores)


def _anchor(root: ir.Node, spelling: Spelling, scores: Scores) -> Anchor:
    operands = [Operand(value) for value in root.inputs if value]
    if spelling.k_is_transposed:
        *leading, depth, keys = identity(len(matrix_dims(root.inputs[1])))
        operands[1] = replace(operands[1], view=(*leading, keys, depth))
    # A row is also NaN if a query or a key has overflowed, which must then show.
    shows_overflow = spelling.guard is not None and SHOWS_OVERFLOW in spelling.guard.meta
    given: dict[str, Any] = {
        "scores": scores.program,
        "causal": scores.causal,
        "future": scores.future,
        "visible": scores.visible,
        "weights": scores.weights,
        "zeros": list(spelling.zeros) if any(spelling.zeros) else None,
        "zero_nan_rows": spelling.guard is not None and not shows_overflow,
        "zero_masked_rows": shows_overflow or spelling.zeroes_blind_rows,
        "window": spelling.window,
    }
    scored = range(FACTORS, FACTORS + len(scores.operands))
    places = itertools.count(scored.stop)
    for name, values in _further_inputs(spelling).items():
        indices = [next(places) for _ in values]
        given[name] = indices if name == "cache" else indices[0]
    sizes = [product(dims_of(value) or ()) for value in root.inputs]
    return Anchor(
        ATTENTION,
        operands,
        {name: value for name, value in given.items() if value},
        [input_name(index) for index in range(len(operands))],
        spelling=Body.of(root, spelling, given),
        read_once={i for i in scored if sizes[i] == product(spelling.dims)},
        computed=range(FACTORS if spelling.cache else 0),
    )
