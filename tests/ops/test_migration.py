"""Nodes of format version 1 give what they gave. `tests/release/` has whole files."""

import pytest
import torch

from ort_triton import call
from ort_triton.ops.planning.registry import Op

from support.kernels import DEVICE, Trial, channels_last, every_float, random, step

PROLOGUE, EPILOGUE = [step("Abs", "input0")], [step("Neg", "anchor")]


def test_a_head_is_the_first_prologue_and_a_tail_the_epilogue():
    x = torch.tensor([1.0, -2.0, 4.0], device=DEVICE)
    assert call("FusedReduce", x, kind="sum", axes=[0], head=PROLOGUE, tail=EPILOGUE).item() == -7
    with pytest.raises(ValueError, match="'tail' and 'epilogue' are one attribute"):
        call("FusedReduce", x, kind="sum", axes=[0], tail=EPILOGUE, epilogue=EPILOGUE)


def test_a_users_op_keeps_its_own_head_and_tail():
    def trim(plan, x, *, head: int, tail: int):
        pass

    given = {"head": 1, "tail": 2}
    assert Op("mine", "Trim", trim).check_attributes(given) == given


def joined(shapes, axis, dtype=torch.float32):
    parts = [random(*shape, dtype=dtype, seed=index) for index, shape in enumerate(shapes)]
    attributes = {"axis": axis, "parts": len(parts)}
    return Trial("FusedConcat", parts, attributes, torch.cat(parts, axis).double())


@every_float
@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(3, 5, 64), (3, 5, 32), (3, 5, 96)], -1),
        ([(7, 2), (7, 1), (7, 81)], 1),
        ([(2, 1, 40), (2, 50, 40)], 1),
        ([(1, 700), (3, 700)], 0),
        ([(1,), (1,), (5,)], 0),
        ([(4, 9)], 0),
    ],
)
def test_concat(shapes, axis, dtype):
    joined(shapes, axis, dtype).check()


@pytest.mark.parametrize("nhwc", [False, True])
def test_parts_of_any_layout_and_a_tail_in_every_block_size(nhwc):
    trial = joined([(2, 32, 5, 3), (2, 8, 5, 3), (2, 64, 5, 3)], 1, torch.float16)
    scale = random(104, 1, 1, dtype=torch.float16)
    trial.inputs = [*map(channels_last, trial.inputs[:2]), trial.inputs[2], scale]
    trial.attributes["tail"] = [step("Mul", "anchor", "input3"), step("Relu", "step0")]
    trial.expected, trial.channels_last = (trial.expected * scale).relu(), nhwc
    trial.check_every_path()


def test_the_most_parts_and_the_longest_tail():
    trial = joined([(2, 1)] * 64, 1)
    names = ["anchor", *(f"step{index}" for index in range(63))]
    trial.attributes["tail"] = [step("Add", name, 1.0) for name in names]
    trial.expected += 64
    trial.check()


def test_a_tail_that_enlarges_the_result():
    trial, rows = joined([(1, 5), (1, 3)], 1), random(4, 1)
    trial.inputs.append(rows)
    trial.attributes["tail"] = [step("Add", "anchor", "input2")]
    trial.expected = trial.expected + rows
    trial.check()


def test_empty_parts():
    joined([(2, 0), (2, 3), (2, 0), (2, 1)], 1).check()
    joined([(2, 0), (2, 0)], 1).check()
    joined([(0, 2), (0, 3)], 1).check()
    x = random(2, 3)
    Trial("FusedConcat", [random(0, 0), x], {"axis": 1, "parts": 2}, x).check()


def repeated(x, factors):
    for axis, factor in enumerate(factors):
        x = x.repeat_interleave(factor, axis)
    return x.double()


@every_float
@pytest.mark.parametrize(
    ("shape", "factors"), [((2, 3, 4, 5), [1, 1, 2, 3]), ((1, 1, 7), [2, 3, 4]), ((0, 3), [1, 2])]
)
def test_upsample(shape, factors, dtype):
    x = random(*shape, dtype=dtype)
    Trial("FusedUpsample", [x], {"factors": factors}, repeated(x, factors)).check()


@pytest.mark.parametrize("nhwc", [False, True])
def test_a_feature_pyramid_adds_the_finer_level(nhwc):
    coarse, fine = channels_last(random(2, 16, 3, 5)), channels_last(random(2, 16, 6, 10))
    attributes = {"factors": [1, 1, 2, 2], "tail": [step("Add", "anchor", "input1")]}
    expected = repeated(coarse, [1, 1, 2, 2]) + fine
    Trial("FusedUpsample", [coarse, fine], attributes, expected, None, nhwc).check_every_path()


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("FusedConcat", {"axis": 0, "parts": 2}, "cannot be joined along axis 0"),
        ("FusedConcat", {"axis": 2, "parts": 2}, "axis 2 does not fit rank 2"),
        ("FusedConcat", {"axis": 1, "parts": 3}, "reads 'input2'"),
        ("FusedConcat", {"axis": 1}, "cannot have the attributes"),
        ("FusedUpsample", {"factors": [2]}, "cannot be resized"),
        ("FusedUpsample", {"factors": [1, 0]}, "cannot be resized"),
    ],
)
def test_what_does_not_fit_is_refused(op, attributes, message):
    with pytest.raises(ValueError, match=message):
        Trial(op, [random(2, 3), random(2, 4)], attributes).run()
