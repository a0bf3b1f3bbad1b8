"""Attention on bytes, and with a program between its softmax and its values."""

import pytest
import torch

from support.flips import assert_same_but_for_flips
from support.kernels import Trial, random, step

SCALE = 2.0**-13
ZEROS = [-3, 200, 127]
ROUNDED = [
    step("QuantizeLinear", "anchor", 1 / 256, -128, to=3),
    step("DequantizeLinear", "step0", 1.0, -128),
]


def factors(queries, keys, head_size=20):
    shapes = (1, queries, head_size), (1, keys, head_size), (1, keys, 24)
    types = torch.int8, torch.uint8, torch.int8
    return [random(*shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True)]


def centred(inputs):
    return [x.double() - zero for x, zero in zip(inputs, ZEROS, strict=True)]


def on_bytes(inputs, expected=None, **attributes):
    given = {"scores": [step("Mul", "anchor", SCALE)], "zeros": ZEROS, **attributes}
    return Trial("FusedAttention", inputs, given, expected, torch.float32)


@pytest.mark.parametrize(("queries", "keys"), [(70, 16), (5, 197), (5, 300), (1, 1), (3, 0)])
def test_rounded_weights_give_exact_sums(queries, keys):
    q, k, v = centred(inputs := factors(queries, keys))
    expected = ((q @ k.mT * SCALE).softmax(-1) * 256).round().clamp(max=255) @ v
    trial = on_bytes(inputs, weights=ROUNDED)
    candidates = trial.call().plan().candidates
    for block in map(repr, candidates[:3] if keys else ()):
        assert_same_but_for_flips(trial.run(block), expected.float(), most_steps=255)
    assert torch.equal(trial.run(), expected.float())


@pytest.mark.parametrize("future", [[], [step("Mul", "anchor", SCALE), step("Sub", "step0", 9.0)]])
def test_bytes_under_a_running_softmax(future):
    q, k, v = centred(inputs := factors(70, 150))
    bias = torch.full((70, 150), -9 if future else -torch.inf).triu(1)
    actual = on_bytes(inputs, causal=True, future=future).run()
    expected = (q @ k.mT * SCALE + bias).softmax(-1) @ v
    torch.testing.assert_close(actual.double(), expected, rtol=2**-10, atol=2**-6)


@pytest.mark.parametrize("keys", [21, 270])
def test_any_program_weighs_only_the_keys_that_exist(keys):
    q, k, v, gates = random(2, 5, 8), random(2, keys, 8), random(2, keys, 4), random(2, 1, keys)
    weights = [step("Log", "anchor"), step("Mul", "step0", "input3")]
    expected = ((q.double() @ k.double().mT).log_softmax(-1) * gates) @ v.double()
    Trial("FusedAttention", [q, k, v, gates], {"weights": weights}, expected).check()


@pytest.mark.parametrize("keys", [21, 270])
@pytest.mark.parametrize("guard", [None, "zero_masked_rows", "zero_nan_rows"])
def test_rows_are_zeroed_before_the_program(guard, keys):
    q, k, v, bias = random(1, 3, 8), random(1, keys, 8), random(1, keys, 4), torch.zeros(3, keys)
    bias[0], bias[1, 2], bias[2, :-1] = -torch.inf, torch.nan, -torch.inf
    shares = (q.double() @ k.double().mT + bias).softmax(-1)
    shares[:, : {None: 0, "zero_masked_rows": 1, "zero_nan_rows": 2}[guard]] = 0
    attributes = {"scores": [step("Add", "anchor", "input3")], "weights": [step("Cos", "anchor")]}
    attributes |= {guard: True} if guard else {}
    Trial("FusedAttention", [q, k, v, bias], attributes, shares.cos() @ v.double()).check()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"zeros": [0, 0]}, "an integer for each"),
        ({"zeros": [0, -1, 0]}, "uint8 cannot have the zero -1"),
        ({"weights": ROUNDED, "causal": True}, "rules out 'causal'"),
        ({"weights": [step("Reshape", "anchor", shape=[1, 1, 2, 2])]}, "keep the shape"),
    ],
)
def test_what_is_refused(attributes, message):
    with pytest.raises(ValueError, match=message):
        on_bytes(factors(2, 2), **attributes).call().plan()
