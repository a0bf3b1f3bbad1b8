"""BatchNormalization, and the per-channel Mul and Add after it, as one scale and one shift.

    scale * Conv(x, w, b) + shift  =  Conv(x, scale * w, scale * b + shift)

The arithmetic is done in float64 and rounded once. Weights are replaced, never written to.
A constant that swamps the values, or takes them near the ends of their type's range, is not
folded: the model may rely on what is lost there, as in (x + 1.5 * 2**23) - 1.5 * 2**23.
Nor is a chain whose shifts cancel, which rounds to a grid however large the values are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ..graph.builder import Inserter
from ..graph.dims import dims_of
from ..graph.rounding import KEEP_FP32, overflows, rounded, underflows
from ..graph.values import (
    FLOATS,
    HALVES,
    add_constant,
    attribute_of,
    constant_of,
    discard_unread,
    input_of,
    is_op,
    sole_reader,
    supersede,
)
from ..report import Report
from ..standard.no_ops import bypass

_AFFINE = ("Add", "BatchNormalization", "Mul")


@dataclass
class Affine:
    """What a chain of nodes does to each channel."""

    scale: np.ndarray
    shift: np.ndarray
    nodes: list[ir.Node] = field(default_factory=list)


def _is_ordinary(spread: float, shift: np.ndarray, dtype: np.dtype) -> bool:
    """Whether values of this spread keep two thirds of their bits, and half of their range."""
    limits = ml_dtypes.finfo(dtype)
    in_range = float(limits.smallest_normal) <= spread * spread <= float(limits.max)
    return in_range and np.abs(shift).max(initial=0) <= spread * 2 ** (limits.nmant // 3)


def _cancels(peak: np.ndarray, shift: np.ndarray, dtype: np.dtype) -> bool:
    """Whether shifts that reached `peak` have been undone by design, and not by chance.

    Among a trained layer's many channels, a few small shifts always come near to cancelling.
    """
    mostly, wholly = np.abs(shift) < peak / 8, np.abs(shift) < peak / 2**20
    is_large = peak > 2 ** (ml_dtypes.finfo(dtype).nmant // 3)
    return bool((wholly | (mostly & is_large)).any() or 2 * mostly.sum() > np.count_nonzero(peak))


def fold_channel_affines(model: ir.Model, report: Report) -> None:
    """Fold into the constant weights of a Conv, ConvTranspose or Gemm what follows it.

    Any other BatchNormalization becomes Mul + Add. Left alone: training mode, parameters that a
    run can change, and a result that the type of the weights cannot hold.
    """
    with np.errstate(all="ignore"):
        for node in model.graph:
            if is_op(node, "Conv", "ConvTranspose", "Gemm"):
                _fold_into_layer(node, report)
            elif is_op(node, "BatchNormalization"):
                _lower_batch_norm(node, report)


def _fold_into_layer(layer: ir.Node, report: Report) -> None:
    old_weight, old_bias = input_of(layer, 1), input_of(layer, 2)
    weight, bias = constant_of(old_weight), constant_of(old_bias)
    if old_weight is None or weight is None or weight.ndim < 2 or not weight.size:
        return
    if old_weight.dtype not in (*FLOATS, ir.DataType.DOUBLE) or (old_bias and bias is None):
        return
    if (channel_of := _output_channels(layer, weight)) is None:
        return
    reader = sole_reader(layer.outputs[0])
    if layer.op_type == "Gemm" and not is_op(reader, "BatchNormalization"):
        return
    channels, beta = int(channel_of.max()) + 1, attribute_of(layer, "beta", 1.0)
    if not is_op(reader, *_AFFINE) or (bias is not None and not _is_per_channel(bias, channels)):
        return
    new_weight = weight.astype(np.float64)
    gain = float(np.linalg.norm(new_weight)) / math.sqrt(channels)
    shift = beta * bias.astype(np.float64) if bias is not None and beta else np.zeros(channels)
    affine = _chain(reader, layer.outputs[0], Affine(np.ones(channels), shift), gain, weight.ndim)
    if not affine.nodes:
        return

    new_weight *= affine.scale[channel_of]
    new_bias, dtype = affine.shift * np.ones(channels), weight.dtype
    if overflows(new_weight, dtype) or overflows(new_bias, dtype) or underflows(new_weight, dtype):
        return

    assert layer.graph is not None
    layer.resize_inputs(3)
    layer.attributes.pop("beta", None)
    if (affine.scale != 1).any():
        name = f"{old_weight.name}_folded"
        layer.replace_input_with(1, add_constant(layer.graph, name, rounded(new_weight, dtype)))
    name = f"{old_weight.name}_bias"
    layer.replace_input_with(2, add_constant(layer.graph, name, rounded(new_bias, dtype)))
    report.simplified.update(f"{node.op_type} folded" for node in affine.nodes)
    bypass(affine.nodes[-1], layer.outputs[0])
    discard_unread(old_weight, old_bias)


def _is_per_channel(bias: np.ndarray, channels: int) -> bool:
    return bias.shape[-1:] in ((), (1,), (channels,))


def _output_channels(layer: ir.Node, weight: np.ndarray) -> np.ndarray | None:
    """The output channel that each weight feeds, in a shape that broadcasts against the weight."""
    rows, columns = np.ogrid[: weight.shape[0], : weight.shape[1]]
    if layer.op_type == "ConvTranspose":
        groups = attribute_of(layer, "group", 1)
        if groups < 1 or rows.size % groups:
            return None
        channels = rows // (rows.size // groups) * columns.size + columns
    else:
        channels = rows if layer.op_type == "Conv" or attribute_of(layer, "transB") else columns
    return channels.reshape(channels.shape + (1,) * (weight.ndim - 2))


def _lower_batch_norm(node: ir.Node, report: Report) -> None:
    source, gamma, graph = node.inputs[0], constant_of(input_of(node, 1)), node.graph
    dims = dims_of(source)
    if source is None or source.dtype not in FLOATS or gamma is None or len(dims or ()) < 2:
        return
    assert graph is not None and dims is not None
    start, fp32 = Affine(np.ones(gamma.size), np.zeros(gamma.size)), np.dtype(np.float32)
    affine = _chain(node, source, start, 1.0, len(dims))
    if not affine.nodes or overflows(affine.scale, fp32) or overflows(affine.shift, fp32):
        return

    # The two terms can cancel, so they are computed in fp32 whatever the type of the tensor.
    last, name, is_narrow = affine.nodes[-1], node.outputs[0].name, source.dtype in HALVES
    op = Inserter(last, origin=node.outputs[0])
    result = op.Cast(source, to=ir.DataType.FLOAT) if is_narrow else source
    for op_type, role, terms in (("Mul", "scale", affine.scale), ("Add", "shift", affine.shift)):
        array = terms.astype(fp32).reshape(-1, *[1] * (len(dims) - 2))
        result = op(op_type, result, add_constant(graph, f"{name}_{role}", array))
        result.meta[KEEP_FP32] = True
    if is_narrow:
        result = op.Cast(result, to=source.dtype)
    report.simplified["BatchNormalization turned into Mul and Add"] += 1
    report.simplified.update(f"{node.op_type} folded" for node in affine.nodes[1:])
    supersede(last, result)


def affine_after(
    value: ir.Value, bias: np.ndarray, gain: float, channels: int, axis: int
) -> Affine:
    """A layer's bias, joined with what the affine nodes after it do to each channel."""
    start, rank = Affine(np.ones(channels), bias), len(dims_of(value) or ())
    with np.errstate(all="ignore"):
        affine = _chain(sole_reader(value), value, replace(start, nodes=[]), gain, rank, axis)
    return affine if affine.nodes else start


def _chain(
    node: ir.Node | None, value: ir.Value, affine: Affine, gain: float, rank: int, axis: int = 1
) -> Affine:
    """Extend `affine` by `node`, which reads `value`, and by its followers while they are affine.

    `gain` is how widely `value` would spread for inputs of order 1.
    """
    dtype = (value.dtype or ir.DataType.FLOAT).numpy()

    def is_ordinary(scale: np.ndarray, shift: np.ndarray) -> bool:
        return _is_ordinary(gain * float(np.abs(scale).max(initial=0)), shift, dtype)

    peak = np.abs(affine.shift)
    while node and (step := _step(node, value, affine.scale.size, rank, axis)) is not None:
        scale, shift = affine.scale * step[0], affine.shift * step[0] + step[1]
        if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
            break
        peak = np.maximum(peak * np.abs(step[0]), np.abs(shift))
        if _cancels(peak, shift, dtype):
            return Affine(scale, shift)  # With no nodes, so nothing is folded.
        # A BatchNormalization is one op, and promises no rounding within itself.
        before = is_ordinary(affine.scale, affine.shift) or not (affine.nodes or affine.shift.any())
        if not (before and (is_ordinary(scale, shift) or is_op(node, "BatchNormalization"))):
            break
        affine.scale, affine.shift = scale, shift
        affine.nodes.append(node)
        value = node.outputs[0]
        node = sole_reader(value)
    return affine


def _step(
    node: ir.Node, value: ir.Value, channels: int, rank: int, axis: int
) -> tuple[np.ndarray | float, np.ndarray | float] | None:
    """The scale and shift that one node applies to `value`."""
    others = [constant_of(other) for other in node.inputs if other is not value]
    arrays = [array for array in others if array is not None]
    if len(arrays) != len(node.inputs) - 1:
        return None
    if is_op(node, "Mul", "Add") and len(arrays) == 1 and arrays[0].ndim <= rank:
        shape = (1,) * (rank - arrays[0].ndim) + arrays[0].shape
        if arrays[0].size == shape[axis] and shape[axis] in (1, channels):
            terms = arrays[0].astype(np.float64).ravel()
            return (terms, 0.0) if node.op_type == "Mul" else (1.0, terms)
    is_batch_norm = _is_inference_batch_norm(node) and node.inputs[0] is value and axis == 1
    if is_batch_norm and [array.shape for array in arrays] == [(channels,)] * 4:
        gamma, beta, mean, variance = (array.astype(np.float64) for array in arrays)
        scale = gamma / np.sqrt(variance + attribute_of(node, "epsilon", 1e-5))
        return scale, beta - mean * scale
    return None


def _is_inference_batch_norm(node: ir.Node) -> bool:
    # Before opset 14, asking for the statistics is what selects training mode.
    return (
        is_op(node, "BatchNormalization")
        and not attribute_of(node, "training_mode")
        and not any(output.name for output in node.outputs[1:])
    )
