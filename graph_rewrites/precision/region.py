"""The part of a graph that goes to fp16: products, and the activations that flow between them.

An activation is what a product in fp16 makes or reads, and what is computed from activations and
moderate constants alone. It has a rounding error already, so another does no harm. Whatever else is
mixed in, such as a mask or a grid of coordinates, may have digits that matter.
"""

from __future__ import annotations

from collections.abc import Mapping, Set

import numpy as np
import onnx_ir as ir

from ..contents.caches import caches_in
from ..graph.dims import dims_of
from ..graph.operands import clip_bounds
from ..graph.quantized import DEQUANTIZE
from ..graph.rounding import KEEP_FP32
from ..graph.scopes import Flow, closed_nodes
from ..graph.values import (
    attribute_of,
    constant_of,
    given_inputs,
    is_op,
    next_node,
    producer_of,
    values_in,
)
from ..nodes.reserved import unfusable_nodes
from ..nodes.stand_ins import is_stand_in
from ..shapes.inference import schema_of
from .demands import Level, find_demands, needs_fp32
from .layers import Layers
from .magnitudes import Misfit, find_misfits, peak_of
from .op_kinds import (
    BOUNDED,
    FOR_ITS_CACHE,
    NARROWABLE,
    NORMS,
    REARRANGEMENTS,
    RECTIFIERS,
    SELECTIONS,
    data_inputs,
    dynamic_product_scaled_by,
    is_fp32,
    is_product,
)

_MODERATE = 256.0
"""A larger constant may be a mask or a coordinate."""
_MODERATE_SHIFT = 32.0
"""Added to a larger constant, an activation of order one is off by more than a percent."""

_FEWEST_TERMS = 4


class Region:
    nodes: set[ir.Node]
    """Those that compute in fp16."""
    activations: set[ir.Value]
    narrow: set[ir.Value]
    """The activations that are stored in fp16, for all their readers."""
    kept: dict[ir.Node, str]
    """Why each product that stays in fp32 does, and each node that was named."""

    def __init__(self, graph: ir.Graph, named: Set[str], measured: Mapping[str, Misfit]) -> None:
        """`named` has the nodes to keep in fp32, and `measured` the values that did not fit."""
        flow = Flow(graph)
        values = (value for scope in flow.graphs for value in values_in(scope))
        self._misfits = find_misfits(flow)
        self._misfits |= {v: kind for v in values if (kind := measured.get(v.name or ""))}
        layers = self._layers = Layers(flow)
        self._caches = {value for scope in flow.graphs for value in caches_in(scope)}
        unfusable = {n: why for scope in flow.graphs for n, why in unfusable_nodes(scope).items()}
        self._fixed = unfusable | {n: "it was named" for n in flow.nodes if n.name in named}
        products = [n for n in flow.nodes if is_product(n) and n.outputs[0].dtype in _MAYBE_FP32]
        self.kept = {node: reason for node in products if (reason := self._obstacle(node))}
        self.kept |= {n: why for n, why in self._fixed.items() if n not in unfusable}
        self._keep_partners()
        self._demands = find_demands(flow, layers, self.kept)
        for node in products:
            if needs_fp32(node, (demand := self._demands[node.outputs[0]]).level, layers):
                self.kept.setdefault(node, f"{demand.reader} needs the digits of its result")
        if self._keep_partners():
            self._demands = find_demands(flow, layers, self.kept)

        self.nodes = {node for node in products if node not in self.kept}
        self.activations, self.narrow, self._unstored = set(), set(), set[ir.Value]()
        for scope in flow.graphs:
            results = (value for node in closed_nodes(scope) for value in node.outputs)
            self.activations.update(filter(self._is_rounded_anyway, (*scope.inputs, *results)))
        for node in flow.nodes:
            self._visit(node)

    def may_round(self, value: ir.Value) -> bool:
        """Whether it would do no harm to store it in fp16, whether or not that is a gain."""
        is_free = value in self.activations and KEEP_FP32 not in value.meta
        return value in self.narrow or (is_free and self._demands[value].level == Level.NONE)

    def _keep_partners(self) -> bool:
        """Attention fuses only if its two products have one type. Returns whether any is new."""
        partners = map(self._layers.attention.get, self.kept)
        new = [node for node in partners if node and node not in self.kept]
        self.kept |= dict.fromkeys(new, "the other product of its attention is in fp32")
        return bool(new)

    def _obstacle(self, product: ir.Node) -> str | None:
        """What keeps a product in fp32, whatever reads its result."""
        if product in self._fixed:
            return self._fixed[product]
        if not _takes_fp16(product):
            return "its element type is unknown"
        for value in (*given_inputs(product)[:2], *product.outputs):
            if misfit := self._misfits.get(value):
                return f"its values are {misfit.value} for fp16"
        sources = [_source_of(value) for value in given_inputs(product)]
        if any(is_op(source, "Exp") for source in sources):
            return "it reads exponentials, which may be too small for fp16"
        if any(is_op(source, "DequantizeLinear") for source in sources):
            return "it is part of a QuantizeLinear/DequantizeLinear pattern"
        if _is_shallow(product) and product not in self._layers.attention:
            return f"it adds fewer than {_FEWEST_TERMS} terms, as for coordinates or positions"
        attends = product in self._layers.attention or is_op(product, "Attention")
        if attends and any(map(self._is_cached, (*product.inputs[1:3], *product.inputs[4:6]))):
            return FOR_ITS_CACHE
        mask = data_inputs(product).get(3) if is_op(product, "Attention") else None
        return "its mask may not fit fp16" if mask and not _is_moderate(mask) else None

    def _is_cached(self, value: ir.Value | None) -> bool:
        while value not in self._caches and (node := producer_of(value, *REARRANGEMENTS)):
            value = node.inputs[0]
        return value in self._caches

    def _visit(self, node: ir.Node) -> None:
        results = [value for value in node.outputs if is_fp32(value)]
        if node in self._fixed or not results:
            return
        if node in self.nodes or self._makes_activations(node):
            made = [value for value in results if value not in self._misfits]
            self.activations.update(made)
            if self._stays_in_registers(node):
                self._unstored.update(made)
            else:
                self.narrow.update(filter(self._is_worth_narrowing, made))
        self.activations.update(filter(self._is_rounded_anyway, results))
        if is_op(node, *NARROWABLE) and self._can_compute_in_fp16(node, results):
            self.nodes.add(node)
            self.narrow.update(results)

    def _stays_in_registers(self, node: ir.Node) -> bool:
        """Whether it is inside an integer product's epilogue, where rounding would only cost."""
        follows = dynamic_product_scaled_by(node) or not self._unstored.isdisjoint(node.inputs)
        return bool(follows and next_node(node, "Add", *RECTIFIERS))

    def _makes_activations(self, node: ir.Node) -> bool:
        if is_op(node, "Cast"):
            return given_inputs(node)[0].dtype == ir.DataType.BOOL
        if product := dynamic_product_scaled_by(node):
            return product not in self._fixed
        if is_op(node, *BOUNDED) or clip_bounds(node) == (0, 6):
            return True
        inputs = list(data_inputs(node).values())
        if is_op(node, "Div") and not _is_moderate_divisor(inputs[-1]):
            return False
        limit = _MODERATE_SHIFT if is_op(node, "Add", "Sub", "Sum") else _MODERATE
        return is_op(node, *NARROWABLE) and all(
            value in self.activations
            or self._misfits.get(value) is Misfit.SMALL
            or _is_moderate(value, limit)
            or KEEP_FP32 in node.outputs[0].meta
            for value in (inputs[:1] if clip_bounds(node) else inputs)
        )

    def _can_compute_in_fp16(self, node: ir.Node, results: list[ir.Value]) -> bool:
        """Copies may be rounded first. Arithmetic needs its inputs to be in fp16 already."""
        inputs = data_inputs(node).values()
        if not _takes_fp16(node) or Misfit.LARGE in map(self._misfits.get, inputs):
            return False
        if all(map(self._is_rounded_anyway, results)):
            is_lookup = is_op(node, *SELECTIONS, DEQUANTIZE) and all(map(_is_constant, inputs))
            if is_lookup or is_op(node, *REARRANGEMENTS):
                return True
        return self.narrow.issuperset(results) and all(
            value in self.narrow or self._is_rounded_anyway(value) or _is_constant(value)
            for value in inputs
        )

    def _is_rounded_anyway(self, value: ir.Value) -> bool:
        fits = is_fp32(value) and value not in self._misfits
        return fits and self._demands[value].level == Level.OPERAND

    def _is_worth_narrowing(self, value: ir.Value) -> bool:
        is_between_products = self._demands[value].level in (Level.FLOW, Level.OPERAND)
        return is_between_products and KEEP_FP32 not in value.meta


_MAYBE_FP32 = (ir.DataType.FLOAT, None)


def _takes_fp16(node: ir.Node) -> bool:
    if any(value.dtype is None for value in (*given_inputs(node), *node.outputs) if value.name):
        return False
    if is_op(node, *NORMS) and any(value.name for value in node.outputs[1:]):
        return False  # Its statistics have a type of their own.
    constraints = schema.type_constraints if (schema := schema_of(node)) else ()
    return is_stand_in(node) or any("tensor(float16)" in it.allowed_type_strs for it in constraints)


def _is_constant(value: ir.Value) -> bool:
    return constant_of(value) is not None


def _is_moderate(value: ir.Value, limit: float = _MODERATE) -> bool:
    return (peak := peak_of(value)) is not None and peak <= limit


def _is_moderate_divisor(value: ir.Value) -> bool:
    array = constant_of(value)
    return array is not None and bool(np.all(abs(array) >= 1 / _MODERATE))


def _source_of(value: ir.Value) -> ir.Node | None:
    """The node that makes a value's elements, before they are rearranged."""
    while node := producer_of(value, *REARRANGEMENTS):
        value = given_inputs(node)[0]
    return value.producer()


def _is_shallow(node: ir.Node) -> bool:
    """Such a product is no faster in fp16."""
    if is_op(node, "Einsum"):
        factors, arrow, result = attribute_of(node, "equation", "").partition("->")
        return bool(arrow) and set(filter(str.isalpha, factors)) <= set(result)
    dims = dims_of(node.inputs[0]) if is_op(node, "MatMul", "Gemm") else None
    depth = dims[0 if attribute_of(node, "transA") else -1] if dims else None
    return isinstance(depth, int) and depth < _FEWEST_TERMS
