from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from support.kernels import Trial, every_float, random, step
from support.trials import average_pool_grad, pool

OVERHANGING = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": True}

WINDOWS = {
    "2x2": ((2, 16, 6, 8), {"kernel_shape": [2, 2], "strides": [2, 2]}),
    "ceil_mode": ((2, 3, 6, 8), OVERHANGING),
    "no window starts in the padding": ((1, 2, 5, 7), OVERHANGING | {"kernel_shape": [2, 2]}),
    "uneven": (
        (2, 5, 7, 8),
        {"kernel_shape": [3, 2], "dilations": [2, 3], "strides": [1, 2], "pads": [2, 0, 1, 1]},
    ),
    "gaps": ((1, 3, 8, 9), {"kernel_shape": [1, 2], "strides": [3, 4]}),
    "large": ((1, 2, 9, 8), {"kernel_shape": [5, 7], "pads": [2, 3, 2, 3]}),
    "global": ((2, 24, 5, 3), {"kernel_shape": [5, 3]}),
    "3-D": ((2, 3, 5, 4, 3), {"kernel_shape": [3, 2, 2], "strides": [2, 1, 2], "pads": [1] * 6}),
    "1-D": ((2, 3, 12), {"kernel_shape": [4], "strides": [3], "pads": [1, 2], "ceil_mode": True}),
}
DIVISORS = [
    ("ceil_mode", {"count_include_pad": True}),
    ("uneven", {"count_include_pad": True}),
    ("ceil_mode", {"divisor_override": 5}),
    ("2x2", {"divisor_override": -3}),
    ("global", {"divisor_override": 2}),
]

kinds = pytest.mark.parametrize("kind", ["max", "average"])


@pytest.mark.parametrize("options", [{}, {"count_include_pad": True}, {"divisor_override": 5}])
@pytest.mark.parametrize("size", [5, 6])
def test_the_reference_agrees_with_pytorch(size, options):
    x = random(1, 2, size, 8).double()
    expected = F.avg_pool2d(x, 3, 2, 1, True, **{"count_include_pad": False} | options)
    torch.testing.assert_close(pool(x, "average", **OVERHANGING, **options).expected, expected)
    assert torch.equal(pool(x, "max", **OVERHANGING).expected, F.max_pool2d(x, 3, 2, 1, 1, True))


@kinds
@pytest.mark.parametrize("nhwc", [True, False], ids=["nhwc", "nchw"])
@pytest.mark.parametrize("name", WINDOWS)
def test_pool(name, nhwc, kind):
    shape, window = WINDOWS[name]
    pool(shape, kind, nhwc=nhwc, **window).check()


@pytest.mark.parametrize(("name", "divisor"), DIVISORS, ids=str)
def test_divisors(name, divisor):
    shape, window = WINDOWS[name]
    pool(shape, "average", **window, **divisor).check()
    average_pool_grad(shape, **window, **divisor).check()


@pytest.mark.parametrize("name", WINDOWS)
def test_gradient(name):
    shape, window = WINDOWS[name]
    average_pool_grad(shape, nhwc=shape[0] == 2, **window).check()


@every_float
def test_types(dtype):
    pool((2, 8, 6, 7), "max", dtype=dtype, **OVERHANGING).check()
    pool((2, 8, 6, 7), "average", dtype=dtype, **OVERHANGING).check()
    average_pool_grad((2, 8, 6, 7), dtype=dtype, **OVERHANGING).check()


@pytest.mark.parametrize(
    ("auto_pad", "pads"), [("SAME_UPPER", [0, 1, 1, 1]), ("SAME_LOWER", [1, 1, 0, 1])]
)
def test_auto_pad(auto_pad, pads):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": auto_pad}
    pool((1, 3, 6, 7), "average", means={"pads": pads}, **window).check()


@kinds
@pytest.mark.parametrize("name", ["ceil_mode", "global"])
def test_nan_and_inf(name, kind):
    shape, window = WINDOWS[name]
    x = random(*shape)
    x[0, 0, 1, 1], x[0, 1, 2, 2], x[1, 2] = torch.nan, torch.inf, -torch.inf
    pool(x, kind, **window).check()


def test_epilogue_and_a_change_of_layout():
    trial = pool((2, 5, 6, 8), "max", nhwc=False, **OVERHANGING)
    scale = random(5, 1, 1)
    trial.inputs.append(scale)
    trial.attributes["epilogue"] = [step("Mul", "anchor", "input1")]
    replace(trial, expected=trial.expected * scale, channels_last=True).check()


@pytest.mark.parametrize("name", ["2x2", "global"])
def test_every_candidate_and_unaligned(name):
    shape, window = WINDOWS[name]
    trial = pool(shape, "average", dtype=torch.float16, **window)
    trial.check_every_path()
    replace(trial, aligned=False).check()


def test_empty_batch():
    pool((0, 3, 6, 8), "max", **OVERHANGING).check()
    average_pool_grad((0, 3, 6, 8), **OVERHANGING).check()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("kernel", [[3, 3], [5, 6]], ids=["sliding", "global"])
def test_bytes(kernel, dtype):
    x = random(2, 3, 5, 6, dtype=dtype)
    x[0, 0] = torch.iinfo(dtype).min
    padding = int(kernel == [3, 3])
    window = {"kernel_shape": kernel, "pads": [padding] * 4}
    largest = F.max_pool2d(x.double(), kernel, 1, padding)
    Trial("FusedPool", [x], {"kind": "max", **window}, largest).check_launches(1)

    prologue = [step("DequantizeLinear", "input0", 0.5, 9)]
    attributes = {"kind": "average", "count_include_pad": True, "prologues": [prologue], **window}
    mean = F.avg_pool2d((x.double() - 9) * 0.5, kernel, 1, padding)
    Trial("FusedPool", [x], attributes, mean, torch.float32).check_launches(1)
