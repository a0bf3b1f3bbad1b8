"""Simplifying an index never changes its value, and undoes what reshapes do."""

import itertools
import operator
import random

import pytest

from ort_triton.ops.maps.indices import Index, Number, flatten, unflatten
from ort_triton.ops.planning.dynamic import Dynamic
from ort_triton.ops.spec.code import Expr

SIZES = (2, 6, 8)
PRIMITIVES = {
    "add": operator.add,
    "mul": operator.mul,
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "constant": int,
}


def value_of(expr, given):
    if not isinstance(expr, Expr) or isinstance(expr, Number) or expr in given:
        return given.get(expr, getattr(expr, "value", expr))
    name, _, kind = expr.primitive.partition(".")
    args = [value_of(arg, given) for arg in expr.args]
    assert not kind.startswith("u") or min(args) >= 0, "the kernel divides without a sign"
    return PRIMITIVES[name](*args)


def random_formula(rng, depth):
    """A function of three indices, or of three ints."""
    if not depth:
        return operator.itemgetter(rng.randrange(len(SIZES)))
    left, right = (random_formula(rng, rng.randrange(depth)) for _ in range(2))
    n = rng.choice([int, int, Dynamic])(rng.choice([1, 2, 3, 4, 6, 8, 12, 48]))
    return rng.choice(
        [
            lambda at: left(at) * n + right(at),
            lambda at: left(at) * -n + right(at),
            lambda at: left(at) - n,
            lambda at: (left(at) * n + right(at)) // 6,
            lambda at: left(at) // n,
            lambda at: left(at) % n,
            lambda at: left(at) // n * n + left(at) % n,
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_an_index_has_the_value_and_the_bounds_of_its_formula(seed):
    rng, variables = random.Random(seed), [Expr("given") for _ in SIZES]
    for _ in range(60):
        formula = random_formula(rng, 5)
        index = formula(list(map(Index.within, SIZES, variables)))
        for at in itertools.product(*map(range, SIZES)):
            assert value_of(index.expr, dict(zip(variables, at, strict=True))) == formula(at)
            assert index.low <= formula(at) <= index.high


@pytest.mark.parametrize("size", [int, Dynamic])
@pytest.mark.parametrize("detour", [(96,), (4, 24), (3, 32), (2, 3, 2, 2, 4), (1, 8, 1, 12)])
def test_a_reshape_and_its_inverse_leave_no_division(detour, size):
    shape = (size(SIZES[0]), *SIZES[1:])
    at = tuple(Index.within(n, Expr("given")) for n in shape)
    there = unflatten(flatten(at, shape), detour)
    assert unflatten(flatten(there, detour), shape) == at


def test_an_index_takes_64_bits_only_if_it_needs_them():
    row = Index.within(2**16, Expr("given"))
    assert [(row * n).type for n in (2**14, 2**15, -(2**16))] == ["int32", "int64", "int64"]
