"""A user's op in standard ONNX, as something to look for, and the table of those to apply."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ...ops.planning.registry import Op, users_op
from ...ops.spec.node_format import DOMAIN
from ..graph.builder import find_schema
from ..graph.values import RANDOM, given_inputs, is_op, subgraphs_of

PatternSource = str | onnx.FunctionProto

COPIES = ("Cast", "CastLike", "Identity")

_BINDABLE = ("FLOAT", "FLOATS", "INT", "INTS", "STRING")
_registered: dict[bytes, Pattern] = {}


def register_pattern(pattern: PatternSource) -> None:
    """Have every later rewrite and session put your op in place of the nodes that match.

    Args:
        pattern: An ONNX function, or its text. It has the name of an op that you have registered,
            and computes the same in standard nodes. An op may have several.

    Raises:
        ValueError: The pattern does not suit the op, or cannot be looked for.
    """
    parsed = Pattern.parse(pattern)
    _registered[parsed.saved] = parsed


def registered_patterns() -> list[Pattern]:
    """The largest first, since a small one may be part of it."""
    return sorted(_registered.values(), key=lambda pattern: -len(pattern.function))


@dataclass(frozen=True)
class Pattern:
    function: ir.Function
    saved: bytes

    @classmethod
    def parse(cls, source: PatternSource) -> Pattern:
        if not isinstance(source, PatternSource):
            raise TypeError(f"expected a FunctionProto or its text, not {type(source).__name__}")
        try:
            proto = onnx.parser.parse_function(source) if isinstance(source, str) else source
            pattern = cls(ir.serde.deserialize_function(proto), proto.SerializeToString())
        except (onnx.parser.ParseError, ir.serde.SerdeError) as error:
            cause = error.__cause__ or error
            raise ValueError(f"the pattern is not an ONNX function: {cause}") from None
        for fault in pattern._faults():
            raise ValueError(f"the pattern of {proto.name} {fault}")
        pattern.op.check_input_count(len(proto.input))
        pattern.op.check_attribute_names(pattern._references)
        return pattern

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def op(self) -> Op:
        op = users_op(self.name, DOMAIN)
        assert op is not None
        return op

    @property
    def opset(self) -> int:
        return self.function.opset_imports.get("", 0)

    @property
    def root(self) -> ir.Node:
        """A match starts here, and works its way back."""
        return self.function[-1]

    @cached_property
    def constants(self) -> Mapping[ir.Value, ir.Attr]:
        """Each holds a constant, or refers to one of the op's attributes."""
        found = {}
        for node in self.function:
            if is_op(node, "Constant"):
                [found[node.outputs[0]]] = node.attributes.values()
            elif is_op(node, *COPIES) and (source := given_inputs(node)[0]) in found:
                found[node.outputs[0]] = found[source]
        return found

    def attribute(self, name: str, value: Any) -> ir.Attr:
        """One of the op's, in the type in which the pattern reads it."""
        return ir.Attr(name, self._references[name].type, value)

    @property
    def _references(self) -> dict[str, ir.Attr]:
        attributes = (each for node in self.function for each in node.attributes.values())
        return {each.ref_attr_name: each for each in attributes if each.ref_attr_name}

    def _faults(self) -> Iterator[str]:
        function = self.function
        if function.domain not in ("", DOMAIN) or not users_op(self.name, DOMAIN):
            yield f"needs an op of that name from register_op, in the domain {DOMAIN!r}"
        if not self.opset:
            yield 'names no opset: start it with <opset_import: ["": 18]>'
        if not (len(function) and function.inputs and function.outputs):
            yield "needs inputs, nodes and outputs"
        defined = set(function.inputs)
        for node in function:
            if node.domain or not find_schema(node.op_type, self.opset):
                yield f"has {node.op_type}, which is no standard op of opset {self.opset}"
            if is_op(node, *RANDOM) or any(subgraphs_of(node)):
                yield f"has {node.op_type}, but may have no subgraphs and no random numbers"
            for value in (value for value in given_inputs(node) if value not in defined):
                yield f"reads {value.name!r} before anything defines it"
            defined.update(node.outputs)
        yield from self._faults_of_interface()

    def _faults_of_interface(self) -> Iterator[str]:
        needed = set(self.root.outputs)
        for node in reversed(self.function):
            if needed.isdisjoint(node.outputs):
                yield f"makes {node.outputs[0].name!r}, which its last node does not depend on"
            operands = given_inputs(node)
            needed.update(node.outputs, operands[:1] if is_op(node, "CastLike") else operands)
        for value in (value for value in self.function.inputs if value not in needed):
            yield f"does not compute with its input {value.name!r}"
        for value in self.function.outputs:
            if value.producer() is None or value in self.constants:
                yield f"does not compute its output {value.name!r}"
        for name, reference in self._references.items():
            if reference.type.name not in _BINDABLE:
                yield f"reads @{name} as {reference.type.name}, not as {', '.join(_BINDABLE)}"
        for name, parameter in self.op.attributes.items():
            if parameter.default is parameter.empty and name not in self._references:
                yield f"never reads @{name}, and that attribute has no default"


def array_of(attribute: ir.Attr) -> np.ndarray:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.value.numpy()
    kinds = {"FLOAT": np.float32, "FLOATS": np.float32, "INT": np.int64, "INTS": np.int64}
    return np.array(attribute.value, kinds.get(attribute.type.name))
