"""Cut versions of one model at the nodes that round, to compare them piece by piece.

A difference in the last bit before such a node can become a whole step after it, and grows from
layer to layer. So each version is fed what the reference's rounding nodes gave, and what it would
have given them becomes an output. Every other node is then still checked, as tightly as ever.
What its own rounding nodes give is an output too, of which only a few elements may differ.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ...graph_rewrites.graph.values import given_inputs, is_op
from .random_nodes import key_of

_ROUNDING = ("Ceil", "Floor", "Round")

RESULT = "result "
"""How the names of the reference's extra outputs begin, which are the others' extra inputs."""


def cut_at_roundings(reference: ir.Model, others: Sequence[ir.Model]) -> list[str]:
    """Edit the models. Returns, for each node that they are cut at, the output with its result."""
    found = [
        {key_of(node): node for node in model.graph if _can_cut(node)}
        for model in (reference, *others)
    ]
    keys = [key for key in found[0] if all(key in nodes for nodes in found)]
    rounded = []
    for key in keys:
        own, *theirs = (nodes[key] for nodes in found)
        label, _ = key
        name, dtype = f"{RESULT}0 of {label}", _type_of([n[key].outputs[0] for n in found])
        for node in (own, *theirs):
            _expose(node, given_inputs(node)[0], f"input 0 of {label}", ir.DataType.FLOAT)
        _expose(own, own.outputs[0], name, dtype)
        for node in theirs:
            _feed_instead(node, name, dtype)
        rounded.append(f"steps of {label}")
        for node in (own, *theirs):
            _expose(node, node.outputs[0], rounded[-1], ir.DataType.FLOAT)
    return rounded


def _can_cut(node: ir.Node) -> bool:
    return is_op(node, *_ROUNDING) and not node.outputs[0].is_graph_output()


def _type_of(versions: Sequence[ir.Value]) -> ir.DataType:
    """A rewritten model declares the types that the original may leave out."""
    return next((value.dtype for value in versions if value.dtype), ir.DataType.FLOAT)


def _expose(node: ir.Node, value: ir.Value, name: str, dtype: ir.DataType) -> None:
    assert node.graph is not None
    output = ir.Value(name=name, type=ir.TensorType(dtype))
    node.graph.append(ir.node("Cast", [value], {"to": int(dtype)}, outputs=[output]))
    node.graph.outputs.append(output)


def _feed_instead(node: ir.Node, name: str, dtype: ir.DataType) -> None:
    assert node.graph is not None
    (value,) = node.outputs
    fed = ir.Value(name=name, type=value.type or ir.TensorType(dtype), shape=value.shape)
    node.graph.inputs.append(fed)
    value.replace_all_uses_with(fed)
