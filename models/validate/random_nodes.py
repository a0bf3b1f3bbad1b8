"""Make versions of one model draw the same random numbers, on any provider and in every run.

Seeds would not do, since the CPU and CUDA providers have different generators.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...graph_rewrites.graph.builder import Builder
from ...graph_rewrites.graph.values import attribute_of, graphs_in, is_op, replace_node, unique_name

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
    nodes = (node for graph in graphs_in(model) for node in graph if is_op(node, *_RANDOM))
    return [node for node in nodes if not any(each.is_ref() for each in node.attributes.values())]


def _replace(model: ir.Model, node: ir.Node, random: np.random.Generator) -> None:
    op, like = Builder(model.opset_imports[""]), next(iter(node.inputs), None)
    shape = op.Shape(like) if like else op.value(attribute_of(node, "shape"))
    # A Reshape would misread a size of 0, so that is 1 until the Expand.
    filled = op.Add(shape, op.Cast(op.Equal(shape, [0]), to=ir.DataType.INT64))
    count = op.Reshape(op.Size(op.ConstantOfShape(filled)), [1])
    draws = op.Tile(_draw(node, random), op.Add(op.Div(count, [_DRAWS]), [1]))
    draws = op.Expand(op.Reshape(op.Slice(draws, [0], count), filled), shape)
    if node.op_type == "Bernoulli":
        draws = op.Less(draws, op.Cast(like, to=ir.DataType.FLOAT))

    dtype = attribute_of(node, "dtype") or (like and like.dtype)
    if not dtype and like and op.opset >= 15:
        draws = op.CastLike(draws, like)
    else:
        draws = op.Cast(draws, to=int(dtype or ir.DataType.FLOAT))
    for new in op.nodes:
        new.name = new.outputs[0].name = unique_name(model.graph, "fixed_draws")
    node.prepend(op.nodes)
    replace_node(node, draws)


def _draw(node: ir.Node, random: np.random.Generator) -> np.ndarray:
    if "Normal" in node.op_type:
        mean, scale = attribute_of(node, "mean", 0), attribute_of(node, "scale", 1)
        return random.normal(mean, scale, _DRAWS).astype(np.float32)
    low, high = attribute_of(node, "low", 0), attribute_of(node, "high", 1)
    return random.uniform(low, high, _DRAWS).astype(np.float32)
