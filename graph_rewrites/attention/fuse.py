"""Replace attention with one node, which also does the rearranging before and after it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from ...ops.kernels.attention import ATTENTION
from ...ops.spec.node_format import DOMAIN, View
from ...ops.spec.program import ANCHOR
from ..contents.arrangements import Arrangement
from ..contents.origins import destinations, origins
from ..contents.triangles import Triangles
from ..graph.dims import Dim, Dims, dims_of, product, static
from ..graph.layouts import HEADS_FIRST, identity, inverse
from ..graph.values import is_op, supersede
from ..nodes.description import Fusions, Operand
from ..nodes.labels import attention_label
from ..nodes.reserved import reserved_nodes
from ..report import Refusal, Report, require
from .node import Attention, Factor
from .op_spelling import from_op
from .programs import scores_from
from .scores import Terms, apply, is_ordinary, unfolded
from .softmax_spelling import around_softmax
from .spelling import Spelling, check_factors, matrix_dims

_LONGEST_DETOUR = 5
"""The most nodes between a Softmax and a product, for it to be worth a line in the report."""


def fuse_attention(graph: ir.Graph, reserved: Mapping[ir.Node, str], report: Report) -> Fusions:
    fusions: Fusions = {}
    for node, found in find_attention(graph, reserved):
        if isinstance(found, Refusal):
            report.leave_alone(node, found)
            continue
        last, result = found.result.producer(), ir.Value()
        assert last is not None
        inputs = [operand.value for operand in found.operands]
        fused = ir.Node(DOMAIN, ATTENTION.name, inputs, outputs=[result], name=node.name or None)
        graph.insert_before(last, fused)
        fusions[fused] = found.fusion()
        report.fused[attention_label(fusions[fused].attributes)] += 1
        supersede(last, result)
    return fusions


def fused_guards(graph: ir.Graph) -> list[ir.Node]:
    """The guards against NaN that will be part of a fused node."""
    if not any(is_op(node, "IsNaN") for node in graph):
        return []
    found = (attention for _, attention in find_attention(graph, reserved_nodes(graph)))
    return [each.guard for each in found if isinstance(each, Attention) and each.guard]


def find_attention(
    graph: ir.Graph, reserved: Mapping[ir.Node, str]
) -> Iterator[tuple[ir.Node, Attention | Refusal]]:
    """Each Softmax or Attention op, in order, with its custom node or the reason against one."""
    candidates = list(filter(_resembles_attention, graph.all_nodes()))
    if not candidates:
        return
    triangles = Triangles(graph)
    for node in candidates:
        try:
            require(node.graph is graph, "it is inside a subgraph")
            yield node, _describe(_spelling_at(node), triangles, reserved)
        except Refusal as refusal:
            yield node, refusal


def _resembles_attention(node: ir.Node) -> bool:
    if not is_op(node, "Softmax"):
        return is_op(node, "Attention")
    nodes = [node]
    for _ in range(_LONGEST_DETOUR):
        nodes = [reader for n in nodes for reader in n.outputs[0].consumers()][:_LONGEST_DETOUR]
        if any(is_op(reader, "MatMul", "Einsum") for reader in nodes):
            return True
    return False


def _spelling_at(node: ir.Node) -> Spelling:
    """For a node that resembles attention. Raises Refusal."""
    spelling = around_softmax(node) if node.op_type == "Softmax" else from_op(node)
    factors = spelling.q, spelling.k, spelling.v
    check_factors(*factors, [matrix_dims(value)[-1] for value in factors[::2]])
    return spelling


def _describe(
    spelling: Spelling, triangles: Triangles, reserved: Mapping[ir.Node, str]
) -> Attention:
    attention = None
    if heads := _folded_heads(spelling):
        with suppress(Refusal):
            attention = _Reading(spelling, heads).attention(triangles)
    attention = attention or _Reading(spelling).attention(triangles)
    # A mask may come from the host, as long as a computed input holds the node on the device.
    is_held = any(factor.operand.value.producer() for factor in attention.factors)
    for member in spelling.members:
        if member in reserved and (member.op_type == "MatMul" or not is_held):
            raise Refusal(reserved[member])
    return attention


def _folded_heads(spelling: Spelling) -> int | None:
    """How many heads a 3-D attention keeps in its batch axis, judging by where q comes from."""
    if any(len(dims_of(value) or ()) != 3 for value in (spelling.q, spelling.k, spelling.v)):
        return None
    batch, _, depth = next(origins(spelling.q, through_scales=True)).arrangement.axes
    if batch and depth and batch[-1].axis == depth[0].axis and isinstance(batch[-1].size, int):
        return batch[-1].size
    return 1


@dataclass(frozen=True)
class _Reading:
    """One way to see a spelling: in its own rank, or with heads taken out of its batch axis."""

    spelling: Spelling
    folded_heads: int | None = None

    def attention(self, triangles: Triangles) -> Attention:
        spelling = self.spelling
        q, q_scale = self._factor(spelling.q)
        k, k_scale = self._factor(spelling.k, spelling.k_is_transposed, q.heads)
        v, _ = self._factor(spelling.v, query_heads=q.heads, through_scales=False)
        if k.repeats != v.repeats:
            k, k_scale = self._factor(spelling.k, spelling.k_is_transposed)
            v, _ = self._factor(spelling.v, through_scales=False)
        if self.folded_heads and not (q.columns or k.columns or v.columns):
            raise Refusal("none of its inputs is packed")
        terms = Terms(triangles, spelling.dims, self.folded_heads)
        start = apply("Mul", ANCHOR, float(q_scale * k_scale))
        scores = scores_from(
            lambda side: spelling.scores(replace(terms, side=side), start),
            lambda side: spelling.visible(replace(terms, side=side)),
            spelling.causal,
        )
        result, view, merged_width = self._output()
        return Attention(
            factors=(q, k, v),
            scores=scores,
            guard=spelling.guard,
            head_size=self._head_size,
            merged_width=merged_width,
            result=result,
            output_view=view,
        )

    @property
    def _head_size(self) -> int:
        return int((dims_of(self.spelling.q) or ())[-1])

    @property
    def _has_heads(self) -> bool:
        factors = self.spelling.q, self.spelling.k, self.spelling.v
        return bool(self.folded_heads) or all(len(dims_of(v) or ()) == 4 for v in factors)

    def _seen(self, dims: Dims) -> Dims | None:
        return unfolded(dims, self.folded_heads) if self.folded_heads else dims

    def _factor(
        self,
        value: ir.Value,
        is_transposed: bool = False,
        query_heads: Dim | None = None,
        *,
        through_scales: bool = True,
    ) -> tuple[Factor, float]:
        """The earliest tensor in which the kernel can find `value`, and the scale between them.

        Given `query_heads`, a head that is repeated for a group of them is found just once.
        """
        for source, arrangement, scale in origins(value, through_scales=through_scales):
            dims = self._seen(arrangement.dims)
            if dims is None or not is_ordinary(scale) or not (seen := arrangement.reshaped(dims)):
                continue
            if is_transposed:
                seen = seen.transposed((*identity(len(dims) - 2), len(dims) - 1, len(dims) - 2))
            heads: Dim = 1
            repeats, packed = 1, None
            if self._has_heads:
                if isinstance(query_heads, int) and isinstance(dims[1], int):
                    if dims[1] == query_heads > 1 and seen.axes[1][-1].axis is None:
                        seen = seen.with_axis(1, seen.axes[1][:-1])
                    repeats = max(query_heads // int(seen.dims[1]), 1)
                heads = seen.dims[1]
                packed = seen.as_columns() if seen.dims[-1] == self._head_size else None
            view, columns = packed or (seen.as_view(), None)
            if view is not None:
                return Factor(Operand(source, view), columns, heads, repeats), scale
        raise Refusal("its heads cannot be told apart")

    def _output(self) -> tuple[ir.Value, View | None, int | None]:
        """The last value that the kernel can write, its view, and its width if heads are merged."""
        result = self.spelling.result
        own = dims_of(result)
        if own is None or (dims := self._seen(own)) is None:
            raise Refusal("the shape of its result is unknown")
        starts: list[tuple[Arrangement | None, int | None]] = [(Arrangement.of(dims), None)]
        if self._has_heads and (sizes := static(dims[1::2])):
            batch, heads, length, size = dims
            merged = Arrangement.of((batch, length, product(sizes)))
            split = merged.reshaped((batch, length, heads, size))
            starts.append((split and split.transposed(HEADS_FIRST), sizes[0] * sizes[1]))
        options = []
        for start, width in starts:
            if start := start and start.reshaped(own):
                for distance, (value, arrangement) in enumerate(destinations(result, start)):
                    view = arrangement.as_view()
                    if view is not None and None not in view:
                        layout = inverse([axis or 0 for axis in view])
                        options.append((distance, value, layout, width))
        require(options, "its result cannot be written through a view")
        return max(options, key=lambda option: option[0])[1:]
