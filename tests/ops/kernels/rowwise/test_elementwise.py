import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from ort_triton.ops.spec.formulas import FORMULAS

from support import trials
from support.kernels import Trial, assert_close, channels_last, every_float, random, step


def unary(op, reference, *constants, **attributes):
    return pytest.param(step(op, "input0", *constants, **attributes), reference, id=op)


def nary(op, count, reference):
    return pytest.param(step(op, *(f"input{i}" for i in range(count))), reference, id=op)


FORMULA_CASES = [
    unary("Abs", torch.abs),
    *(
        unary(name, getattr(torch, name.lower()))
        for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh")
    ),
    *(
        unary(name, getattr(torch, name.lower()))
        for name in ("Ceil", "Cos", "Floor", "Round", "Sin", "Tan")
    ),
    unary("Cast", lambda x: x, to=1),
    unary("Cast", lambda x: x != 0, to=9),
    unary("Cast", lambda x: x.half(), to=10),
    unary("Celu", lambda x: F.celu(x, 2.0), alpha=2.0),
    unary("Clip", lambda x: x.clamp(-0.5, 6), -0.5, 6.0),
    unary("Clip", lambda x: x.clamp(max=2), "-inf", 2.0),
    unary("Div", lambda x: x / -0.0, -0.0),
    unary("Elu", lambda x: F.elu(x, 0.7), alpha=0.7),
    unary("Erf", torch.erf),
    unary("Exp", torch.exp),
    unary("Gelu", lambda x: x * torch.special.ndtr(x)),
    unary("Gelu", lambda x: F.gelu(x, approximate="tanh"), approximate="tanh"),
    unary("HardSigmoid", lambda x: (0.2 * x + 0.5).clamp(0, 1)),
    unary("HardSigmoid", F.hardsigmoid, alpha=1 / 6, beta=0.5),
    unary("HardSwish", F.hardswish),
    unary("Identity", lambda x: x),
    unary("IsInf", torch.isinf),
    unary("IsInf", torch.isposinf, detect_negative=0),
    unary("IsInf", torch.isneginf, detect_positive=0),
    unary("IsInf", torch.zeros_like, detect_negative=0, detect_positive=0),
    unary("IsNaN", torch.isnan),
    unary("LeakyRelu", F.leaky_relu),
    *(unary("LeakyRelu", lambda x, a=a: F.leaky_relu(x, a), alpha=a) for a in (0.0, -0.5, 2.5)),
    unary("Log", torch.log),
    unary("Mish", F.mish),
    unary("Neg", torch.neg),
    *(
        unary("Pow", lambda x, n=n: x ** torch.full_like(x, n), n)
        for n in (3.0, 0.0, 0.5, -0.5, -1.0, -3.0, 1.5)
    ),
    unary("Reciprocal", torch.reciprocal),
    unary("Relu", torch.relu),
    unary("Selu", F.selu),
    unary("Shrink", lambda x: F.softshrink(x.nan_to_num(0, math.inf, -math.inf)), bias=0.5),
    unary("Sigmoid", torch.sigmoid),
    unary("Sign", lambda x: x.sign().where(~x.isnan(), x)),
    unary("Softplus", lambda x: F.softplus(x, threshold=50)),
    unary("Softsign", F.softsign),
    unary("Sqrt", torch.sqrt),
    unary("Swish", lambda x: x * torch.sigmoid(1.702 * x), alpha=1.702),
    unary("Tanh", torch.tanh),
    unary("ThresholdedRelu", lambda x: x.where(x > 1, 0)),
    nary("Add", 2, torch.add),
    nary("Div", 2, torch.div),
    nary("Equal", 2, torch.eq),
    pytest.param(step("Mod", "input0", "input1", fmod=1), torch.fmod, id="Mod"),
    nary("Pow", 2, torch.pow),
    nary("Greater", 2, torch.gt),
    nary("GreaterOrEqual", 2, torch.ge),
    nary("Less", 2, torch.lt),
    nary("LessOrEqual", 2, torch.le),
    nary("Max", 3, lambda a, b, c: a.maximum(b).maximum(c)),
    nary("Mean", 3, lambda a, b, c: (a + b + c) / 3),
    nary("Min", 2, torch.minimum),
    nary("Mul", 2, torch.mul),
    nary("PRelu", 2, lambda x, slope: x.where(x > 0, slope * x)),
    nary("Sub", 2, torch.sub),
    nary("Sum", 3, lambda a, b, c: a + b + c),
]
LOGIC_CASES = [
    nary("And", 2, torch.logical_and),
    nary("Or", 2, torch.logical_or),
    nary("Not", 1, torch.logical_not),
    nary("Where", 3, torch.where),
    nary("Xor", 2, torch.logical_xor),
]


def wide_ranging(seed):
    """One row for each magnitude, and then the special values, in another order for each seed."""
    rows = [random(64, scale=scale, seed=seed) for scale in (1e-6, 1e-3, 0.1, 1, 5, 20, 1e4)]
    special = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 0.25])
    return torch.stack([*rows, special.repeat_interleave(8) if seed % 2 else special.repeat(8)])


def test_every_formula_has_a_case():
    assert {case.id for case in FORMULA_CASES + LOGIC_CASES} == FORMULAS.keys()


@pytest.mark.parametrize(("formula", "reference"), FORMULA_CASES)
def test_formula(formula, reference):
    inputs = [wide_ranging(i) for i in range(3) if f"input{i}" in formula["args"]]
    actual = Trial("FusedElementwise", inputs, {"epilogue": [formula]}).run()
    # Row by row, so that large values cannot hide the errors of small ones.
    for got, want in zip(actual, reference(*(x.double() for x in inputs)), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("formula", "reference"), LOGIC_CASES)
def test_formula_on_booleans(formula, reference):
    inputs = [random(70, seed=i) > 0 for i in range(len(formula["args"]))]
    Trial("FusedElementwise", inputs, {"epilogue": [formula]}, reference(*inputs)).check()


def run_step(op, x, *args, **attributes):
    return Trial(
        "FusedElementwise", [x], {"epilogue": [step(op, "input0", *args, **attributes)]}
    ).run()


@pytest.mark.parametrize("op", ["Sin", "Cos", "Tan"])
def test_angles_of_every_size(op):
    powers = 2.0 ** torch.arange(-100, 127.0)[:, None]
    x = (random(227, 64).clamp(-1.9, 1.9) * powers).flatten()
    expected = getattr(torch, op.lower())(x.double())
    is_sound = expected.abs() < 100  # A large angle is reduced to within 3e-9.
    torch.testing.assert_close(
        run_step(op, x).double()[is_sound], expected[is_sound], rtol=6e-7, atol=4e-9
    )


@pytest.mark.parametrize("is_small", [0, 1])
@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_angles_next_to_the_zeros_keep_their_digits(op, is_small):
    x = (torch.arange(-600_000, 600_000, 125).double() * math.pi / 2).float()
    actual = run_step(op, x, is_small=is_small)
    torch.testing.assert_close(
        actual, getattr(torch, op.lower())(x.double()).float(), rtol=3e-7, atol=0
    )
    assert actual.abs().max() == 1


@pytest.mark.parametrize("op", ["Ceil", "Floor", "Round", "Sin", "Tan"])
def test_zeros_keep_their_signs(op):
    x = torch.tensor([0.0, -0.0, 0.25, -0.25, 0.5, -0.5, 1e-30, -1e-30])
    assert torch.equal(run_step(op, x).signbit(), x.signbit())


def test_whole_numbers_at_the_edges():
    x = torch.tensor([1e-40, -1e-40, 0.49999997, 1.5, 2.5, -3.5, 8388607.5, 8388609.0, 3e38])
    for op in ("Ceil", "Floor", "Round"):
        assert torch.equal(run_step(op, x), getattr(torch, op.lower())(x))


@pytest.mark.gpu  # The interpreter's conversion to bf16 does not round to nearest even.
def test_cast_to_bf16_rounds():
    x = wide_ranging(0)
    epilogue = [step("Cast", "input0", to=16)]
    Trial("FusedElementwise", [x], {"epilogue": epilogue}, x.bfloat16()).check()


def test_quotients_that_are_whole_come_out_whole():
    divisors = torch.arange(1.0, 1001.0)
    epilogue = [step("Div", "input0", "input1")]
    assert (
        Trial("FusedElementwise", [7 * divisors, divisors], {"epilogue": epilogue}).run() == 7
    ).all()


@every_float
def test_steps_run_in_fp32(dtype):
    """The square overflows fp16, and the sum loses `x` in bf16."""
    x = random(300, dtype=dtype, scale=4).round()
    epilogue = [
        step("Mul", "input1", "input1"),
        step("Add", "step0", "input0"),
        step("Sub", "step1", "step0"),
    ]
    Trial("FusedElementwise", [x, torch.full_like(x, 1024)], {"epilogue": epilogue}, x).check()


@every_float
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (4099,)], ids=str)
def test_sizes(shape, dtype):
    trials.leaky_relu(shape, dtype=dtype).check()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (random(2, 5, 3, 4), random(5, 1, 1)),
        (random(3, 1, 7), random(4, 1)),
        (random(), random(9, 2)),
        (channels_last(random(2, 5, 9, 8)), random(2, 5, 9, 8, seed=1)),
        (random(6, 20)[:, ::3], random(1, 7).expand(6, 7)),
        (random(4, 8), random(4, 8, dtype=torch.float16, seed=1)),
    ],
    ids=["per channel", "both grow", "scalar", "two layouts", "strided", "two types"],
)
def test_operands(a, b):
    epilogue = [step("Sub", "input0", "input1")]
    Trial("FusedElementwise", [a, b], {"epilogue": epilogue}, a.double() - b.double()).check()


def test_every_block():
    assert len(trials.leaky_relu((5, 1001), dtype=torch.float16).check_every_path()) > 1


def test_unaligned():
    replace(trials.leaky_relu((16, 64), dtype=torch.float16), aligned=False).check()


@pytest.mark.parametrize("to_nhwc", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 3, 9, 7), torch.float16),
        ((1, 80, 8, 9), torch.bfloat16),
        ((2, 5, 70), torch.float32),
        ((2, 16, 3, 3), torch.uint8),
        ((2, 3, 2, 2), torch.int32),
    ],
    ids=str,
)
def test_layout_change_is_exact(shape, dtype, to_nhwc):
    trial = trials.layout_change(shape, dtype=dtype, to_nhwc=to_nhwc)
    assert torch.equal(trial.run(), trial.expected)
