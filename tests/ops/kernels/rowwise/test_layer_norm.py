import pytest
import torch
import torch.nn.functional as F

from support.kernels import Trial, every_float, random, step

AFFINE = [step("Mul", "anchor", "input1"), step("Add", "step0", "input2")]


@every_float
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 7, 96), -1), ((5, 1), -1), ((2, 3, 5, 7), 2), ((2, 5000), 1)]
)
def test_matches_torch(shape, axis, dtype):
    x = random(*shape, dtype=dtype) + 3
    scale, bias = (random(*shape[axis:], dtype=dtype, seed=seed) for seed in (1, 2))
    expected = F.layer_norm(x.double(), shape[axis:], scale.double(), bias.double(), eps=1e-3)
    attributes = {"axis": axis, "epsilon": 1e-3, "epilogue": AFFINE}
    Trial("FusedLayerNorm", [x, scale, bias], attributes, expected).check()


@every_float
def test_rms_norm(dtype):
    x = random(5, 72, dtype=dtype) + 300
    expected = F.rms_norm(x.double(), [72], eps=1e-5)
    Trial("FusedLayerNorm", [x], {"centred": False}, expected).check()


def test_a_broadcast_residual_comes_first_in_every_block_size():
    x, skip = random(2, 9, 40), random(9, 40, seed=1)
    expected = F.layer_norm((x + skip).double(), [40])
    attributes = {"prologues": [[step("Add", "input0", "input1")]]}
    Trial("FusedLayerNorm", [x, skip], attributes, expected).check_every_path()


def test_over_the_channels_of_a_channels_first_tensor():
    x = random(2, 24, 5, 3).permute(0, 2, 3, 1)
    Trial("FusedLayerNorm", [x], {}, F.layer_norm(x.double(), [24])).check()


def test_an_empty_batch():
    Trial("FusedLayerNorm", [random(0, 8)], {}, torch.empty(0, 8)).check()


def test_a_row_that_is_too_long_is_refused():
    with pytest.raises(ValueError, match="at most 16384"):
        Trial("FusedLayerNorm", [random(1, 20000)], {}).run()
