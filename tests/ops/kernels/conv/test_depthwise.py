"""Depthwise convolutions with several filters for each channel."""

import pytest
import torch

from support.trials import conv, integer_product

WINDOW = {"group": 3, "pads": [1, 0, 1, 1], "strides": [1, 2]}
multipliers = pytest.mark.parametrize("multiplier", [2, 3, 4, 8])


def check_every_column(trial):
    assert [each.kernel.__name__ for each in trial.call().plan().launches] == ["_depthwise"]
    assert len(trial.check_every_path()) > 1


@multipliers
def test_floats(multiplier):
    x, w = (2, 3, 9, 2), (3 * multiplier, 1, 2, 2)
    check_every_column(conv(x, w, dtype=torch.float16, nhwc=multiplier != 4, **WINDOW))


@multipliers
def test_bytes_with_zero_points(multiplier):
    x, w = (1, 3, 9, 2), (3 * multiplier, 1, 2, 1)
    dtypes = torch.uint8, torch.int8
    check_every_column(integer_product(x, w, dtypes, ((), (w[0], 1, 1)), **WINDOW))


@pytest.mark.parametrize(
    ("x", "w"),
    [((2, 5, 130), (30, 1, 3)), ((2, 2, 3, 4, 9), (8, 1, 2, 2, 1)), ((2, 1, 6, 5), (8, 1, 2, 2))],
    ids=["1-D", "3-D", "one channel"],
)
def test_other_ranks_and_an_epilogue(x, w):
    conv(x, w, group=x[1], epilogue=True).check()
