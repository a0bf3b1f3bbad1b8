"""Compute at rewrite time what no run can change, as long as the model does not swell."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of, static
from ..graph.quantized import DEQUANTIZE
from ..graph.values import (
    FLOATS,
    RANDOM,
    RESHAPES,
    WEIGHTED,
    attribute_of,
    constant_of,
    discard_unread,
    given_inputs,
    is_op,
    replace_with_constants,
    sole_reader,
    subgraphs_of,
)
from ..shapes.arithmetic import elements_of
from ..shapes.trial_runs import run_node

MAX_GROWTH_PER_NODE = 2**20
MAX_GROWTH = 2**26
MAX_GENERATED_WEIGHTS = 2**30
"""Bytes that folding may add to a model: by one node, in all, and as weights of Conv and Gemm."""

NEVER_FOLDED = {
    *(*RANDOM, "Dropout"),
    # Runtimes recognise a quantized model by these.
    *("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"),
    DEQUANTIZE,
}


class ConstantFolder:
    """Replaces nodes by initializers, within the size limits of one model."""

    def __init__(self, model: ir.Model) -> None:
        self._spent: dict[int, int] = model.meta.setdefault("folding_growth", {})

    def __call__(self, node: ir.Node) -> bool:
        arrays = _known_elements(node)
        if arrays is None and _is_foldable(node) and self._afford(node):
            arrays = _evaluate(node)
        if arrays is None:
            return False
        inputs = node.inputs
        replace_with_constants(node, [ir.tensor(array) for array in arrays])
        discard_unread(*inputs)
        return True

    def _afford(self, node: ir.Node) -> bool:
        freed = {value for value in node.inputs if value and sole_reader(value) is node}
        growth = max(0, sum(map(_bytes, node.outputs)) - sum(map(_bytes, freed)))
        limit = MAX_GENERATED_WEIGHTS if _generates_weight(node) else MAX_GROWTH
        spent = self._spent.get(limit, 0) + growth
        is_large = growth > MAX_GROWTH_PER_NODE and not _sums_up(node)
        if spent > limit or (limit == MAX_GROWTH and is_large):
            return False
        self._spent[limit] = spent
        return True


def evaluate(value: ir.Value) -> np.ndarray | None:
    """The data of a node's only output, if its inputs are constant and it is small."""
    node = value.producer()
    if node is None or not _is_foldable(node) or _bytes(value) > MAX_GROWTH_PER_NODE:
        return None
    arrays = _evaluate(node)
    return arrays[0] if arrays else None


def _known_elements(node: ir.Node) -> list[np.ndarray] | None:
    elements = elements_of(node.outputs[0]) if len(node.outputs) == 1 else None
    if elements is None or static(elements.flat) is None:
        return None
    if not elements.size and not is_op(node, "Shape"):
        return None
    return [elements.astype(_numpy_type(node.outputs[0]))]


def _is_foldable(node: ir.Node) -> bool:
    return (
        node.domain == ""
        and node.op_type not in NEVER_FOLDED
        and all(constant_of(value) is not None for value in node.inputs if value)
        and all(static(dims_of(value)) is not None for value in node.outputs)
        and ir.DataType.STRING not in (v.dtype for v in (*given_inputs(node), *node.outputs))
        and next(subgraphs_of(node), None) is None
        and not (_transposes_tied_weight(node) or _reshapes_tied_weight(node))
    )


def _transposes_tied_weight(node: ir.Node) -> bool:
    """A product reads a language model's embedding through a view, so a copy would gain nothing."""
    table = node.inputs[0] if is_op(node, "Transpose") else None
    is_tied = table is not None and any(is_op(reader, "Gather") for reader in table.consumers())
    return is_tied and all(is_op(reader, "MatMul") for reader in node.outputs[0].consumers())


def _reshapes_tied_weight(node: ir.Node) -> bool:
    """A lookup reads the packed weight of a head, and its spelling must see that they are one."""
    readers = node.outputs[0].consumers() if is_op(node, *RESHAPES) else ()
    is_looked_up = any(reader.op_type == "GatherBlockQuantized" for reader in readers)
    return is_looked_up and sole_reader(given_inputs(node)[0]) is None


def _sums_up(node: ir.Node) -> bool:
    """Whether it is a product that is cheaper to read than its factors, let alone to compute."""
    factors = sum(map(_bytes, given_inputs(node)))
    return is_op(node, "Gemm", "MatMul") and _bytes(node.outputs[0]) <= factors


def _generates_weight(node: ir.Node) -> bool:
    """Whether this fills a layer's weight, looks it up in a palette, or widens its floats."""
    source = node.inputs[0] if node.inputs else None
    if is_op(node, "Cast") and (lookup := sole_reader(node.outputs[0])) and is_op(lookup, "Gather"):
        return constant_of(lookup.inputs[0]) is not None and _generates_weight(lookup)
    widens = is_op(node, "Cast") and source is not None and source.dtype in FLOATS
    if not (widens or is_op(node, "ConstantOfShape", "Gather")):
        return False
    value = node.outputs[0]
    while (reader := sole_reader(value)) and is_op(reader, *RESHAPES, "Transpose"):
        value = reader.outputs[0]
    return any(is_op(user, *WEIGHTED) and index > 0 for user, index in value.uses())


def _numpy_type(value: ir.Value) -> np.dtype:
    assert value.dtype is not None
    return value.dtype.numpy()


def _bytes(value: ir.Value) -> int:
    return math.prod(static(dims_of(value)) or ()) * _numpy_type(value).itemsize


def _evaluate(node: ir.Node) -> list[np.ndarray] | None:
    """The ops that are applied to whole weights use numpy, mostly without a copy."""
    source = constant_of(node.inputs[0]) if node.inputs else None
    output, shape = node.outputs[0], static(dims_of(node.outputs[0]))
    assert shape is not None
    if source is None:
        return _run(node)
    if node.op_type in (*RESHAPES, "Identity"):
        return [source.reshape(shape)] if source.size == math.prod(shape) else None
    if node.op_type == "Transpose":
        return [source.transpose(attribute_of(node, "perm"))]
    if node.op_type == "ConstantOfShape":
        fill = attribute_of(node, "value")
        return [np.broadcast_to(np.float32(0) if fill is None else fill.numpy().flat[0], shape)]
    if node.op_type == "Cast" and {output.dtype, ir.tensor(source).dtype} <= set(FLOATS):
        with np.errstate(over="ignore"):
            return [source.astype(_numpy_type(output))]
    return _run(node)


def _run(node: ir.Node) -> list[np.ndarray] | None:
    feed = {v: array for v in given_inputs(node) if (array := constant_of(v)) is not None}
    arrays = run_node(node, feed) or []
    expected = [(static(dims_of(value)), _numpy_type(value)) for value in node.outputs]
    return arrays if [(array.shape, array.dtype) for array in arrays] == expected else None
