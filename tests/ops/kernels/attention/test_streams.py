"""Attention whose keys and values come through TMA."""

from dataclasses import replace

import pytest
import torch

from ort_triton.ops.kernels.attention.attention_kernel import Block
from ort_triton.ops.kernels.attention.streams import can_stream
from ort_triton.ops.planning.plan import Device

from support.decoding import SCALE, Step, attended
from support.kernels import Trial, needs_tma, random, step, trial_of_shapes
from support.other_sizes import Layer

pytestmark = needs_tma

HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)
BLOCK = Block(64, 32, 4, 2, tma=True)


def factors(*shapes, dtype=torch.float16):
    return [random(*s, dtype=dtype, seed=i) + 2 * (i == 2) for i, s in enumerate(shapes)]


def attention(q, k, v, causal=False):
    expected = torch.stack([attended(*item, 0, causal) for item in zip(q, k, v, strict=True)])
    attributes = {"scores": [step("Mul", "anchor", SCALE)], "causal": causal}
    return Trial("FusedAttention", [q, k, v], attributes, expected)


@pytest.mark.parametrize(
    ("head", "value", "dtype"), [(24, 40, torch.float16), (80, 8, torch.bfloat16)], ids=str
)
def test_heads_that_are_no_power_of_2(head, value, dtype):
    shapes = (2, 1, 20, head), (2, 1, 70, head), (2, 1, 70, value)
    attention(*factors(*shapes, dtype=dtype)).check(BLOCK)


def test_shared_heads():
    attention(*factors((2, 4, 20, 16), *[(2, 2, 64, 16)] * 2)).check(BLOCK)


def test_causal():
    attention(*factors(*[(1, 2, 140, 16)] * 3), causal=True).check(BLOCK)


def test_heads_in_a_packed_tensor_read_nothing_of_their_neighbours():
    packed = random(2, 64, 3, 3, 24, dtype=torch.float16)
    packed[:, :, 2] += 2
    packed[:, :, :, 2] = torch.nan
    trial = attention(*packed[:, :, :, :2].permute(2, 0, 3, 1, 4))
    trial.inputs = [packed.flatten(2)] * 3
    columns = [[start, start + 48] for start in (0, 72, 144)]
    trial.attributes |= {"columns": columns, "head_size": 24}
    trial.check(BLOCK)


@pytest.mark.parametrize("window", [0, 100])
def test_a_cache_with_lengths(window):
    prompt = Step(new=20, past=150, lengths=(140, 7), heads=(2, 1), window=window)
    assert prompt.check(BLOCK, in_place=True) == ["_update_cache", "attention_kernel"]


def test_one_plan_serves_other_sizes():
    sizes = [(2, 70), (1, 33), (3, 5)]
    trials = [attention(*factors((n, 2, 20, 16), *[(n, 1, keys, 16)] * 2)) for n, keys in sizes]
    assert len(Layer(trials).served_by(trials[0], BLOCK, general=True)) > 1


def streams(k, aligned=True, keys=40, device=HOPPER):
    [x] = Trial("FusedAttention", [k], {}, aligned=aligned).call().inputs
    return can_stream(device, x, keys)


def test_only_rows_of_whole_aligned_vectors_can_stream():
    k = random(2, 40, 16, dtype=torch.float16)
    assert streams(k) and not streams(k, aligned=False)
    assert not streams(k[..., :12].contiguous())
    assert not streams(k.mT.contiguous().mT)
    assert not streams(k[:, :1].expand(2, 40, 16)) and not streams(k[:, :1])
    assert not streams(k.to(torch.int8)) and not streams(k.float())
    assert not streams(k, device=replace(HOPPER, capability=80))


def test_bytes_cannot_stream_since_they_would_keep_their_zero():
    assert not streams(random(2, 40, 16, dtype=torch.int8))


def test_a_key_that_a_mask_repeats_is_not_streamed():
    """TMA would read zeros past its only row."""
    shapes = [(64, 1024, 64), (64, 1, 64), (64, 1024, 64), (1024, 1024)]
    scores = [step("Mul", "anchor", "input3")]
    trial = trial_of_shapes("FusedAttention", shapes, torch.float16, scores=scores)
    blocks = trial.call(HOPPER).plan().candidates
    assert blocks and not any(block.tma for block in blocks)
