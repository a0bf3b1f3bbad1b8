"""Store once what several scopes hold, each as a constant of its own.

Scopes fold, narrow and repack their weights apart. Where they did the same, the results are equal.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of, static
from ..graph.values import given_inputs, unique_name

_SMALL = 8
"""Constants of up to this many elements, such as axes and pads, stay beside their readers."""


def twins_among(constants: Iterable[ir.Value]) -> list[list[ir.Value]]:
    """In groups of equal ones. Those that no other scope has are each a group by itself."""
    groups = [list(constants)]
    for key in (_type_of, _digest_of):
        groups = [part for group in groups for part in _split(group, key)]
    return groups


def gather_constants(graphs: Sequence[ir.Graph]) -> None:
    """Move the weights of all scopes to the first, from which ONNX Runtime loads them fastest."""
    main = graphs[0]
    own = (v for v in main.initializers.values() if not (v.is_graph_input() or v.is_graph_output()))
    read = (v for graph in graphs[1:] for node in graph.all_nodes() for v in given_inputs(node))
    scopes = set(graphs[1:])
    constants = dict.fromkeys((*own, *(v for v in read if v.graph in scopes)))
    weights = [
        v for v in constants if is_weight(v) and math.prod(static(dims_of(v)) or ()) > _SMALL
    ]
    kept = {}
    for first, *others in twins_among(weights):
        for other in others:
            other.replace_all_uses_with(first)
            _take_out(other)
        kept[first] = all(other.name == first.name for other in others)

    # An override by name must reach all the readers that the name had, and no others.
    names = Counter(name for graph in graphs for name in graph.initializers)
    for value in (value for graph in graphs for value in list(graph.initializers.values())):
        is_ambiguous = names[value.name or ""] > 1 or not kept.get(value, True)
        if is_ambiguous and not (value.is_graph_input() or value.is_graph_output()):
            value.name = unique_name(main, f"{value.name}_rewritten")
    for value in weights:
        if value in kept and value.graph is not main:
            main.register_initializer(_take_out(value))


def is_weight(value: ir.Value) -> bool:
    is_constant = value.const_value is not None and not value.is_graph_input()
    return is_constant and value.dtype != ir.DataType.STRING


def _take_out(value: ir.Value) -> ir.Value:
    assert value.graph is not None
    return value.graph.initializers.pop(value.name or "")


def _split(
    group: list[ir.Value], key: Callable[[ir.TensorProtocol], Hashable]
) -> Iterator[list[ir.Value]]:
    """No data is read in a model with one scope."""
    parts = defaultdict(list)
    for value in group:
        assert value.const_value is not None
        parts[key(value.const_value) if len(group) > 1 else None].append(value)
    for part in parts.values():
        is_shared = len({value.graph for value in part}) > 1
        yield from [part] if is_shared else ([value] for value in part)


def _type_of(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _digest_of(tensor: ir.TensorProtocol) -> Hashable:
    if "digest" not in tensor.meta:
        content = np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)
        tensor.meta["digest"] = hashlib.sha256(content.data).digest()
    return tensor.meta["digest"]
