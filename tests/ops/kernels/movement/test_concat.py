import pytest
import torch

from support.kernels import Trial, channels_last, every_float, random, step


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
def test_matches_torch(shapes, axis, dtype):
    joined(shapes, axis, dtype).check()


@pytest.mark.parametrize("nhwc", [False, True])
def test_parts_of_any_layout_and_an_epilogue_in_every_block_size(nhwc):
    trial = joined([(2, 32, 5, 3), (2, 8, 5, 3), (2, 64, 5, 3)], 1, torch.float16)
    scale = random(104, 1, 1, dtype=torch.float16)
    trial.inputs = [*map(channels_last, trial.inputs[:2]), trial.inputs[2], scale]
    trial.attributes["epilogue"] = [step("Mul", "anchor", "input3"), step("Relu", "step0")]
    trial.expected, trial.channels_last = (trial.expected * scale).relu(), nhwc
    trial.check_every_path()


def test_an_epilogue_that_enlarges_the_result():
    trial, rows = joined([(1, 5), (1, 3)], 1), random(4, 1)
    trial.inputs.append(rows)
    trial.attributes["epilogue"] = [step("Add", "anchor", "input2")]
    trial.expected = trial.expected + rows
    trial.check()


def test_empty_parts():
    joined([(2, 0), (2, 3), (2, 0), (2, 1)], 1).check()
    joined([(2, 0), (2, 0)], 1).check()
    joined([(0, 2), (0, 3)], 1).check()
    x = random(2, 3)
    Trial("FusedConcat", [random(0, 0), x], {"axis": 1, "parts": 2}, x).check()


@pytest.mark.parametrize(
    ("second", "attributes", "message"),
    [
        (random(3, 3), {}, "cannot be joined along axis 1"),
        (random(2, 3, 1), {}, "'axis' is 1, which does not fit"),
        (random(2, 3), {"axis": 2}, "'axis' is 2, which does not fit"),
        (random(2, 3), {"parts": 3}, "'parts' is 3"),
        (random(2, 3).half(), {}, "a part is float16"),
    ],
)
def test_parts_that_do_not_fit_are_refused(second, attributes, message):
    with pytest.raises(ValueError, match=message):
        Trial("FusedConcat", [random(2, 3), second], {"axis": 1, "parts": 2} | attributes).run()
