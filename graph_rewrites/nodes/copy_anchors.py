"""Concat and nearest Resize as anchors. They only copy, so an epilogue comes free."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...ops.kernels.movement import CONCAT, UPSAMPLE
from ...ops.spec.node_format import MAX_FACTOR, MAX_PARTS
from ..graph.dims import dims_of, rank_of, static
from ..graph.values import FLOATS, constant_of
from ..report import require
from .anchor import Anchor, anchor_on


def concat(node: ir.Node) -> Anchor:
    require(len(node.inputs) <= MAX_PARTS, f"it joins more than {MAX_PARTS} tensors")
    anchor = anchor_on(CONCAT, node, len(node.inputs), FLOATS)
    rank, axis = rank_of(node.outputs[0]), node.attributes.get_int("axis")
    ranks = {rank_of(operand.value) for operand in anchor.operands}
    require(ranks == {rank} != {None}, "the ranks of its inputs differ or are unknown")
    require(rank and axis is not None and -rank <= axis < rank, f"axis={axis} is invalid")
    anchor.attributes = {"axis": axis, "parts": len(node.inputs)}
    return anchor


def upsample(node: ir.Node) -> Anchor:
    anchor = anchor_on(UPSAMPLE, node, 1, FLOATS)
    require("axes" not in node.attributes, "it names its axes")
    require(_repeats_elements(node), "it does not simply repeat elements")
    amounts = np.zeros(0)
    for value in node.inputs[1:]:  # Sizes come after scales, which are then omitted or empty.
        argument = constant_of(value)
        require(value is None or argument is not None, "its scales or sizes are not constant")
        anchor.args.append(argument)
        amounts = amounts if argument is None or not argument.size else argument
    dims = dims_of(anchor.operands[0].value) or ()
    require(dims and amounts.shape == (len(dims),), "its rank is unknown")
    if amounts.dtype.kind == "i":
        require(static(dims) and all(dims), "the size of its input is open")
        amounts = amounts / np.array(dims)
    is_whole = all(factor.is_integer() and 1 <= factor <= MAX_FACTOR for factor in amounts.tolist())
    require(is_whole, "it does not enlarge by whole factors")
    anchor.attributes = {"factors": [int(factor) for factor in amounts]}
    return anchor


def _repeats_elements(resize: ir.Node) -> bool:
    """Whether, given a whole factor f, element i of the output is element i // f of the input."""
    option = resize.attributes.get_string
    stretches = option("keep_aspect_ratio_policy", "stretch") == "stretch"
    if option("mode", "nearest") != "nearest" or not stretches:
        return False
    if len(resize.inputs) < 3:  # There was no other rule before opset 11.
        return True
    coordinates = option("coordinate_transformation_mode", "half_pixel")
    rounding = option("nearest_mode", "round_prefer_floor")
    if coordinates in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"):
        return rounding in ("round_prefer_floor", "round_prefer_ceil")
    return (coordinates, rounding) == ("asymmetric", "floor")
