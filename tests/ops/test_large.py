"""Offsets beyond 32 bits."""

import pytest
import torch
import torch.nn.functional as F

import ort_triton
from ort_triton import ep

from support.kernels import DEVICE, assert_close, channels_last, random, step

CHANNELS = 32
SAME = {"pads": [1, 1, 1, 1]}
WINDOW = {"kernel_shape": [3, 3], **SAME}

# The op, its weight's shape, its attributes, and a reference for which images are independent.
OPS = {
    "elementwise": ("FusedElementwise", None, {"epilogue": [step("Relu", "input0")]}, torch.relu),
    "reduction": (
        "FusedReduce",
        None,
        {"kind": "mean", "axes": [2, 3]},
        lambda x: x.mean((2, 3), True),
    ),
    "pool": ("FusedPool", None, {"kind": "max", **WINDOW}, lambda x: F.max_pool2d(x, 3, 1, 1)),
    "conv": ("FusedConv", (CHANNELS, CHANNELS, 3, 3), SAME, lambda x, w: F.conv2d(x, w, padding=1)),
    "product": ("FusedConv", (CHANNELS, CHANNELS, 1, 1), {}, F.conv2d),
    "depthwise": (
        "FusedConv",
        (CHANNELS, 1, 3, 3),
        {"group": CHANNELS, **SAME},
        lambda x, w: F.conv2d(x, w, padding=1, groups=CHANNELS),
    ),
}


def check_first_and_last_image(name, x):
    op, w_shape, attributes, reference = OPS[name]
    weights = [channels_last(random(*w_shape, dtype=x.dtype, scale=0.1))] if w_shape else []
    before = ep.launch_count()
    y = ort_triton.call(op, x, *(w.to(DEVICE) for w in weights), **attributes)
    assert ep.launch_count() > before
    for image in (slice(1), slice(-1, None)):
        assert_close(y[image].cpu(), reference(*(t.cpu().double() for t in (x[image], *weights))))


@pytest.fixture(autouse=True)
def _memory_is_returned():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", OPS)
def test_images_that_lie_far_apart(name):
    """Only three small images of the memory are touched, so this needs no GPU."""
    images = channels_last(random(3, CHANNELS, 4, 4, dtype=torch.float16))
    memory = torch.empty(2**31 + images.numel(), dtype=images.dtype, device=DEVICE)
    x = memory.as_strided(images.shape, (2**30, *images.stride()[1:]))
    for index, image in enumerate(images):
        x[index].copy_(image)
    check_first_and_last_image(name, x)


@pytest.mark.gpu
def test_over_two_billion_elements():
    """One test, so that parallel runs hold one such tensor and its result at a time."""
    x = torch.empty(2**14 + 3, 64, 64, CHANNELS, dtype=torch.float16, device=DEVICE)
    x = x.normal_().permute(0, 3, 1, 2)
    assert x.numel() > 2**31
    for name in OPS:
        check_first_and_last_image(name, x)
    x[-1, -1, -1, -2] = 99
    assert ort_triton.call("FusedReduce", x, kind="max", axes=[0, 1, 2, 3]).item() == 99
