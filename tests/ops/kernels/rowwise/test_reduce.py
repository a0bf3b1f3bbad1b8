from dataclasses import replace

import pytest
import torch

from support.kernels import ON_GPU, Trial, every_float, random, step
from support.trials import reduction, smooth_l1

LONG = 3_000_017 if ON_GPU else 100_003
"""Enough for several programs to share one sum."""

kinds = pytest.mark.parametrize("kind", ["sum", "mean", "max", "min"])
reductions = pytest.mark.parametrize("reduced", ["none", "mean", "sum"])
directions = pytest.mark.parametrize("gradient", [False, True], ids=["loss", "gradient"])


@kinds
@pytest.mark.parametrize("axes", [[0], [-1], [1, 3], [0, 1, 2, 3], [2]], ids=str)
def test_axes(axes, kind):
    reduction((3, 37, 1, 10), kind, axes).check()


@kinds
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, LONG), 1), ((LONG // 3, 3), 0)], ids=["row", "col"]
)
def test_split_among_programs(shape, axis, kind):
    trial = reduction(shape, kind, [axis])
    assert len(trial.call().plan().launches) > 1
    trial.check()


@every_float
def test_sums_are_fp32_and_repeat_exactly(dtype):
    trial = reduction(random(LONG, dtype=dtype) + 300, "mean", [0])
    trial.check()
    wide = replace(trial, dtype=torch.float32)
    wide.check()
    assert len({wide.run().item() for _ in range(3)}) == 1


@kinds
def test_nan_and_inf(kind):
    x = random(3, 37, 1, 10)
    x[0, 0, 0, 3], x[0, 1, 0, 9], x[1, 2], x[2, 3, 0, 0] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.inf,
    )
    x[2, 3, 0, 1] = -torch.inf
    reduction(x, kind, [-1]).check()


@pytest.mark.parametrize(
    ("kind", "value"), [("sum", 0.0), ("mean", torch.nan), ("max", -torch.inf), ("min", torch.inf)]
)
def test_nothing_to_reduce(kind, value):
    attributes = {"kind": kind, "axes": [1]}
    Trial("FusedReduce", [random(3, 0)], attributes, torch.full((3, 1), value)).check()


def test_prologue_and_epilogue():
    """The prologue makes the zeros that masked lanes read into ones, which must not be counted."""
    x, shift, scale = random(5, 77), random(77), random(5, 1)
    prologue = [step("Sub", "input0", "input1"), step("Exp", "step0")]
    epilogue = [step("Log", "anchor"), step("Mul", "step0", "input2")]
    expected = (x.double() - shift).logsumexp(1, True) * scale
    attributes = {"kind": "sum", "axes": [1], "prologues": [prologue], "epilogue": epilogue}
    Trial("FusedReduce", [x, shift, scale], attributes, expected).check()


def test_every_candidate_and_unaligned():
    trial = reduction((6, 1008), "mean", [1], dtype=torch.float16)
    assert len(trial.check_every_path()) > 1
    replace(trial, aligned=False).check()


@directions
@reductions
@pytest.mark.parametrize("beta", [0.0, 1.5])
def test_smooth_l1(beta, reduced, gradient):
    smooth_l1((7, 187), (7, 187), beta=beta, reduction=reduced, gradient=gradient).check()


@directions
@every_float
def test_smooth_l1_defaults(dtype, gradient):
    smooth_l1((8, 64), (8, 64), dtype=dtype, gradient=gradient).check()


@directions
@pytest.mark.parametrize("reduced", ["none", "mean"])
@pytest.mark.parametrize(("x", "target"), [((5, 1), (3, 1, 7)), ((4, 6), ()), ((), ())], ids=str)
def test_smooth_l1_broadcasts(x, target, reduced, gradient):
    smooth_l1(x, target, reduction=reduced, gradient=gradient).check()


@directions
@reductions
def test_smooth_l1_of_nothing(reduced, gradient):
    smooth_l1((1, 3), (0, 3), reduction=reduced, gradient=gradient).check()


def test_smooth_l1_mean_whose_sum_overflows_fp16():
    trial = smooth_l1((LONG,), (LONG,), dtype=torch.float16)
    assert trial.expected * LONG > torch.finfo(torch.float16).max
    trial.check()


@pytest.mark.parametrize("beta", [1e-42, 1e30])
def test_smooth_l1_with_a_beta_at_the_limits_of_fp32(beta):
    smooth_l1((40,), (40,), beta=beta, reduction="none").check()
    smooth_l1((40,), (40,), beta=beta, reduction="none", gradient=True).check()


@kinds
@every_float
@pytest.mark.parametrize("shape", [(3, 8, 7, 7), (2, 4, 3, 3), (1, 8, 67, 71)], ids=str)
def test_planes_that_share_vectors_keep_to_themselves(shape, dtype, kind):
    x = random(*shape, dtype=dtype)
    x[0, 1, 0, 0], x[0, 2, -1, -1] = torch.nan, torch.inf
    trial = reduction(x, kind, [2, 3])
    assert trial.call().plan().launches[0].arguments["extent"].vector > 1
    trial.check()


@pytest.mark.parametrize("axes", [[1], [2]], ids=["across", "along"])
def test_every_block(axes):
    assert len(reduction((8, 49, 72), "mean", axes).check_every_path()) > 1
