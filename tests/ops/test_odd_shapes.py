"""Shapes that fill no tile, each tensor in an allocation of its own, for a memory checker:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m pytest tests/ops/test_odd_shapes.py
"""

from dataclasses import replace

import pytest
import torch

from ort_triton import ep
from ort_triton.ep.eager.direct import LoadedPlan, torch_dtype

from support import trials
from support.candidates import detours, plan_with
from support.kernels import DEVICE, Trial, assert_close, random, step

HALF = {"dtype": torch.float16}
UNEVEN = {"pads": [0, 3, 2, 1], "strides": [2, 1], "dilations": [1, 3]}
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [2, 0, 1, 1], "ceil_mode": True}
BYTES = (torch.uint8, torch.int8)


def pointwise(**attributes):
    trial = trials.conv((2, 24, 7, 5), (9, 24, 1, 1), **HALF)
    x, w = trial.inputs
    combined = x * x if "prologues" in attributes else x.double() * 2
    expected = trials.convolve(combined.double(), w.double())
    return replace(trial, inputs=[x, w, x.clone()], attributes=attributes, expected=expected)


def attention():
    q, k, v, mask = (random(*s, **HALF) for s in [(2, 5, 20), (2, 71, 20), (2, 71, 7), (5, 71)])
    expected = (q.double() @ k.double().mT + mask).softmax(-1) @ v.double()
    scores = [step("Add", "anchor", "input3")]
    return Trial("FusedAttention", [q, k, v, mask], {"scores": scores}, expected)


TRIALS = {
    "conv": lambda: trials.conv((1, 67, 5, 6), (7, 67, 3, 2), epilogue=True, **UNEVEN, **HALF),
    "stem": lambda: trials.conv((1, 3, 13, 11), (9, 3, 7, 7), nhwc=False, pads=[3] * 4, **HALF),
    "paired stem": lambda: trials.conv(
        (1, 3, 13, 10), (9, 3, 7, 7), nhwc=False, pads=[3] * 4, strides=[2, 2], **HALF
    ),
    "patches": lambda: trials.conv((1, 3, 19, 9), (7, 3, 9, 9), nhwc=False, strides=[9, 9]),
    "prologue": lambda: pointwise(prologues=[[step("Mul", "input0", "input2")]]),
    "shortcut": lambda: pointwise(shortcut=[2, 1]),
    "attention": attention,
    "tma": lambda: trials.matmul((67, 136), (136, 35), transposed="b", epilogue=True, **HALF),
    "wide conv": lambda: trials.conv((1, 24, 3, 5), (40, 24, 3, 3), pads=[1] * 4, epilogue=True),
    "depthwise": lambda: trials.conv((3, 5, 9, 7), (5, 1, 3, 2), group=5, epilogue=True, **UNEVEN),
    "narrow groups": lambda: trials.conv((1, 96, 5, 7), (96, 4, 3, 2), group=24, **UNEVEN, **HALF),
    "transposed": lambda: trials.conv_transpose(
        (1, 6, 4, 3), (6, 5, 3, 2), strides=[2, 3], group=2, output_padding=[1, 2], epilogue=True
    ),
    "weight gradient": lambda: trials.conv_grad_weight((3, 5, 9, 8), (7, 5, 3, 2), **UNEVEN),
    "matmul": lambda: trials.matmul((3, 1, 5, 515), (2, 515, 9), epilogue=True, **HALF),
    "integer matmul": lambda: trials.integer_product((19, 37), (37, 5), BYTES, ((19, 1), (5,))),
    "integer conv": lambda: trials.integer_product(
        (1, 3, 7, 5), (5, 3, 3, 2), BYTES, ((), (5, 1, 1)), **UNEVEN
    ),
    "max pool": lambda: trials.pool((3, 5, 7, 9), "max", **WINDOW, **HALF),
    "average pool": lambda: trials.pool((3, 5, 7, 9), "average", nhwc=False, **WINDOW),
    "global pool": lambda: trials.pool((3, 37, 7, 5), "average", kernel_shape=[7, 5], **HALF),
    "small planes": lambda: trials.reduction((3, 8, 7, 7), "mean", [2, 3]),
    "layer norm": lambda: trials.layer_norm((3, 7, 37)),
    "pool gradient": lambda: trials.average_pool_grad((3, 5, 7, 9), **WINDOW),
    "loss": lambda: trials.smooth_l1((100_003,), (100_003,)),
    "loss gradient": lambda: trials.smooth_l1((5, 1), (3, 1, 7), gradient=True),
    "elementwise": lambda: trials.leaky_relu((1031,), **HALF),
    "layout": lambda: trials.layout_change((3, 67, 5, 13), **HALF),
}
SPLIT_AND_REPACKED = {"conv", "stem", "transposed", "weight gradient", "matmul"}


@pytest.mark.parametrize("name", TRIALS)
def test_odd_shape(name):
    trial = TRIALS[name]()
    call = trial.call()
    choices = [None, detours(call)[-1]] if name in SPLIT_AND_REPACKED else [None]
    inputs = [x.to(DEVICE) for x in trial.inputs]
    for choice in choices:
        plan = plan_with(call, choice)
        [stored] = plan.outputs
        shape, dtype = list(map(int, stored.shape)), torch_dtype(stored.dtype)
        output, before = torch.full(shape, 113, dtype=dtype).to(DEVICE), ep.launch_count()
        LoadedPlan(plan).run(inputs, [output])
        assert ep.launch_count() > before
        output = output.cpu()
        assert_close(output.movedim(-1, 1) if trial.channels_last else output, trial.expected)
