"""Attention with a cache, with lengths, and for a few queries."""

import pytest
import torch

from ort_triton.ops.kernels.attention.attention_kernel import Block
from ort_triton.ops.kernels.attention.decode_kernel import Split

from support.candidates import plan_with
from support.decoding import SCALE, Step, attended
from support.kernels import ON_GPU, Trial, every_float, random, step

WHOLE, SHARED, BLOCKS = Split(1, 16, 2), Split(3, 16, 1), Block(16, 16, 4, 1)
STEP, SPLIT_STEP = ["decode_kernel"], ["decode_kernel", "merge_kernel"]
PROMPT = ["_update_cache", "attention_kernel"]
either_split = pytest.mark.parametrize("split", [WHOLE, SHARED], ids=["whole", "split"])
either_binding = pytest.mark.parametrize("in_place", [True, False], ids=["in place", "apart"])


@every_float
def test_a_step_is_one_launch(dtype):
    is_rounded_exactly = ON_GPU or dtype != torch.bfloat16  # The interpreter truncates to that.
    kernels = Step(lengths=(23,), dtype=dtype, rotated=is_rounded_exactly).check(in_place=True)
    lacks_tensor_cores = ON_GPU and dtype == torch.float32  # TF32 is off.
    assert kernels == (["_update_cache", "attention_kernel"] if lacks_tensor_cores else STEP)


@either_split
@either_binding
def test_rows_of_different_lengths(split, in_place):
    kernels = Step(past=50, lengths=(50, 1, 33), heads=(3, 1)).check(split, in_place)
    assert kernels == (STEP if split is WHOLE else SPLIT_STEP)


@either_split
@pytest.mark.parametrize(
    "options",
    [
        {"new": 3, "lengths": (34, 2), "heads": (2, 1)},
        {"new": 9, "lengths": (38,), "heads": (2, 1), "rotated": True},
        {"new": 3, "lengths": (40, 2), "heads": (2, 1), "window": 20},
        {"new": 2, "past": 0, "capacity": 5, "lengths": (2,)},
        {"new": 2, "past": 32, "capacity": 34, "lengths": (34,), "biased": True},
        {"new": 2, "past": 31, "biased": True, "causal": False, "head_size": 24},
        {"past": 0, "heads": (2, 2)},
    ],
    ids=str,
)
def test_a_few_new_rows(options, split):
    Step(**options).check(split)


@pytest.mark.parametrize(
    ("options", "in_place"),
    [
        ({"new": 20, "past": 24, "lengths": (20, 7), "rotated": True}, True),
        ({"new": 20, "past": 60, "lengths": (57,)}, False),
        ({"new": 35, "past": 90, "lengths": (85, 3), "window": 40}, True),
        ({"new": 35, "past": 40, "lengths": (36,), "window": 3}, True),
        ({"new": 17, "past": 19, "biased": True}, False),
        ({"new": 17, "past": 40, "lengths": (35,), "causal": False}, False),
    ],
    ids=str,
)
def test_a_prompt(options, in_place):
    assert Step(heads=(2, 1), **options).check(BLOCKS, in_place) == PROMPT


@pytest.mark.parametrize(("new", "choice"), [(1, WHOLE), (1, SHARED), (17, BLOCKS)], ids=str)
def test_a_length_that_does_not_fit_stops_its_own_item_and_writes_nothing(new, choice):
    stopped = Step(new, past=20, lengths=(21, 20, -1, 2**31 - 1), heads=(1, 1))
    assert stopped.expected(True)[0].isnan().flatten(1).all(1).tolist() == [True, False, True, True]
    stopped.check(choice, in_place=True)


def test_a_past_that_is_shorter_than_its_length_says_stops():
    Step(past=4, capacity=9, lengths=(9, 5)).check()


def test_many_keys_are_split_and_every_way_agrees():
    long = Step(past=1100, lengths=(150,), heads=(2, 1), head_size=64)
    splits = long.call().plan().candidates
    assert splits[0].parts > 1 and any(split.parts == 1 for split in splits)
    for split in (splits[0], splits[-2]):
        long.check(repr(split), in_place=True)


@pytest.mark.parametrize(("queries", "choice"), [(2, SHARED), (18, BLOCKS)], ids=str)
def test_lengths_without_a_cache(queries, choice):
    q, k, v = (
        random(2, heads, rows, 16, seed=rows).half()
        for heads, rows in [(2, queries), (1, 41), (1, 42)]
    )
    v, lengths = v[:, :, :41] + 2, [40, 19]
    expected = [
        attended(q[i], k[i, :, :n], v[i, :, :n], n - queries) for i, n in enumerate(lengths)
    ]
    k[1, :, 19:], v[1, :, 19:] = torch.nan, torch.nan
    attributes = {"scores": [step("Mul", "anchor", SCALE)], "causal": True, "lengths": 3}
    inputs = [q, k, v, torch.tensor(lengths)]
    Trial("FusedAttention", inputs, attributes, torch.stack(expected)).check(choice)


@either_split
def test_one_query_on_fixed_keys_with_a_mask_that_hides_a_whole_row(split):
    q, k, v = random(2, 1, 16).half(), random(2, 130, 16).half(), random(2, 130, 8).half() + 2
    mask = torch.stack([torch.arange(130) % 50 == 49, torch.zeros(130, dtype=torch.bool)])[:, None]
    weights = (q.double() @ k.double().mT).masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num()
    attributes = {"scores": [step("Where", "input3", "anchor", "-inf")], "zero_nan_rows": True}
    trial = Trial("FusedAttention", [q, k, v, mask], attributes, weights @ v.double())
    assert plan_with(trial.call(), split).launches[0].kernel.__name__ == "decode_kernel"
    trial.check(split)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache": [3]}, "names two inputs"),
        ({"cache": [3, 9]}, "must name an input"),
        ({"cache": [3, 5]}, "cannot take new rows"),
        ({"capacity": None}, "needs 'capacity'"),
        ({"lengths": 3}, "not one of int32, int64"),
        ({"causal": False, "window": 2}, "needs 'causal'"),
        ({"future": [step("Identity", -1e4)]}, "rules out"),
    ],
    ids=str,
)
def test_a_node_that_does_not_fit_together_is_refused(change, message):
    call = Step(lengths=(3,)).call()
    call.config.attributes.update(change)
    with pytest.raises(ValueError, match=message):
        call.plan()
