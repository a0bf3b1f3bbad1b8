"""Whatever a user's planner does with an open size, it gets what it would from an int."""

import copy
import dataclasses
import functools
import json
import math
import struct
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import ort_triton
from ort_triton.ep.bridge import answers

from support.sessions import open_session
from support.user_ops import one_node


@triton.jit
def _fill(y, count, value, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.zeros((BLOCK,), tl.float32) + value, index < count)


@triton.jit
def _fill_with_constant(y, count, VALUE: tl.constexpr, BLOCK: tl.constexpr):
    _fill(y, count, VALUE, BLOCK)


@dataclasses.dataclass(frozen=True)
class Rows:
    count: int


@functools.lru_cache
def _remembered(size):
    return size * 2 + 1


def _only_for_ints(size):
    if type(size) is not int:
        raise ValueError("not an int")
    return size


TRACED = {
    "cdiv": lambda n: triton.cdiv(n, 3),
    "next power": triton.next_power_of_2,
    "negated floor": lambda n: -(-n // 4) * 4,
    "bits": lambda n: ((n + 3 & -4 | 1) ^ n) + (n << 2) + (n >> 1) + ~n,
    "powers": lambda n: n**2 + pow(n, 3),
    "divmod": lambda n: sum(divmod(100, n)) + sum(divmod(n, -3)),
    "extremes": lambda n: min(n, 1000) + max(n, 0) + abs(-n),
    "math": lambda n: math.prod([n, 2]) + math.ceil(n) + math.floor(n),
    "dataclass": lambda n: dataclasses.replace(Rows(1), count=n).count + (Rows(n) == Rows(n)),
    "other types": lambda n: n + (n in (None, "all")) + (n != "all") + isinstance(n, int),
}
EXACT = {
    "bit length": lambda n: 1 << (n - 1).bit_length(),
    "exponent": lambda n: 2**n + (1 << n) + pow(n, 2, 7) + n**-1,
    "floats": lambda n: 1 / n + n**0.5 + n * 1.5 + n // 2.0 + float(n) + (n < 5.5) + (n == 8.0),
    "math": lambda n: math.sqrt(n) + math.log2(n) + math.gcd(n, 12) + math.ceil(n / 3) + round(n),
    "numpy": lambda n: np.prod((n, 2)) + np.zeros(n).size + np.int64(3) * n + np.sqrt(n),
    "numpy types": lambda n: np.array([n, n]).dtype.itemsize + np.float32(n) + np.ceil(n),
    "arrays": lambda n: (n == np.arange(6)).sum() + (n != np.arange(7)).sum() + np.arange(n)[-1],
    "torch": lambda n: torch.empty(n, 2).numel() + torch.tensor(n).item(),
    "sequences": lambda n: sum(range(n)) + len([0] * n) + len("abcdefghij"[:n]) + len(bytes(n)),
    "keys": lambda n: {5: 1, 8: 2}.get(n, 3) + (n in {1, 8}) + len({n, 5}),
    "text": lambda n: int(f"{n:02d}" + str(n)) + int("%d" % n),  # noqa: UP031
    "json": lambda n: json.loads(json.dumps({"n": n}))["n"],
    "struct": lambda n: struct.pack("i", n)[0] + n.to_bytes(2, "little")[0],
    "cache": _remembered,
    "copies": lambda n: copy.deepcopy(n) + dataclasses.astuple(Rows(n))[0],
    "fractions": lambda n: float(Fraction(n, 4) + Fraction(1, 2) * n),
    "constexpr": lambda n: int(bool(n == tl.constexpr(8))) + int(bool(n != tl.constexpr(5))) * 2,
    "type": _only_for_ints,
}
SIZES = (5, 8, 1, 7)


def check(planner, expected):
    """How often the planner was asked, by a session whose plans were fixed at the first size."""
    ort_triton.register_op("OfSize", domain="user")(planner)
    session = open_session(one_node("OfSize"))
    ort_triton.warm_up(session, feeds=[{"x": np.zeros(SIZES[0], np.float32)}])
    with mock.patch.object(answers, "plans_for", wraps=answers.plans_for) as asked:
        for size in SIZES:
            [y] = session.run(None, {"x": np.zeros(size, np.float32)})
            np.testing.assert_array_equal(y, np.full(size, expected(size), np.float32))
    return asked.call_count


def passing(function, kernel=_fill):
    def planner(plan, x):
        y = plan.output(x.shape)
        plan.launch(kernel, triton.cdiv(x.size, 4), y, x.size, function(x.size), BLOCK=4)

    return planner


@pytest.mark.parametrize("name", TRACED)
def test_integer_arithmetic_is_repeated_by_the_library(name):
    assert check(passing(TRACED[name]), TRACED[name]) == 0


@pytest.mark.parametrize("name", EXACT)
def test_anything_else_is_planned_again(name):
    assert check(passing(EXACT[name]), EXACT[name]) > 0


@pytest.mark.parametrize("wrapped", [lambda n: n, tl.constexpr], ids=["plain", "wrapped"])
def test_a_size_may_be_compiled_in(wrapped):
    assert check(passing(wrapped, _fill_with_constant), int) == len(SIZES) - 1


def test_a_block_that_covers_the_size_serves_all_that_round_up_to_it():
    def planner(plan, x):
        block = triton.next_power_of_2(x.size)
        plan.launch(_fill, 1, plan.output(x.shape), x.size, x.size, BLOCK=block)

    assert check(planner, int) == 1
