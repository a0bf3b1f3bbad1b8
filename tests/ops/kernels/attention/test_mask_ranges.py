"""Blocks of keys that a mask hides are skipped, unless they could still change the result."""

from unittest import mock

import pytest
import torch

from ort_triton.ops.kernels.attention import blocking, running_softmax
from ort_triton.ops.kernels.attention.attention_kernel import Block

from support.kernels import ON_GPU, Trial, random, step
from support.other_sizes import Layer

BLOCK = Block(16, 16, 4, 1)
SCALED = [step("Mul", "anchor", 0.25)]
ADDITIVE = [*SCALED, step("Add", "step0", "input3")]
BOOLEAN = [*SCALED, step("Where", "input3", "step0", "-inf")]
KEYS = torch.arange(70)
MIDDLE = (KEYS >= 20) & (KEYS < 40)


@pytest.fixture(autouse=True)
def _few_keys():
    with mock.patch.object(blocking, "_FEWEST_SURVEYED", 16):
        yield


def factors(batch=1, heads=1, queries=18, keys=70):
    shapes = [(batch, heads, rows, 16) for rows in (queries, keys, keys)]
    return [random(*s, dtype=torch.float16, seed=i) + 2 * (i == 2) for i, s in enumerate(shapes)]


def bias_of(keep, hidden=-torch.inf):
    return torch.where(keep, 0.0, hidden)


def weights_of(q, k, bias):
    return (q.double() @ k.double().mT * 0.25 + bias).softmax(-1)


def masked(q, k, v, mask, **attributes):
    is_boolean = mask.dtype == torch.bool
    expected = weights_of(q, k, bias_of(mask) if is_boolean else mask) @ v.double()
    attributes = {"scores": BOOLEAN if is_boolean else ADDITIVE} | attributes
    return Trial("FusedAttention", [q, k, v, mask], attributes, expected)


def check(trial, blocks=None, block=BLOCK):
    """Only the interpreter's products can be counted."""
    if ON_GPU or blocks is None:
        trial.check_launches(3, block)
        return
    with mock.patch.object(running_softmax, "float_dot", wraps=running_softmax.float_dot) as dot:
        trial.check_launches(3, block)
    assert dot.call_count == 2 * blocks


def window(queries, keys, reach):
    return (torch.arange(queries)[:, None] - torch.arange(keys)).abs() <= reach


@pytest.mark.parametrize("hidden", [None, -torch.inf, -65504, -1e4])
def test_a_sliding_window(hidden):
    keep = window(40, 70, 5)
    mask = keep if hidden is None else bias_of(keep, hidden).half()
    check(masked(*factors(heads=2, queries=40), mask), blocks=2 * (2 + 3 + 2))


@pytest.mark.parametrize("keys", [64, 70])
def test_padding_on_either_side(keys):
    first, end = torch.tensor([[0, 47, 16], [17, keys, 32]]).view(2, 3, 1, 1, 1)
    keep = (KEYS[:keys] >= first) & (KEYS[:keys] < end)
    check(masked(*factors(3, queries=16, keys=keys), keep), blocks=2 + (2 + (keys > 64)) + 1)


def test_an_edge_that_is_narrower_than_a_block():
    keep = torch.stack([KEYS > 65, KEYS < 3]).view(2, 1, 1, 70)
    check(masked(*factors(2, queries=16), keep), blocks=2, block=Block(16, 32, 4, 2))


def test_a_bias_that_hides_nothing():
    check(masked(*factors(queries=16), random(70, scale=10)), blocks=5)


@pytest.mark.parametrize(
    ("hidden", "attributes"),
    [
        (-torch.inf, {}),
        (-torch.inf, {"zero_nan_rows": True}),
        (-1000.0, {}),
        (-1e4, {"visible": [step("Greater", "input3", -1e4)]}),
    ],
    ids=["NaN", "zeroed", "finite", "invisible"],
)
def test_a_row_that_is_all_masked(hidden, attributes):
    keep = MIDDLE.repeat(18, 1)
    keep[17] = False
    trial = masked(*factors(heads=2), bias_of(keep, hidden), **attributes)
    if attributes:
        trial.expected[:, :, 17] = 0
    check(trial)


def test_a_visible_key_counts_even_without_a_weight():
    trial = masked(*factors(queries=16), bias_of(MIDDLE), visible=[step("Identity", "input4")])
    trial.inputs.append(KEYS == 50)
    check(trial, blocks=3)


def test_no_key_is_skipped_if_its_product_may_make_it_visible():
    q, k, v = (x.abs() for x in factors(queries=16))
    k[..., 16:48, :] *= -1
    masked(q, k, v, bias_of(MIDDLE), visible=[step("Relu", "anchor")]).check_launches(1, BLOCK)


@pytest.mark.parametrize("key", [3, 69])
def test_a_hidden_key_that_outweighs_its_mask(key):
    q, k, v = factors()
    q[..., 0], k[..., 0] = 0, 0
    q[..., 5, 0], k[..., key, 0] = -256, -256
    trial = masked(q, k, v, bias_of(MIDDLE, -1e4))
    assert torch.equal(trial.expected[..., 5, :], v[..., key, :].double())
    check(trial)


def test_shown_keys_that_score_below_the_hidden_ones():
    q, k, v = factors()
    q[..., 0], k[..., 0] = 0, 0
    q[..., 5, 0], k[..., 16:48, 0] = 256, -256
    check(masked(q, k, v, bias_of(MIDDLE, -1e4)))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(("index", "key"), [(1, 3), (2, 69), (3, 60)], ids=["k", "v", "mask"])
def test_what_is_hidden_and_not_finite_still_shows(index, key, bad):
    inputs = [*factors(queries=16), bias_of(MIDDLE)[:, None]]
    inputs[index][..., key, 0] = bad
    trial = masked(*inputs[:3], inputs[3][:, 0])
    assert trial.expected.isnan().any()
    check(trial)


def test_a_mask_through_index_maps():
    q, k, v = factors(heads=2, queries=16)
    trial = masked(q, k, v, window(16, 70, 5).roll(32, 1))
    trial.inputs[3] = window(16, 70, 5).T.contiguous()
    moves = [step("Transpose", "input3", perm=[1, 0]), step("Roll", "step0", axis=1, start=38)]
    trial.attributes["prologues"] = [[], [], [], moves]
    check(trial, blocks=2 * 2)


def test_a_mask_from_positions():
    trial = masked(*factors(heads=2, queries=40), window(40, 70, 5))
    del trial.inputs[3]
    queries, keys = ({"op": "Dim", "args": [name, 2]} for name in ("input0", "input1"))
    trial.attributes["scores"] = [
        *SCALED,
        step("Range", start=0, limit=queries, delta=1, type="int64"),
        step("Reshape", "step1", shape=[-1, 1]),
        step("Range", start=0, limit=keys, delta=1, type="int64"),
        step("Sub", "step2", "step3", type="int64"),
        step("Abs", "step4", type="int64"),
        step("LessOrEqual", "step5", 5, type="int64"),
        step("Where", "step6", "step0", "-inf"),
    ]
    check(trial, blocks=2 * (2 + 3 + 2))


@pytest.mark.parametrize("general", [False, True], ids=["best", "general"])
def test_one_plan_serves_other_sizes(general):
    def trial(batch, queries, keys):
        keep = torch.stack([window(queries, keys, 3).roll(17 * i, 1) for i in range(batch)])
        return masked(*factors(batch, 2, queries, keys), keep[:, None])

    trials = [trial(*each) for each in [(2, 18, 40), (2, 17, 53), (1, 20, 33), (2, 1, 35)]]
    served = Layer(trials).served_by(trials[0], BLOCK, general)
    assert len(served) > 1
