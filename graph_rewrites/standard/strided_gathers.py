"""Recognise a Gather or GatherND that reads its input in order, from the start of each axis.

It is at most a Slice. PyTorch writes `mask[batches, positions]`, `as_strided` and position
embeddings this way, with indices that take several launches to compute. It writes
`mask[..., :length] = new` as a ScatterND, which is no more than `new` if it covers the whole mask.
"""

from __future__ import annotations

import onnx_ir as ir

from ..contents.ramps import Strides, constant_strides, strides_of
from ..graph.dims import Dim, Dims, dims_of, long_axes, product
from ..graph.values import RESHAPES, attribute_of, constant_of, given_inputs, is_op, producer_of
from ..shapes.inference import TypedInserter
from .no_ops import bypass

_Walk = list[int | None]
"""For each leading axis of the data, the indices' axis that walks it, or None to stay at 0."""


def remove_strided_copy(node: ir.Node) -> bool:
    if is_op(node, "ScatterND"):
        return _remove_full_scatter(node)
    if not is_op(node, "Gather", "GatherND") or len(node.inputs) != 2:
        return False
    data, indices = node.inputs
    grid = dims_of(indices)
    if data is None or indices is None or not grid or not dims_of(node.outputs[0]):
        return False
    if constant_of(data) is not None and constant_of(indices) is not None:
        return False
    if node.op_type == "GatherND":
        grid = grid[:-1]
        walk = None if attribute_of(node, "batch_dims") else _coordinate_walk(indices)
    elif attribute_of(node, "axis", 0) == 0 and (strides := strides_of(indices)):
        data, walk = _flat_walk(data, strides, grid)
    else:
        return False
    if not walk or [axis for axis in walk if axis is not None] != long_axes(grid):
        return False

    lengths = [1 if axis is None else grid[axis] for axis in walk]
    corner = _corner(node, data, lengths, walk)
    return corner is not None and bypass(node, _with_unit_axes(node, corner))


def _remove_full_scatter(node: ir.Node) -> bool:
    if len(inputs := given_inputs(node)) != 3 or attribute_of(node, "reduction", "none") != "none":
        return False
    data, indices, updates = inputs
    grid = (dims_of(indices) or ())[:-1]
    if not grid or not dims_of(data) == dims_of(updates) == (
        *grid,
        *(dims_of(data) or ())[len(grid) :],
    ):
        return False
    in_order = [axis if grid[axis] != 1 else None for axis in range(-len(grid), 0)]
    return _coordinate_walk(indices) == in_order and bypass(node, updates)


def _coordinate_walk(indices: ir.Value) -> _Walk | None:
    """The last axis of GatherND's indices lists one coordinate for each axis of the data."""
    stack, rank = indices.producer(), len(dims_of(indices) or ())
    if (array := constant_of(indices)) is not None:
        coordinates = [constant_strides(array[..., [i]]) for i in range(array.shape[-1])]
    else:
        axis = attribute_of(stack, "axis") if stack and is_op(stack, "Concat") else None
        parts = stack.inputs if stack and axis in (-1, rank - 1) else [indices]
        coordinates = [strides_of(p) if (dims_of(p) or (0,))[-1] == 1 else None for p in parts]
    if any(strides is None or list(strides.values()) not in ([], [1]) for strides in coordinates):
        return None
    return [min(strides) + 1 if strides else None for strides in coordinates]


def _flat_walk(data: ir.Value, strides: Strides, grid: Dims) -> tuple[ir.Value, _Walk | None]:
    """Gather's indices walk the data's first axis, or the axes that were flattened into it."""
    is_flat = long_axes(dims := dims_of(data) or ()) == [-len(dims)]
    source = flattening.inputs[0] if (flattening := producer_of(data, *RESHAPES)) else None
    if not is_flat or source is None or not (dims := dims_of(source) or ()):
        return data, [*strides] if list(strides.values()) == [1] else None
    pending, walk = sorted(strides), _Walk()
    for axis, size in enumerate(dims):
        is_walked = pending and size != 1 and strides[pending[0]] == product(dims[axis + 1 :])
        # Only on the first axis is a position past the end an error, and not the next row.
        if is_walked and axis > 0 and grid[pending[0]] != size:
            return data, None
        walk.append(pending.pop(0) if is_walked else None)
    return source, walk


def _corner(node: ir.Node, data: ir.Value, lengths: list[Dim], walk: _Walk) -> ir.Value | None:
    """The first `lengths` elements along the leading axes. None if that would be no gain."""
    graph, dims, indices = node.graph, dims_of(data), node.inputs[1]
    assert graph is not None and indices is not None
    if dims is None:
        return None
    cut = [axis for axis, length in enumerate(lengths) if length != dims[axis]]
    if not cut:
        return data
    input_axes = {d: (v, i) for v in graph.inputs for i, d in enumerate(dims_of(v) or ())}
    is_at_hand = all(isinstance(lengths[axis], int) or lengths[axis] in input_axes for axis in cut)
    is_faster = is_at_hand and constant_of(indices) is None
    if graph.opset_imports[""] < 10 or not (is_faster or node.op_type == "GatherND"):
        return None

    op = TypedInserter(node)

    def size(axis: int) -> ir.Value | None:
        length = lengths[axis] if axis in cut else 0  # A Reshape copies the dim at a 0.
        if isinstance(length, int):
            return op.value([length])
        value, at = input_axes.get(length) or (indices, (walk[axis] or 0) - 1)
        return op.Gather(op.Shape(value), [at])

    sizes = [size(axis) for axis in range(len(dims))]
    ends = op.Concat(*(sizes[axis] for axis in cut), axis=0)
    corner = op.Slice(data, starts=[0] * len(cut), ends=ends, axes=cut)
    # Like the Gather, this fails if the data is too short. It also gives the dims their old names.
    return op.Reshape(corner, op.Concat(*sizes, axis=0))


def _with_unit_axes(node: ir.Node, value: ir.Value) -> ir.Value:
    """Move the value's axes of size 1 to where the node's result has them."""
    have, wanted = dims_of(value) or (), dims_of(node.outputs[0]) or ()
    for op_type, dims in (("Squeeze", have), ("Unsqueeze", wanted)) if have != wanted else ():
        if axes := [axis for axis, dim in enumerate(dims) if dim == 1]:
            value = TypedInserter(node)(op_type, value, axes=axes)
    return value
