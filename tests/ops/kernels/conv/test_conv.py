from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from support.candidates import detours
from support.kernels import Trial, channels_last, every_float, random, step
from support.trials import conv, conv_grad_weight, conv_transpose, convolve

SAME = [1, 1, 1, 1]
UNEVEN_VOLUME = {"pads": [2, 0, 1, 1, 1, 2], "strides": [2, 1, 2], "dilations": [2, 2, 1]}

# The input's shape, the weight's, and the attributes.
CONVOLUTIONS = {
    "3x3": ((2, 64, 5, 6), (32, 64, 3, 3), {"pads": SAME}),
    "1x1": ((2, 32, 5, 6), (48, 32, 1, 1), {}),
    "1x1 strided": ((2, 16, 7, 6), (8, 16, 1, 1), {"strides": [2, 3]}),
    "1x1 padded": ((1, 8, 3, 4), (8, 8, 1, 1), {"pads": [1, 0, 0, 2]}),
    "stem": ((1, 3, 18, 17), (16, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "uneven": (
        (2, 5, 9, 8),
        (7, 5, 3, 2),
        {"pads": [0, 3, 2, 1], "strides": [2, 1], "dilations": [1, 3]},
    ),
    "one channel": ((2, 1, 6, 5), (3, 1, 2, 2), {}),
    "groups": ((2, 6, 5, 5), (9, 2, 3, 3), {"group": 3, "pads": SAME}),
    "depthwise": ((2, 24, 9, 5), (24, 1, 3, 3), {"group": 24, "pads": SAME}),
    "depthwise uneven": (
        (1, 5, 11, 9),
        (5, 1, 3, 2),
        {"group": 5, "strides": [2, 3], "dilations": [2, 1], "pads": [2, 0, 1, 1]},
    ),
    "depthwise multiplier": ((1, 3, 6, 5), (6, 1, 3, 3), {"group": 3}),
    "1-D": ((2, 6, 19), (5, 6, 4), {"pads": [3, 1], "strides": [2], "dilations": [2]}),
    "3-D": ((2, 8, 4, 5, 3), (5, 8, 3, 2, 3), UNEVEN_VOLUME),
    "3-D 1x1": ((2, 8, 3, 4, 3), (6, 8, 1, 1, 1), {"strides": [2, 1, 2]}),
    "3-D stem": ((1, 3, 4, 6, 6), (8, 3, 3, 3, 3), {"pads": [1] * 6, "strides": [1, 2, 2]}),
    "3-D patches": ((1, 3, 4, 4, 6), (8, 3, 2, 2, 2), {"strides": [2, 2, 2]}),
    "3-D groups": ((1, 32, 3, 3, 3), (32, 8, 2, 1, 2), {"group": 4}),
    "3-D depthwise": ((2, 8, 4, 5, 3), (8, 1, 3, 2, 3), UNEVEN_VOLUME | {"group": 8}),
    "3-D with many taps": ((1, 2, 3, 3, 3), (2, 2, 1, 1, 31), {"pads": [0, 0, 15] * 2}),
    "1-D depthwise": ((2, 8, 13), (8, 1, 5), {"group": 8, "pads": [4, 0]}),
}
AUTO_PADS = {"VALID": [0] * 4, "SAME_UPPER": [0, 1, 1, 2], "SAME_LOWER": [1, 2, 0, 1]}

TRANSPOSED = {
    "2x2": ((2, 32, 3, 4), (32, 16, 2, 2), {"strides": [2, 2]}),
    "4x4": ((1, 16, 4, 3), (16, 8, 4, 4), {"strides": [2, 2], "pads": SAME}),
    "stride 1": ((1, 5, 4, 4), (5, 3, 3, 3), {}),
    "gaps": ((1, 3, 3, 4), (3, 4, 2, 1), {"strides": [3, 2]}),
    "uneven": (
        (2, 3, 4, 3),
        (3, 5, 3, 2),
        {"strides": [2, 3], "dilations": [2, 2], "pads": [1, 0, 0, 2], "output_padding": [1, 2]},
    ),
    "groups": ((1, 6, 3, 4), (6, 2, 3, 3), {"group": 2, "strides": [2, 2]}),
    "depthwise": ((1, 4, 3, 3), (4, 1, 3, 3), {"group": 4, "strides": [2, 2]}),
    "3-D": ((2, 4, 2, 3, 2), (4, 3, 3, 2, 4), {"strides": [2, 3, 2], "pads": [1, 0, 1, 0, 1, 2]}),
    "1-D": ((2, 4, 7), (4, 3, 5), {"strides": [3], "pads": [2, 1]}),
    "output_shape": (
        (1, 2, 4, 3),
        (2, 3, 3, 3),
        {"strides": [2, 2], "output_shape": [8, 4], "means": {"pads": [1, 2, 0, 1]}},
    ),
    "SAME_UPPER": (
        (1, 2, 4, 3),
        (2, 3, 3, 3),
        {"strides": [2, 2], "auto_pad": "SAME_UPPER", "means": {"pads": [0, 0, 1, 1]}},
    ),
}

layouts = pytest.mark.parametrize("nhwc", [True, False], ids=["nhwc", "nchw"])


def trial_of(make, case, **options):
    x, w, attributes = case
    return make(x, w, **attributes, **options)


@layouts
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_conv(name, nhwc):
    trial_of(conv, CONVOLUTIONS[name], nhwc=nhwc, epilogue=nhwc).check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("name", ["3x3", "1x1", "stem", "uneven", "groups", "depthwise"])
def test_conv_in_16_bits(name, dtype):
    trial_of(conv, CONVOLUTIONS[name], dtype=dtype, epilogue=True).check()


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
def test_auto_pad(auto_pad):
    means = {"pads": AUTO_PADS[auto_pad]}
    conv((1, 4, 6, 7), (4, 4, 3, 4), strides=[2, 2], auto_pad=auto_pad, means=means).check()


@pytest.mark.parametrize("name", TRANSPOSED)
def test_conv_transpose(name):
    trial_of(conv_transpose, TRANSPOSED[name], epilogue=True).check()


@every_float
def test_conv_transpose_from_nchw(dtype):
    trial_of(conv_transpose, TRANSPOSED["4x4"], dtype=dtype, nhwc=False).check()


def test_conv_transpose_multiplies_no_inserted_zeros():
    trial = trial_of(conv_transpose, TRANSPOSED["2x2"])
    x, w = trial.inputs
    assert trial.call().plan().flops == 2 * x.numel() * w[0].numel()


@pytest.mark.parametrize("name", ["1x1 strided", "uneven", "groups", "depthwise", "1-D"])
def test_weight_gradient(name):
    trial_of(conv_grad_weight, CONVOLUTIONS[name], nhwc=name != "groups").check()


@every_float
def test_weight_gradient_in_each_type(dtype):
    conv_grad_weight((2, 16, 5, 6), (24, 16, 3, 3), pads=SAME, dtype=dtype).check()


@pytest.mark.parametrize(
    ("make", "x", "w", "attributes"),
    [
        (conv, (1, 37, 4, 3), (9, 37, 3, 3), {"pads": SAME, "epilogue": True}),
        (conv, (1, 2, 4, 3), (18, 1, 2, 2), {"group": 2}),
        (conv_transpose, (1, 67, 2, 3), (67, 5, 3, 4), {"strides": [2, 2], "epilogue": True}),
        (conv_grad_weight, (3, 3, 20, 21), (5, 3, 2, 2), {}),
    ],
    ids=["conv", "one channel in a group", "transposed", "gradient"],
)
def test_split_and_repacked(make, x, w, attributes):
    make(x, w, dtype=torch.float16, nhwc=False, **attributes).check_split_and_repacked()


@pytest.mark.parametrize("name", ["3x3", "stem", "one channel", "groups"])
def test_every_path(name):
    trial_of(conv, CONVOLUTIONS[name], dtype=torch.float16, nhwc=name == "3x3").check_every_path()


def test_every_depthwise_candidate():
    trial = conv((1, 8, 9, 3), (8, 1, 3, 2), group=8, strides=[2, 1], pads=SAME, epilogue=True)
    assert len(trial.check_every_path()) > 1


@pytest.mark.parametrize("name", ["3x3", "1x1", "depthwise"])
def test_unaligned(name):
    trial = trial_of(conv, CONVOLUTIONS[name], dtype=torch.float16, epilogue=True)
    replace(trial, aligned=False).check()


@pytest.mark.parametrize("name", ["stem", "depthwise"])
def test_an_fp32_input_is_cast_to_the_weights_type(name):
    x, w, attributes = CONVOLUTIONS[name]
    x, w = random(*x), random(*w, dtype=torch.float16)
    expected = convolve(x.half().double(), w.double(), **attributes)
    Trial("FusedConv", [x, w], attributes, expected, torch.float16).check()


def test_an_epilogue_may_broadcast_the_result():
    trial = conv((1, 4, 3, 5), (6, 4, 3, 3))
    larger = random(2, 6, 4, 3)
    trial.inputs.append(larger)
    trial.attributes["epilogue"] = [step("Mul", "input2", "anchor")]
    replace(trial, expected=trial.expected * larger).check()


@pytest.mark.parametrize("name", ["uneven", "depthwise uneven"])
def test_nan_and_inf_reach_only_the_windows_that_read_them(name):
    trial = trial_of(conv, CONVOLUTIONS[name])
    x, w = trial.inputs
    x[0, 1, 2, 3], x[0, 4, 8, 0] = torch.nan, torch.inf
    expected = convolve(x.double(), w.double(), **trial.attributes)
    assert expected.isnan().any() and expected.isinf().any()
    replace(trial, expected=expected).check()


def test_empty_batch():
    conv((0, 4, 5, 5), (4, 4, 3, 3)).check()
    conv_transpose((0, 4, 5, 5), (4, 4, 3, 3)).check()
    conv_grad_weight((0, 4, 5, 5), (4, 4, 3, 3)).check()


GATED = [step("Mul", "input0", "input2")]


@every_float
@pytest.mark.parametrize("channels", [64, 24, 13])
def test_a_gate_as_the_prologue(channels, dtype):
    x, gate = (random(3, channels, n, n, dtype=dtype) for n in (11, 1))
    w = random(20, channels, 1, 1, dtype=dtype, scale=0.2)
    expected = F.conv2d((x * gate).double(), w.double(), stride=2)
    attributes = {"prologues": [GATED], "strides": [2, 2]}
    trial = Trial("FusedConv", [channels_last(x), w, gate], attributes, expected)
    trial.check_every_path()
    trial.check_split_and_repacked()


def test_a_prologue_that_is_infinite_past_the_last_channel():
    x, w, shift = random(1, 24, 3, 3).abs() + 1, random(8, 24, 1, 1), random(24, 1, 1)
    prologue = [step("Div", "input2", "input0")]
    expected = F.conv2d((shift / x).double(), w.double())
    Trial(
        "FusedConv", [channels_last(x), w, shift], {"prologues": [prologue]}, expected
    ).check_every_path()


@every_float
@pytest.mark.parametrize(("channels", "others"), [(64, 128), (24, 72), (7, 13)])
def test_a_shortcut(channels, others, dtype):
    x, skip = random(2, channels, 3, 3, dtype=dtype), random(2, others, 5, 6, dtype=dtype)
    w, projection = (random(20, n, 1, 1, dtype=dtype, scale=0.2) for n in (channels, others))
    expected = F.conv2d(x.double(), w.double()) + F.conv2d(
        skip.double(), projection.double(), None, 2
    )
    attributes = {
        "shortcut": [2, 3],
        "shortcut_strides": [2, 2],
        "epilogue": [step("Relu", "anchor")],
    }
    inputs = [channels_last(x), w, channels_last(skip), projection]
    trial = Trial("FusedConv", inputs, attributes, expected.relu(), channels_last=True)
    for tile in (None, *detours(trial.call())):
        trial.check(tile)


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        (3, {"shortcut": [0, 1]}),
        (1, {"shortcut": [0, 3]}),
        (1, {"shortcut": [0, 2]}),
        (1, {"shortcut": [0, 1], "shortcut_strides": [2, 2]}),
    ],
    ids=str,
)
def test_a_shortcut_that_does_not_fit(taps, attributes):
    inputs = [random(1, 8, 4, 4), random(8, 8, taps, taps), random(1, 8, 1, 1)]
    with pytest.raises(ValueError, match="shortcut"):
        Trial("FusedConv", inputs, attributes).run()
