from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from support.kernels import Trial, channels_last, random, step


def grouped(x, w, bias, tf32=False, **attributes):
    groups = x.shape[1] // w.shape[1]
    stride, pad = attributes.get("strides", [1])[0], attributes.get("pads", [0])[0]
    convolve = F.conv2d if x.ndim == 4 else F.conv1d
    expected = convolve(x.double(), w.double(), bias.double().flatten(), stride, pad, 1, groups)
    attributes |= {"group": groups, "epilogue": [step("Add", "anchor", "input2")]}
    inputs = [channels_last(x), channels_last(w), bias]
    trial = Trial("FusedConv", inputs, attributes, expected, channels_last=True, constants=(1,))
    trial.tf32 = tf32
    assert [launch.kernel.__name__ for launch in trial.call().plan().launches] == ["_narrow_groups"]
    return trial


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "stride"), [(2, 1), (4, 2), (8, 1), (16, 2)])
def test_each_group_reads_only_its_own_channels(width, stride, dtype):
    x, w = random(2, 96, 7, 6, dtype=dtype), random(96, width, 3, 3, dtype=dtype, scale=0.2)
    grouped(x, w, random(96, 1, 1, dtype=dtype), strides=[stride] * 2, pads=[1] * 4).check()


def test_tf32_with_a_weight_that_arrives_at_run_time():
    """Values from fp16 are exact in TF32."""
    x, w = (random(*shape).half().float() for shape in [(2, 64, 7, 6), (64, 8, 3, 3)])
    trial = grouped(x, w, random(64, 1, 1), tf32=True, pads=[1] * 4)
    replace(trial, constants=()).check()


def test_every_tile_in_one_dimension():
    x, w = random(2, 64, 41, dtype=torch.half), random(64, 4, 5, dtype=torch.half, scale=0.2)
    trial = grouped(x, w, random(64, 1, dtype=torch.half), pads=[2, 2])
    for tile in trial.call().plan().candidates:
        trial.check(repr(tile))


def test_nan_and_inf_stay_in_their_group():
    x, w = random(1, 32, 5, 5, dtype=torch.half), random(32, 4, 3, 3, dtype=torch.half, scale=0.2)
    x[0, 5, 2, 2], x[0, 18, 0, 0] = torch.nan, torch.inf
    trial = grouped(x, w, random(32, 1, 1, dtype=torch.half), pads=[1] * 4)
    assert trial.expected[:, :4].isfinite().all() and trial.expected[:, 16:20].isinf().any()
    trial.check()
