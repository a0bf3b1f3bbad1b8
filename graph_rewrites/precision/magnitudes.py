"""Which values are too large or too small for fp16, as far as the model's constants show."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum

import numpy as np
import onnx_ir as ir

from ...ops.spec.node_format import CONFIG_ATTRIBUTE, DOMAIN
from ..graph.operands import clip_bounds
from ..graph.quantized import Packing, packing_of
from ..graph.rounding import magnitude
from ..graph.scopes import Flow, Link
from ..graph.values import attribute_of, given_inputs, is_op, nested_nodes
from .op_kinds import BOUNDED, DECISIONS, OBSERVERS, data_inputs, is_fp32, is_product

LARGEST = float(np.finfo(np.float16).max)
SMALLEST = float(np.finfo(np.float16).smallest_normal)


class Misfit(Enum):
    LARGE = "too large"
    SMALL = "too small"


def peak_of(value: ir.Value) -> float | None:
    """The largest magnitude in an fp32 constant, or in the default of an input."""
    if value.const_value is None or not is_fp32(value):
        return None
    if "peak" not in value.meta:
        value.meta["peak"] = magnitude(value.const_value.numpy())
    return value.meta["peak"]


def misfit_of(peak: float | None) -> Misfit | None:
    """A tensor matters as a whole: it is too small only if its largest element loses digits."""
    if peak is None or peak == 0 or SMALLEST <= peak <= LARGEST:
        return None
    return Misfit.SMALL if peak < SMALLEST else Misfit.LARGE


def find_misfits(flow: Flow) -> dict[ir.Value, Misfit]:
    """A misfit passes to what is computed from it, until an op with a bounded result."""
    constants = (value for graph in flow.graphs for value in graph.initializers.values())
    misfits = {value: kind for value in constants if (kind := misfit_of(peak_of(value)))}
    for step in flow.sweep(misfits.get):
        if isinstance(step, Link):
            if step.source in misfits and misfits.get(step.target) is not Misfit.LARGE:
                misfits[step.target] = misfits[step.source]
        elif kind := _of_result(step, misfits):
            misfits.update(dict.fromkeys(step.outputs, kind))
    return misfits


def is_fused(node: ir.Node) -> bool:
    return node.domain == DOMAIN and CONFIG_ATTRIBUTE in node.attributes


def _of_result(node: ir.Node, misfits: dict[ir.Value, Misfit]) -> Misfit | None:
    if is_op(node, *OBSERVERS, *DECISIONS):
        return None
    if packing := packing_of(node):
        return _of_dequantized(node, packing)
    if is_fused(node) or Misfit.LARGE in map(misfit_of, _hidden_peaks(node)):
        return Misfit.LARGE  # A fused node's constants are out of sight.
    inputs = list(data_inputs(node).values())
    if is_op(node, *BOUNDED):
        inputs = inputs[1:]  # A norm's scale and bias.
    elif (bounds := clip_bounds(node)) and bounds[0] < LARGEST and bounds[1] > -LARGEST:
        is_bounded = max(map(abs, bounds)) <= LARGEST
        return None if is_bounded or not inputs else misfits.get(inputs[0])
    kinds = [misfits.get(value) for value in inputs]
    if Misfit.LARGE in kinds or (is_op(node, "Div") and kinds[1:] == [Misfit.SMALL]):
        return Misfit.LARGE
    if is_op(node, "Mul", "Div") or is_product(node):
        return Misfit.SMALL if Misfit.SMALL in kinds[:2] else None
    is_small = kinds and all(kind is Misfit.SMALL for kind in kinds)
    return Misfit.SMALL if is_small and not is_op(node, *BOUNDED) else None


def _of_dequantized(node: ir.Node, packing: Packing) -> Misfit | None:
    """The scales must keep their digits, and the largest of them must fit times any integer."""
    scale, *zero = (peak_of(_table_of(value)) or 0 for value in given_inputs(node)[1:])
    reach = 2**packing.bits + sum(zero) if len(node.inputs) > 2 else packing.default_zero
    return misfit_of(scale) or misfit_of(scale * reach) or misfit_of(reach)


def _table_of(rows: ir.Value) -> ir.Value:
    while node := rows.producer():
        rows = given_inputs(node)[0]
    return rows


def _hidden_peaks(node: ir.Node) -> Iterator[float | None]:
    """Of the constants that are not the node's inputs: its fill, and those of its subgraphs."""
    inner = list(nested_nodes(node))
    yield from (peak_of(value) for reader in inner for value in given_inputs(reader))
    for user in (node, *inner):
        fill = attribute_of(user, "value")
        if isinstance(fill, float):
            yield abs(fill)
        elif isinstance(fill, ir.TensorProtocol) and fill.dtype == ir.DataType.FLOAT:
            yield magnitude(fill.numpy())
