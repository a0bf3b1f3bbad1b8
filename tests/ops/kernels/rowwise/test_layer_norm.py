import itertools

import pytest
import torch
import torch.nn.functional as F

from support.kernels import Trial, channels_last, every_float, random, step
from support.norms import check_in_parts_and_whole, kernels_of, layouts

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


def test_a_program_gives_the_factor():
    x, factor = random(2, 5000, scale=3), [step("Floor", "anchor"), step("Exp", "step0")]
    deviations = x.double() - x.double().mean(1, keepdim=True)
    expected = deviations * deviations.square().mean(1, keepdim=True).floor().exp()
    Trial("FusedLayerNorm", [x], {"factor": factor}, expected).check()
    with pytest.raises(ValueError, match="read only its anchor"):
        Trial("FusedLayerNorm", [x], {"factor": [step("Mul", "anchor", "input0")]}).call().plan()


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


def group_norm(x, groups, *, last=True):
    """With SiLU. Without `groups` it is an InstanceNorm."""
    channels = x.shape[1]
    scale, bias = (random(channels, *[1] * (x.ndim - 2), dtype=x.dtype, seed=s) for s in (1, 2))
    expected = F.silu(F.group_norm(x.double(), groups or channels) * scale + bias)
    attributes = {"axis": 1, "groups": groups} if groups else {"axis": 2}
    attributes["epilogue"] = [*AFFINE, step("Sigmoid", "step1"), step("Mul", "step1", "step2")]
    inputs = [channels_last(x) if last else x, scale, bias]
    return Trial("FusedLayerNorm", inputs, attributes, expected, channels_last=last)


@layouts
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 16, 5, 7), None),
        ((3, 5, 2, 3, 2), None),
        ((2, 32, 6, 6), 8),
        ((3, 60, 5), 6),
        ((2, 6, 3, 3), 1),
        ((2, 274, 3), 2),
        ((5, 12), 3),
    ],
    ids=str,
)
def test_small_groups_are_held(shape, groups, last):
    trial = group_norm(random(*shape) + 2, groups, last=last)
    assert kernels_of(trial) == ["normalise_held"]
    trial.check()


@layouts
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((1, 4, 131, 135), None), ((2, 8, 4500), 2), ((2, 30, 2100), 3), ((1, 274, 130), 2)],
    ids=str,
)
def test_large_groups(shape, groups, last):
    """The mean drifts along a row, so that a part which counted too much or too little shows."""
    x = random(*shape) + torch.linspace(0, 9, shape[-1]) + random(*shape[:2], *[1] * len(shape[2:]))
    check_in_parts_and_whole(group_norm(x, groups, last=last))


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_groups_in_any_layout(order):
    x = random(3, 8, 5).permute(order).contiguous().permute(*map(order.index, range(3)))
    group_norm(x, 2, last=False).check()


def test_long_rows_through_index_maps():
    """A Concat before, and a shuffle of the channels after."""
    a, b = random(1, 3, 5000), random(1, 5, 5000)
    expected = F.channel_shuffle(F.group_norm(torch.cat([a, b], 1).double(), 2), 4)
    attributes = {"axis": 1, "groups": 2}
    attributes["prologues"] = [[step("Concat", "input0", "input1", axis=1)]]
    attributes["epilogue"] = [
        step("Reshape", "anchor", shape=[1, 4, 2, 5000]),
        step("Transpose", "step0", perm=[0, 2, 1, 3]),
        step("Reshape", "step1", shape=[1, 8, 5000]),
    ]
    check_in_parts_and_whole(Trial("FusedLayerNorm", [a, b], attributes, expected))


@every_float
def test_a_large_group_norm_in_every_type(dtype):
    group_norm(random(1, 32, 50, 41, dtype=dtype), 8).check()


@pytest.mark.parametrize("shape", [(2, 24, 9, 5), (1, 24, 700)], ids=["held", "streamed"])
def test_every_block_of_a_group_norm(shape):
    assert len(group_norm(random(*shape), 4).check_every_path()) > 1


def test_a_mean_far_from_zero_and_a_first_element_far_from_the_mean():
    x = random(1, 8, 9000) + 40
    x[0, ::4, 0] = x[0, 1::4, -1] = 0
    expected = F.instance_norm(x.double())
    check_in_parts_and_whole(Trial("FusedLayerNorm", [channels_last(x)], {"axis": 2}, expected))


@pytest.mark.parametrize("length", [9, 2500], ids=["held", "streamed"])
@pytest.mark.parametrize("groups", [4, 6])
def test_a_nan_or_an_infinity_spoils_only_its_group(groups, length):
    x = random(2, 24, length)
    x[0, 7, 3], x[1, 23, -1] = torch.nan, torch.inf
    group_norm(x, groups).check()


@pytest.mark.parametrize("centred", [True, False])
def test_long_rows_with_a_prologue(centred):
    """The prologue makes ones of the zeros that masked lanes read, which must not count."""
    x, skip = random(2, 20011), random(20011, seed=1)
    norm = F.layer_norm if centred else F.rms_norm
    expected = norm((x.double() + skip).exp(), [20011], eps=1e-5)
    prologue = [step("Add", "input0", "input1"), step("Exp", "step0")]
    attributes = {"centred": centred, "prologues": [prologue]}
    check_in_parts_and_whole(Trial("FusedLayerNorm", [x, skip], attributes, expected))


@pytest.mark.parametrize("axes", [[0], [1, -1], [0, 2], [0, 1, 2, 3]], ids=str)
def test_any_axes(axes):
    x = random(3, 10, 1, 7)
    variance, mean = torch.var_mean(x.double(), axes, correction=0, keepdim=True)
    Trial("FusedLayerNorm", [x], {"axes": axes}, (x - mean) / (variance + 1e-5).sqrt()).check()


@pytest.mark.parametrize("shape", [(0, 8, 3), (2, 8, 0), (0, 8, 20000)], ids=str)
def test_groups_of_nothing(shape):
    Trial("FusedLayerNorm", [random(*shape)], {"axis": 1, "groups": 2}, torch.empty(shape)).check()
