"""Conv(Pad(x)) = Conv(x) with larger pads, when the Pad adds zeros around the spatial axes."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.values import (
    attribute_of,
    discard_unread,
    input_of,
    integers_of,
    is_op,
    may_be_nonzero,
    producer_of,
)
from ..report import Report


def fold_pads(model: ir.Model, report: Report) -> None:
    """Left alone: other modes and values, cropping, and amounts known only at run time."""
    for node in model.graph:
        while is_op(node, "Conv") and _fold_pad(node):
            report.simplified["Pad folded"] += 1


def _fold_pad(conv: ir.Node) -> bool:
    pad = producer_of(conv.inputs[0], "Pad")
    if pad is None or not _pads_with_zeros(pad) or not merge_pad(conv, pad):
        return False
    conv.replace_input_with(0, pad.inputs[0])
    discard_unread(*pad.outputs)
    return True


def merge_pad(conv: ir.Node, pad: ir.Node) -> bool:
    """Add a Pad's amounts to the convolution's own, if it can take them. Its input stays."""
    if (rank := len(dims_of(conv.outputs[0]) or ())) < 3:
        return False
    own, amounts = _own_pads(conv, rank - 2), _amounts(pad, rank)
    if own is None or amounts is None:
        return False
    starts, ends = amounts[:rank], amounts[rank:]
    extra = starts[2:] + ends[2:]
    if any(starts[:2] + ends[:2]) or min(extra) < 0 or len(own) != len(extra):
        return False
    conv.attributes.pop("auto_pad", None)
    pads = [a + b for a, b in zip(own, extra, strict=True)]
    conv.attributes["pads"] = ir.AttrInt64s("pads", pads)
    return True


def _own_pads(conv: ir.Node, spatial: int) -> list[int] | None:
    """The convolution's padding as explicit pads, if it is the same in every run."""
    auto_pad = attribute_of(conv, "auto_pad", "NOTSET")
    if auto_pad in ("NOTSET", "VALID"):
        return (auto_pad == "NOTSET" and attribute_of(conv, "pads")) or [0] * 2 * spatial
    totals = [max(least, 0) for least, most in same_padding(conv, spatial) if -1 <= least == most]
    if auto_pad not in ("SAME_UPPER", "SAME_LOWER") or len(totals) != spatial:
        return None
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller


def same_padding(conv: ir.Node, spatial: int) -> Iterator[tuple[int, int | None]]:
    """The least and the most (None if unbounded) that SAME may add to each spatial axis.

    It is negative where the last window stops short of the input's end.
    """
    sizes, kernel = ((dims_of(value) or ())[2:] or [None] * spatial for value in conv.inputs[:2])
    kernel = attribute_of(conv, "kernel_shape", kernel)
    strides, gaps = (attribute_of(conv, name, [1] * spatial) for name in ("strides", "dilations"))
    for size, taps, stride, dilation in zip(sizes, kernel, strides, gaps, strict=False):
        if not isinstance(taps, int) or stride < 1:
            yield 1 - stride, None
            continue
        reach = (taps - 1) * dilation + 1
        if isinstance(size, int):
            total = reach - (size % stride or stride)
            yield total, total
        else:
            yield reach - stride, reach - 1


def _pads_with_zeros(pad: ir.Node) -> bool:
    is_zero = attribute_of(pad, "value", 0) == 0 and not may_be_nonzero(input_of(pad, 2))
    return is_zero and attribute_of(pad, "mode", "constant") == "constant"


def _amounts(pad: ir.Node, rank: int) -> list[int] | None:
    """The padding before every axis, then after every axis."""
    pads, axes = integers_of(pad, "pads", 1), integers_of(pad, "axes", 3)
    if pads is None or axes is None:
        return None
    starts = [axis % rank for axis in axes or range(rank)]
    if len(pads) != 2 * len(set(starts)) or len(pads) != 2 * len(starts):
        return None
    by_position = dict(zip(starts + [rank + axis for axis in starts], pads, strict=True))
    return [by_position.get(position, 0) for position in range(2 * rank)]
