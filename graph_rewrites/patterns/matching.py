"""Find the nodes that compute what a pattern does, from its last node backwards.

These make no difference: the order of a commutative op's operands, how a constant or a default is
written, Identity nodes, and Casts between fp32 and the type of the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.dims import rank_of
from ..graph.values import (
    FLOATS,
    HALVES,
    attribute_of,
    constant_of,
    given_inputs,
    is_op,
    producer_of,
)
from ..report import name_of
from .arguments import IMPLIED, Pair, canonical, pairings
from .pattern import COPIES, Pattern, array_of

_LAST_DIGIT = 2.0**-22
"""Tools differ by this much in how they round a constant to fp32."""


@dataclass(frozen=True)
class Match:
    values: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    """The model's value for each of the pattern's."""
    nodes: Mapping[ir.Node, ir.Node] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    constants: Mapping[ir.Value, np.ndarray] = field(default_factory=dict)
    """The model's values that the pattern spells out or takes as attributes."""


@dataclass
class Miss:
    """The attempt that got furthest, to explain why nothing matches."""

    reason: str
    progress: float = -1

    def consider(self, progress: float, reason: str) -> None:
        if progress > self.progress:
            self.progress, self.reason = progress, reason


class Matcher:
    def __init__(self, pattern: Pattern, opset: int, closest: Miss) -> None:
        self.pattern, self.closest, self._opset = pattern, closest, opset
        self._root: ir.Node

    def matches_at(self, root: ir.Node) -> Iterator[Match]:
        self._root, last = root, self.pattern.root
        if is_op(root, last.op_type) or (is_op(last, *COPIES) and not root.domain):
            result = next(value for value in last.outputs if value.is_graph_output())
            if (index := result.index() or 0) < len(root.outputs):
                matches = self._value(result, root.outputs[index], Match())
                yield from (match for match in matches if root in match.nodes.values())

    def _value(self, wanted: ir.Value, found: ir.Value, match: Match) -> Iterator[Match]:
        copies, node = self._copies_of(found), wanted.producer()
        if node is None:
            dtype = self._dtype if self._dtype in (v.dtype for v in copies) else found.dtype
            source = [value for value in copies if value.dtype == dtype][-1]
            if match.values.get(wanted, source) is source:
                yield replace(match, values={**match.values, wanted: source})
            else:
                self._miss(match, f"{found.name!r} is not the value that it took as {wanted.name}")
            return
        for value in copies:
            for more in self._node(node, wanted.index(), value, match):
                yield replace(more, values={**more.values, wanted: value})
        if _may_be_absent(node, found):
            for more in self._value(given_inputs(node)[0], found, match):
                yield replace(more, values={**more.values, wanted: found})
        elif match.nodes and not any(producer_of(value, node.op_type) for value in copies):
            self._miss(match, f"{found.name!r} does not come from a {node.op_type}")

    def _node(
        self, wanted: ir.Node, index: int | None, result: ir.Value, match: Match
    ) -> Iterator[Match]:
        found = producer_of(result, wanted.op_type)
        if found is None or result.index() != index or found.graph is not self._root.graph:
            return
        if wanted in match.nodes:
            yield from [match] if match.nodes[wanted] is found else ()
            return
        self._miss(match, f"{name_of(found)!r} is another kind of {found.op_type}")
        values = {**match.values, **dict(zip(wanted.outputs, found.outputs, strict=False))}
        match = replace(match, values=values, nodes={**match.nodes, wanted: found})
        for pairs in pairings(wanted, self.pattern.opset, found, self._opset):
            yield from self._arguments(found, pairs, match)

    def _arguments(self, node: ir.Node, pairs: Sequence[Pair], match: Match) -> Iterator[Match]:
        if not pairs:
            yield match
            return
        pair, wanted = pairs[0], pairs[0].wanted
        if isinstance(wanted, ir.Value):
            wanted = self.pattern.constants.get(wanted, wanted)
        if not isinstance(wanted, ir.Value):
            matches = self._setting(node, replace(pair, wanted=wanted), match)
        elif isinstance(pair.found, ir.Value):
            matches = self._value(wanted, pair.found, match)
        else:
            return self._miss(match, f"{name_of(node)!r} has no {pair.name}")
        for more in matches:
            yield from self._arguments(node, pairs[1:], more)

    def _setting(self, node: ir.Node, pair: Pair, match: Match) -> Iterator[Match]:
        """The pattern has a constant, one of the op's attributes, or nothing."""
        wanted, subject = pair.wanted, f"{pair.name} of {name_of(node)!r}"
        assert not isinstance(wanted, ir.Value)
        if not isinstance(pair.found, ir.Value):
            found = array_of(pair.found) if pair.found else None
        elif (found := _constant_behind(pair.found)) is not None:
            match = replace(match, constants={**match.constants, pair.found: found})
        else:
            return self._miss(match, f"{subject} is not {'a constant' if wanted else 'omitted'}")

        if wanted is None or not (name := wanted.ref_attr_name):
            expected = array_of(wanted) if wanted else None
            if self._agree(node, pair.name, expected, found):
                yield match
            else:
                self._miss(match, f"{subject} is {_shown(found)}, not {_shown(expected)}")
        elif (bound := _as_attribute(node, found, wanted.type)) is None:
            self._miss(match, f"{subject} is {_shown(found)}, which {name} cannot hold")
        elif match.attributes.get(name, bound) != bound:
            self._miss(match, f"{subject} is {bound}, but {name} is {match.attributes[name]}")
        else:
            yield replace(match, attributes={**match.attributes, name: bound})

    def _agree(
        self, node: ir.Node, name: str, expected: np.ndarray | None, found: np.ndarray | None
    ) -> bool:
        if expected is None or found is None:
            given = found if expected is None else expected
            return name in IMPLIED and bool(np.all(given == IMPLIED[name]))
        if expected.shape != found.shape and not all(
            _is_scalar(a, node) for a in (expected, found)
        ):
            return False
        expected, found = canonical(node, name, expected), canonical(node, name, found)
        if found.dtype.kind in "biuOSU" or expected.dtype.kind in "OSU":
            return bool(np.all(expected == found))
        roundings = [found.dtype, *([self._dtype.numpy()] if self._dtype in HALVES else [])]
        with np.errstate(over="ignore"):
            rounded = [expected.astype(dtype).astype(np.float64) for dtype in roundings]
        return any(np.allclose(found.astype(np.float64), it, _LAST_DIGIT, 0) for it in rounded)

    @property
    def _dtype(self) -> Any:
        return self._root.outputs[0].dtype

    def _copies_of(self, value: ir.Value) -> list[ir.Value]:
        """The value, and those that it is made from with no more rounding than the result has."""
        copies = [value]
        harmless = {self._dtype, ir.DataType.FLOAT} if self._dtype in HALVES else set()
        while (node := producer_of(value, *COPIES)) and node.graph is self._root.graph:
            dtypes = {value.dtype, (value := given_inputs(node)[0]).dtype}
            if None in dtypes or not (len(dtypes) == 1 or dtypes == harmless):
                break
            copies.append(value)
        return copies

    def _miss(self, match: Match, reason: str) -> None:
        progress = len(match.nodes) + len(match.values) + len(match.constants)
        self.closest.consider(progress, f"it came closest at {name_of(self._root)!r}, but {reason}")


def _may_be_absent(node: ir.Node, found: ir.Value) -> bool:
    """Whether a pattern's node only widens, or makes it suit any float type."""
    widens = is_op(node, "Cast") and attribute_of(node, "to") == ir.DataType.FLOAT
    return is_op(node, "Identity") or (
        (widens or is_op(node, "CastLike")) and found.dtype in FLOATS
    )


def _constant_behind(value: ir.Value) -> np.ndarray | None:
    dtypes = []
    while (array := constant_of(value)) is None:
        if (node := producer_of(value, *COPIES)) is None or value.dtype is None:
            return None
        dtypes.append(value.dtype.numpy())
        value = given_inputs(node)[0]
    with np.errstate(over="ignore"):
        for dtype in reversed(dtypes):
            array = array.astype(dtype)
    return array


def _is_scalar(array: np.ndarray, reader: ir.Node) -> bool:
    """Whether it is one element that adds no axis to the reader's other inputs."""
    operands = (value for value in given_inputs(reader) if _constant_behind(value) is None)
    return array.size == 1 and array.ndim <= max((rank_of(v) or 0 for v in operands), default=0)


def _as_attribute(reader: ir.Node, array: np.ndarray | None, kind: ir.AttributeType) -> Any:
    """None unless the attribute holds it exactly."""
    is_list = kind.name in ("FLOATS", "INTS")
    if array is None or not (array.ndim == 1 if is_list else _is_scalar(array, reader)):
        return None
    if (array.dtype.kind in "OSU") != (kind == ir.AttributeType.STRING):
        return None
    dtype = {"F": np.float32, "I": np.int64, "S": np.str_}[kind.name[0]]
    with np.errstate(invalid="ignore", over="ignore"):
        held = array.astype(dtype)
    if not np.array_equal(held, array):
        return None
    return held.tolist() if is_list else held.item()


def _shown(array: np.ndarray | None) -> str:
    if array is None:
        return "omitted"
    return str(array.tolist()) if array.size <= 8 else f"of shape {list(array.shape)}"
