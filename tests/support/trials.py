"""Trials of each op, with expected results from PyTorch in float64."""

import math

import torch
import torch.nn.functional as F

from .kernels import Trial, channels_last, random, step

BIAS_RESIDUAL_RELU = [
    step("Add", "anchor", "input2"),
    step("Add", "input3", "step0"),
    step("Relu", "step1"),
]


def _laid_out(nhwc, *tensors):
    return [channels_last(tensor) if nhwc else tensor for tensor in tensors]


def _padded(x, pads, value=0.0):
    """`pads` is in ONNX's order: every start, then every end. Negative ones crop."""
    rank = x.ndim - 2
    return F.pad(x, [n for axis in reversed(range(rank)) for n in pads[axis::rank]], value=value)


def _with_epilogue(trial, bias_shape):
    dtype = trial.inputs[1].dtype
    bias = random(*bias_shape, dtype=dtype, seed=2)
    residual = random(*trial.expected.shape, dtype=dtype, seed=3)
    trial.inputs += [bias, *_laid_out(trial.channels_last, residual)]
    trial.attributes["epilogue"] = BIAS_RESIDUAL_RELU
    trial.expected = (trial.expected + bias.double() + residual.double()).relu()
    return trial


def convolve(x, w, *, pads=None, strides=1, dilations=1, group=1):
    function = getattr(F, f"conv{x.ndim - 2}d")
    return function(_padded(x, pads or []), w, None, strides, 0, dilations, group)


def _convolve_transposed(x, w, *, pads=None, strides=1, dilations=1, group=1, output_padding=None):
    rank = x.ndim - 2
    function = getattr(F, f"conv_transpose{rank}d")
    full = function(x, w, None, strides, 0, 0, group, dilations)
    full = _padded(full, [0] * rank + (output_padding or [0] * rank))
    return _padded(full, [-pad for pad in pads or []])


def conv(
    x, w, *, dtype=torch.float32, nhwc=True, epilogue=False, transposed=False, means=None, **given
):
    """`means` spells out the attributes that `auto_pad` or `output_shape` stand for."""
    scale = math.prod(w[1:]) ** -0.5
    x, w = random(*x, dtype=dtype), random(*w, dtype=dtype, scale=scale, seed=1)
    explicit = {n: v for n, v in given.items() if n not in ("auto_pad", "output_shape")}
    reference = _convolve_transposed if transposed else convolve
    expected = reference(x.double(), w.double(), **explicit | (means or {}))
    op = "FusedConvTranspose" if transposed else "FusedConv"
    trial = Trial(op, _laid_out(nhwc, x, w), given, expected, channels_last=nhwc, constants=(1,))
    return _with_epilogue(trial, [expected.shape[1]] + [1] * (x.ndim - 2)) if epilogue else trial


def conv_transpose(x, w, **options):
    return conv(x, w, transposed=True, **options)


def conv_grad_weight(x, w, *, dtype=torch.float32, nhwc=True, **given):
    x, w = random(*x, dtype=dtype), torch.zeros(w, dtype=torch.float64, requires_grad=True)
    y = convolve(x.double(), w, **given)
    dy = random(*y.shape, dtype=dtype, seed=1)
    [expected] = torch.autograd.grad(y, w, dy.double())
    attributes = given | {"kernel_shape": list(w.shape[2:])}
    return Trial("ConvGradWeight", _laid_out(nhwc, dy, x), attributes, expected, channels_last=nhwc)


def matmul(a, b, *, dtype=torch.float32, transposed="", epilogue=False):
    """`transposed` names the factors that are stored with their last two axes swapped."""
    a, b = random(*a, dtype=dtype), random(*b, dtype=dtype, scale=max(a[-1], 1) ** -0.5, seed=1)
    inputs = [t.mT.contiguous().mT if name in transposed else t for name, t in (("a", a), ("b", b))]
    trial = Trial("FusedMatMul", inputs, {}, a.double() @ b.double(), constants=(1,))
    return _with_epilogue(trial, trial.expected.shape[-1:]) if epilogue else trial


def integer_product(a, b, dtypes, zeros=(None, None), **given):
    """A convolution if there are attributes. `zeros` holds the shapes of the zero points."""
    factors = [random(*a, dtype=dtypes[0]), random(*b, dtype=dtypes[1], seed=1)]
    inputs, indices, centred = _laid_out(given, *factors), [], []
    for factor, shape in zip(factors, zeros, strict=True):
        point = 0 if shape is None else random(*shape, dtype=factor.dtype, seed=len(inputs))
        indices.append(None if shape is None else len(inputs))
        inputs += [] if shape is None else [point]
        per_filter = given and shape
        centred.append(factor.double() - (point[:, None] if per_filter else point))
    expected = convolve(*centred, **given) if given else centred[0] @ centred[1]
    op, attributes = "FusedConv" if given else "FusedMatMul", given | {"zero_points": indices}
    return Trial(op, inputs, attributes, expected, torch.int32, bool(given), constants=(1,))


def _pooled(x, kind, kernel_shape, strides=None, pads=None, dilations=None, **options):
    """One window at a time, since PyTorch has neither uneven pads nor dilated averages."""
    rank = x.ndim - 2
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        low, high = -pads[axis], size + pads[rank + axis]
        reach = (kernel_shape[axis] - 1) * dilations[axis] + 1
        end = min(size, high - reach + strides[axis]) if options.get("ceil_mode") else 0
        starts = range(low, max(end, high - reach + 1), strides[axis])
        windows = [range(start, min(start + reach, high), dilations[axis]) for start in starts]
        axes.append([([at for at in w if 0 <= at < size], len(w)) for w in windows])
    values, counts = x, torch.ones(())
    for axis, windows in enumerate(axes, 2):
        reduce = torch.amax if kind == "max" else torch.sum
        parts = [reduce(values.index_select(axis, torch.tensor(at)), axis) for at, _ in windows]
        values = torch.stack(parts, axis)
        counted = [n if options.get("count_include_pad") else len(at) for at, n in windows]
        counts = counts[..., None] * torch.tensor(counted)
    return values if kind == "max" else values / options.get("divisor_override", counts)


def pool(x, kind, *, dtype=torch.float32, nhwc=True, means=None, **given):
    """`x` is a shape or a tensor. Drawn values are mostly negative, so zero padding would win."""
    x = x if isinstance(x, torch.Tensor) else random(*x, dtype=dtype) - 1
    expected = _pooled(x.double(), kind, **given | (means or {}))
    attributes = given | {"kind": kind}
    return Trial("FusedPool", _laid_out(nhwc, x), attributes, expected, channels_last=nhwc)


def average_pool_grad(x, *, dtype=torch.float32, nhwc=True, **given):
    x = torch.zeros(x, dtype=torch.float64, requires_grad=True)
    y = _pooled(x, "average", **given)
    dy = random(*y.shape, dtype=dtype)
    [expected] = torch.autograd.grad(y, x, dy.double())
    inputs = _laid_out(nhwc, dy, x.detach().to(dtype))
    return Trial("AveragePoolGrad", inputs, given, expected, channels_last=nhwc)


def reduction(x, kind, axes, *, dtype=torch.float32):
    x = x if isinstance(x, torch.Tensor) else random(*x, dtype=dtype) - 1
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[kind]
    return Trial("FusedReduce", [x], {"kind": kind, "axes": axes}, reduce(x.double(), axes, True))


def smooth_l1(x, target, *, dtype=torch.float32, gradient=False, **given):
    x, target = random(*x, dtype=dtype), random(*target, dtype=dtype, seed=1)
    if x.numel() > 1 and x.shape == target.shape:
        x.view(-1)[0] = target.view(-1)[0]  # L1 has a corner here.
    variable = x.double().requires_grad_()
    loss = F.smooth_l1_loss(*torch.broadcast_tensors(variable, target.double()), **given)
    if not gradient:
        return Trial("SmoothL1Loss", [x, target], given, loss.detach())
    dy = random(*loss.shape, dtype=dtype, seed=2)
    [expected] = torch.autograd.grad(loss, variable, dy.double())
    return Trial("SmoothL1LossGrad", [dy, x, target], given, expected)


def leaky_relu(x, *, dtype=torch.float32, alpha=0.1):
    x, epilogue = random(*x, dtype=dtype), [step("LeakyRelu", "input0", alpha=alpha)]
    return Trial("FusedElementwise", [x], {"epilogue": epilogue}, F.leaky_relu(x.double(), alpha))


def layout_change(x, *, dtype=torch.float32, to_nhwc=True):
    x = random(*x, dtype=dtype)
    return Trial("LayoutChange", _laid_out(not to_nhwc, x), {}, x, channels_last=to_nhwc)


def layer_norm(shape):
    x = random(*shape)
    return Trial("FusedLayerNorm", [x], {}, F.layer_norm(x.double(), shape[-1:]))


GATES = {
    "halves": [step("Split", "step0", axis=-1, part=part, parts=2) for part in (0, 1)],
    "swapped halves": [step("Split", "step0", axis=-1, part=part, parts=2) for part in (1, 0)],
    "pairs": [
        step("Slice", "step0", starts=[start], ends=[2**31], axes=[-1], steps=[2])
        for start in (0, 1)
    ],
}


def gated_matmul(a, b, gate="halves", dtype=torch.float16):
    """With a bias before the gate, and a residual after it."""
    trial = matmul(a, b, dtype=dtype, transposed="b")
    bias = random(b[-1], dtype=dtype, seed=2)
    h = trial.expected + bias.double()
    g, u = (h[..., ::2], h[..., 1::2]) if gate == "pairs" else h.chunk(2, -1)
    g, u = (u, g) if gate == "swapped halves" else (g, u)
    residual = random(*g.shape, dtype=dtype, seed=3)
    trial.inputs += [bias, residual]
    trial.attributes["epilogue"] = [
        step("Add", "anchor", "input2"),
        *GATES[gate],
        step("Sigmoid", "step1"),
        step("Mul", "step3", "step2"),
        step("Add", "step4", "input3"),
    ]
    trial.expected, trial.constants = g.sigmoid() * u + residual.double(), (1, 2)
    return trial


def normed(make, a, width, kind="rms", **options):
    """A projection of rows that first pass through a norm, with a scale and a bias."""
    trial = make(a, width, **options)
    x = trial.inputs[0] * 3 + 1
    scale, bias = (random(x.shape[-1], dtype=x.dtype, scale=0.5, seed=seed) for seed in (4, 5))
    deviations = x.double() - x.double().mean(-1, True) * (kind == "standard")
    rows = deviations * (deviations.square().mean(-1, True) + 0.25).rsqrt() * scale + bias
    first = len(trial.inputs)
    affine = [step("Mul", "anchor", f"input{first}"), step("Add", "step0", f"input{first + 1}")]
    trial.attributes |= {"norm": kind, "epsilon": 0.25, "affine": affine}
    trial.inputs = [x, *trial.inputs[1:], scale, bias]
    trial.expected, trial.constants = (
        rows @ _weights_in(trial),
        (*trial.constants, first, first + 1),
    )
    return trial


def projection(a, width, dtype=torch.float16):
    """A product with weights as the rewriter stores them."""
    return matmul(a, (a[-1], width), dtype=dtype, transposed="b")


def quantized_projection(a, width, dtype=torch.float16, bits=4, block=32, zeros=None):
    """`zeros` is the type of the zero points."""
    x, blocks = random(*a, dtype=dtype), -(-a[-1] // block)
    packed = random(width, -(-blocks * block * bits // 8), dtype=torch.uint8)
    scales = random(width, blocks, dtype=dtype, scale=a[-1] ** -0.5 * 2.0 ** (2 - bits), seed=1)
    points = zeros and (random(width, blocks, seed=2).sigmoid() * 2**bits).to(zeros)
    stored = [packed, scales, *([points] if zeros else [])]
    names = [f"input{1 + index}" for index in range(len(stored))]
    steps = [
        step("DequantizeBlocks", *names, bits=bits, block_size=block, size=a[-1]),
        step("Transpose", "step0", perm=[1, 0]),
    ]
    trial = Trial("FusedMatMul", [x, *stored], {"prologues": [[], steps]})
    trial.expected, trial.constants = x.double() @ _weights_in(trial), (1, 2, 3)[: len(stored)]
    return trial


def _weights_in(trial):
    if "prologues" not in trial.attributes:
        return trial.inputs[1].double()
    given = trial.attributes["prologues"][1][0]
    packed, *numbers = trial.inputs[1 : 1 + len(given["args"])]
    bits, size = given["bits"], given["size"]
    scales, *zeros = (
        x.double().repeat_interleave(given["block_size"], 1)[:, :size] for x in numbers
    )
    integers = (packed[..., None] >> torch.arange(0, 8, bits) & 2**bits - 1).flatten(1)[:, :size]
    return ((integers - (zeros[0] if zeros else 2 ** (bits - 1))) * scales).T


def in_pieces(trial, widths):
    """The same product or convolution, whose first input is the Concat of several."""
    is_conv = trial.op == "FusedConv"
    axis = 1 if is_conv else -1
    parts = [x.contiguous() for x in trial.inputs[0].split(widths, axis)]
    first, *others = _laid_out(trial.channels_last, *parts)
    names = [f"input{len(trial.inputs) + index}" for index in range(len(others))]
    trial.inputs = [first, *trial.inputs[1:], *others]
    trial.attributes["prologues"] = [[step("Concat", "input0", *names, axis=axis)]]
    return trial
