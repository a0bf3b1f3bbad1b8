"""Join custom nodes into regions, which ONNX Runtime runs as one node each.

The library plans a region's memory and replays its launches as a CUDA graph. There are as few
regions as the other nodes allow. ep/native/regions/region.cc reads their attributes:

    member3.domain, .op, .name   of the fourth node
    member3.inputs, .outputs     values by number: the region's inputs, its outputs, then the rest
    member3:config               the node's own attribute `config`
    value7.name, .type           of one of the rest: its element type, then its sizes or -1
    value7.symbol0               the name of its first size

Bundles hold regions, so a change to these takes a new version of plans.bin.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from ...ops.spec.node_format import DOMAIN, OPSET_VERSION, REGION
from ..files.region_bodies import body_of, copy_of, give_body
from ..graph.values import given_inputs, nested_nodes, remove_node, subgraphs_of

_SIZED_TYPES = {ir.DataType(number) for number in range(1, 21)} - {ir.DataType.STRING}
"""Those whose size the library knows."""


def form_regions(
    model: ir.Model, has_kernel: Callable[[ir.Node], bool], with_bodies: bool = False
) -> bool:
    """Return whether any was formed. A body calls the members; without it the library is needed."""
    count = 0
    for graph in list(model.graphs()):
        stages = _stages(graph, lambda node: has_kernel(node) and _can_join(node))
        order, before = [], count
        for number, nodes in sorted(stages.items()):
            if number % 2 and len(nodes) > 1 and (outputs := _read_elsewhere(nodes)):
                body = body_of(nodes, _inputs_of(nodes), outputs) if with_bodies else None
                graph.append(region := _join(nodes, outputs, f"region_{count}"))
                if body is not None:
                    give_body(model, region, body)
                nodes, count = [region], count + 1
            order += nodes
        if count > before:
            graph.extend(order)  # This moves them.
    if count:
        model.opset_imports.setdefault(DOMAIN, OPSET_VERSION)
        RemoveUnusedFunctionsPass()(model)
    return count > 0


def _can_join(node: ir.Node) -> bool:
    """ONNX Runtime is left to refuse a node that is not well formed."""
    has_types = all(value.name and value.dtype in _SIZED_TYPES for value in node.outputs)
    is_whole = bool(node.inputs and node.outputs) and all(node.inputs)
    return has_types and is_whole and not any(subgraphs_of(node))


def _stages(graph: ir.Graph, is_member: Callable[[ir.Node], bool]) -> Mapping[int, list[ir.Node]]:
    """Members go to odd stages and other nodes to even ones, each to the first that it can."""
    stage_of: dict[ir.Node | None, int] = {}
    stages = defaultdict(list)
    for node in graph:
        sources = (value for each in (node, *nested_nodes(node)) for value in given_inputs(each))
        first = max((stage_of.get(value.producer(), 0) for value in sources), default=0)
        stage_of[node] = first + (first % 2 != is_member(node))
        stages[stage_of[node]].append(node)
    return stages


def _inputs_of(members: Sequence[ir.Node]) -> list[ir.Value]:
    inside = set(members)
    read = dict.fromkeys(value for node in members for value in given_inputs(node))
    return [value for value in read if value.producer() not in inside]


def _read_elsewhere(members: Sequence[ir.Node]) -> list[ir.Value]:
    inside = set(members)
    return [
        value
        for node in members
        for value in node.outputs
        if value.is_graph_output() or not inside.issuperset(value.consumers())
    ]


def _join(members: Sequence[ir.Node], outputs: Sequence[ir.Value], name: str) -> ir.Node:
    """A node that takes over the members' readers. The members are removed."""
    inputs, made = _inputs_of(members), (value for node in members for value in node.outputs)
    values = list(dict.fromkeys([*inputs, *outputs, *made]))
    numbers = {value: number for number, value in enumerate(values)}

    attributes: list[ir.Attr] = []
    for index, node in enumerate(members):
        attributes += _describe_member(f"member{index}", node, numbers)
    for value in values[len(inputs) + len(outputs) :]:
        attributes += _describe_value(f"value{numbers[value]}", value)
    results = [copy_of(value) for value in outputs]
    region = ir.Node(DOMAIN, REGION, inputs, attributes, outputs=results, name=name)
    for output, result in zip(outputs, results, strict=True):
        output.replace_all_uses_with(result, replace_graph_outputs=True)
    for node in members:
        remove_node(node)
    return region


def _describe_member(
    label: str, node: ir.Node, numbers: Mapping[ir.Value, int]
) -> Iterator[ir.Attr]:
    yield from _texts(label, {"domain": node.domain, "op": node.op_type, "name": node.name})
    yield ir.AttrInt64s(f"{label}.inputs", [numbers[value] for value in given_inputs(node)])
    yield ir.AttrInt64s(f"{label}.outputs", [numbers[value] for value in node.outputs])
    for name, attribute in node.attributes.items():
        yield ir.Attr(f"{label}:{name}", attribute.type, attribute.value)


def _describe_value(label: str, value: ir.Value) -> Iterator[ir.Attr]:
    assert value.dtype is not None
    dims = list(value.shape or ())
    sizes = [max(dim, -1) if isinstance(dim, int) else -1 for dim in dims]
    symbols = {f"symbol{i}": dim.value for i, dim in enumerate(dims) if not isinstance(dim, int)}
    yield ir.AttrInt64s(f"{label}.type", [value.dtype.value, *sizes])
    yield from _texts(label, {"name": value.name, **symbols})


def _texts(label: str, texts: Mapping[str, str | None]) -> Iterator[ir.Attr]:
    return (ir.AttrString(f"{label}.{key}", text) for key, text in texts.items() if text)
