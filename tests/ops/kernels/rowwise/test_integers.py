"""Steps with an integer type, against Python's integers."""

import inspect
import itertools
import math
import operator

import numpy as np
import pytest
import torch

from ort_triton.ops.spec.formulas import INTEGERS
from ort_triton.ops.spec.integer_formulas import INTEGER_FORMULAS

from support.kernels import Trial, numpy_dtype, random, step

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
NUMBERS = {dtype: number for number, dtype in INTEGERS.items()}


def quotient(a, b):
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


CASES = [
    ("Abs", abs, {}),
    ("Add", operator.add, {}),
    ("BitwiseAnd", operator.and_, {}),
    ("BitwiseNot", operator.invert, {}),
    ("BitwiseOr", operator.or_, {}),
    ("BitwiseXor", operator.xor, {}),
    ("Clip", lambda x, low, high: min(max(x, low), high), {}),
    ("Div", quotient, {}),
    ("Equal", operator.eq, {}),
    ("Greater", operator.gt, {}),
    ("GreaterOrEqual", operator.ge, {}),
    ("Identity", operator.pos, {}),
    ("Less", operator.lt, {}),
    ("LessOrEqual", operator.le, {}),
    ("Max", lambda a, b, c: max(a, b, c), {}),
    ("Min", lambda a, b: min(a, b), {}),
    ("Mod", lambda a, b: b and a % b, {}),
    ("Mod", lambda a, b: b and a - quotient(a, b) * b, {"fmod": 1}),
    ("Mul", operator.mul, {}),
    ("Neg", operator.neg, {}),
    ("Relu", lambda x: max(x, 0), {}),
    ("Sign", lambda x: (x > 0) - (x < 0), {}),
    ("Sub", operator.sub, {}),
]


def wrapped(numbers, dtype):
    return torch.from_numpy(np.array([n % 2**64 for n in numbers], "u8").astype(numpy_dtype(dtype)))


def edges(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return wrapped([0, 1, -1, 2, 7, -7, 8, 21, low, low + 1, high // 3, high - 1, high], dtype)


def typed(op, dtype, *args, **attributes):
    return step(op, *args, type=numpy_dtype(dtype).name, **attributes)


def run(steps, *inputs, dtype=None):
    return Trial("FusedElementwise", list(inputs), {"epilogue": steps}, dtype=dtype).run()


def test_every_formula_has_a_case():
    others = {"BitShift", "Cast", "Pow", "Where"}
    assert {op for op, _, _ in CASES} | others == INTEGER_FORMULAS.keys()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("op", "reference", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_formula(op, reference, attributes, dtype):
    arity = len(inspect.signature(reference).parameters)
    rows = list(itertools.product(edges(dtype).tolist(), repeat=arity))
    inputs = [wrapped(column, dtype) for column in zip(*rows, strict=True)]
    actual = run([typed(op, dtype, *(f"input{i}" for i in range(arity)), **attributes)], *inputs)
    assert torch.equal(actual, wrapped(itertools.starmap(reference, rows), dtype))


def test_a_shift_by_the_width_or_more_leaves_nothing():
    x, counts = edges(torch.uint8)[:, None], edges(torch.uint8)
    for direction, shift in (("LEFT", operator.lshift), ("RIGHT", operator.rshift)):
        steps = [typed("BitShift", torch.uint8, "input0", "input1", direction=direction)]
        pairs = itertools.product(x.flatten().tolist(), counts.tolist())
        expected = wrapped(itertools.starmap(shift, pairs), torch.uint8)
        assert torch.equal(run(steps, x, counts).flatten(), expected)


def test_literals_have_64_bits():
    x, factor = edges(torch.int64), 6364136223846793005
    steps = [
        typed("Pow", torch.int64, "input0", 3),
        typed("Mul", torch.int64, "step0", factor),
        typed("Less", torch.int64, "input0", 2**63 - 1),
        typed("Where", torch.int64, "step2", "step1", -(2**63) + 1),
    ]
    expected = [n**3 * factor if n < 2**63 - 1 else -(2**63) + 1 for n in x.tolist()]
    assert torch.equal(run(steps, x), wrapped(expected, torch.int64))


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.permutations([torch.uint8, *SIGNED[::3]], 2))
)
def test_cast_between_integers_wraps(source, target):
    x, steps = edges(source), [typed("Cast", source, "input0", to=NUMBERS[numpy_dtype(target)])]
    assert torch.equal(run(steps, x, dtype=target), wrapped(x.tolist(), target))


@pytest.mark.parametrize("target", SIGNED, ids=str)
def test_cast_from_floats_truncates_and_saturates(target):
    x = torch.tensor([0.9, -0.9, 300.7, -129.5, 2.0**31, 2.0**40, 2.0**63, -1e30, 1e30, math.nan])
    limit = 2 ** (max(torch.iinfo(target).bits, 32) - 1)
    expected = [max(-limit, min(int(n), limit - 1)) for n in x.nan_to_num().tolist()]
    actual = run([step("Cast", "input0", to=NUMBERS[numpy_dtype(target)])], x, dtype=target)
    assert torch.equal(actual, wrapped(expected, target))


def test_a_step_without_a_type_computes_in_fp32():
    x = torch.tensor([7, 2**24 + 1], dtype=torch.int32)
    assert run([step("Div", "input0", 2)], x, dtype=torch.float32).tolist() == [3.5, 2**23]


def test_computed_indices():
    table, ids = random(7, 16), edges(torch.int64)
    steps = [typed("Mod", torch.int64, "input1", 7), step("Gather", "input0", "step0")]
    assert torch.equal(run(steps, table, ids), table[ids % 7])


@pytest.mark.parametrize("repeats", [1, 3], ids=["in the kernel", "in a second launch"])
def test_an_integer_product_stays_exact(repeats):
    a, b = (random(*shape, dtype=torch.uint8) | 128 for shape in ((5, 1001), (1001, 8)))
    bias = random(repeats, 1, 8, dtype=torch.int32)[0 if repeats == 1 else ...]
    epilogue = [typed("Add", torch.int32, "anchor", "input2")]
    trial = Trial("FusedMatMul", [a, b, bias], {"epilogue": epilogue}, dtype=torch.int32)
    assert torch.equal(trial.run(), a.int() @ b.int() + bias)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (step("Add", "input0", 1, type="int128"), "the type 'int128' is not one of"),
        (step("Add", "input0", 0.5, type="int32"), "0.5 is not of type int32"),
        (step("Exp", "input0", type="int32"), "Exp cannot compute in int32"),
        (step("BitwiseNot", "input0"), "BitwiseNot cannot compute in float32"),
    ],
)
def test_a_step_that_does_not_fit_its_type_is_refused(bad, message):
    with pytest.raises(ValueError, match=message):
        run([bad], edges(torch.int32))
