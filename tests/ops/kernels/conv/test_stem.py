"""Convolutions of an image that is stored as planes."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from support.kernels import Trial, channels_last, every_float, random


def convolution(x, w, stride, pad):
    expected = F.conv2d(x.to(w.dtype).double(), w.double(), None, stride, pad)
    attributes = {"strides": [stride] * 2, "pads": [pad] * 4}
    return Trial("FusedConv", [x, w], attributes, expected, w.dtype, True, constants=(1,))


def kernels_of(trial):
    return [launch.kernel.__name__ for launch in trial.call().plan().launches]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("w", "stride", "pad"),
    [((64, 3, 7, 7), 2, 3), ((24, 3, 3, 3), 2, 1), ((96, 1, 4, 4), 4, 0), ((5, 4, 6, 3), 2, 2)],
    ids=str,
)
def test_pairs_of_taps(w, stride, pad, dtype):
    x, w = random(2, w[1], 17, 22, dtype=dtype), random(*w, dtype=dtype, scale=0.1)
    trial = convolution(x, w, stride, pad)
    assert kernels_of(trial) == ["_stem"]
    trial.check()


def test_an_fp32_image_with_more_pixels_than_programs():
    convolution(random(1, 1, 70, 64), random(8, 1, 3, 3).half(), 2, 1).check()


@pytest.mark.parametrize("scale", [1.0, 1e30])
def test_fp32_keeps_far_more_digits_than_tf32(scale):
    x, w = random(2, 3, 18, 22) * scale, random(24, 3, 7, 7, scale=0.1)
    trial = replace(convolution(x, w, 2, 3), tf32=True)
    assert kernels_of(trial) == ["_stem"]
    assert (trial.run() - trial.expected).norm() < 2**-15 * trial.expected.norm()


def test_fp32_keeps_infinities_and_nans_apart():
    x, w = random(1, 3, 16, 16), random(8, 3, 3, 3).bfloat16().float()
    x[0, 1, 6, 6], x[0, 2, 12, 2] = torch.inf, torch.nan
    trial = replace(convolution(x, w, 2, 1), tf32=True)
    torch.testing.assert_close(
        trial.run().double(), trial.expected, rtol=0, atol=1e-3, equal_nan=True
    )


def test_an_infinity_reaches_only_the_windows_that_hold_it():
    x, w = random(1, 3, 16, 16).half(), random(8, 3, 3, 3).half()
    x[0, 1, 6, 6] = torch.inf
    trial = convolution(x, w, 2, 1)
    assert trial.expected.isinf().sum() == 8
    trial.check()


@every_float
@pytest.mark.parametrize("stored", [torch.clone, channels_last])
def test_patches_become_rows(stored, dtype):
    x, w = random(2, 3, 17, 24, dtype=dtype), random(20, 3, 8, 8, dtype=dtype, scale=0.1)
    trial = convolution(x, stored(w), 8, 0)
    assert kernels_of(trial)[:2] == ["_elementwise", "_matmul"]
    trial.check()
