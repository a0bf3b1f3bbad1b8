"""What the readers of each value ask of its precision, found in one sweep from the outputs back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import onnx_ir as ir

from ..graph.scopes import Flow, Link, closed_nodes
from ..graph.values import HALVES, attribute_of, given_inputs, is_op, nested_nodes
from ..shapes.host_sizes import is_read_on_host
from .layers import Layers, ends_a_layer
from .op_kinds import (
    CHOICES,
    DECISIONS,
    NARROWABLE,
    OBSERVERS,
    REARRANGEMENTS,
    STATISTICS,
    is_grouped_attention,
    is_product,
)


class Level(IntEnum):
    """A value gets the highest that any of its readers asks for."""

    NONE = 0
    """It leads to no product, so nothing is gained by narrowing it."""
    FLOW = 1
    """It leads to a product in fp16, by ops that keep a rounding error small."""
    OPERAND = 2
    """A product in fp16 reads all of it, so it is rounded anyway."""
    RANGE = 3
    """It stays in fp32, but may come from a product in fp16."""
    DIGITS = 4
    """So do the products that make it from raw data. Hidden features have errors already."""
    EXACT = 5
    """So does all that it is computed from."""
    ENDS_LOOP = 6
    """Nor may a comparison that leads to it see errors, which a loop might wait in vain to fall."""


@dataclass(frozen=True, order=True)
class Demand:
    level: Level = Level.NONE
    reader: str = field(default="", compare=False)
    """The type of the op that first asked for as much."""


def find_demands(flow: Flow, layers: Layers, kept: Mapping[ir.Node, str]) -> dict[ir.Value, Demand]:
    """`kept` has the nodes that stay in fp32 whatever reads them."""
    demands: dict[ir.Value, Demand] = defaultdict(Demand)

    def ask(value: ir.Value, demand: Demand) -> None:
        demands[value] = max(demands[value], demand)

    for control, demand in _of_control(flow):
        ask(control, demand)
    for node in flow.sweep(lambda value: demands[value].level, backwards=True):
        if isinstance(
            node, Link
        ):  # It stays in fp32, so nothing is gained by narrowing its source.
            if demands[node.target].level >= Level.RANGE:
                ask(node.source, demands[node.target])
            continue
        wanted = max((demands[value] for value in node.outputs), default=Demand())
        for index, value in enumerate(node.inputs):
            if value is not None:
                level = _asked_of_input(node, index, wanted.level, layers)
                level = max(level, Level.RANGE) if node in kept else level
                ask(value, wanted if level == wanted.level else Demand(level, node.op_type))
        for value in (value for inner in nested_nodes(node) for value in given_inputs(inner)):
            ask(value, max(wanted, Demand(Level.DIGITS, node.op_type)))
    return demands


def _of_control(flow: Flow) -> Iterator[tuple[ir.Value, Demand]]:
    """Of conditions and trip counts."""
    for node in (node for graph in flow.graphs for node in closed_nodes(graph)):
        if node.op_type == "If":
            yield given_inputs(node)[0], Demand(Level.DIGITS, "If")
        elif node.op_type == "Loop":
            count, condition = node.inputs[:2]
            conditions = filter(None, (condition, attribute_of(node, "body").outputs[0]))
            yield from ((value, Demand(Level.ENDS_LOOP, "Loop")) for value in conditions)
            yield from [(count, Demand(Level.EXACT, "Loop"))] if count else ()


def needs_fp32(product: ir.Node, wanted: Level, layers: Layers) -> bool:
    """Whether a product must stay in fp32 to give what is wanted of its result."""
    factors = product.inputs[:2]
    if wanted >= Level.RANGE and not layers.steep.isdisjoint(factors):
        return True
    return wanted == Level.EXACT or (wanted == Level.DIGITS and layers.hidden.isdisjoint(factors))


def _asked_of_input(node: ir.Node, index: int, wanted: Level, layers: Layers) -> Level:
    if is_op(node, *OBSERVERS):
        return Level.NONE
    if wanted == Level.ENDS_LOOP and not is_op(node, *CHOICES):
        dtype = source.dtype if (source := node.inputs[index]) else None
        return Level.EXACT if dtype is None or dtype.is_floating_point() else wanted
    if is_op(node, *DECISIONS):
        return Level.RANGE
    if wanted == Level.EXACT or _magnifies_errors(node, index, wanted):
        return Level.EXACT
    if is_op(node, "DynamicQuantizeLinear"):  # It keeps fewer digits than fp16 does.
        return Level.OPERAND
    if is_product(node):
        return wanted if needs_fp32(node, wanted, layers) else Level.OPERAND
    if is_grouped_attention(node) and index < 3:
        return Level.FLOW
    if is_op(node, "Cast") and node.outputs[0].dtype in HALVES:
        return Level.NONE
    if ends_a_layer(node) and (wanted < Level.RANGE or node.inputs[0] in layers.hidden):
        return min(wanted, Level.FLOW)
    if is_op(node, *STATISTICS) or (is_op(node, "Div") and index == 1):
        return max(wanted, Level.RANGE)
    if is_op(node, "Sub") and wanted == Level.RANGE:  # As in a distance, the terms may cancel.
        return Level.DIGITS
    if is_op(node, *REARRANGEMENTS):
        return wanted
    if is_op(node, *NARROWABLE):
        return Level.FLOW if wanted == Level.OPERAND else wanted
    return Level.DIGITS


def _magnifies_errors(node: ir.Node, index: int, wanted: Level) -> bool:
    if is_op(node, "CumSum") and index == 0:  # They add up, as in a running angle.
        return wanted >= Level.DIGITS
    if is_op(node, "Atan"):  # The phase of a faint frequency is all error, and the model goes on.
        return wanted >= Level.FLOW
    return is_read_on_host(node, index)  # A size must not be off by one.
