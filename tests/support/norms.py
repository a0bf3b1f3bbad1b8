"""Steer a norm or a softmax onto each of its kernels."""

from unittest import mock

import pytest

from ort_triton.ops.kernels.rowwise import normalise

layouts = pytest.mark.parametrize("last", [True, False], ids=["channels-last", "channels-first"])


def kernels_of(trial, choice=None):
    return [launch.kernel.__name__ for launch in trial.call().plan(choice).launches]


def check_in_parts_and_whole(trial):
    """For long rows. With the smallest block, each of three parts takes several steps."""
    *shared, whole = trial.call().plan().candidates
    assert kernels_of(trial, repr(whole)) == ["normalise_streamed"]
    trial.check(repr(whole))
    smallest = repr(min(shared, key=lambda block: block.warps * block.chunks))
    with mock.patch.object(normalise, "count_parts", return_value=3):
        assert kernels_of(trial, smallest) == ["measure_parts", "normalise_parts"]
        trial.check(smallest)
