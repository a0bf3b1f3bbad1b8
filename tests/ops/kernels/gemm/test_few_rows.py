"""A few rows times a weight matrix take one launch, with their norm and in any type of weights."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from ort_triton.ops.kernels.gemm import matmul
from ort_triton.ops.kernels.gemm.few_rows import Block

from support.candidates import plan_with
from support.kernels import every_float, step
from support.trials import GATES, gated_matmul, in_pieces, normed, projection, quantized_projection


def check(trial, block=None, kernels=("_few_rows",)):
    launches = plan_with(trial.call(), block).launches
    assert tuple(launch.kernel.__name__ for launch in launches) == kernels
    trial.check(block)


@every_float
@pytest.mark.parametrize("kind", ["rms", "standard"])
def test_a_row_with_its_norm(kind, dtype):
    check(normed(projection, (1, 1, 200), 21, kind, dtype=dtype))


@pytest.mark.parametrize("a", [(72,), (2, 72), (1, 3, 72), (2, 4, 77), (16, 8)], ids=str)
def test_rows(a):
    check(projection(a, 19))


@pytest.mark.parametrize(
    "block", [Block(8, 128, 4), Block(32, 1024, 4), Block(16, 256, 8)], ids=str
)
@pytest.mark.parametrize("kind", ["rms", "standard"])
def test_chunks_and_chains(kind, block):
    check(normed(projection, (3, 600), 37, kind), block)


@pytest.mark.parametrize("gate", GATES)
def test_gates(gate):
    check(gated_matmul((3, 40), (40, 2 * 21), gate))


def test_rows_in_pieces():
    check(in_pieces(projection((2, 96), 16), [32, 64]))


def test_a_large_mean_does_not_cancel_the_variance():
    trial = normed(projection, (1, 256), 8, "standard", dtype=torch.float32)
    trial.inputs[0] = trial.inputs[0].round()
    expected = trial.run().double()
    trial.inputs[0] += 4096
    check(replace(trial, expected=expected))


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "dtype"),
    [
        (4, 32, None, torch.float16),
        (4, 16, torch.uint8, torch.float16),
        (4, 128, torch.float16, torch.float16),
        (8, 16, torch.uint8, torch.float16),
        (8, 200, None, torch.float16),
        (2, 32, torch.uint8, torch.float16),
        (4, 64, torch.uint8, torch.bfloat16),
        (8, 32, None, torch.bfloat16),
        (4, 32, torch.float32, torch.float32),
    ],
    ids=str,
)
def test_quantized_weights(bits, block, zeros, dtype):
    trial = quantized_projection((3, 200), 19, dtype, bits, block, zeros)
    check(trial)
    with mock.patch.object(matmul, "has_few_rows", return_value=False):
        check(trial, kernels=("_expand", "_matmul"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_tallest_tile_of_each_width_of_weights(bits, dtype):
    check(quantized_projection((16, 64), 9, dtype, bits))


def test_quantized_weights_in_several_chunks_and_tiles_of_rows():
    check(normed(quantized_projection, (19, 1100), 9, zeros=torch.uint8), Block(8, 512, 4))


def test_a_quantized_gate():
    trial = quantized_projection((2, 64), 2 * 11)
    halves = [step("Split", "anchor", axis=1, part=part, parts=2) for part in (0, 1)]
    trial.attributes["epilogue"] = [*halves, step("Sub", "step0", "step1")]
    check(replace(trial, expected=torch.sub(*trial.expected.chunk(2, 1))))


def test_a_depth_of_1_meets_no_padding_of_the_weights():
    check(quantized_projection((2, 1), 16))


def test_a_large_product_expands_its_weights_first():
    plan = quantized_projection((65, 2048), 1024).call().plan()
    first, second = (launch.kernel.__name__ for launch in plan.launches)
    assert first == "_expand" and second in ("_matmul", "_tma_matmul")


def test_blocks_that_are_no_whole_words_are_expanded_through_their_index_map():
    check(quantized_projection((2, 96), 16, block=12), kernels=("_elementwise", "_matmul"))


@pytest.mark.parametrize("rows", [2, 17])
def test_rows_that_are_reshaped_after_their_norm(rows):
    trial = normed(projection, (1, rows, 40), 16)
    trial.attributes["affine"].append(step("Reshape", "step1", shape=[-1, 40]))
    kernels = ("_few_rows",) if rows == 2 else ("normalise_held", "_matmul")
    check(replace(trial, expected=trial.expected[0]), kernels=kernels)


def test_rows_that_are_reordered_after_their_norm():
    trial = normed(projection, (2, 3, 40), 16)
    trial.attributes["affine"].append(step("Transpose", "step1", perm=[1, 0, 2]))
    check(
        replace(trial, expected=trial.expected.transpose(0, 1)),
        kernels=("normalise_held", "_matmul"),
    )
