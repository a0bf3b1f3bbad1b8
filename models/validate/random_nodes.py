"""Make versions of one model draw the same random numbers, on any provider and in every run.

Seeds would not do, since the CPU and CUDA providers have different generators.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph_rewrites.graph.values import attribute_of, is_op, replace_node, unique_name

_RANDOM = ("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_DRAWS = 4093
"""After this many the numbers repeat. It is prime, so that rows do not."""
_OLDEST_OPSET = 10


def key_of(node: ir.Node) -> tuple[str, str]:
    """What finds a node again after a rewrite: a label, and the attributes that it must keep."""
    attributes = {name: each.value for name, each in node.attributes.items() if name != "dtype"}
    return f"{node.op_type} {node.name or node.outputs[0].name}", repr(sorted(attributes.items()))


def fix_random_nodes(models: Sequence[ir.Model]) -> None:
    """Replace each random node by a table of its own draws.

    The nodes that cannot be told apart in all the models share one table.
    """
    found = [random_nodes(model) for model in models]
    known = set.intersection(*(set(map(key_of, nodes)) for nodes in found))
    for model, nodes in zip(models, found, strict=True):
        for node in nodes:
            seed = zlib.crc32(repr(key_of(node)).encode()) if key_of(node) in known else 0
            _replace(model, node, np.random.default_rng(seed))


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """Those that can be fixed."""
    if model.opset_imports.get("", 0) < _OLDEST_OPSET:
        return []
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    return [
        node
        for body in bodies
        for node in body.all_nodes()
        if is_op(node, *_RANDOM) and not any(each.is_ref() for each in node.attributes.values())
    ]


def _replace(model: ir.Model, node: ir.Node, random: np.random.Generator) -> None:
    def add(op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        result = ir.Value(name=unique_name(model.graph, "fixed_draws"))
        node.prepend(ir.node(op_type, inputs, attributes, outputs=[result]))
        return result

    def constant(array: np.ndarray) -> ir.Value:
        return add("Constant", value=ir.tensor(array))

    def integers(*numbers: int) -> ir.Value:
        return constant(np.array(numbers, np.int64))

    like = node.inputs[0] if node.inputs else None
    shape = add("Shape", like) if like else integers(*attribute_of(node, "shape"))
    # A Reshape would misread a size of 0, so that is 1 until the Expand.
    filled = add("Add", shape, add("Cast", add("Equal", shape, integers(0)), to=ir.DataType.INT64))
    count = add("Reshape", add("Size", add("ConstantOfShape", filled)), integers(1))
    repeats = add("Add", add("Div", count, integers(_DRAWS)), integers(1))
    draws = add("Tile", constant(_draw(node, random)), repeats)
    draws = add("Reshape", add("Slice", draws, integers(0), count), filled)
    draws = add("Expand", draws, shape)
    if node.op_type == "Bernoulli":
        draws = add("Less", draws, add("Cast", like, to=ir.DataType.FLOAT))

    dtype = attribute_of(node, "dtype") or (like and like.dtype)
    if not dtype and like and model.opset_imports[""] >= 15:
        replace_node(node, add("CastLike", draws, like))
    else:
        replace_node(node, add("Cast", draws, to=int(dtype or ir.DataType.FLOAT)))


def _draw(node: ir.Node, random: np.random.Generator) -> np.ndarray:
    if "Normal" in node.op_type:
        mean, scale = attribute_of(node, "mean", 0), attribute_of(node, "scale", 1)
        return random.normal(mean, scale, _DRAWS).astype(np.float32)
    low, high = attribute_of(node, "low", 0), attribute_of(node, "high", 1)
    return random.uniform(low, high, _DRAWS).astype(np.float32)
