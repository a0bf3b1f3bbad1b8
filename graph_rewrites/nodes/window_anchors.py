"""Convolutions and pools as anchors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ops.kernels.conv import CONV, CONV_TRANSPOSE
from ...ops.kernels.rowwise import POOL
from ...ops.spec.node_format import MAX_PHASES, MAX_SPATIAL_AXES, View
from ...ops.spec.program import ANCHOR, Step, input_name
from ...ops.spec.traits import Traits
from ..folding.pad_folding import same_padding
from ..graph.builder import Builder
from ..graph.dims import dims_of, rank_of
from ..graph.quantizers import BYTES
from ..graph.values import FLOATS, add_constant, attribute_of, constant_of, input_of, is_read
from ..report import Refusal, require
from .anchor import (
    Anchor,
    anchor_on,
    factor_types,
    plain_attributes,
    with_float8s,
    with_one_sign,
    with_zero_points,
)
from .description import stored_name

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def conv(node: ir.Node) -> Anchor:
    anchor, along_channels = _forward_convolution(node, factor_types(node))
    return _with_bias(with_float8s(anchor, node), node, along_channels)


def conv_integer(node: ir.Node) -> Anchor:
    anchor, along_channels = _forward_convolution(node, BYTES)
    with_zero_points(anchor, node, None, along_channels)
    weight, (x_zero, w_zero) = constant_of(node.inputs[1]), (input_of(node, i) for i in (2, 3))
    if w_zero and dims_of(w_zero) not in ((), (1,)):
        anchor.spelling = _ZeroForEachFilter(len(along_channels) + 1, plain_attributes(node))
    if x_zero and weight is not None and is_padded(node) and "group" not in anchor.attributes:
        assert node.graph is not None
        sums = weight.sum(axis=1, dtype=np.int32).reshape(len(weight), math.prod(weight.shape[2:]))
        stored = add_constant(node.graph, f"{anchor.operands[1].value.name}_sums", sums)
        anchor.attributes["weight_sums"] = anchor.add_operand(stored)
    return with_one_sign(anchor, node)


def is_padded(conv: ir.Node) -> bool:
    if attribute_of(conv, "auto_pad", "").startswith("SAME"):
        spatial = len(dims_of(conv.outputs[0]) or ()) - 2
        return spatial < 1 or any(n is None or n > 0 for _, n in same_padding(conv, spatial))
    return any(attribute_of(conv, "pads", ()))


@dataclass(frozen=True)
class _ZeroForEachFilter:
    """ONNX Runtime's ConvInteger takes only one for all, so they are convolved by themselves."""

    rank: int
    attributes: tuple[tuple[str, Any], ...]

    def write(self, op: Builder, *inputs: ir.Value) -> ir.Value:
        x, weight, *x_zero, w_zero = inputs
        zeros = op.Expand(op.Reshape(w_zero, [-1, *[1] * (self.rank - 1)]), op.Shape(weight))
        terms = (op.ConvInteger(x, w, *x_zero, **dict(self.attributes)) for w in (weight, zeros))
        return op.Sub(*terms)


def conv_transpose(node: ir.Node) -> Anchor:
    anchor, along_channels = _convolution(CONV_TRANSPOSE, node, FLOATS)
    phases = math.prod(anchor.attributes.get("strides", ()))
    require(phases <= MAX_PHASES, f"its strides multiply to more than {MAX_PHASES}")
    if shape := list(node.attributes.get_ints("output_shape", [])):
        spatial = len(along_channels) - 1
        is_valid = len(shape) in (spatial, spatial + 2) and min(shape[-spatial:]) > 0
        require(is_valid, f"output_shape={shape} is invalid")
        anchor.attributes["output_shape"] = shape[-spatial:]
    return _with_bias(anchor, node, along_channels)


def pool(kind: str) -> Callable[[ir.Node], Anchor]:
    def describe(node: ir.Node) -> Anchor:
        anchor = anchor_on(POOL, node, 1, (*FLOATS, *BYTES) if kind == "max" else FLOATS)
        require(not any(map(is_read, node.outputs[1:])), "its indices are used")
        kernel = list(node.attributes.get_ints("kernel_shape", []))
        fits = rank_of(anchor.operands[0].value) in (None, len(kernel) + 2)
        require(fits and min(kernel, default=0) > 0, f"kernel_shape={kernel} is invalid")
        anchor.attributes = {"kind": kind, "kernel_shape": kernel, **_window(node, len(kernel))}
        pads = anchor.attributes.get("pads", [])
        is_padded_within = all(p < k for p, k in zip(pads, kernel * 2, strict=False))
        require(is_padded_within, f"pads={pads} is not smaller than its kernel")
        if anchor.attributes.get("auto_pad", "").startswith("SAME"):
            strides = zip(anchor.attributes.get("strides", []), kernel, strict=False)
            require(
                "dilations" not in anchor.attributes and all(s <= k for s, k in strides),
                "ONNX Runtime and ONNX disagree on SAME padding for a window with gaps",
            )
        for flag in ("ceil_mode", "count_include_pad"):
            if node.attributes.get_int(flag):
                anchor.attributes[flag] = True
        return anchor

    return describe


def _forward_convolution(node: ir.Node, dtypes: tuple[ir.DataType, ...]) -> tuple[Anchor, View]:
    anchor, along_channels = _convolution(CONV, node, dtypes)
    if anchor.attributes.get("auto_pad", "").startswith("SAME"):
        # With two or more inputs to spare, ONNX Runtime centres the windows and ONNX does not.
        require(
            all(least >= -1 for least, _ in same_padding(node, len(along_channels) - 1)),
            "ONNX Runtime and ONNX disagree on SAME padding for a stride wider than the kernel",
        )
    return anchor, along_channels


def _convolution(op: Traits, node: ir.Node, dtypes: tuple[ir.DataType, ...]) -> tuple[Anchor, View]:
    """The anchor, and the view that lays a vector along its output channels."""
    anchor = anchor_on(op, node, 2, dtypes)
    x, weight = (operand.value for operand in anchor.operands)
    kernel = list(node.attributes.get_ints("kernel_shape", []))
    rank = rank_of(weight) or rank_of(x) or (len(kernel) + 2 if kernel else None)
    if rank is None:
        raise Refusal("its rank is unknown")
    require(rank_of(x) in (None, rank), "its input and weight differ in rank")
    anchor.attributes = _window(node, rank - 2)
    if kernel and weight.shape is not None:
        sizes = zip(kernel, weight.shape[2:], strict=False)
        agrees = len(kernel) == rank - 2 and all(k == d for k, d in sizes if isinstance(d, int))
        require(agrees, f"kernel_shape={kernel} disagrees with its weight")
    group = node.attributes.get_int("group", 1)
    require(group >= 1, f"group={group} is invalid")
    if group > 1:
        anchor.attributes["group"] = group
    return anchor, (0, *[None] * (rank - 2))


def _with_bias(anchor: Anchor, node: ir.Node, along_channels: View) -> Anchor:
    if bias := input_of(node, 2):
        require(rank_of(bias) in (None, 1), "its bias is not a vector")
        index = anchor.add_operand(bias, along_channels)
        anchor.args.append(stored_name(index))
        anchor.steps.append(Step("Add", (ANCHOR, input_name(index))))
    return anchor


def _window(node: ir.Node, spatial: int) -> dict[str, Any]:
    """The checked attributes that convolutions and pools share, without their defaults."""
    require(
        1 <= spatial <= MAX_SPATIAL_AXES, f"there is no kernel for {spatial} spatial dimensions"
    )
    attributes: dict[str, Any] = {}
    for name, count, least in (
        ("strides", spatial, 1),
        ("dilations", spatial, 1),
        ("pads", 2 * spatial, 0),
        ("output_padding", spatial, 0),
    ):
        values = list(node.attributes.get_ints(name, [least] * count))
        require(len(values) == count and min(values) >= least, f"{name}={values} is invalid")
        if max(values) > least:
            attributes[name] = values
    auto_pad = node.attributes.get_string("auto_pad") or "NOTSET"
    require(auto_pad in _AUTO_PADS, f"auto_pad={auto_pad!r} is invalid")
    if auto_pad != "NOTSET":
        require("pads" not in attributes, "it has both auto_pad and pads")
        attributes["auto_pad"] = auto_pad
    return attributes
