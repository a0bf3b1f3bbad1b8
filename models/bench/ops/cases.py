"""The cases of the per-op benchmark. Those bound by memory are several times the L2 cache."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx
import torch
from onnx import helper
from onnx.numpy_helper import from_array
from torch.nn.grad import conv2d_weight

from ....ops.planning.tensor import Shape
from ....ops.spec.node_format import CONFIG_ATTRIBUTE, DOMAIN, Config, stored_through
from ...synthetic import synthetic_model

NHWC_AS_NCHW = (0, 3, 1, 2)
_TORCH_MEAN, _TORCH_SUM = 1, 2


@dataclass(frozen=True)
class OpCase:
    label: str
    nodes: str
    """ONNX text that computes `y`."""
    inputs: Mapping[str, Shape]
    weights: Mapping[str, Shape] = field(default_factory=dict)
    dtype: str = "float16"
    channels_last: bool = False
    """The inputs and the output are stored NHWC. Shapes and `nodes` still speak of NCHW."""
    opset: int = 18
    in_torch: Callable[..., torch.Tensor] | None = None
    """The baseline of an op that ONNX lacks. It must pickle."""
    ort_has_gpu_kernel: bool = True
    unread: tuple[str, ...] = ()
    """Inputs that only give a shape, and so are no traffic."""
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def name(self) -> str:
        layout = " NHWC" if self.channels_last else ""
        return f"{self.label}{layout} {self.dtype.replace('float', 'fp')}"

    @property
    def output_dtype(self) -> str:
        return "int32" if "Integer" in self.nodes else self.dtype

    def stored_shapes(self) -> dict[str, Shape]:
        if not self.channels_last:
            return dict(self.inputs)
        return {name: stored_through(NHWC_AS_NCHW, shape) for name, shape in self.inputs.items()}

    def model(self) -> onnx.ModelProto:
        shapes = self.stored_shapes()
        nodes, names = self.nodes, {name: name for name in shapes}
        if self.channels_last and DOMAIN not in nodes:  # Both sides cancel these Transposes.
            names = {name: f"{name}_nhwc" for name in shapes}
            before = (f"{x} = Transpose<perm=[0,3,1,2]>({names[x]})" for x in reversed(shapes))
            after = "y = Transpose<perm=[0,2,3,1]>(y_nchw)"
            nodes = " ".join([*before, nodes.replace("y = ", "y_nchw = "), after])
        model = synthetic_model(f"() => () {{ {nodes} }}", self.weights, self.dtype, self.opset)
        model.graph.initializer.extend(map(from_array, self.constants.values(), self.constants))
        model.graph.input.extend(_value_info(names[x], self.dtype, shapes[x]) for x in shapes)
        model.graph.output.append(_value_info("y", self.output_dtype, None))
        if self.channels_last and DOMAIN in nodes:
            (node,) = model.graph.node
            views = dict.fromkeys(range(len(node.input)), NHWC_AS_NCHW)
            config = Config({}, views, {0: NHWC_AS_NCHW}).to_json()
            node.attribute.append(helper.make_attribute(CONFIG_ATTRIBUTE, config))
        return model


def _value_info(name: str, dtype: str, shape: Shape | None) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)


Size = Callable[[int], int]


def all_cases(size: Size = int) -> list[OpCase]:
    """`size` maps each batch, channel count and image side, so that a rehearsal can be small."""
    families = (_activations, _losses, _pools, _products, _convolutions, _integer_ops)
    return [case for family in (*families, _quantized_layers) for case in family(size)]


def cases_matching(pattern: str) -> list[OpCase]:
    try:
        cases = [case for case in all_cases() if re.search(pattern, case.name, re.IGNORECASE)]
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    if not cases:
        names = "; ".join(case.name for case in all_cases())
        raise ValueError(f"no case matches {pattern!r}. The cases: {names}")
    return cases


def _both_layouts(case: OpCase) -> tuple[OpCase, OpCase]:
    return case, replace(case, channels_last=True)


def _aten(name: str, settings: tuple[object, ...], *tensors: torch.Tensor) -> torch.Tensor:
    return getattr(torch.ops.aten, name)(*tensors, *settings)


def _conv_weight_gradient(dy: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return conv2d_weight(x, (dy.shape[1], x.shape[1], 3, 3), dy, padding=1)


def _activations(size: Size) -> Iterator[OpCase]:
    x = {"x": (size(16384), size(8192))}
    leaky_relu = OpCase("LeakyRelu", "y = LeakyRelu<alpha=0.1>(x)", x)
    yield from (leaky_relu, replace(leaky_relu, dtype="float32"))
    yield OpCase("Gelu", "y = Gelu(x)", x, opset=20)
    yield OpCase("SiLU", "s = Sigmoid(x) y = Mul(x, s)", x)
    yield OpCase("Tanh", "y = Tanh(x)", x)


def _losses(size: Size) -> Iterator[OpCase]:
    pair = dict.fromkeys(("x", "target"), (size(16384), size(8192)))
    loss = torch.nn.functional.smooth_l1_loss
    yield OpCase(
        "SmoothL1Loss none",
        f'y = {DOMAIN}.SmoothL1Loss<reduction="none">(x, target)',
        pair,
        in_torch=partial(loss, reduction="none"),
    )
    yield OpCase("SmoothL1Loss mean", f"y = {DOMAIN}.SmoothL1Loss(x, target)", pair, in_torch=loss)
    # The gradient of so large a mean underflows in fp16.
    for reduction, code, dtype in (
        ("sum", _TORCH_SUM, "float16"),
        ("mean", _TORCH_MEAN, "float32"),
    ):
        yield OpCase(
            f"SmoothL1LossGrad {reduction}",
            f'y = {DOMAIN}.SmoothL1LossGrad<reduction="{reduction}">(dy, x, target)',
            {"dy": (), **pair},
            dtype=dtype,
            in_torch=partial(_aten, "smooth_l1_loss_backward", (code, 1.0)),
        )


def _pools(size: Size) -> Iterator[OpCase]:
    batch, channels, side = size(128), size(64), size(112)
    x = {"x": (batch, channels, side, side)}
    halving, padded = "kernel_shape=[2,2], strides=[2,2]", "kernel_shape=[3,3], pads=[1,1,1,1]"
    for case in (
        OpCase("AveragePool 2x2", f"y = AveragePool<{halving}>(x)", x),
        OpCase("AveragePool 3x3 padded", f"y = AveragePool<{padded}>(x)", x),
        OpCase("MaxPool 3x3 stride 2", f"y = MaxPool<{padded}, strides=[2,2]>(x)", x),
        OpCase("GlobalAveragePool 112x112", "y = GlobalAveragePool(x)", x),
        OpCase(
            "GlobalAveragePool 7x7",
            "y = GlobalAveragePool(x)",
            {"x": (size(1024), size(2048), 7, 7)},
        ),
        OpCase(
            "AveragePoolGrad 2x2",
            f"y = {DOMAIN}.AveragePoolGrad<{halving}>(dy, x)",
            {"dy": (batch, channels, side // 2, side // 2), **x},
            in_torch=partial(
                _aten, "avg_pool2d_backward", ([2, 2], [2, 2], [0, 0], False, False, None)
            ),
            unread=("x",),
        ),
    ):
        yield from _both_layouts(case)


def _products(size: Size) -> Iterator[OpCase]:
    """BERT-base's, for 32 sequences of 512 tokens."""
    tokens, narrow, wide = size(16384), size(768), size(3072)
    gemm = "z = Gemm<transB=1>(x, w, b)"
    weights = {"w": (wide, narrow), "b": (wide,)}
    gelu = OpCase("Gemm+GELU", f"{gemm} y = Gelu(z)", {"x": (tokens, narrow)}, weights, opset=20)
    yield from (gelu, replace(gelu, dtype="float32"))
    yield OpCase(
        "Gemm+residual",
        f"{gemm} y = Add(z, r)",
        {"x": (tokens, wide), "r": (tokens, narrow)},
        {"w": (narrow, wide), "b": (narrow,)},
    )
    heads, length, width = size(384), size(512), size(64)
    yield OpCase(
        "batched MatMul",
        "y = MatMul(p, v)",
        {"p": (heads, length, length), "v": (heads, length, width)},
    )


def _convolutions(size: Size) -> Iterator[OpCase]:
    batch, channels, wide, side = size(128), size(128), size(512), size(28)
    narrow_image, wide_image = (batch, channels, side, side), (batch, wide, side, side)
    yield from _both_layouts(
        OpCase(
            "Conv 3x3+ReLU",
            "z = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(z)",
            {"x": narrow_image},
            {"w": (channels, channels, 3, 3), "b": (channels,)},
        )
    )
    yield OpCase(
        "Conv 1x1+residual+ReLU",
        "z = Conv(x, w, b) s = Add(z, r) y = Relu(s)",
        {"x": narrow_image, "r": wide_image},
        {"w": (wide, channels, 1, 1), "b": (wide,)},
        channels_last=True,
    )
    yield OpCase(
        "Conv depthwise 3x3+SiLU",
        f"z = Conv<pads=[1,1,1,1], group={wide}>(x, w, b) s = Sigmoid(z) y = Mul(z, s)",
        {"x": wide_image},
        {"w": (wide, 1, 3, 3), "b": (wide,)},
        channels_last=True,
    )
    yield OpCase(
        "Conv 1-D 7+LeakyRelu",
        "z = Conv<pads=[3,3]>(x, w, b) y = LeakyRelu(z)",
        {"x": (size(32), channels, size(4096))},
        {"w": (channels, channels, 7), "b": (channels,)},
    )
    yield OpCase(
        "ConvTranspose 4x4 stride 2",
        "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w, b)",
        {"x": (size(32), size(256), size(32), size(32))},
        {"w": (size(256), channels, 4, 4), "b": (channels,)},
        channels_last=True,
    )
    yield OpCase(
        "ConvGradWeight 3x3",
        f"y = {DOMAIN}.ConvGradWeight<kernel_shape=[3,3], pads=[1,1,1,1]>(dy, x)",
        {"dy": narrow_image, "x": narrow_image},
        channels_last=True,
        in_torch=_conv_weight_gradient,
    )


def _integer_ops(size: Size) -> Iterator[OpCase]:
    """The shapes of "Gemm+residual" and "Conv 3x3+ReLU", whose fp16 times are a guide."""
    yield OpCase(
        "MatMulInteger",
        "y = MatMulInteger(x, w, x_zero)",
        {"x": (size(16384), size(3072))},
        {"w": (size(3072), size(768)), "x_zero": ()},
        dtype="int8",
    )
    channels = size(128)
    yield OpCase(
        "ConvInteger 3x3",
        "y = ConvInteger<pads=[1,1,1,1]>(x, w, x_zero)",
        {"x": (size(128), channels, size(28), size(28))},
        {"w": (channels, channels, 3, 3), "x_zero": ()},
        dtype="uint8",
        channels_last=True,
        ort_has_gpu_kernel=False,
    )


def _quantized_layers(size: Size) -> Iterator[OpCase]:
    """The shapes of the fp16 cases of the same names, as `quantize_static` spells them."""
    tokens, narrow, wide = size(16384), size(768), size(3072)
    gemm, conv = "Gemm<transB=1>", "Conv<pads=[1,1,1,1], group={}>"
    yield _quantized("Gemm", gemm, (tokens, narrow), (wide, narrow))
    yield _quantized("Gemm+residual", gemm, (tokens, wide), (narrow, wide), (tokens, narrow))
    batch, channels, wide, side = size(128), size(128), size(512), size(28)
    image, wide_image = (batch, channels, side, side), (batch, wide, side, side)
    yield _quantized("Conv 3x3", conv.format(1), image, (channels, channels, 3, 3))
    yield _quantized("Conv 1x1+residual", "Conv", image, (wide, channels, 1, 1), wide_image)
    yield _quantized("Conv depthwise 3x3", conv.format(wide), wide_image, (wide, 1, 3, 3))


def _quantized(label: str, op: str, x: Shape, w: Shape, residual: Shape | None = None) -> OpCase:
    """int8 in and out. Few results saturate, except at the zero point, which stands for a ReLU."""
    nodes = f"""
        xf = DequantizeLinear(x, step, lowest)  wf = DequantizeLinear<axis=0>(w, w_steps, w_zeros)
        bf = DequantizeLinear<axis=0>(b, b_steps)  z = {op}(xf, wf, bf)
    """
    if residual:
        nodes += """
            q = QuantizeLinear(z, z_step, middle)  zf = DequantizeLinear(q, z_step, middle)
            rf = DequantizeLinear(r, step, lowest)  s = Add(zf, rf)
        """
    nodes += f"y = QuantizeLinear({'s' if residual else 'z'}, y_step, lowest)"
    random, step = np.random.default_rng(0), np.float32(0.023)
    w_steps = np.float32(random.uniform(0.002, 0.006, w[0]) / math.sqrt(math.prod(w[1:])))
    constants = {
        "step": step,
        "z_step": np.float32(0.029),
        "y_step": np.float32(0.037),
        "lowest": np.int8(-128),
        "middle": np.int8(3),
        "w_steps": w_steps,
        "w_zeros": np.zeros(w[0], np.int8),
        "b": random.integers(-5000, 5000, w[0], np.int32),
        "b_steps": step * w_steps,
    }
    return OpCase(
        f"QDQ {label}",
        nodes,
        {"x": x, "r": residual} if residual else {"x": x},
        {"w": w},
        dtype="int8",
        channels_last=len(x) == 4,
        ort_has_gpu_kernel=False,
        constants={name: np.asarray(value) for name, value in constants.items() if name in nodes},
    )
