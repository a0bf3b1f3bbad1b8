"""The questions and small edits that every pass shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.spec.program import RESHAPES as RESHAPES

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOATS = (ir.DataType.FLOAT, *HALVES)

RANDOM = (
    *("Bernoulli", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
)
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
LAYERS = (*WEIGHTED, *INTEGER_PRODUCTS)

_PLAIN = tuple(ir.AttributeType[name] for name in ("FLOAT", "FLOATS", "INT", "INTS", "STRING"))


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether this is one of the given standard ops, and not a namesake from another domain."""
    return node is not None and node.domain == "" and node.op_type in op_types


def standard_op(node: ir.Node | None) -> str:
    """The op type of a standard ONNX node, and "" for anything else."""
    return node.op_type if node is not None and node.domain == "" else ""


def given_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input, however it was omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def attribute_of(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def attribute_key(node: ir.Node) -> Hashable | None:
    """Equal for nodes with equal attributes. None if one of them is a tensor or a graph."""
    attributes = node.attributes.values()
    if any(attribute.type not in _PLAIN for attribute in attributes):
        return None
    return tuple(sorted((attribute.name, repr(attribute.value)) for attribute in attributes))


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """The value's data, if no run can change it. Others share the array: never write to it."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def scalar_of(value: ir.Value | None) -> np.ndarray | None:
    """The same, for a constant of one element."""
    is_single = value and value.const_value is not None and value.const_value.size == 1
    return constant_of(value) if is_single else None


def may_be_nonzero(value: ir.Value | None) -> bool:
    """For an optional input that is 0 by default."""
    return value is not None and ((array := constant_of(value)) is None or bool(array.any()))


def integers_of(node: ir.Node, name: str, index: int) -> list[int] | None:
    """A list that old opsets give as an attribute and new ones as an input.

    Empty if it is omitted, None if it is only known at run time.
    """
    value = input_of(node, index)
    if value is None:
        return list(attribute_of(node, name, ()))
    array = constant_of(value)
    return None if array is None else array.ravel().tolist()


def is_read(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads this value. Graph outputs and subgraphs count as other readers."""
    readers = (use.node for use in value.uses())
    first = next(readers, None)
    if first is None or value.is_graph_output() or first.graph is not value.graph:
        return None
    return first if all(reader is first for reader in readers) else None


def next_node(node: ir.Node | None, *op_types: str) -> ir.Node | None:
    """The sole reader of a node's first result. Given op types, it must be one of them."""
    reader = sole_reader(node.outputs[0]) if node else None
    return reader if not op_types or is_op(reader, *op_types) else None


def producer_of(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes a value, if it is one of these standard ops."""
    node = value.producer() if value else None
    return node if is_op(node, *op_types) else None


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.as_graphs()


def nested_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """The nodes in this node's subgraphs, at any depth."""
    for subgraph in subgraphs_of(node):
        yield from subgraph.all_nodes()


def count_nodes(graph: ir.Graph) -> int:
    return sum(1 for _ in graph.all_nodes())


def graphs_in(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the functions' bodies, and the subgraphs of both."""
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        yield from (top, *top.subgraphs())


def values_in(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that a graph itself defines."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    for node in graph:
        yield from node.outputs


def descendants(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """These values, and all that is computed from their elements."""
    found = set(values)
    for node in graph:
        if not is_op(node, "Shape", "Size") and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def unique_name(graph: ir.Graph, hint: str) -> str:
    """Reserve a value name that is free in the main graph and all its subgraphs."""
    requests = _name_requests(graph)
    name = hint = hint[:200] or "value"  # Hints that build on each other must not grow forever.
    while name in requests or name in graph.initializers:
        requests[hint] += 1
        name = f"{hint}_{requests[hint]}"
    requests[name] += 1
    return name


def share_names(outer: ir.Graph, inner: ir.Graph) -> None:
    """Let `unique_name` for a subgraph avoid the names of the graph around it."""
    inner.meta["name_requests"] = _name_requests(outer)


def _name_requests(graph: ir.Graph) -> Counter[str | None]:
    if "name_requests" not in graph.meta:
        graphs = (graph, *graph.subgraphs())
        graph.meta["name_requests"] = Counter(v.name for g in graphs for v in values_in(g))
    return graph.meta["name_requests"]


def add_constant(graph: ir.Graph, name_hint: str, array: np.ndarray) -> ir.Value:
    """A new initializer, under a name that nothing else has."""
    value = ir.Value(name=unique_name(graph, name_hint))
    _initialize(graph, value, ir.tensor(np.asarray(array)))
    return value


def _initialize(graph: ir.Graph, value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value = tensor
    value.type = ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())
    graph.register_initializer(value)


def replace_with_constants(node: ir.Node, tensors: Sequence[ir.TensorProtocol]) -> None:
    """Turn a node's outputs into initializers of the same names."""
    graph = node.graph
    assert graph is not None
    for output, tensor in zip(node.outputs, tensors, strict=True):
        if is_read(output):
            constant = ir.Value(name=output.name)
            _initialize(graph, constant, tensor)
            output.replace_all_uses_with(constant, replace_graph_outputs=True)
    remove_node(node)


def remove_node(node: ir.Node) -> None:
    """Take out a node whose outputs nobody reads, so that it no longer counts as a reader."""
    assert node.graph is not None
    for reader in (node, *nested_nodes(node)):
        for index in range(len(reader.inputs)):
            reader.replace_input_with(index, None)
    node.graph.remove(node)


def discard_unread(*values: ir.Value | None) -> None:
    """Remove those of the values that nothing reads, with all that only served to make them."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or value.graph is None or value.is_graph_input() or is_read(value):
            continue
        if (node := value.producer()) is None:
            del value.graph.initializers[value.name or ""]
            value.const_value = None
        elif not any(map(is_read, node.outputs)):
            pending += node.inputs
            remove_node(node)


def successor_of(value: ir.Value, suffix: str) -> ir.Value:
    """A value for a new node to make, which takes over this one's name and readers."""
    assert value.graph is not None
    graph, successor = value.graph, ir.Value(name=value.name, type=value.type, shape=value.shape)
    value.replace_all_uses_with(successor, replace_graph_outputs=True)
    value.name = unique_name(graph, f"{value.name}_{suffix}")
    return successor


def take_place_of(old: ir.Value, new: ir.Value) -> None:
    """Give a new value the name, the type and the readers of one that is about to go."""
    new.name, new.type, new.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def replace_node(node: ir.Node, result: ir.Value) -> None:
    """Remove a node; `result`, which is new or has no other use, takes its first output's place."""
    take_place_of(node.outputs[0], result)
    remove_node(node)


def supersede(node: ir.Node, result: ir.Value) -> None:
    """`replace_node`, and then remove all that only served to make the node's inputs."""
    inputs = node.inputs
    replace_node(node, result)
    discard_unread(*inputs)
