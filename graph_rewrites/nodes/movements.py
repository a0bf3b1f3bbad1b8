"""Standard nodes that move data, as the steps of a program. Each describer may raise Refusal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.spec.program import MAX_ARGUMENTS
from ...ops.spec.typed_steps import TYPE
from ..graph.dims import Dims, dims_of, static
from ..graph.layouts import permutation_of
from ..graph.quantized import DEQUANTIZE, packing_of
from ..graph.values import (
    FLOATS,
    RESHAPES,
    attribute_of,
    constant_of,
    given_inputs,
    input_of,
    integers_of,
    is_op,
    scalar_of,
)
from ..report import Refusal, require
from ..shapes.inference import schema_of
from ..shapes.size_formulas import Measure, SizeFormulas, measures_in

VIEWS = (*RESHAPES, "Expand", "Select", "Slice", "Split", "Transpose")
"""Those that usually come down to strides, and so cost a reader nothing."""

INVERTIBLE = (*RESHAPES, "DepthToSpace", "Roll", "Slice", "SpaceToDepth", "Split", "Transpose")
"""Those that use no element twice, so that a kernel can store through them."""

RANGES = ("Slice", "Split")

REPEATING = ("Expand", "Gather", "GatherElements", "GatherND", "GridSample", "Resize", "Tile")
"""Those that may read an element of their first input many times."""

_MOVABLE = (
    *FLOATS,
    *(ir.DataType[name] for name in ("BOOL", "INT8", "UINT8", "INT16", "INT32", "INT64")),
)
_LONGEST = 2**31 - 1
"""A Slice that ends here or later goes to the end of any axis."""


@dataclass(frozen=True)
class Movement:
    op: str
    tensors: Sequence[ir.Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    """As `ops/maps/` takes them, but with a `Measure` for the size of a tensor."""
    taps: int = 1
    """How many elements of the first tensor make one of the result."""

    @cached_property
    def measures(self) -> list[Measure]:
        return list(measures_in(tuple(self.attributes.values())))


def moves_data(node: ir.Node) -> bool:
    return is_op(node, *MOVING) or packing_of(node) is not None


def movements_of(node: ir.Node, formulas: SizeFormulas) -> list[Movement]:
    """One for each output of a node that `moves_data`."""
    if packing := packing_of(node):
        return [Movement(DEQUANTIZE, given_inputs(node), packing._asdict())]
    schema = schema_of(node)
    if schema is None or not schema.min_input <= len(node.inputs) <= schema.max_input:
        raise Refusal("the model's opset does not have it, or not with these inputs")
    require(node.attributes.keys() <= schema.attributes.keys(), "it has an unknown attribute")
    x = input_of(node, 0)
    dims, result = dims_of(x), dims_of(node.outputs[0])
    if x is None or x.dtype is None or dims is None or result is None:
        raise Refusal("its rank or its element type is unknown")
    require(x.dtype in _MOVABLE, f"there is no kernel for {x.dtype.numpy()}")
    movement = MOVING[node.op_type](_Given(node, x, dims, result, formulas))
    require(
        all(dims_of(v) is not None for v in (*movement.tensors, *node.outputs)), "a rank is unknown"
    )
    if movement.op != "Split":
        return [movement]
    parts = range(len(node.outputs))
    return [replace(movement, attributes=movement.attributes | {"part": n}) for n in parts]


@dataclass(frozen=True)
class _Given:
    node: ir.Node
    x: ir.Value
    dims: Dims
    result: Dims
    formulas: SizeFormulas

    def moved(self, op: str = "", /, **attributes: Any) -> Movement:
        return Movement(op or self.node.op_type, [self.x], attributes)

    def attributes(self, *names: str) -> dict[str, Any]:
        return {n: attribute_of(self.node, n) for n in names if n in self.node.attributes}

    def axis(self, default: int = 0) -> int:
        return self.axes([attribute_of(self.node, "axis", default)])[0]

    def axes(self, axes: Sequence[int] | None) -> list[int]:
        rank = len(self.dims)
        if axes is None or not all(-rank <= axis < rank for axis in axes):
            raise Refusal("its axes are invalid, or not constant")
        return [axis % rank for axis in axes]

    def sizes(self, name: str, index: int, known: Sequence[Any] | None = None) -> tuple[Any, ...]:
        """An attribute or input of integers. What is `known` of each takes its place."""
        if (value := input_of(self.node, index)) is None:
            sizes = list(attribute_of(self.node, name, ()))
        elif (formulas := self.formulas.of(value)) is not None:
            sizes = formulas.ravel().tolist()
        else:
            sizes = [None] * len(known or [None])
        if known and len(known) == len(sizes):
            sizes = [
                size if fact is None else fact for fact, size in zip(known, sizes, strict=True)
            ]
        require(None not in sizes, f"its {name} cannot be told from the shapes of tensors")
        return tuple(sizes)

    @property
    def static_result(self) -> list[int | None]:
        """Zero may mean something else in a Reshape's target."""
        return [dim if isinstance(dim, int) and dim > 0 else None for dim in self.result]


def _reshape(given: _Given) -> Movement:
    return given.moved(
        shape=given.sizes("shape", 1, given.static_result), **given.attributes("allowzero")
    )


def _on_unit_axes(given: _Given) -> Movement:
    axes = integers_of(given.node, "axes", 1)
    if axes == [] and input_of(given.node, 1) is None and static(given.dims):
        axes = [axis for axis, dim in enumerate(given.dims) if dim == 1]
    if not axes:
        raise Refusal("its axes are not constant")
    rank = max(len(given.dims), len(given.result))
    return given.moved(axes=tuple(axis % rank for axis in axes))


def _transpose(given: _Given) -> Movement:
    perm = permutation_of(given.node)
    require(perm, "its perm is invalid")
    return given.moved(perm=perm)


def _slice(given: _Given) -> Movement:
    starts, ends, steps = (
        given.sizes("starts", 1),
        given.sizes("ends", 2),
        integers_of(given.node, "steps", 4),
    )
    axes = integers_of(given.node, "axes", 3)
    axes = given.axes(range(len(starts)) if axes == [] else axes)
    if steps is None or 0 in steps or not 0 < len(starts) == len(ends) == len(set(axes)):
        raise Refusal("its bounds are invalid, or its steps are not constant")
    strided = {"steps": tuple(steps)} if set(steps) - {1} else {}
    return given.moved(starts=starts, ends=ends, axes=tuple(axes), **strided)


def _split(given: _Given) -> Movement:
    axis, outputs = given.axis(), given.node.outputs
    known = [(dims_of(value) or [None] * len(given.dims))[axis] for value in outputs]
    split = static(known) or given.sizes("split", 1)
    require(
        len(split) in (0, len(outputs)) and len(outputs) <= MAX_ARGUMENTS, "it has too many parts"
    )
    return given.moved(axis=axis, **({"split": split} if split else {"parts": len(outputs)}))


def _concat(given: _Given) -> Movement:
    parts, axis = given_inputs(given.node), given.axis()
    require(len(parts) <= MAX_ARGUMENTS, f"it joins more than {MAX_ARGUMENTS} tensors")
    require(
        all(len(dims_of(x) or ()) == len(given.dims) for x in parts),
        "its ranks differ or are unknown",
    )
    return _roll(parts, axis, given.formulas) or Movement("Concat", parts, {"axis": axis})


def _roll(parts: Sequence[ir.Value], axis: int, formulas: SizeFormulas) -> Movement | None:
    """`x[start:]` and then `x[:start]`."""
    nodes = [node for x in parts if (node := x.producer()) and is_op(node, "Slice")]
    if not len(parts) == len(nodes) == 2 or nodes[0].inputs[0] is not nodes[1].inputs[0]:
        return None
    try:
        back, front = (movements_of(node, formulas)[0] for node in nodes)
    except Refusal:
        return None
    match back.attributes, front.attributes:
        case {"starts": (int(start),), "ends": (int(end),), **rest}, {"starts": (0,), **other}:
            size = (dims_of(back.tensors[0]) or ())[axis]
            is_whole = end >= (size if isinstance(size, int) else _LONGEST)
            if is_whole and rest == {"axes": (axis,)} and other == {"ends": (start,), **rest}:
                return Movement("Roll", back.tensors, {"axis": axis, "start": start})
    return None


def _expand(given: _Given) -> Movement:
    """A size that the input has anyway needs no formula."""
    missing = len(given.result) - len(given.dims)
    before = [*[1] * missing, *given.dims]
    known = [
        1 if a == b else b if isinstance(b, int) else None
        for a, b in zip(before, given.result, strict=False)
    ]
    count = (static(dims_of(given.node.inputs[1])) or [len(known)])[0]
    return given.moved(shape=given.sizes("shape", 1, known[len(known) - count :]))


def _pad(given: _Given) -> Movement:
    rank, mode = len(given.dims), attribute_of(given.node, "mode", "constant")
    require(mode in ("constant", "edge", "reflect", "wrap"), f"mode={mode!r} is invalid")
    axes, listed = integers_of(given.node, "axes", 3), given.sizes("pads", 1)
    axes = given.axes(range(rank) if axes == [] else axes)
    require(rank and len(listed) == 2 * len(set(axes)), "its pads do not fit its axes")
    amounts = dict(zip([*axes, *(axis + rank for axis in axes)], listed, strict=False))
    pads = tuple(amounts.get(place, 0) for place in range(2 * rank))
    if mode != "constant":
        crops = any(isinstance(n, int) and n < 0 for n in pads)
        require(not crops, "versions of ONNX Runtime disagree on a crop beside a repeated edge")
        return given.moved(pads=pads, mode=mode)
    value = input_of(given.node, 2)
    fill = np.array(attribute_of(given.node, "value", 0)) if value is None else scalar_of(value)
    if fill is None:
        raise Refusal("its fill is not a constant")
    return given.moved(
        pads=pads,
        constant_value=fill.item() + 0 if given.x.dtype not in FLOATS else float(fill.item()),
    )


def _resize(given: _Given) -> Movement:
    node, rank = given.node, len(given.dims)
    options = given.attributes(
        "mode", "coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a", "exclude_outside"
    )
    if is_old := len(node.inputs) < 3:  # There was no other rule before opset 11.
        options |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
    mode = options.get("mode", "nearest")
    require(mode in _TAPS, f"mode={mode!r} is invalid")
    require(given.x.dtype in FLOATS or mode == "nearest", "it interpolates integers")
    require(not attribute_of(node, "antialias"), "it is antialiased")
    require(options.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    require(
        attribute_of(node, "keep_aspect_ratio_policy", "stretch") == "stretch",
        "it keeps an aspect ratio",
    )
    axes = attribute_of(node, "axes", range(rank))
    require(min(axes, default=-1) >= 0, "ONNX Runtime and ONNX disagree on negative axes")
    axes = given.axes(axes)
    if (sizes := input_of(node, 3)) and sizes.shape != [0]:
        kept: list[float | Measure] = [
            dim if isinstance(dim, int) else Measure(given.x, axis, dim)
            for axis, dim in enumerate(given.dims)
        ]
        known = [
            kept[a] if given.result[a] == given.dims[a] else given.static_result[a] for a in axes
        ]
        name, listed = "sizes", given.sizes("sizes", 3, known)
    elif (scales := constant_of(input_of(node, 1 if is_old else 2))) is not None:
        require(scales.size and 0 < scales.min() <= scales.max() < 2**24, "its scales are invalid")
        name, listed, kept = "scales", scales.ravel().tolist(), [1.0] * rank
    else:
        raise Refusal("its scales are not constant")
    require(len(listed) == len(set(axes)), f"its {name} do not fit its axes")
    amounts = dict(enumerate(kept)) | dict(zip(axes, listed, strict=True))
    changed = sum(amounts[axis] != kept[axis] for axis in range(rank))
    if (
        mode == "nearest"
        and options.get("coordinate_transformation_mode") == "half_pixel_symmetric"
    ):
        is_whole = name == "scales" and all(scale.is_integer() for scale in listed)
        require(is_whole, "its nearest elements depend on how coordinates are rounded")
    # ONNX Runtime refuses to interpolate along more axes than these.
    taps = _TAPS[mode] ** min(changed, 2 if mode == "cubic" else 3)
    return Movement("Resize", [given.x], {name: tuple(amounts.values()), **options}, taps)


_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def _grid_sample(given: _Given) -> Movement:
    tensors, options = (
        given_inputs(given.node),
        given.attributes("mode", "padding_mode", "align_corners"),
    )
    require(all(x.dtype in FLOATS for x in tensors), "it is not in float32, float16 or bfloat16")
    taps = _TAPS.get(options.get("mode", "linear"), 0) ** (len(given.dims) - 2)
    require(
        len(given.dims) in (4, 5) and 0 < taps <= 16, "there is no kernel for its mode and rank"
    )
    return Movement("GridSample", tensors, options, taps)


def _gather(given: _Given) -> Movement:
    node, (x, indices) = given.node, given_inputs(given.node)
    require(indices.dtype in (ir.DataType.INT32, ir.DataType.INT64), "its indices are not integers")
    if node.op_type == "GatherND":
        require(static((dims_of(indices) or [None])[-1:]), "the length of its indices is open")
        return Movement("GatherND", [x, indices], given.attributes("batch_dims"))
    if node.op_type == "Gather" and (index := scalar_of(indices)) is not None and not index.ndim:
        return given.moved("Select", axis=given.axis(), index=index.item())
    return Movement(node.op_type, [x, indices], {"axis": given.axis()})


def _generated(op: str, result: ir.Value, **attributes: Any) -> Movement:
    """It reads no tensor, but takes a size from one."""
    if result.dtype is None or result.dtype not in _MOVABLE:
        raise Refusal("there is no kernel for its type")
    movement = Movement(op, [], attributes | {TYPE: result.dtype.numpy().name})
    require(movement.measures, "its sizes are fixed, so ONNX Runtime can make it as it loads")
    return movement


def _range(given: _Given) -> Movement:
    require(given.x.dtype not in FLOATS, "it counts in floats")
    (start,), (limit,) = given.sizes("start", 0), given.sizes("limit", 1)
    delta = scalar_of(given_inputs(given.node)[2])
    if delta is None or not delta.item():
        raise Refusal("its delta is 0, or not constant")
    return _generated("Range", given.node.outputs[0], start=start, limit=limit, delta=delta.item())


def _constant_of_shape(given: _Given) -> Movement:
    fill, result = attribute_of(given.node, "value"), given.node.outputs[0]
    array = np.zeros(1) if fill is None else fill.numpy()
    require(array.size == 1, "its value is not one number")
    value = int(array.item()) if array.dtype.kind in "biu" else float(array.item())
    shape = given.sizes("shape", 0, given.static_result)
    return _generated("ConstantOfShape", result, shape=shape, value=value)


def _trilu(given: _Given) -> Movement:
    k = given.sizes("k", 1) or (0,)
    require(len(k) == 1 and len(given.dims) > 1, "its diagonal or its rank is invalid")
    return given.moved(k=k[0], upper=int(attribute_of(given.node, "upper", 1) != 0))


MOVING: dict[str, Callable[[_Given], Movement]] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": lambda given: given.moved(**given.attributes("blocksize", "mode")),
    "Expand": _expand,
    "Flatten": lambda given: given.moved(**given.attributes("axis")),
    "Gather": _gather,
    "GatherElements": _gather,
    "GatherND": _gather,
    "GridSample": _grid_sample,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "SpaceToDepth": lambda given: given.moved(**given.attributes("blocksize", "mode")),
    "Split": _split,
    "Squeeze": _on_unit_axes,
    "Tile": lambda given: given.moved(repeats=given.sizes("repeats", 1)),
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _on_unit_axes,
    "Upsample": _resize,
}
