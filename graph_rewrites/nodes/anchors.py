"""The standard nodes that a custom node can be built around, and why some cannot."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.node_format import MAX_NORMALISED, MAX_PHASES, View
from ...ops.program import ANCHOR, Step, input_name, step_name
from ..graph.dims import rank_of
from ..graph.values import FLOATS, input_of, integers_of, is_read
from ..report import Refusal
from ..shapes.inference import schema_of
from ..standard.pad_folding import same_padding
from .description import Operand, Operation, Source, stored_name
from .stand_ins import is_stand_in

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass
class Anchor:
    op_type: str
    operands: list[Operand]
    attributes: dict[str, Any]
    args: list[Source]
    """What the standard node reads in the body."""
    overrides: dict[str, int] = field(default_factory=dict)
    """Attributes of the standard node whose work a view has taken over."""
    steps: list[Step] = field(default_factory=list)
    """The start of the tail, which the standard node computes itself: a bias, say."""
    output_view: View | None = None
    earlier: dict[ir.Node, Operation] = field(default_factory=dict)
    """Other standard nodes that the anchor stands for, as the body runs them."""

    @property
    def is_pointwise(self) -> bool:
        """Whether this is a lone float convolution that is a matrix product of pixels."""
        if self.op_type != "FusedConv" or self.attributes.keys() - {"strides"}:
            return False
        weight = self.operands[1].value
        return weight.dtype in FLOATS and set((weight.shape or ())[2:]) == {1}

    @property
    def takes_head(self) -> bool:
        """Whether an elementwise program can stand in for its first input."""
        return self.op_type in ("FusedReduce", "FusedLayerNorm") or self.is_pointwise

    @property
    def result(self) -> str:
        return step_name(len(self.steps) - 1) if self.steps else ANCHOR

    def add_operand(self, value: ir.Value, view: View | None = None) -> int:
        self.operands.append(Operand(value, view))
        return len(self.operands) - 1

    def operation(self, node: ir.Node) -> Operation:
        attributes = [
            ir.AttrInt64(name, self.overrides[name]) if name in self.overrides else attribute
            for name, attribute in node.attributes.items()
        ]
        return Operation(self.result, node.op_type, tuple(self.args), tuple(attributes))


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def _start(op_type: str, node: ir.Node, count: int, dtypes: tuple[ir.DataType, ...]) -> Anchor:
    """An anchor on the node's first `count` inputs, whose types it checks."""
    anchor = Anchor(op_type, [], {}, [])
    for index in range(count):
        value = input_of(node, index)
        if value is None:
            raise Refusal(f"input {index} is missing")
        if value.dtype is None or node.outputs[0].dtype is None:
            raise Refusal("its element type is unknown")
        _require(value.dtype in dtypes, f"there is no kernel for {value.dtype.numpy()}")
        anchor.args.append(input_name(anchor.add_operand(value)))
    return anchor


def _window(node: ir.Node, spatial: int) -> dict[str, Any]:
    """The checked attributes that convolutions and pools share, without their defaults."""
    _require(spatial in (1, 2), f"there is no kernel for {spatial} spatial dimensions")
    attributes: dict[str, Any] = {}
    for name, count, least in (
        ("strides", spatial, 1),
        ("dilations", spatial, 1),
        ("pads", 2 * spatial, 0),
        ("output_padding", spatial, 0),
    ):
        values = list(node.attributes.get_ints(name, [least] * count))
        _require(len(values) == count and min(values) >= least, f"{name}={values} is invalid")
        if max(values) > least:
            attributes[name] = values
    auto_pad = node.attributes.get_string("auto_pad") or "NOTSET"
    _require(auto_pad in _AUTO_PADS, f"auto_pad={auto_pad!r} is invalid")
    if auto_pad != "NOTSET":
        _require("pads" not in attributes, "it has both auto_pad and pads")
        attributes["auto_pad"] = auto_pad
    return attributes


def _convolution(
    op_type: str, node: ir.Node, dtypes: tuple[ir.DataType, ...]
) -> tuple[Anchor, View]:
    """The anchor, and the view that lays a vector along its output channels."""
    anchor = _start(op_type, node, 2, dtypes)
    x, weight = (operand.value for operand in anchor.operands)
    kernel = list(node.attributes.get_ints("kernel_shape", []))
    rank = rank_of(weight) or rank_of(x) or (len(kernel) + 2 if kernel else None)
    if rank is None:
        raise Refusal("its rank is unknown")
    _require(rank_of(x) in (None, rank), "its input and weight differ in rank")
    anchor.attributes = _window(node, rank - 2)
    if kernel and weight.shape is not None:
        sizes = zip(kernel, weight.shape[2:], strict=False)
        agrees = len(kernel) == rank - 2 and all(k == d for k, d in sizes if isinstance(d, int))
        _require(agrees, f"kernel_shape={kernel} disagrees with its weight")
    group = node.attributes.get_int("group", 1)
    _require(group >= 1, f"group={group} is invalid")
    if group > 1:
        anchor.attributes["group"] = group
    return anchor, (0, *[None] * (rank - 2))


def _with_bias(anchor: Anchor, node: ir.Node, along_channels: View) -> Anchor:
    if bias := input_of(node, 2):
        _require(rank_of(bias) in (None, 1), "its bias is not a vector")
        index = anchor.add_operand(bias, along_channels)
        anchor.args.append(stored_name(index))
        anchor.steps.append(Step("Add", (ANCHOR, input_name(index))))
    return anchor


def _with_zero_points(anchor: Anchor, node: ir.Node, *vector_views: View | None) -> Anchor:
    indices: list[int | None] = []
    for position, vector_view in enumerate(vector_views, start=2):
        point = input_of(node, position)
        if point is None:
            indices.append(None)
            anchor.args.append(None)
            continue
        _require(point.shape is not None, "the rank of a zero point is unknown")
        is_vector = rank_of(point) == 1
        index = anchor.add_operand(point, vector_view if is_vector else None)
        indices.append(index)
        anchor.args.append(stored_name(index) if is_vector else input_name(index))
    if indices != [None, None]:
        anchor.attributes["zero_points"] = indices
    return anchor


def _forward_convolution(node: ir.Node, dtypes: tuple[ir.DataType, ...]) -> tuple[Anchor, View]:
    anchor, along_channels = _convolution("FusedConv", node, dtypes)
    if anchor.attributes.get("auto_pad", "").startswith("SAME"):
        # With two or more inputs to spare, ONNX Runtime centres the windows and ONNX does not.
        _require(
            all(least >= -1 for least, _ in same_padding(node, len(along_channels) - 1)),
            "ONNX Runtime and ONNX disagree on SAME padding for a stride wider than the kernel",
        )
    return anchor, along_channels


def _conv(node: ir.Node) -> Anchor:
    anchor, along_channels = _forward_convolution(node, FLOATS)
    return _with_bias(anchor, node, along_channels)


def _conv_integer(node: ir.Node) -> Anchor:
    anchor, along_channels = _forward_convolution(node, _BYTES)
    return _with_zero_points(anchor, node, None, along_channels)


def _conv_transpose(node: ir.Node) -> Anchor:
    anchor, along_channels = _convolution("FusedConvTranspose", node, FLOATS)
    phases = math.prod(anchor.attributes.get("strides", ()))
    _require(phases <= MAX_PHASES, f"its strides multiply to more than {MAX_PHASES}")
    if shape := list(node.attributes.get_ints("output_shape", [])):
        spatial = len(along_channels) - 1
        is_valid = len(shape) in (spatial, spatial + 2) and min(shape[-spatial:]) > 0
        _require(is_valid, f"output_shape={shape} is invalid")
        anchor.attributes["output_shape"] = shape[-spatial:]
    return _with_bias(anchor, node, along_channels)


def _matmul(node: ir.Node) -> Anchor:
    return _start("FusedMatMul", node, 2, FLOATS)


def _matmul_integer(node: ir.Node) -> Anchor:
    anchor = _with_zero_points(_start("FusedMatMul", node, 2, _BYTES), node, (0, None), None)
    ranks = [rank_of(operand.value) or 0 for operand in anchor.operands]
    _require(min(ranks[:2]) >= 2 or not any(ranks[2:]), "its zero points need matrix operands")
    return anchor


def _gemm(node: ir.Node) -> Anchor:
    anchor = _start("FusedMatMul", node, 2, FLOATS)
    for index, name in enumerate(("transA", "transB")):
        value = anchor.operands[index].value
        _require(rank_of(value) in (None, 2), "its operands are not matrices")
        if node.attributes.get_int(name):
            anchor.operands[index] = Operand(value, (1, 0))
            anchor.overrides[name] = 0
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if alpha != 1:
        anchor.steps.append(Step("Mul", (ANCHOR, alpha)))
    addend = input_of(node, 2)
    if addend and beta != 0:
        product, term = anchor.result, input_name(anchor.add_operand(addend))
        anchor.args.append(term)
        if beta != 1:
            anchor.steps.append(Step("Mul", (term, beta)))
            term = anchor.result
        anchor.steps.append(Step("Add", (product, term)))
    elif addend and addend.dtype:
        # C is ignored, but before opset 11 it cannot be omitted.
        anchor.args.append(np.zeros((), addend.dtype.numpy()))
    return anchor


def _pool(kind: str) -> Callable[[ir.Node], Anchor]:
    def describe(node: ir.Node) -> Anchor:
        anchor = _start("FusedPool", node, 1, FLOATS)
        _require(not any(map(is_read, node.outputs[1:])), "its indices are used")
        kernel = list(node.attributes.get_ints("kernel_shape", []))
        fits = rank_of(anchor.operands[0].value) in (None, len(kernel) + 2)
        _require(fits and min(kernel, default=0) > 0, f"kernel_shape={kernel} is invalid")
        anchor.attributes = {"kind": kind, "kernel_shape": kernel, **_window(node, len(kernel))}
        pads = anchor.attributes.get("pads", [])
        is_padded_within = all(p < k for p, k in zip(pads, kernel * 2, strict=False))
        _require(is_padded_within, f"pads={pads} is not smaller than its kernel")
        if anchor.attributes.get("auto_pad", "").startswith("SAME"):
            strides = zip(anchor.attributes.get("strides", []), kernel, strict=False)
            _require(
                "dilations" not in anchor.attributes and all(s <= k for s, k in strides),
                "ONNX Runtime and ONNX disagree on SAME padding for a window with gaps",
            )
        for flag in ("ceil_mode", "count_include_pad"):
            if node.attributes.get_int(flag):
                anchor.attributes[flag] = True
        return anchor

    return describe


def reduced_axes(node: ir.Node) -> list[int]:
    """The axes that a reduction or a global pool reduces, from the front if its rank is known."""
    rank = rank_of(node.inputs[0]) if node.inputs[0] else None
    axes = integers_of(node, "axes", 1)
    if axes is None:
        raise Refusal("its axes are not constant")
    if rank is None:
        _require(axes and node.attributes.get_int("keepdims", 1), "its rank is unknown")
        return axes
    if not axes and not node.attributes.get_int("noop_with_empty_axes"):
        axes = list(range(2 if node.op_type.startswith("Global") else 0, rank))
    _require(axes, "it reduces no axis")
    _require(all(-rank <= axis < rank for axis in axes), f"axes={axes} is invalid")
    return sorted({axis % rank for axis in axes})


def _reduce(kind: str) -> Callable[[ir.Node], Anchor]:
    def describe(node: ir.Node) -> Anchor:
        anchor = _start("FusedReduce", node, 1, FLOATS)
        axes = reduced_axes(node)
        anchor.attributes = {"kind": kind, "axes": axes}
        if input_of(node, 1):
            anchor.args.append(np.array(axes, np.int64))
        if not node.attributes.get_int("keepdims", 1):
            seen = range(rank_of(anchor.operands[0].value) or 0)
            kept = iter(seen)
            anchor.output_view = tuple(None if axis in axes else next(kept) for axis in seen)
            anchor.overrides["keepdims"] = 1
        return anchor

    return describe


def _layer_norm(node: ir.Node) -> Anchor:
    count = 1 if is_stand_in(node) else 3 if input_of(node, 2) else 2
    anchor = _start("FusedLayerNorm", node, count, FLOATS)
    _require(not any(map(is_read, node.outputs[1:])), "its statistics are used")
    _require(node.attributes.get_int("stash_type", 1) == 1, "it does not compute in float32")
    x, *affine = (operand.value.shape for operand in anchor.operands)
    axis = node.attributes.get_int("axis", -1)
    if x is None or not -len(x) <= axis < len(x):
        raise Refusal("its rank is unknown, or its axis is invalid")
    sizes = [size for size in x[axis:] if isinstance(size, int)]
    is_short = len(sizes) == len(x[axis:]) and math.prod(sizes) <= MAX_NORMALISED
    _require(is_short, f"its rows may be longer than {MAX_NORMALISED}")
    _require(all(shape == sizes for shape in affine), "its scale or bias is not shaped as a row")
    anchor.attributes = {"axis": axis, "epsilon": node.attributes.get_float("epsilon", 1e-5)}
    if node.op_type == "RMSNormalization":
        anchor.attributes["centred"] = False
    for index, op in enumerate(("Mul", "Add")[: len(affine)], start=1):
        anchor.steps.append(Step(op, (anchor.result, input_name(index))))
    return anchor


ANCHORS: dict[str, Callable[[ir.Node], Anchor]] = {
    "AveragePool": _pool("average"),
    "Conv": _conv,
    "ConvInteger": _conv_integer,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "GlobalAveragePool": _reduce("mean"),
    "GlobalMaxPool": _reduce("max"),
    "LayerNormalization": _layer_norm,
    "MatMul": _matmul,
    "MatMulInteger": _matmul_integer,
    "MaxPool": _pool("max"),
    "RMSNormalization": _layer_norm,
    "ReduceMax": _reduce("max"),
    "ReduceMean": _reduce("mean"),
    "ReduceSum": _reduce("sum"),
}


def anchor_for(node: ir.Node) -> Anchor:
    """Describe a node whose type is in `ANCHORS`. Raises Refusal."""
    if is_stand_in(node):
        return ANCHORS[node.op_type](node)
    schema = schema_of(node)
    if schema is None:
        raise Refusal("the model's opset does not have it")
    for name, attribute in node.attributes.items():
        given_type = getattr(schema.AttrType, attribute.type.name, None)
        is_valid = name in schema.attributes and schema.attributes[name].type == given_type
        _require(is_valid, f"attribute {name!r} is invalid")
    return ANCHORS[node.op_type](node)
