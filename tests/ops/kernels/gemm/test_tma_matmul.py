from dataclasses import replace

import pytest
import torch

from ort_triton.ops.planning.plan import Device
from ort_triton.ops.planning.product import Tile

from support.candidates import TMA_TILES
from support.kernels import Trial, assert_close, channels_last, needs_tma, random, step
from support.trials import conv, convolve, matmul

HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)

pytestmark = needs_tma


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("n", [200, 35])
@pytest.mark.parametrize("tile", TMA_TILES)
def test_edges_and_an_epilogue(tile, n, dtype):
    matmul((2, 67, 136), (136, n), dtype=dtype, transposed="b", epilogue=True).check(
        TMA_TILES[tile]
    )


def test_more_tiles_than_resident_programs():
    a, b, bias = (random(*s, dtype=torch.float16) for s in [(1100, 72), (64, 72), (64,)])
    expected = a.double() @ b.double().T + bias
    trial = Trial(
        "FusedMatMul", [a, b.T, bias], {"epilogue": [step("Add", "anchor", "input2")]}, expected
    )
    trial.check(TMA_TILES["resident"])


@pytest.mark.gpu
def test_tma_rounds_to_tf32():
    """With positive factors, truncation would make every result about 7e-4 too small."""
    a, b = random(128, 64).abs(), random(128, 64, seed=1).abs().T
    trial = Trial("FusedMatMul", [a, b], {}, tf32=True)
    error = trial.run(Tile(64, 128, 32, 4, 3, tma=True)) / (a.double() @ b.double()) - 1
    assert error.mean().abs() < 5e-5
    assert 1e-5 < error.abs().max() < 5e-4


def offered(trial, device=HOPPER):
    return any(tile.tma for tile in trial.call(device).plan().candidates)


def test_only_plain_matrices_on_hopper_are_offered():
    plain = matmul((512, 256), (256, 512), dtype=torch.float16, transposed="b")
    assert offered(plain)
    assert not offered(plain, replace(HOPPER, capability=80))
    assert not offered(replace(plain, aligned=False))
    assert not offered(replace(plain, inputs=[x.float() for x in plain.inputs]))
    assert not offered(
        replace(plain, inputs=[plain.inputs[0][:1].expand(512, 256), plain.inputs[1]])
    )


WINDOWS = {
    "padded": ((3, 128, 9, 7), (48, 128, 3, 3), {"pads": [1] * 4}),
    "strided": ((2, 128, 11, 12), (40, 128, 3, 2), {"strides": [2, 2], "pads": [1, 0, 2, 1]}),
    "dilated": ((5, 128, 8, 9), (35, 128, 2, 3), {"dilations": [3, 2], "strides": [1, 2]}),
    "one row": ((1, 128, 1, 70), (64, 128, 3, 3), {"pads": [1] * 4}),
    "1-D": ((2, 128, 150), (24, 128, 5), {"pads": [4, 0], "strides": [2]}),
    "3-D": ((2, 128, 3, 4, 5), (24, 128, 2, 1, 3), {"pads": [1, 0, 1] * 2, "strides": [2, 1, 1]}),
    "skipping pixels": ((3, 72, 9, 8), (40, 72, 1, 1), {"strides": [2, 2]}),
}


@pytest.mark.parametrize("tile", TMA_TILES)
@pytest.mark.parametrize("name", WINDOWS)
def test_convolutions(name, tile):
    x, w, attributes = WINDOWS[name]
    conv(x, w, dtype=torch.float16, epilogue=True, **attributes).check(TMA_TILES[tile])


@pytest.mark.parametrize("splits", [2, 5, 16])
def test_a_split_convolution_reads_nothing_past_its_last_tap(splits):
    """The rows below the window hold infinities, which zero weights would turn into NaN."""
    trial = conv((2, 96, 5, 6), (48, 96, 3, 3), dtype=torch.float16, strides=[2, 1], pads=[0] * 4)
    trial.inputs[0][:, :, 4] = torch.inf
    rows = trial.run(Tile(64, 32, 32, 4, 3, splits, tma=True))
    assert_close(rows[:, :, 0], trial.expected[:, :, 0])


@pytest.mark.parametrize("nhwc", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_shortcut_in_tf32(stride, nhwc):
    """Values from fp16 are exact in TF32."""
    shapes = [(3, 40, 5, 6), (72, 40, 1, 1), (3, 64, 5 * stride, 6 * stride), (72, 64, 1, 1)]
    x, w, skip, u = (channels_last(random(*s, dtype=torch.float16).float() / 4) for s in shapes)
    expected = convolve(x.double(), w.double())
    expected += convolve(skip.double(), u.double(), strides=stride)
    attributes = {"shortcut": [2, 3], "shortcut_strides": [stride] * 2}
    trial = Trial("FusedConv", [x, w, skip, u], attributes, expected, None, nhwc, tf32=True)
    trial.check(Tile(128, 64, 32, 4, 3, tma=True))


def test_only_convolutions_that_tma_can_walk_are_offered():
    def uses_tma(x=(8, 128, 14, 14), w=(128, 128, 3, 3), **attributes):
        return offered(conv(x, w, dtype=torch.float16, **attributes))

    assert uses_tma() and uses_tma(strides=[2, 2])
    assert not uses_tma(strides=[3, 3])
    assert not uses_tma(nhwc=False)
    assert not uses_tma(w=(128, 64, 3, 3), group=2)
    assert not uses_tma((8, 100, 14, 14), (128, 100, 3, 3))


@pytest.mark.parametrize("channels", [96, 160, 240])
def test_no_block_that_is_offered_runs_from_one_tap_into_the_next(channels):
    trial = conv((8, channels, 28, 28), (64, channels, 3, 3), dtype=torch.float16)
    for call in (
        trial.call(HOPPER),
        replace(trial, inputs=[x.float() for x in trial.inputs], tf32=True).call(HOPPER),
    ):
        assert not any(tile.tma and channels % tile.k for tile in call.plan().candidates)


@pytest.mark.gpu
@pytest.mark.parametrize("prologue", [False, True])
def test_every_run_of_a_deep_product_gives_the_same_bits(prologue):
    """A race would show in a few elements of some runs."""
    trial = conv((32, 512, 10, 10), (128, 512, *[1 if prologue else 3] * 2))
    trial = replace(trial, inputs=[x.half() if prologue else x for x in trial.inputs], tf32=True)
    trial.attributes = {"prologues": [[step("Sigmoid", "input0")]]} if prologue else {}
    for tile in trial.call().plan().candidates[:4]:
        first = trial.run(tile)
        assert all(torch.equal(trial.run(tile), first) for _ in range(10))
