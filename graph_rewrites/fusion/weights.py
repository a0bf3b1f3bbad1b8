"""Store constants in the order in which the kernels read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ...ops.spec.node_format import seen_through
from ..graph.layouts import (
    Layout,
    axis_last,
    compose,
    follow,
    identity,
    inverse,
    is_identity,
    moves_data,
)
from ..graph.values import constant_of
from ..nodes.description import Fusion, Fusions

_SLAB_ROWS = 64
_CACHE_LINE_BYTES = 64


def repack_constants(fusions: Fusions, layouts: Mapping[ir.Value, Layout]) -> None:
    """A constant is repacked in place, for its first reader, and others see it through a view.

    `layouts` are those that steps would like. None is ever copied, so one that a standard node also
    reads stays as it is.
    """
    readers: dict[ir.Value, list[tuple[ir.Node, int]]] = defaultdict(list)
    for node in fusions:
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_initializer():
                readers[value].append((node, index))
    for value, uses in readers.items():
        array = constant_of(value)
        if array is None or array.ndim < 2:
            continue
        if len(uses) < len(value.uses()) or value.is_graph_output():
            continue
        node, index = uses[0]
        layout = _best_layout(fusions[node], index, array.shape, layouts.get(value))
        if is_identity(layout):
            continue
        packed = _transposed(array, inverse(layout))
        value.const_value = ir.tensor(packed, name=value.name)
        value.shape = ir.Shape(packed.shape)
        for node, index in uses:
            views = fusions[node].input_views
            views[index] = compose(views[index] or identity(array.ndim), layout)


def _transposed(array: np.ndarray, perm: Layout) -> np.ndarray:
    """A matrix goes a few rows at a time, padded so that a column spreads over the CPU's cache."""
    if array.ndim != 2 or len(array) < _SLAB_ROWS:
        return np.ascontiguousarray(array.transpose(perm))
    rows, columns = array.shape
    result = np.empty((columns, rows), array.dtype)
    padded = np.empty((_SLAB_ROWS, columns + _CACHE_LINE_BYTES // array.itemsize), array.dtype)
    for start in range(0, rows, _SLAB_ROWS):
        slab = padded[: rows - start, :columns]
        slab[...] = array[start : start + _SLAB_ROWS]
        result[:, start : start + _SLAB_ROWS] = slab.T
    return result


def _best_layout(fusion: Fusion, index: int, shape: tuple[int, ...], wish: Layout | None) -> Layout:
    rank, has_prologue = len(shape), any(fusion.attributes.get("prologues", ())[index : index + 1])
    if index in fusion.op.own_axes and not has_prologue:
        view = fusion.input_views[index] or identity(rank)
        axis = fusion.op.innermost(index, seen_through(view, shape, 1), fusion.attributes)
        return identity(rank) if axis is None else follow(view, axis_last(axis, rank))
    return wish if wish and moves_data(wish, shape) else identity(rank)
