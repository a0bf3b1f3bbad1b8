"""Formulas that save instructions: a division by a literal, and a GELU for 16 bits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ort_triton.ops.planning.plan import Output, leaves
from ort_triton.ops.spec.code import Code

from support.kernels import Trial, random, step
from support.trials import matmul

LARGEST = torch.finfo(torch.float32).max
DIVISORS = [3.0, 255.0, 0.1, 0.7, 8**0.5, 1.0, 2.0**-20, 1e6, 1e7, -3.0]


def divided(x, divisor):
    return Trial("FusedElementwise", [x], {"epilogue": [step("Div", "input0", divisor)]}).run()


def assert_exact_quotients(x, divisor):
    actual, expected = divided(x, divisor), torch.from_numpy(x.numpy() / np.float32(divisor))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[x == x], expected.signbit()[x == x])


def with_neighbours(x):
    return torch.cat([x, x.nextafter(2 * x), x.nextafter(0 * x)])


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("divisor", DIVISORS)
def test_a_quotient_is_correctly_rounded(divisor):
    special = torch.tensor([0.0, torch.inf, torch.nan, LARGEST, 1e38])
    scattered = random(400) * 2.0 ** torch.linspace(-80, 120, 400)
    x = torch.cat([special, scattered, with_neighbours(torch.arange(1.0, 200) * divisor)])
    assert_exact_quotients(torch.cat([x, -x]), divisor)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("divisor", [0.7, 0.03])
def test_a_quotient_overflows_no_sooner_than_it_must(divisor):
    assert_exact_quotients(with_neighbours(torch.tensor([LARGEST]) * divisor), divisor)


@pytest.mark.parametrize("divisor", [3.0, 0.1])
def test_a_tiny_quotient_is_off_by_its_last_bit_or_flushed(divisor):
    """Below about 2^-100 the correction underflows, and a GPU's multiply-add keeps no subnormal."""
    x = random(1000) * 2.0 ** torch.linspace(-149, -100, 1000)
    tiny = torch.finfo(x.dtype).tiny
    torch.testing.assert_close(divided(x, divisor), x / divisor, rtol=2**-23, atol=tiny)


def test_the_coarse_series_is_within_a_millionth():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([1e4, -1e4, 3e38, -3e38])])
    epilogue = [step("Gelu", "input0", is_coarse=1)]
    actual = Trial("FusedElementwise", [x], {"epilogue": epilogue}).run()
    exact = x.double() * torch.special.ndtr(x.double())
    assert ((actual - exact).abs() <= 1e-6 * x.abs().clamp(min=1)).all()


def codes_of(steps, *dtypes):
    trial = matmul((40, 32), (32, 32), dtype=torch.float16)
    trial.attributes["epilogue"] = steps
    plan = replace(trial.call(), outputs=[Output(np.dtype(each)) for each in dtypes]).plan()
    return [x for x in leaves(tuple(plan.launches[-1].arguments.values())) if isinstance(x, Code)]


@pytest.mark.parametrize(
    ("after", "dtypes", "is_coarse"),
    [
        ([], ["f2"], True),
        ([step("Mul", "step0", "anchor"), step("Transpose", "step1", perm=[1, 0])], ["f2"], True),
        ([], ["f4"], False),
        ([step("Sub", "step0", "anchor")], ["f2"], False),
        ([step("Return", "anchor", "step0")], ["f2", "f4"], False),
    ],
    ids=["fp16", "a product and a move", "fp32", "a difference", "a second result in fp32"],
)
def test_only_a_result_of_16_bits_gets_the_coarse_series(after, dtypes, is_coarse):
    plain, coarse = (
        codes_of([step("Gelu", "anchor", **given), *after], *dtypes)
        for given in ({}, {"is_coarse": 1})
    )
    assert plain and (plain == coarse) == is_coarse
