"""Write standard nodes as expressions, in the same way for every opset.

    op.Sqrt(op.Add(op.ReduceMean(x, axes=[-1]), 1e-5))

Floats become fp32 constants and integers int64 ones, while an array keeps its type. A keyword is
an input if the opset's schema has one of that name, and otherwise an attribute.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .values import add_constant, unique_name

Shared = dict[Hashable, ir.Value]


class Builder:
    """Collects the nodes of a function's body.

    `depth` is that of the subgraph that calls it. When ONNX Runtime inlines bodies, it would let
    their names there clash with those in the graphs around it.
    """

    def __init__(self, opset: int, depth: int = 0) -> None:
        self.opset = opset
        self._prefix = f"depth{depth}_" if depth else ""
        self.nodes: list[ir.Node] = []
        self._numbers = itertools.count()

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self, op_type)

    def __call__(self, op_type: str, /, *inputs: Any, **keywords: Any) -> ir.Value:
        return self.node(op_type, *inputs, **keywords).outputs[0]

    def node(self, op_type: str, /, *inputs: Any, results: int = 1, **keywords: Any) -> ir.Node:
        """For a caller that needs the node itself, or several results."""
        given = list(inputs)
        for position, name in enumerate(_input_names(op_type, self.opset)):
            if name in keywords:
                given += [None] * (position + 1 - len(given))
                given[position] = keywords.pop(name)
        while given and given[-1] is None:
            given.pop()
        values = [self.value(each) for each in given]
        outputs = [ir.Value(name=self._name(op_type.lower())) for _ in range(results)]
        attributes = {name: _attribute(name, each) for name, each in keywords.items()}
        self._place(node := ir.node(op_type, values, attributes, outputs=outputs))
        return node

    def value(self, given: Any) -> ir.Value | None:
        """A literal as a constant. None is an omitted input."""
        if given is None or isinstance(given, ir.Value):
            return given
        array = np.asarray(given)
        if not isinstance(given, np.ndarray):
            array = array.astype(np.float32 if array.size and array.dtype.kind == "f" else np.int64)
        return self.constant(array)

    def _name(self, hint: str) -> str:
        return f"{self._prefix}{hint}{next(self._numbers)}"

    def constant(self, array: np.ndarray) -> ir.Value:
        return self.Constant(value=ir.tensor(array))

    def _place(self, node: ir.Node) -> None:
        node.name = node.outputs[0].name
        self.nodes.append(node)


class Inserter(Builder):
    """Puts nodes before another. Their results have no types yet.

    The names of the new values start with that of `origin`, to show where they come from. The
    inserters of a pass that visits nodes in order may have one dict of `shared` values.
    """

    def __init__(
        self, before: ir.Node, origin: ir.Value | None = None, shared: Shared | None = None
    ) -> None:
        assert before.graph is not None
        super().__init__(before.graph.opset_imports.get("", 0))
        self.before, self._graph = before, before.graph
        self._prefix = f"{origin.name}_" if origin else ""
        self._shared = {} if shared is None else shared

    def once(self, key: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
        """The value that is shared under this key, which the first to ask for it makes."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _name(self, hint: str) -> str:
        return unique_name(self._graph, self._prefix + hint)

    def constant(self, array: np.ndarray) -> ir.Value:
        return add_constant(self._graph, f"{self._prefix}constant", array)

    def _place(self, node: ir.Node) -> None:
        self._graph.insert_before(self.before, node)


def _attribute(name: str, given: Any) -> Any:
    """`onnx_ir` is slow to tell the type of a list."""
    is_ints = isinstance(given, list | tuple | range) and all(isinstance(n, int) for n in given)
    return ir.AttrInt64s(name, given) if is_ints else given


@functools.cache
def find_schema(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    known = onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain) if known else None


@functools.cache
def _input_names(op_type: str, opset: int) -> Sequence[str]:
    """A stand-in has no schema in the opsets that lack its op."""
    schema = find_schema(op_type, opset)
    return [formal.name for formal in schema.inputs] if schema else []
