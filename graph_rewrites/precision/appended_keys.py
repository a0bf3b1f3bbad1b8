"""The new keys that a decoder appends to its cache.

An infinite one may give each of a few queries the score -inf, and so pass for a masked key. It
would then spoil the cache unseen.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ..contents.caches import is_append
from ..graph.values import given_inputs, is_op
from .op_kinds import REARRANGEMENTS

_LONGEST_WAY = 12


def appended_keys(graph: ir.Graph) -> Iterator[ir.Value]:
    for node in filter(is_append, graph):
        if _is_key(node.outputs[0]):
            yield given_inputs(node)[1]


def _is_key(value: ir.Value) -> bool:
    """Whether it leads to attention, or to a product that sums over its last axis."""
    ways = {(value, False)}
    for _ in range(_LONGEST_WAY):
        uses = [(*use, is_turned) for each, is_turned in ways for use in each.uses()]
        ways = set()
        for node, index, is_turned in uses:
            if index == 1 and (is_op(node, "Attention") or (is_turned and is_op(node, "MatMul"))):
                return True
            if is_op(node, *REARRANGEMENTS, "Cast", "Div", "Mul"):
                ways.add((node.outputs[0], is_turned or is_op(node, "Transpose")))
    return False
