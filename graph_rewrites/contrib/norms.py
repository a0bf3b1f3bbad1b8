"""Layer, RMS and group norms, with the sums and lookups before them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph.dims import dims_of
from ..graph.values import WEIGHTED, producer_of
from ..report import require
from .activations import swish
from .speller import FP32, Results, Speller, fixed, shaped


def layer_norm(
    op: Speller,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = FP32,
    kind: str = "LayerNormalization",
) -> ir.Value:
    rank = len(dims_of(x) or ())
    require(-rank <= axis < rank, f"axis={axis} is invalid")
    require(stash_type == FP32, "it does not compute in float32")
    axes = list(range(axis % rank - rank, 0))
    for parameter in filter(None, (scale, bias)):
        # The kernel also takes a row's worth of numbers in any other shape.
        shaped(parameter, "scale or bias", len(axes))
    y = op.composite(kind, x, axes=axes, epsilon=epsilon)
    return op.like(_affine(op, y, scale, bias), scale)


def rms_norm(
    op: Speller,
    x: ir.Value,
    scale: ir.Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = FP32,
) -> ir.Value:
    kind = "RMSNormalization"
    return layer_norm(op, x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type, kind=kind)


def skip_layer_norm(
    op: Speller,
    x: ir.Value,
    skip: ir.Value,
    gamma: ir.Value,
    beta: ir.Value | None = None,
    bias: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Results:
    total = _sum(op, x, skip, bias)
    return {0: layer_norm(op, total, gamma, beta, epsilon=epsilon), 3: total}


def skip_rms_norm(
    op: Speller,
    x: ir.Value,
    skip: ir.Value,
    gamma: ir.Value,
    bias: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Results:
    total = _sum(op, x, skip, bias)
    return {0: rms_norm(op, total, gamma, epsilon=epsilon), 3: total}


def embed_layer_norm(
    op: Speller,
    ids: ir.Value,
    segment_ids: ir.Value | None,
    words: ir.Value,
    positions: ir.Value,
    segments: ir.Value | None,
    gamma: ir.Value,
    beta: ir.Value,
    mask: ir.Value | None = None,
    position_ids: ir.Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Results:
    shaped(ids, "input", 2)
    require(bool(segments) == bool(segment_ids), "it has only one of its two segment inputs")
    total = op.Gather(words, ids)
    if segments and segment_ids:
        total = op.Add(total, op.Gather(segments, segment_ids))
    if position_ids:
        total = op.Add(total, op.Gather(positions, position_ids))
    else:
        total = op.Add(total, op.Slice(positions, [0], op.size(ids, 1), [0]))
    results = {0: layer_norm(op, total, gamma, beta, epsilon=epsilon), 2: total}
    if mask and mask_index_type:
        results[1] = mask_lengths(op, mask)
    return results


def mask_lengths(op: Speller, mask: ir.Value) -> ir.Value:
    ones = op.Cast(op.Equal(mask, np.array(1, np.int32)), to=FP32)
    return op.Cast(op.ReduceSum(ones, axes=[1], keepdims=0), to=ir.DataType.INT32)


def group_norm(
    op: Speller,
    x: ir.Value,
    gamma: ir.Value,
    beta: ir.Value,
    skip: ir.Value | None = None,
    bias: ir.Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Results:
    """With `skip`, which may have one row for each image, it is SkipGroupNorm."""
    shaped(x, "input", 4)
    channels = fixed(shaped(gamma, "scale", 1)[0], "scale")
    require(groups > 0 and channels % groups == 0, "its channels do not fill its groups")
    require(activation in (0, 1), f"activation={activation} is unknown")
    require(channels_last or not skip, "it adds a skip to an input that is channels-first")
    if skip:
        is_rows = len(shaped(skip, "skip", 2, 4)) == 2
        x = _sum(op, x, op.Unsqueeze(skip, axes=[1, 2]) if is_rows else skip, bias)

    images = op.wide(op.Transpose(x, perm=[0, 3, 1, 2]) if channels_last else x)
    rows = op.Reshape(images, [0, groups, -1])
    y = op.composite("LayerNormalization", rows, axes=[2], epsilon=epsilon)
    y = op.Reshape(y, op.Shape(images))
    y = _affine(op, y, *(op.Reshape(each, [-1, 1, 1]) for each in (gamma, beta)))
    y = op.like(swish(op, y) if activation else y, x)
    return {0: op.Transpose(y, perm=[0, 2, 3, 1]) if channels_last else y, 1: x}


def _sum(op: Speller, x: ir.Value, skip: ir.Value, bias: ir.Value | None) -> ir.Value:
    """The bias goes back to the product that it was taken from."""
    if producer_of(skip, *WEIGHTED) and not producer_of(x, *WEIGHTED):
        x, skip = skip, x
    return op.Add(op.biased(x, bias), skip)


def _affine(op: Speller, x: ir.Value, scale: ir.Value, bias: ir.Value | None) -> ir.Value:
    return op.biased(op.Mul(x, op.wide(scale)), bias and op.wide(bias))
