from dataclasses import replace
from unittest import mock

import pytest
import torch

from ort_triton.ops.kernels.attention import blocking, running_softmax

from support.kernels import ON_GPU, Trial, every_float, random, step

SCALED = [step("Mul", "anchor", 0.25)]
ADDITIVE = [*SCALED, step("Add", "step0", "input3")]


def attend(q, k, v, bias=0.0):
    return (q.double() @ k.double().mT * 0.25 + bias).softmax(-1) @ v.double()


def factors(q, k=None, v=None, dtype=torch.float32):
    shapes = q, k or q, v or k or q
    # Values away from zero make a relative tolerance meaningful for their averages.
    return [random(*s, dtype=dtype, seed=i) + 2 * (i == 2) for i, s in enumerate(shapes)]


def trial(inputs, expected, **attributes):
    return Trial("FusedAttention", inputs, {"scores": SCALED, **attributes}, expected)


@every_float
@pytest.mark.parametrize("head_size", [8, 32, 80, 128, 256])
def test_head_sizes(head_size, dtype):
    inputs = factors((1, 2, 19, head_size), (1, 2, 70, head_size), dtype=dtype)
    trial(inputs, attend(*inputs)).check()


def test_attention_among_channels():
    """Its last, narrower block of keys has the first one's address in another layout."""
    stored = factors((2, 196, 4, 48), dtype=torch.float16)
    inputs = [x.permute(0, 2, 3, 1) for x in stored]
    each = trial(inputs, attend(*inputs))
    replace(each, constants=(0, 1, 2)).check_every_path()


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 1)],
        [(3, 130, 16), (3, 128, 16), (3, 128, 5)],
        [(2, 1, 3, 5, 8), (2, 1, 9, 8)],
        [(2, 4, 8), (2, 0, 8)],
        [(2, 0, 8), (2, 4, 8)],
        [(0, 4, 8)],
    ],
    ids=str,
)
def test_shapes(shapes):
    inputs = factors(*shapes)
    trial(inputs, attend(*inputs)).check()


@pytest.mark.parametrize("causal", [False, True])
def test_every_block(causal):
    inputs = factors((1, 1, 140, 16), (1, 1, 150, 16), dtype=torch.float16)
    bias = torch.full((140, 150), -torch.inf if causal else 0).triu(1)
    trial(inputs, attend(*inputs, bias), causal=causal).check_every_path()


def test_causal_programs_cover_a_last_band_of_fewer_matrices():
    inputs = factors((19, 40, 8))
    trial(inputs, attend(*inputs, torch.full((40, 40), -torch.inf).triu(1)), causal=True).check()


FINITE_FUTURE = {"causal": True, "future": [*SCALED, step("Add", "step0", -1e4)]}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_block_attends_to_a_future_that_outweighs_its_mask(dtype):
    q, k, v = factors((1, 1, 140, 16), (1, 1, 150, 16), dtype=dtype)
    q[..., 0], k[..., 0] = 0, 0
    q[..., 5, 0], k[..., 145, 0] = -256, -256
    expected = attend(q, k, v, torch.full((140, 150), -1e4).triu(1))
    assert torch.equal(expected[..., 5, :], v[..., 145, :].double())
    trial([q, k, v], expected, **FINITE_FUTURE).check_every_path()


@pytest.mark.parametrize("spoiler", ["none", "key", "value"])
def test_a_survey_bounds_the_future_of_every_block(spoiler):
    q, k, v = factors((1, 2, 140, 16), (1, 2, 150, 16), dtype=torch.float16)
    q[..., 0], k[..., 0] = 0, 0
    if spoiler == "key":
        q[0, 1, 5, 0], k[0, 1, 145, 0] = -256, -256
    elif spoiler == "value":
        v[0, 1, 145, 3] = torch.nan
    expected = attend(q, k, v, torch.full((140, 150), -1e4).triu(1))
    with mock.patch.object(blocking, "_FEWEST_SURVEYED", 16):
        trial([q, k, v], expected, **FINITE_FUTURE).check_launches(2)


@pytest.mark.skipif(ON_GPU, reason="only the interpreter's products can be counted")
@pytest.mark.parametrize("attributes", [{"causal": True}, FINITE_FUTURE], ids=["-inf", "finite"])
def test_a_future_without_weight_is_skipped(attributes):
    def products(**attributes):
        with mock.patch.object(running_softmax, "float_dot", wraps=running_softmax.float_dot) as f:
            trial(factors((128, 16)), None, **attributes).run()
        return f.call_count

    assert (products(), products(**attributes)) == (2 * 4 * 4, 2 * (1 + 2 + 3 + 4))


def test_factors_and_a_bias_are_read_through_index_maps():
    """Heads are folded into the batch and rolled, shared in turn, and joined with a cache."""
    q, k, v = factors((2, 37, 4, 16), (4, 70, 16), (8, 50, 16), dtype=torch.float16)
    table, cache = random(9), random(8, 20, 16, dtype=torch.float16) + 2
    distances = (torch.arange(37)[:, None] - torch.arange(70)).clamp(-4, 4)
    prologues = [
        [
            step("Transpose", "input0", perm=[0, 2, 1, 3]),
            step("Reshape", "step0", shape=[8, 37, 16]),
            step("Roll", "step1", axis=1, start=5),
        ],
        [step("Tile", "input1", repeats=[2, 1, 1])],
        [step("Concat", "input4", "input2", axis=1)],
        [step("Gather", "input3", "input5", axis=0)],
    ]
    queries = q.transpose(1, 2).flatten(0, 1).roll(-5, 1)
    expected = attend(queries, k.repeat(2, 1, 1), torch.cat([cache, v], 1), table[distances])
    inputs = [q, k, v, table, cache, distances]
    trial(inputs, expected, prologues=prologues, scores=ADDITIVE).check_every_path()


def test_a_bias_of_several_gathers_is_stored_first():
    inputs, table = factors((2, 20, 16), dtype=torch.float16), random(2, 20, 9)
    places = (torch.arange(20)[:, None] - torch.arange(20)).clamp(-4, 4).expand(2, 20, 20) + 4
    gathered = step("GatherElements", "input3", "input4", axis=2)
    bias = [gathered, step("Transpose", "step0", perm=[0, 2, 1]), step("Add", "step0", "step1")]
    expected = attend(*inputs, table.gather(2, places) + table.gather(2, places).mT)
    each = trial([*inputs, table, places], expected, prologues=[[], [], [], bias], scores=ADDITIVE)
    each.check_launches(2)


def test_scores_may_tell_their_heads_apart_for_a_while():
    inputs, mask = factors((6, 5, 16), (6, 70, 16)), random(2, 1, 1, 70, scale=3)
    scores = [
        *SCALED,
        step("Reshape", "step0", shape=[-1, 3, 5, 70]),
        step("Add", "step1", "input3"),
        step("Reshape", "step2", shape=[-1, 5, 70]),
    ]
    expected = attend(*inputs, mask.repeat_interleave(3, 0)[:, 0])
    trial([*inputs, mask], expected, scores=scores).check()


@pytest.mark.parametrize("aligned", [True, False])
def test_version_1_splits_and_merges_heads_by_attributes(aligned):
    packed, gate = random(2, 9, 8 * 16 + 8, dtype=torch.float16), random(64, dtype=torch.float16)
    columns = [[72, 136], [8, 40], [40, 72]]
    q, k, v = (packed[..., a:b].unflatten(2, (-1, 16)).transpose(1, 2) for a, b in columns)
    heads = attend(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))
    expected = heads.transpose(1, 2).flatten(2) + gate
    attributes = {
        "columns": columns,
        "head_size": 16,
        "tail": [step("Add", "anchor", "input3")],
    }
    each = trial([packed] * 3 + [gate], expected, merge_heads=True, **attributes)
    replace(each, aligned=aligned).check()


@pytest.mark.parametrize("shape", [(2, 1, 1, 70), (2, 1, 5, 70), (3, 5, 70), (5, 1), ()], ids=str)
def test_additive_masks(shape):
    inputs, mask = factors((2, 3, 5, 16), (2, 3, 70, 16)), random(*shape, scale=3)
    trial([*inputs, mask], attend(*inputs, mask), scores=ADDITIVE).check()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
@pytest.mark.parametrize("guarded", [False, True])
def test_a_row_of_minus_infinity(guarded, dtype):
    """The second row's only keys come after a whole block of masked ones."""
    inputs = factors((3, 2, 16), (3, 140, 16))
    keep = torch.arange(140) >= torch.tensor([0, 135, 140])[:, None, None]
    expected = attend(*inputs, torch.where(keep, 0, -torch.inf))
    assert expected[2].isnan().all()
    scores = [*SCALED, step("Where", "input3", "step0", "-inf")]
    expected = expected.nan_to_num() if guarded else expected
    trial([*inputs, keep.to(dtype)], expected, scores=scores, zero_nan_rows=guarded).check()


@pytest.mark.parametrize(("dtype", "code"), [(torch.float32, 1), (torch.float16, 10)])
def test_a_row_of_the_lowest_float_is_uniform(dtype, code):
    q, k, v = factors((1, 3, 16), (1, 70, 16), dtype=dtype)
    mask = torch.full((70,), torch.finfo(dtype).min, dtype=dtype)
    scores = [*ADDITIVE, step("Cast", "step1", to=code)]
    trial([q, k, v, mask], v.double().mean(1, keepdim=True).expand(1, 3, 16), scores=scores).check()


@pytest.mark.parametrize("size", [1e3, 5e3, 1e4])
def test_huge_scores_choose_one_key(size):
    """On a GPU the scale joins a multiply-add, which does not round as the row's peak did."""
    q, k, v = factors((64, 16), (20, 16), dtype=torch.float16)
    inputs = [q * size, k * size, v]
    trial(inputs, attend(*inputs)).check()


def test_nan_and_infinity_spoil_only_their_own_rows():
    q, k, v = factors((4, 16), (20, 16))
    q[1, 2], q[2, 3] = torch.nan, torch.inf
    trial([q, k, v], attend(q, k, v)).check()


def test_zeroing_masked_rows_keeps_nan():
    q, k, v = factors((3, 16), (20, 16))
    q[1, 2], mask = torch.nan, torch.tensor([[0], [0], [-torch.inf]])
    expected = attend(q, k, v, mask)
    expected[2] = 0
    trial([q, k, v, mask], expected, scores=ADDITIVE, zero_masked_rows=True).check()


def test_tf32():
    inputs = factors((2, 70, 64))
    error = replace(trial(inputs, None), tf32=True).run() / attend(*inputs) - 1
    assert 1e-6 < error.norm() / error.numel() ** 0.5 < 5e-4


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(4, 8), (4, 9)], {}, "cannot be multiplied"),
        ([(4, 8), (4, 8), (5, 8)], {}, "cannot be multiplied"),
        ([(8,)], {}, "cannot be multiplied"),
        ([(1, 3, 4, 8), (1, 2, 4, 8)], {}, "do not broadcast"),
        ([(4, 8), (1, 8), (5, 8)], {}, "cannot be multiplied"),
        ([(4, 8)], {"future": SCALED}, "needs 'causal'"),
        ([(4, 8)], {"causal": True, "future": [step("Abs", "anchor")]}, "monotone"),
        ([(4, 300)], {}, "at most 256"),
        ([(4, 8)], {"scores": [step("Transpose", "anchor", perm=[1, 0])]}, "matrices whole"),
        ([(2, 4, 8)], {"merge_heads": True}, "not a permutation of 3 axes"),
        ([(2, 4, 8)], {"columns": [None]}, "columns"),
        ([(2, 4, 8)], {"columns": [[0, 8]] * 3}, "head_size"),
        ([(2, 4, 8)], {"columns": [[4, 12]] * 3, "head_size": 4}, "cannot be reshaped"),
    ],
    ids=str,
)
def test_invalid(shapes, attributes, message):
    with pytest.raises(ValueError, match=message):
        trial(factors(*shapes), None, **attributes).run()
