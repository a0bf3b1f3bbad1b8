"""Pools of planes, in which a thread takes a column of outputs."""

import pytest
import torch

from support.kernels import random, step
from support.other_sizes import Layer
from support.trials import average_pool_grad, pool

OVERHANGING = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": True}
VOLUME = {"kernel_shape": [2, 2, 1], "dilations": [1, 2, 1], "pads": [1, 1, 0] * 2}


def columns_for(trial):
    columns = [each for each in trial.call().plan().candidates if each.height > 1]
    assert {each.height for each in columns} == {4, 8}
    return columns


def check_every_column(trial):
    for column in columns_for(trial):
        trial.check(column)


@pytest.mark.parametrize("kind", ["max", "average"])
@pytest.mark.parametrize(
    ("x", "window"), [((2, 5, 28, 13), OVERHANGING), ((2, 2, 3, 7, 5), VOLUME)], ids=["2-D", "3-D"]
)
def test_rows_that_are_no_multiple(x, window, kind):
    check_every_column(pool(x, kind, nhwc=False, **window))


@pytest.mark.parametrize(
    ("x", "window"), [((2, 5, 15, 7), OVERHANGING), ((2, 2, 3, 7, 5), VOLUME)], ids=["2-D", "3-D"]
)
def test_a_gradient(x, window):
    check_every_column(average_pool_grad(x, nhwc=False, **window))


def test_an_epilogue_with_operands_and_an_index_map():
    trial = pool((2, 3, 28, 5), "average", dtype=torch.float16, nhwc=False, **OVERHANGING)
    bias, residual = random(3, 1, 1), random(*trial.expected.shape)
    trial.inputs += [bias, residual]
    trial.attributes["epilogue"] = [
        step("Add", "anchor", "input1"),
        step("Mul", "step0", "input2"),
        step("Roll", "step1", axis=2, start=4),
    ]
    trial.expected = ((trial.expected + bias) * residual).roll(-4, 2)
    check_every_column(trial)


@pytest.mark.parametrize("make", [average_pool_grad, pool], ids=["gradient", "pool"])
def test_one_plan_serves_other_sizes(make):
    kind = ["average"] if make is pool else []
    shapes = [(2, 3, 16, 6), (1, 3, 5, 9), (3, 3, 19, 4)]
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0]}
    trials = [make(x, *kind, nhwc=False, **window) for x in shapes]
    column = columns_for(trials[0])[0]
    assert len(Layer(trials).served_by(trials[0], column, general=True)) == len(trials)
