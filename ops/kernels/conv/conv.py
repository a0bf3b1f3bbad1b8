"""Convolution and its transpose: check the node, and pass it to the kernel that suits it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...maps.mapped import Source, is_computed
from ...planning.plan import Plan
from ...planning.registry import register_op
from ...planning.tensor import BYTES, FLOATS, Shape, Tensor, require_dtype
from ...planning.window import AutoPad, Window, slide, slide_transposed
from ...spec.code import NO_CODE, Code
from ...spec.program import NO_STEPS, Program
from ...tile.elementwise import computed
from ...tile.epilogue import Result
from ...tile.pieces import joined, pieces_of
from ...tile.programs import fused_epilogue, in_memory, loaded, prologue_of
from ...tile.tensor_core import ZeroPoints, result_dtype, zero_points_of
from ...tile.tma import sliding_terms
from ...tile.zero_points import correction_for
from ..gemm.matmul import launch_matmul
from ..gemm.strided_matmul import Term
from . import CONV, CONV_TRANSPOSE
from .depthwise import launch_depthwise, suits_depthwise
from .eight_bits import in_fp16
from .implicit_gemm import forward_walk, launch_implicit_gemm, launch_over_pieces, transposed_walk
from .narrow_groups import launch_narrow_groups, suits_narrow_groups
from .stem import launch_stem, suits_stem


@register_op(CONV.name)
def conv(
    plan: Plan,
    x: Tensor,
    w: Tensor,
    *operands: Tensor,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    zero_points: Sequence[int | None] | None = None,
    weight_sums: int | None = None,
    prologues: Sequence[Program] = (),
    shortcut: Sequence[int] = (),
    shortcut_strides: Sequence[int] | None = None,
    epilogue: Program = NO_STEPS,
) -> None:
    """`shortcut` names the input and weight of a 1x1 convolution that adds to this one."""
    image, w = loaded(prologues, plan.inputs, 0), _image(plan, loaded(prologues, plan.inputs, 1))
    windows = slide(image.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    _check_groups(image, w, group, channels=w.shape[1] * group)
    shape = (image.shape[0], w.shape[0], *(window.positions for window in windows))
    is_pointwise = group == 1 and all(each.taps == 1 and not each.overhangs for each in windows)
    if shortcut:
        require_dtype("the weight beside a shortcut", w, FLOATS)
        if not is_pointwise:
            raise ValueError("only a plain 1x1 convolution takes a 'shortcut'")
    order, dtype = _channels_last(image.ndim), result_dtype(image, w)
    x_zero, w_zero = (
        p and p.view(*order) for p in zero_points_of(plan, zero_points, (image, w), shape)
    )
    gated_axis = 1 if is_pointwise and w.dtype in FLOATS else None
    with fused_epilogue(plan, shape, epilogue, dtype, gated_axis) as result:
        result = result.view(*order)
        if w.dtype not in FLOATS and (halves := in_fp16(plan, image, w, (x_zero, w_zero), result)):
            (image, w), x_zero, w_zero = halves, None, None
        code, inputs = NO_CODE, tuple[Tensor, ...]()
        if group == 1 and not shortcut and w.dtype in FLOATS:
            is_fused = is_pointwise and is_computed(image)
            code, inputs = (
                _prologue(plan, prologues) if is_fused else (code, pieces_of(image, 1, w))
            )
        inputs = inputs or (_image(plan, image, w.dtype if w.dtype in FLOATS else None),)
        if is_pointwise:
            terms = [_pointwise(inputs, w, windows, code)]
            if shortcut:
                terms += [_shortcut(plan, prologues, shortcut, shortcut_strides, terms[0], shape)]
            launch_matmul(plan, terms, result, (x_zero, w_zero))
        else:
            sums = None if weight_sums is None else _input(plan, weight_sums, "weight_sums")
            _launch_sliding(plan, inputs, w, windows, group, result, (x_zero, w_zero), sums)


def _input(plan: Plan, index: int, attribute: str) -> Tensor:
    if not 0 <= index < len(plan.inputs):
        raise ValueError(f"attribute {attribute!r} must name an input, not {index}")
    return plan.inputs[index]


def _launch_sliding(
    plan: Plan,
    pieces: Sequence[Tensor],
    w: Tensor,
    windows: Sequence[Window],
    group: int,
    result: Result,
    zero_points: ZeroPoints,
    weight_sums: Tensor | None,
) -> None:
    x, walks = pieces[0], [forward_walk(window) for window in windows]
    if len(pieces) > 1:
        if launch_over_pieces(plan, sliding_terms(pieces, w, windows), result):
            return
        last = [piece.view(*_channels_last(x.ndim)) for piece in pieces]
        x = joined(plan, last).view(0, x.ndim - 1, *range(1, x.ndim - 1))
    if suits_stem(plan, x, w, windows) and not plan.last_resort:
        launch_stem(plan, x, w, windows, result)
    elif group == 1 and _cuts_patches(x, w, windows):
        launch_matmul(plan, [_patches(plan, x, w, windows)], result, (None, None))
    elif suits_depthwise(x, w, windows, zero_points):
        launch_depthwise(plan, x, w, windows, result, zero_points)
    elif suits_narrow_groups(plan, x, w) and not plan.last_resort:
        launch_narrow_groups(plan, x, w, windows, result)
    else:
        (x_zero, w_zero), tma_terms, correction = zero_points, sliding_terms([x], w, windows), None
        is_signed = x.dtype == w.dtype == np.int8 and not w_zero
        if x_zero and weight_sums and group == 1 and is_signed:
            correction = correction_for(x_zero, weight_sums, w, windows)
        zero_points, corrections = (
            ((None, None), (correction,)) if correction else (zero_points, ())
        )
        filters = w.split(0, group)
        launch_implicit_gemm(plan, x, filters, walks, result, zero_points, tma_terms, corrections)


@register_op(CONV_TRANSPOSE.name)
def conv_transpose(
    plan: Plan,
    x: Tensor,
    w: Tensor,
    *operands: Tensor,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    prologues: Sequence[Program] = (),
    epilogue: Program = NO_STEPS,
) -> None:
    w = _image(plan, loaded(prologues, plan.inputs, 1))
    x = _image(plan, loaded(prologues, plan.inputs, 0), w.dtype)
    windows = slide_transposed(
        x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad, output_padding, output_shape
    )
    _check_groups(x, w, group, channels=w.shape[0])
    shape = (x.shape[0], w.shape[1] * group, *(window.size for window in windows))
    require_dtype("the weight", w, (*FLOATS, *BYTES))
    with fused_epilogue(plan, shape, epilogue, result_dtype(x, w)) as result:
        filters_first = w.split(0, group).view(0, 2, 1, *range(3, w.ndim + 1))
        walks = [transposed_walk(window) for window in windows]
        launch_implicit_gemm(plan, x, filters_first, walks, result.view(*_channels_last(x.ndim)))


def _image(plan: Plan, source: Source, dtype: np.dtype | None = None) -> Tensor:
    """One that has to be copied is stored channels-last."""
    return in_memory(plan, source, _channels_last(source.ndim) if source.ndim > 1 else None, dtype)


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _prologue(plan: Plan, prologues: Sequence[Program]) -> tuple[Code, tuple[Tensor, ...]]:
    """The input's code and its operands, or none: a product reads those only through strides."""
    code, operands = prologue_of(prologues, plan.inputs)
    tensors = tuple(x for x in operands if isinstance(x, Tensor))
    return (code, tensors) if len(tensors) == len(operands) else (NO_CODE, ())


def _pointwise(
    sources: Sequence[Tensor], w: Tensor, windows: Sequence[Window], prologue: Code = NO_CODE
) -> Term:
    """Windows of one tap make a product of the pixels that they read, channels last."""

    def pixels_read(x: Tensor) -> Tensor:
        steps = (step * window.stride for step, window in zip(x.strides[2:], windows, strict=True))
        shape = (x.shape[0], *(window.positions for window in windows), x.shape[1])
        return replace(x, shape=shape, strides=(x.strides[0], *steps, x.strides[1]))

    matrix = replace(w, shape=w.shape[1::-1], strides=w.strides[1::-1])
    skips_pixels = any(window.stride > 1 for window in windows)
    return Term(tuple(map(pixels_read, sources)), matrix, prologue, skips_pixels)


def _cuts_patches(x: Tensor, w: Tensor, windows: Sequence[Window]) -> bool:
    """Whether the windows tile an input whose channels are too few or far apart to load wide."""
    tiles = all(each.reach == each.taps == each.stride and not each.overhangs for each in windows)
    is_dense = w.span == w.size == w.shape[0] * w.strides[0] > 0
    return tiles and is_dense and w.dtype in FLOATS and not x.loads_wide_along(1)


def _patches(plan: Plan, x: Tensor, w: Tensor, windows: Sequence[Window]) -> Term:
    """Copy each patch into a row, in the order in which the weight holds a filter."""
    grid = [(each.positions, each.stride * x.strides[2 + i]) for i, each in enumerate(windows)]
    inside = [(w.shape[axis], x.strides[axis]) for axis in w.memory_order if axis]
    shape, strides = zip((x.shape[0], x.strides[0]), *grid, *inside, strict=True)
    source = replace(x, shape=shape, strides=strides)
    copy, depth = computed(plan, NO_CODE, [source], range(len(shape)), w.dtype), w.strides[0]
    rows = Tensor.contiguous(copy.buffer, w.dtype, (*shape[: x.ndim - 1], depth), copy.byte_offset)
    return Term((rows,), replace(w, shape=(depth, w.shape[0]), strides=(1, depth)))


def _shortcut(
    plan: Plan,
    prologues: Sequence[Program],
    indices: Sequence[int],
    strides: Sequence[int] | None,
    main: Term,
    shape: Shape,
) -> Term:
    if len(indices) != 2 or not all(0 <= index < len(plan.inputs) for index in indices):
        raise ValueError(f"attribute 'shortcut' must name two inputs, not {list(indices)}")
    x, w = (_image(plan, loaded(prologues, plan.inputs, index)) for index in indices)
    require_dtype("the shortcut's input", x, [main.a[0].dtype])
    require_dtype("the shortcut's weight", w, [main.b.dtype])
    windows = slide(x.shape[2:], w.shape[2:], strides, None, None)
    given = (x.shape[0], w.shape[0], *(window.positions for window in windows))
    if given != shape or w.shape[1:] != (x.shape[1], *[1] * len(windows)):
        raise ValueError(
            f"a 'shortcut' of shapes {list(x.shape)} and {list(w.shape)} is not a 1x1 "
            f"convolution that gives {list(shape)}"
        )
    return _pointwise([x], w, windows)


def _check_groups(x: Source, w: Tensor, group: int, channels: int) -> None:
    if group < 1 or w.shape[0] % group or x.shape[1] != channels:
        raise ValueError(
            f"attribute 'group' is {group}, which does not fit an input of shape "
            f"{list(x.shape)} and a weight of shape {list(w.shape)}"
        )
