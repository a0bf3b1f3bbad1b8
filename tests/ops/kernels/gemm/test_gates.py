"""An epilogue that makes each output from two columns runs in the product's own kernel."""

import pytest
import torch

from ort_triton.ops.planning.product import Tile

from support.candidates import TMA_TILES
from support.kernels import every_float, needs_tma, step
from support.trials import GATES, conv, gated_matmul, matmul


@every_float
@pytest.mark.parametrize("gate", GATES)
def test_each_spelling_is_one_launch(gate, dtype):
    gated_matmul((2, 35, 40), (40, 2 * 43), gate, dtype).check_launches(1)


@pytest.mark.parametrize(
    ("a", "b"),
    [((1, 1, 24), (24, 2)), ((24,), (24, 32)), ((3, 5, 24), (3, 24, 20)), ((3, 5, 21), (21, 20))],
    ids=["one output", "a vector", "batched", "odd depth"],
)
def test_odd_shapes(a, b):
    gated_matmul(a, b).check_launches(1)


@needs_tma
@pytest.mark.parametrize("tile", TMA_TILES)
@pytest.mark.parametrize(("gate", "width"), [("halves", 104), ("pairs", 104), ("halves", 35)])
def test_through_tma(gate, width, tile):
    gated_matmul((2, 67, 136), (136, 2 * width), gate).check_launches(1, TMA_TILES[tile])


@pytest.mark.parametrize("gate", GATES)
def test_a_split_product_is_gated_as_its_parts_are_added(gate):
    gated_matmul((17, 200), (200, 2 * 21), gate).check_launches(2, Tile(16, 32, 32, 4, 3, splits=3))


def test_repacked_factors():
    gated_matmul((20, 21), (21, 2 * 24)).check_launches(3, Tile(16, 32, 32, 4, 1, repack=True))


@pytest.mark.parametrize("nhwc", [False, True])
@pytest.mark.parametrize(("taps", "launches"), [(1, 1), (3, 2)])
def test_a_convolution_and_a_glu(taps, launches, nhwc):
    trial = conv((2, 16, 19), (48, 16, taps), nhwc=nhwc)
    halves = [step("Split", "anchor", axis=1, part=part, parts=2) for part in (0, 1)]
    gate = [step("Sigmoid", "step1"), step("Mul", "step0", "step2")]
    trial.attributes["epilogue"] = [*halves, *gate]
    trial.expected = torch.nn.functional.glu(trial.expected, 1)
    trial.check_launches(launches)


def _slice(start, end, axis=1):
    return step("Slice", "anchor", starts=[start], ends=[end], axes=[axis])


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([_slice(0, 4), _slice(2, 6)], lambda h: h[:, :4] - h[:, 2:6]),
        ([_slice(0, 4), _slice(0, 4)], lambda h: h[:, :4] * 0),
        ([_slice(0, 4), _slice(7, 8)], lambda h: h[:, :4] - h[:, 7:]),
        ([_slice(0, 4, 0), _slice(4, 8, 0)], lambda h: h[:4] - h[4:]),
    ],
    ids=["overlapping", "the same half", "broadcast", "halves of the rows"],
)
def test_a_look_alike_takes_a_second_launch(parts, expected):
    trial = matmul((8, 16), (16, 8))
    trial.attributes["epilogue"] = [*parts, step("Sub", "step0", "step1")]
    trial.expected = expected(trial.expected)
    trial.check_launches(2)
