"""The built-in ops as functions of torch tensors, with the arguments of `torch.nn.functional`.

Nothing is recorded for autograd. Tensors may have any strides, and `out` may be an input. `padding`
may also list every begin and then every end, as ONNX's `pads` does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor

from .ep.eager.calls import call
from .ops.spec.formulas import FORMULAS
from .ops.spec.program import ANCHOR, Argument, Program, Step, input_name, step_name

__all__ = [
    "activation",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "avg_pool_grad",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_grad_weight",
    "conv_integer",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "linear",
    "matmul",
    "matmul_integer",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "smooth_l1_loss",
    "smooth_l1_loss_grad",
]

_Sizes = int | Sequence[int]
_Activation = str | tuple[str, Mapping[str, Any]] | None
"""An ONNX op's name, alone or with its attributes: `("LeakyRelu", {"alpha": 0.2})`."""
_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def activation(
    name: str,
    x: Tensor,
    *operands: Tensor | float,
    inplace: bool = False,
    out: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    """An elementwise ONNX op, with any inputs and attributes: `activation("Clip", x, 0, 6)`."""
    if inplace and out is not None:
        raise ValueError("give inplace=True or out, not both")
    inputs: list[Tensor] = []
    args = [_operand(inputs, v) if isinstance(v, Tensor) else float(v) for v in (x, *operands)]
    epilogue = Program((_step(name, args, attributes),))
    return call("FusedElementwise", *inputs, epilogue=epilogue, out=x if inplace else out)


def leaky_relu(
    x: Tensor, negative_slope: float = 0.01, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    return activation("LeakyRelu", x, alpha=negative_slope, inplace=inplace, out=out)


def smooth_l1_loss(
    x: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    beta: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    return call("SmoothL1Loss", x, target, reduction=reduction, beta=beta, out=out)


def smooth_l1_loss_grad(
    dy: Tensor,
    x: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    beta: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient with respect to `x`."""
    return call("SmoothL1LossGrad", dy, x, target, reduction=reduction, beta=beta, out=out)


def _avg_pool(
    x: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: _Sizes = 1,
    out: Tensor | None = None,
) -> Tensor:
    window = _pool_window(x, kernel_size, stride, padding, dilation, ceil_mode)
    window |= {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return call("FusedPool", x, kind="average", **window, out=out)


def avg_pool_grad(
    dy: Tensor,
    x: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: _Sizes = 1,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of `avg_pool1d` or `avg_pool2d`. Only the shape of `x` matters."""
    window = _pool_window(x, kernel_size, stride, padding, dilation, ceil_mode)
    window |= {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return call("AveragePoolGrad", dy, x, **window, out=out)


def _max_pool(
    x: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    window = _pool_window(x, kernel_size, stride, padding, dilation, ceil_mode)
    return call("FusedPool", x, kind="max", **window, out=out)


def global_avg_pool(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The mean over every axis after the second. They keep size 1."""
    return call("FusedReduce", x, kind="mean", axes=_spatial_axes(x), out=out)


def global_max_pool(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return call("FusedReduce", x, kind="max", axes=_spatial_axes(x), out=out)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    activation: _Activation = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(a @ b + bias) + residual`."""
    return _fused("FusedMatMul", [a, b], bias, activation, residual, out)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: _Activation = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    return matmul(x, weight.t(), bias, activation=activation, residual=residual, out=out)


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
    *,
    activation: _Activation = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(convolution + bias) + residual`."""
    window = _window(x, stride, padding, dilation) | {"group": groups}
    return _fused("FusedConv", [x, weight], _by_channel(bias, x), activation, residual, out, window)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
    *,
    activation: _Activation = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(transposed convolution + bias) + residual`."""
    window = _window(x, stride, padding, dilation)
    window |= {"group": groups, "output_padding": _per_axis(x, output_padding)}
    bias = _by_channel(bias, x)
    return _fused("FusedConvTranspose", [x, weight], bias, activation, residual, out, window)


def conv_grad_weight(
    dy: Tensor,
    x: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of `conv1d` or `conv2d` with respect to the weight."""
    window, taps = _window(x, stride, padding, dilation), _per_axis(x, kernel_size)
    return call("ConvGradWeight", dy, x, kernel_shape=taps, group=groups, **window, out=out)


def matmul_integer(
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32. Vectors run along the rows of a, columns of b."""
    a_zero = a_zero[:, None] if a_zero is not None and a_zero.ndim == 1 < a.ndim else a_zero
    return _integer("FusedMatMul", [a, b], (a_zero, b_zero), out=out)


def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """A convolution in int32. `weight_zero` may have a zero for each filter."""
    if x_zero is not None and x_zero.numel() != 1:
        raise ValueError(f"x_zero must have one element, not {x_zero.numel()}")
    window = _window(x, stride, padding, dilation) | {"group": groups}
    zero_points = x_zero, _by_channel(weight_zero, x)
    return _integer("FusedConv", [x, weight], zero_points, **window, out=out)


def _named(name: str, function: _Function) -> _Function:
    """`function` for the rank in `name`, lest an image with no batch pass for a 1-D signal."""
    rank = int(name[-2]) + 2

    @functools.wraps(function)
    def checked(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.ndim != rank:
            raise ValueError(f"{name} takes {rank} axes, batch first, not shape {list(x.shape)}")
        return function(x, *args, **kwargs)

    checked.__name__ = checked.__qualname__ = name
    return cast(_Function, checked)


def _by_rank(name: str, function: _Function) -> list[_Function]:
    return [_named(f"{name}{rank}d", function) for rank in (1, 2, 3)]


avg_pool1d, avg_pool2d, avg_pool3d = _by_rank("avg_pool", _avg_pool)
max_pool1d, max_pool2d, max_pool3d = _by_rank("max_pool", _max_pool)
conv1d, conv2d, conv3d = _by_rank("conv", _conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _by_rank("conv_transpose", _conv_transpose)


def _fused(
    op: str,
    inputs: list[Tensor],
    bias: Tensor | None,
    activation: _Activation,
    residual: Tensor | None,
    out: Tensor | None,
    attributes: Mapping[str, Any] | None = None,
) -> Tensor:
    if not inputs[0].is_floating_point() or inputs[0].dtype != inputs[1].dtype:
        raise ValueError(f"expected one float type, not {inputs[0].dtype} and {inputs[1].dtype}")
    steps: list[Step] = []

    def last() -> str:
        return step_name(len(steps) - 1) if steps else ANCHOR

    if bias is not None:
        steps.append(Step("Add", (last(), _operand(inputs, bias))))
    if activation is not None:
        name, options = (activation, {}) if isinstance(activation, str) else activation
        steps.append(_step(name, [last()], options))
    if residual is not None:
        steps.append(Step("Add", (last(), _operand(inputs, residual))))
    return call(op, *inputs, epilogue=Program(tuple(steps)), out=out, **attributes or {})


def _integer(
    op: str, factors: list[Tensor], zero_points: Sequence[Tensor | None], **keywords: Any
) -> Tensor:
    if any(factor.is_floating_point() for factor in factors):
        raise ValueError(f"expected int8 or uint8, not {factors[0].dtype} and {factors[1].dtype}")
    given, positions = [point for point in zero_points if point is not None], iter((2, 3))
    indices = [None if point is None else next(positions) for point in zero_points]
    return call(op, *factors, *given, zero_points=indices, **keywords)


def _operand(inputs: list[Tensor], tensor: Tensor) -> Argument:
    inputs.append(tensor)
    return input_name(len(inputs) - 1)


def _step(name: str, args: Sequence[Argument], attributes: Mapping[str, Any]) -> Step:
    if name not in FORMULAS:
        raise ValueError(f"unknown activation {name!r}; use one of {', '.join(FORMULAS)}")
    attributes = dict(attributes)
    if name == "Clip" and len(args) == 1:
        args = [*args, attributes.pop("min", -math.inf), attributes.pop("max", math.inf)]
    return Step(name, tuple(args), attributes)


def _by_channel(vector: Tensor | None, x: Tensor) -> Tensor | None:
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


def _spatial_axes(x: Tensor) -> list[int]:
    if x.ndim < 3:
        raise ValueError(f"shape {list(x.shape)} has no spatial axes after batch and channels")
    return list(range(2, x.ndim))


def _per_axis(x: Tensor, sizes: _Sizes) -> list[int]:
    return list(sizes) if isinstance(sizes, Sequence) else [sizes] * (x.ndim - 2)


def _window(x: Tensor, stride: _Sizes, padding: _Sizes | str, dilation: _Sizes) -> dict[str, Any]:
    window = {"strides": _per_axis(x, stride), "dilations": _per_axis(x, dilation)}
    if not isinstance(padding, str):
        pads = _per_axis(x, padding)
        return window | {"pads": pads * 2 if len(pads) == x.ndim - 2 else pads}
    if padding not in ("same", "valid"):
        raise ValueError(f"padding must be sizes, 'same' or 'valid', not {padding!r}")
    return {**window, "auto_pad": "SAME_UPPER" if padding == "same" else "VALID"}


def _pool_window(
    x: Tensor, size: _Sizes, stride: _Sizes | None, padding: _Sizes, dilation: _Sizes, ceil: bool
) -> dict[str, Any]:
    window = _window(x, size if stride is None else stride, padding, dilation)
    return window | {"kernel_shape": _per_axis(x, size), "ceil_mode": ceil}
