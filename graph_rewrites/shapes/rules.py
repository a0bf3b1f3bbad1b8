"""Output shapes for the ops where ONNX's own inference knows too little, or is wrong.

It cannot multiply symbolic dims or read a computed shape, and in a few corners it predicts another
size than ONNX Runtime produces. There a rule leaves the size unknown, for a trial run to find.
A rule gets the node and ONNX's answer for its first output; None stands for an unknown dim or rank.
For any further output of these ops, only the rank is trusted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ..graph.dims import (
    Dim,
    broadcast,
    dims_of,
    is_negative,
    product,
    quotient,
    static,
    symbol,
    total,
)
from ..graph.values import attribute_of, constant_of, input_of, is_op, nested_nodes, producer_of
from .arithmetic import Element, listed_elements, slices_of
from .zero_sizes import ZeroSizes

Shape = Sequence[Element] | None


def _broadcasting(node: ir.Node, inferred: Shape) -> Shape:
    shapes = [dims for value in node.inputs if (dims := dims_of(value)) is not None]
    return broadcast(*shapes) if len(shapes) == len(node.inputs) else None


def _matmul(node: ir.Node, inferred: Shape) -> Shape:
    left, right = map(dims_of, node.inputs[:2])
    if left is None or right is None or min(len(left), len(right)) < 2:
        return inferred
    return (*broadcast(left[:-2], right[:-2]), left[-2], right[-1])


def _einsum(node: ir.Node, inferred: Shape) -> Shape:
    """ONNX takes a label's size from the first operand that has it, though it may be broadcast."""
    if inferred is None:
        return None
    terms, arrow, output = attribute_of(node, "equation").replace(" ", "").partition("->")
    sizes: dict[str | int, Dim] = {}
    for term, dims in zip(terms.split(","), map(dims_of, node.inputs), strict=False):
        for label, dim in zip(_labels(term, len(dims or ())), dims or (), strict=False):
            (sizes[label],) = broadcast((sizes.get(label, 1),), (dim,))
    if not arrow:
        output = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    return [sizes.get(label) for label in _labels(output, len(inferred))]


def _labels(term: str, rank: int) -> list[str | int]:
    """One for each axis of an Einsum's term. Those of an ellipsis count from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _attention(node: ir.Node, inferred: Shape) -> Shape:
    """ONNX counts the width of the values as 0 if it is dynamic."""
    return inferred and [None if size == 0 else size for size in inferred]


def _reshape(node: ir.Node, inferred: Shape) -> Shape:
    source, target = dims_of(node.inputs[0]), listed_elements(input_of(node, 1))
    if target is None:
        return inferred
    assert node.graph is not None
    zeros, allows_zero = ZeroSizes.of(node.graph), attribute_of(node, "allowzero")
    if not allows_zero and not _repeats_cached_heads(node, target):
        target = zeros.resolve(source, target)
    known = [size for size in target if size is not None and not is_negative(size)]
    rest = None
    # An empty tensor fits any size, so beside a dynamic dim only a -1 can be solved for.
    is_solvable = 0 not in known and (-1 in target or static(known) is not None)
    if source is not None and len(known) == len(target) - 1 and is_solvable:
        rest = quotient(product(source), product(known))
        if allows_zero and not (_holds_tokens(node.inputs[0]) or zeros.solves_alike(source, known)):
            rest = symbol(source, "without zeros //", known)
    return [rest if size is None or is_negative(size) else size for size in target]


def _repeats_cached_heads(reshape: ir.Node, target: Sequence[Element]) -> bool:
    """Decoders merge the repeats of a cache's heads by that cache's own sizes.

    They are taken at their word. That errs only if the batch and the cache are both empty.
    """
    expand = producer_of(reshape.inputs[0], "Expand")
    unsqueeze = expand and producer_of(expand.inputs[0], "Unsqueeze")
    concat = unsqueeze and producer_of(unsqueeze.inputs[0], "Concat")
    match dims_of(reshape.inputs[0]):
        case (batch, int(heads), int(repeats), rows, size) if concat and 0 not in target:
            return list(target) == [batch, heads * repeats, rows, size]
    return False


def _holds_tokens(value: ir.Value | None) -> bool:
    """Transformers open with `ids.view(-1, length)`, and every mask is matched by those dims.

    They are taken at their word. That errs only if the batch and the length are both 0.
    """
    is_input = value is not None and value.is_graph_input() and len(dims_of(value) or ()) == 2
    return is_input and value is not None and value.dtype == ir.DataType.INT64


def _flatten(node: ir.Node, inferred: Shape) -> Shape:
    dims, axis = dims_of(node.inputs[0]), attribute_of(node, "axis", 1)
    return (None, None) if dims is None else (product(dims[:axis]), product(dims[axis:]))


def _expand(node: ir.Node, inferred: Shape) -> Shape:
    dims, target = dims_of(node.inputs[0]), listed_elements(node.inputs[1])
    if dims is None or target is None:
        return inferred
    name = node.outputs[0].name
    wanted = (symbol(name, "target", i) if size is None else size for i, size in enumerate(target))
    return broadcast(dims, tuple(wanted))


def _tile(node: ir.Node, inferred: Shape) -> Shape:
    dims, repeats = dims_of(node.inputs[0]), listed_elements(input_of(node, 1))
    if dims is None or not repeats or len(dims) != len(repeats) or any(map(is_negative, repeats)):
        return inferred
    return [None if n is None else product((dim, n)) for dim, n in zip(dims, repeats, strict=True)]


def _concat(node: ir.Node, inferred: Shape) -> Shape:
    shapes = [dims for value in node.inputs if (dims := dims_of(value))]
    if not inferred or len(shapes) != len(node.inputs):
        return inferred
    axis = attribute_of(node, "axis") % len(inferred)
    return [*inferred[:axis], total([dims[axis] for dims in shapes]), *inferred[axis + 1 :]]


def _range(node: ir.Node, inferred: Shape) -> Shape:
    start, limit, step = map(listed_elements, node.inputs)
    if start == [0] and step == [1] and limit and isinstance(limit[0], str):
        return limit
    count = _added_to_start(node) if step == [1] else None
    return [count] if count is not None and not is_negative(count) else inferred


def _added_to_start(node: ir.Node) -> Element:
    """The n of Range(start, start + n)."""
    start, limit, _ = node.inputs
    add = producer_of(limit, "Add")
    for first, second in (add.inputs, add.inputs[::-1]) if add else ():
        if first is start and len(elements := listed_elements(second) or []) == 1:
            return elements[0]
    return None


def _slice(node: ir.Node, inferred: Shape) -> Shape:
    dims, cuts = dims_of(node.inputs[0]), slices_of(node)
    if dims is None or cuts is None:
        return inferred

    def length(axis: int, dim: Dim) -> Element:
        start, end, step = cut = cuts.get(axis, (0, dim, 1))
        if (start, step) == (0, 1) and (end == dim or (isinstance(end, int) and end >= 2**62)):
            return dim
        if inferred and (numbers := static((dim, *cut))):
            return inferred[axis] if _is_undisputed(inferred[axis], *numbers) else None
        return None if None in cut else symbol("Slice", dim, cut)

    return [length(axis, dim) for axis, dim in enumerate(dims)]


def _is_undisputed(length: Element, dim: int, start: int, end: int, step: int) -> bool:
    # Going backwards, ONNX Runtime takes the largest integer to mean "all the way".
    runs_backwards_forever = step < 0 and end in (2**31 - 1, 2**63 - 1)
    return not runs_backwards_forever and length == len(range(dim)[start:end:step])


def _resize(node: ir.Node, inferred: Shape) -> Shape:
    dims = dims_of(node.inputs[0])
    if dims is None:
        return inferred
    axes = [axis % len(dims) for axis in attribute_of(node, "axes", range(len(dims)))]
    sizes: Shape = listed_elements(input_of(node, 3))
    scales = constant_of(input_of(node, 1 if len(node.inputs) == 2 else 2))
    if attribute_of(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        sizes = None
    elif scales is not None and scales.shape == (len(axes),):
        sizes = [_scaled(dims[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    resized = dict.fromkeys(axes) | dict(zip(axes, sizes or (), strict=False))
    return [resized.get(axis, dim) for axis, dim in enumerate(dims)]


def _scaled(dim: Dim, scale: np.float32) -> Element:
    if not 0 < scale < 2**24:
        return None
    if isinstance(dim, str):
        return product((dim, int(scale))) if scale == int(scale) else symbol(dim, float(scale))
    size = int(np.float32(dim) * scale)
    return size if size == int(dim * float(scale)) else None


def _convolution(node: ir.Node, inferred: Shape) -> Shape:
    dims, weight = map(dims_of, node.inputs[:2])
    if weight is None or len(weight) < 3:
        return inferred
    if dims is None or len(dims) != len(weight):
        dims = tuple(symbol(node.outputs[0].name, "input", axis) for axis in range(len(weight)))
    if node.op_type != "ConvTranspose":
        return (dims[0], weight[0], *_window_counts(node, dims[2:], weight[2:], inferred))
    channels = product((weight[1], attribute_of(node, "group", 1)))
    disputed = _pads_itself(node) and any(attribute_of(node, "output_padding", ()))
    if disputed or not inferred or len(inferred) != len(dims):
        return (dims[0], channels, *[None] * (len(dims) - 2))
    return (dims[0], channels, *(None if is_negative(size) else size for size in inferred[2:]))


def _pool(node: ir.Node, inferred: Shape) -> Shape:
    dims = dims_of(node.inputs[0])
    if dims is None or inferred is None:
        return inferred
    if _pads_itself(node) and any(step > 1 for step in attribute_of(node, "dilations", ())):
        return (*dims[:2], *[None] * (len(dims) - 2))
    kernel = attribute_of(node, "kernel_shape")
    return (*dims[:2], *_window_counts(node, dims[2:], kernel, inferred))


def _window_counts(
    node: ir.Node, sizes: Sequence[Dim], kernel: Sequence[Dim], inferred: Shape
) -> list[Element]:
    """How many times a window fits along each spatial axis."""
    rank, taps = len(sizes), static(kernel)
    strides, dilations = (attribute_of(node, name, [1] * rank) for name in ("strides", "dilations"))
    explicit = attribute_of(node, "auto_pad", "NOTSET") == "NOTSET"
    pads = (explicit and attribute_of(node, "pads")) or [0] * 2 * rank
    if taps is None or not inferred or min(strides) < 1:
        return [None] * rank

    def count(axis: int, size: Dim) -> Element:
        stride, span = strides[axis], (taps[axis] - 1) * dilations[axis] + 1
        slack = -1 if _pads_itself(node) else pads[axis] + pads[axis + rank] - span
        if attribute_of(node, "ceil_mode") and not _pads_itself(node):
            # Rounding up never adds a window that would start in the end padding.
            slack = min(slack + stride - 1, pads[axis] - 1)
        if isinstance(size, str):
            return size if (slack, stride) == (-1, 1) else symbol("windows", size, slack, stride)
        windows = (size + slack) // stride + 1
        return windows if windows == inferred[axis + 2] else None

    return [count(axis, size) for axis, size in enumerate(sizes)]


def _pads_itself(node: ir.Node) -> bool:
    return attribute_of(node, "auto_pad") in ("SAME_UPPER", "SAME_LOWER")


BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where"),
    *("And", "Or", "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)

MEASURABLE = (
    *("AveragePool", "LpPool", "MaxPool", "Conv", "ConvInteger", "ConvTranspose"),
    *("Resize", "Upsample", "Slice"),
)
"""The ops for which ONNX predicts a size only if it is the same in every run."""


def hides_disputed_op(node: ir.Node) -> bool:
    """Whether ONNX may be wrong about an op in this node's subgraphs, where no rule reaches."""
    return any(map(_may_be_disputed, nested_nodes(node)))


def _may_be_disputed(node: ir.Node) -> bool:
    if is_op(node, "Slice"):
        if (steps := input_of(node, 4)) is None:
            return False
        tensor = ir.convenience.get_const_tensor(steps)
        return tensor is None or bool((tensor.numpy() < 0).any())
    return is_op(node, *MEASURABLE, "Attention", "Einsum", "PRelu") and node.op_type != "Conv"


SHAPE_RULES: dict[str, Callable[[ir.Node, Shape], Shape]] = {
    **dict.fromkeys(BROADCASTING, _broadcasting),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose"), _convolution),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Attention": _attention,
    "Concat": _concat,
    "ConstantOfShape": lambda node, inferred: listed_elements(node.inputs[0]),
    "Einsum": _einsum,
    "Expand": _expand,
    "Flatten": _flatten,
    "PRelu": _broadcasting,  # ONNX Runtime also lets the slope enlarge the input.
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": _tile,
}
