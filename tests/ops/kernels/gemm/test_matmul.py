from dataclasses import replace

import pytest
import torch

from support.kernels import Trial, every_float, random, step
from support.trials import conv, conv_grad_weight, conv_transpose, convolve, integer_product, matmul

I8, U8 = torch.int8, torch.uint8

SHAPES = [
    ((1, 1), (1, 1)),
    ((130, 67), (67, 35)),
    ((2, 3, 5, 16), (16, 24)),
    ((3, 5, 7), (3, 7, 4)),
    ((2, 1, 4, 5), (3, 5, 6)),
    ((4, 5), (2, 3, 5, 6)),
    ((2, 3, 4, 5), (2, 1, 5, 6)),
    ((6,), (2, 6, 5)),
    ((3, 5, 6), (6,)),
    ((70,), (70,)),
    ((4, 0), (0, 5)),
    ((0, 4), (4, 5)),
    ((3, 4), (4, 0)),
]


@pytest.mark.parametrize(("a", "b"), SHAPES, ids=str)
def test_shapes(a, b):
    matmul(a, b, epilogue=True).check()


@every_float
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_transposed_factors(transposed, dtype):
    matmul((2, 40, 96), (2, 96, 24), dtype=dtype, transposed=transposed).check()


@pytest.mark.parametrize("c", [(), (4,), (4, 1), (4, 4)], ids=str)
def test_gemm(c):
    a, b, c = random(4, 6), random(6, 4), random(*c, seed=1)
    epilogue = [
        step("Mul", "anchor", -0.75),
        step("Mul", "input2", 2.5),
        step("Add", "step0", "step1"),
    ]
    expected = torch.addmm(c.double(), a.double(), b.double(), alpha=-0.75, beta=2.5)
    Trial("FusedMatMul", [a, b, c], {"epilogue": epilogue}, expected).check()


@pytest.mark.parametrize("k", [1, 1027])
def test_split_and_repacked(k):
    matmul((2, 5, k), (2, k, 9), dtype=torch.float16, epilogue=True).check_split_and_repacked()


@pytest.mark.parametrize(("a", "b"), [((4, 0), (0, 5)), ((9,), (9, 3))], ids=str)
def test_every_path(a, b):
    matmul(a, b).check_every_path()


def test_factors_expanded_along_k():
    a, b = random(5, 1).expand(5, 7), random(1, 3).expand(7, 3)
    Trial("FusedMatMul", [a, b], {}, a.double() @ b.double()).check_split_and_repacked()


def test_unaligned():
    trial = matmul((16, 64), (64, 32), dtype=torch.float16, epilogue=True)
    replace(trial, aligned=False).check_every_path()


def test_sums_beyond_the_range_of_fp16():
    a, b = torch.full((3, 1025), 30.0).half(), torch.full((1025, 7), 20.0).half()
    epilogue = [step("Mul", "anchor", 1e-3)]
    Trial(
        "FusedMatMul", [a, b], {"epilogue": epilogue}, torch.full((3, 7), 615.0)
    ).check_split_and_repacked()


@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (lambda: matmul((32, 64), (64, 32)), torch.matmul),
        (lambda: conv((1, 40, 6, 6), (16, 40, 2, 2)), convolve),
        (
            lambda: conv_grad_weight((1, 16, 8, 8), (16, 16, 1, 1)),
            lambda dy, x: torch.einsum("nfyx,ncyx->fc", dy, x)[..., None, None],
        ),
    ],
    ids=["matmul", "conv", "gradient"],
)
def test_tf32_rounds_its_factors(make, reference):
    """With positive factors, truncation would make every result about 7e-4 too small."""
    trial = replace(make(), tf32=True)
    exact = reference(*(x.abs_().double() for x in trial.inputs))
    error = trial.run() / exact - 1
    assert error.mean().abs() < 5e-5
    assert 1e-5 < error.abs().max() < 5e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        lambda: conv((1, 32, 6, 6), (16, 32, 3, 3)),
        lambda: conv_transpose((1, 64, 4, 4), (64, 16, 4, 4), strides=[2, 2]),
        lambda: conv((4, 64, 12, 12), (128, 64, 1, 1), strides=[2, 2]),
        lambda: matmul((1, 512), (512, 100), transposed="b"),
        lambda: matmul((300, 2), (2, 64)),
    ],
    ids=["narrow", "transposed", "strided", "one row", "shallow"],
)
def test_layers_that_cudnn_keeps_in_fp32_are_as_exact(make):
    replace(make(), tf32=True).check()


def test_three_passes_keep_an_infinity():
    a, b = random(1, 16).abs(), random(16, 16).abs()
    b[3, 5] = torch.inf
    Trial("FusedMatMul", [a, b], {}, a.double() @ b.double(), tf32=True).check()


def test_tf32_keeps_nan_and_inf():
    a, b = torch.ones(4, 16), torch.ones(16, 16)
    a[0, 1], a[1, 2] = torch.inf, -torch.inf
    # Adding half a unit to the bits of these NaNs, or cutting their low bits, would lose them.
    a.view(torch.int32)[2:, 3] = torch.tensor([0x7FFFFFFF, 0x7F800001])
    Trial("FusedMatMul", [a, b], {}, a.double() @ b.double(), tf32=True).check()


@pytest.mark.parametrize(
    ("dtypes", "zeros"),
    [
        ((I8, I8), (None, None)),
        ((U8, U8), (None, None)),
        ((U8, I8), ((), None)),
        ((I8, U8), (None, (21,))),
        ((U8, U8), ((), ())),
        ((I8, I8), ((19, 1), (21,))),
    ],
    ids=str,
)
def test_matmul_integer(dtypes, zeros):
    integer_product((2, 19, 150), (150, 21), dtypes, zeros).check()


@pytest.mark.parametrize(
    ("w", "dtypes", "zeros", "attributes"),
    [
        ((8, 32, 3, 3), (I8, I8), (None, None), {"pads": [1] * 4}),
        ((8, 32, 3, 3), (U8, I8), ((), None), {"pads": [1] * 4}),
        ((5, 32, 2, 3), (U8, U8), (None, ()), {"pads": [0, 2, 1, 0], "strides": [2, 1]}),
        ((6, 16, 2, 2), (U8, U8), ((), (6, 1, 1)), {"pads": [1] * 4, "group": 2}),
        ((32, 1, 3, 3), (I8, U8), ((), ()), {"pads": [1] * 4, "group": 32}),
        ((8, 32, 1, 1), (U8, I8), ((), (8, 1, 1)), {"strides": [2, 2]}),
    ],
    ids=["plain", "padded with the zero point", "unsigned", "per filter", "depthwise", "1x1"],
)
def test_conv_integer(w, dtypes, zeros, attributes):
    integer_product((1, 32, 4, 5), w, dtypes, zeros, **attributes).check()


def test_every_integer_path():
    integer_product((7, 37), (37, 5), (U8, U8), ((), (5,))).check_every_path()
    integer_product((1, 3, 5, 4), (4, 3, 3, 3), (U8, I8), ((), ()), pads=[1] * 4).check_every_path()


def test_integer_sums_are_exact_beyond_fp32():
    a, b = torch.full((2, 1025), 255, dtype=U8), torch.full((1025, 3), 255, dtype=U8)
    Trial("FusedMatMul", [a, b], {}, torch.full((2, 3), 1025 * 255 * 255), torch.int32).check()


def test_integer_product_with_a_float_epilogue():
    trial = integer_product((5, 32), (32, 8), (U8, I8), ((), None))
    trial.attributes["epilogue"] = [step("Cast", "anchor", to=1), step("Mul", "step0", 0.01)]
    replace(trial, expected=trial.expected * 0.01, dtype=torch.float32).check()
