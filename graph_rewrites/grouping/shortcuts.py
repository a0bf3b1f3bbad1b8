"""The sum of two 1x1 convolutions, as where a residual block projects its input, is one product."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

import onnx_ir as ir

from ...ops.spec.program import Step, input_name
from ..graph.dims import dims_of
from ..graph.values import given_inputs, next_node, sole_reader
from ..nodes.anchor import Anchor
from ..nodes.description import stored_name


def join_shortcuts(anchors: dict[ir.Node, Anchor], reserved: Container[ir.Node]) -> None:
    """Make each such sum an anchor in place of its two terms, so neither is written to memory."""
    for conv in list(anchors):
        total = next_node(conv, "Add", "Sum") if conv in anchors else None
        if total is None or total in reserved:
            continue
        dims = dims_of(total.outputs[0])
        terms = {
            node: anchors[node]
            for value in given_inputs(total)
            if (node := value.producer()) in anchors
            and anchors[node].op.takes_shortcut(anchors[node].use)
            and sole_reader(value) is total
            and dims_of(value) == dims
        }
        if dims is not None and len(terms) == len(total.inputs) == 2:
            anchors[total] = _joined(*terms.items())
            for node in terms:
                del anchors[node]


def _joined(main: tuple[ir.Node, Anchor], shortcut: tuple[ir.Node, Anchor]) -> Anchor:
    (first_node, first), (second_node, second) = main, shortcut
    x, weight, bias = range(len(first.operands), len(first.operands) + 3)
    attributes = first.attributes | {"shortcut": [x, weight]}
    if "strides" in second.attributes:
        attributes["shortcut_strides"] = second.attributes["strides"]
    args = input_name(x), input_name(weight), stored_name(bias)
    terms = [
        replace(first.operation(first_node), result="main"),
        replace(second.operation(second_node), result="shortcut", args=args[: len(second.args)]),
    ]
    second_bias = [Step("Add", (first.result, input_name(bias)))] if second.steps else []
    return Anchor(
        first.op,
        first.operands + second.operands,
        attributes,
        [term.result for term in terms],
        steps=first.steps + second_bias,
        earlier=dict(zip((first_node, second_node), terms, strict=True)),
    )
