from dataclasses import replace

import pytest
import torch

from support.kernels import Trial, channels_last, every_float, random, step
from support.norms import check_in_parts_and_whole, kernels_of, layouts

both = pytest.mark.parametrize("log", [False, True], ids=["softmax", "log"])
lengths = pytest.mark.parametrize(
    ("length", "check"), [(21, Trial.check), (17001, check_in_parts_and_whole)], ids=["21", "long"]
)


def softmax(x, axis, log=False, **options):
    expected = (torch.log_softmax if log else torch.softmax)(x.double(), axis)
    return Trial("FusedSoftmax", [x], {"axes": [axis], "log": log}, expected, **options)


@both
@layouts
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_any_axis_in_any_layout(axis, last, log):
    x = random(3, 21, 1, 10, scale=4)
    softmax(channels_last(x) if last else x, axis, log, channels_last=last).check()


@every_float
@pytest.mark.parametrize("shape", [(2, 6625), (37, 16), (2, 150, 24), (2, 40000)], ids=str)
def test_every_type(shape, dtype):
    softmax(random(*shape, dtype=dtype), 1).check()


def test_from_channels_last_to_planes_unaligned():
    softmax(channels_last(random(2, 21, 5, 7)), 1, aligned=False).check()


@pytest.mark.parametrize("shape", [(9, 77), (2, 19, 40), (1, 17000)], ids=str)
def test_every_block(shape):
    assert len(softmax(random(*shape), 1).check_every_path()) > 1


def test_several_axes():
    x = random(2, 3, 4, 5)
    expected = x.double().flatten(1).softmax(1).view_as(x)
    Trial("FusedSoftmax", [x], {"axes": [1, 2, 3]}, expected).check()


@both
@pytest.mark.parametrize("shape", [(2, 20011), (1, 2500, 8)], ids=["along", "across"])
def test_long_rows_far_below_zero(shape, log):
    check_in_parts_and_whole(softmax(random(*shape, scale=3) - 500, 1, log))


@both
@lengths
def test_nan_infinities_and_the_lowest_number(length, check, log):
    x = random(7, length)
    x[0, 5], x[1, -1], x[2], x[3] = torch.nan, torch.inf, -torch.inf, torch.finfo().min
    x[4, 3:], x[5, :-3], x[6, 1:] = -torch.inf, -torch.inf, torch.nan
    check(softmax(x, 1, log))


@lengths
def test_prologue_and_epilogue(length, check):
    x, visible, weight = random(3, length), random(length, seed=1) > 0, random(3, 1, seed=2)
    programs = {
        "prologues": [[step("Mul", "input0", 3.0), step("Where", "input1", "step0", "-inf")]],
        "epilogue": [step("Mul", "anchor", "input2")],
    }
    expected = torch.where(visible, x.double() * 3, -torch.inf).softmax(1) * weight
    check(Trial("FusedSoftmax", [x, visible, weight], {"axes": [1], **programs}, expected))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (4, 1)], ids=str)
def test_empty_and_single(shape):
    softmax(random(*shape), 1).check()


def test_one_long_row_is_shared_and_repeats_exactly():
    trial = replace(softmax(random(1, 250000, dtype=torch.float16), 1), dtype=torch.float32)
    assert len(kernels_of(trial)) == 2
    assert torch.equal(trial.run(), trial.run())
    trial.check()
