"""A product reads the pieces of a Concat along K in place, unless a copy is quicker."""

from unittest import mock

import pytest
import torch

from ort_triton.ops.kernels.conv import implicit_gemm
from ort_triton.ops.planning.plan import Device
from ort_triton.ops.planning.product import Tile

from support.candidates import TMA_TILES
from support.kernels import every_float, needs_tma, step, trial_of_shapes
from support.trials import conv, gated_matmul, in_pieces, matmul

HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)
AMPERE = Device("A100", 80, 108, 163 * 1024, tf32=False)


@every_float
@pytest.mark.parametrize("rows", [17, 37])
def test_a_block_spans_several_pieces(rows, dtype):
    trial = matmul((1, rows, 88), (88, 24), dtype=dtype, transposed="b", epilogue=True)
    in_pieces(trial, [8, 40, 16, 24]).check_launches(1, Tile(64, 32, 32, 4, 3))


def test_split_and_repacked():
    trial = in_pieces(matmul((5, 200), (200, 21), dtype=torch.float16), [72, 128])
    trial.check_launches(3, Tile(16, 32, 32, 4, 3, splits=3, repack=True))


def test_with_a_gate():
    in_pieces(gated_matmul((2, 9, 48), (48, 40)), [32, 16]).check_launches(1)


@pytest.mark.parametrize(
    ("widths", "options", "launches"),
    [
        ([16, 32], {}, 1),
        ([14, 34], {}, 2),
        ([16, 32], {"nhwc": False}, 2),
        ([16, 32], {"strides": [2, 2]}, 2),
        ([4] * 12, {}, 2),
    ],
    ids=["in place", "misaligned", "planes", "skipping pixels", "too many"],
)
def test_a_1x1_convolution(widths, options, launches):
    in_pieces(conv((2, 48, 5, 5), (24, 48, 1, 1), **options), widths).check_launches(launches)


def test_neighbours_in_one_tensor_are_one_piece():
    trial = conv((2, 48, 5, 5), (24, 48, 3, 3))
    parts = [step("Split", "input0", axis=1, part=part, parts=2) for part in (0, 1)]
    trial.attributes["prologues"] = [[*parts, step("Concat", "step0", "step1", axis=1)]]
    trial.check_launches(1)
    trial.attributes["prologues"] = [[*parts, step("Concat", "step1", "step0", axis=1)]]
    trial.inputs[0] = trial.inputs[0].roll(24, 1).contiguous(memory_format=torch.channels_last)
    trial.check_launches(2)


@needs_tma
@pytest.mark.parametrize("tile", TMA_TILES)
def test_through_tma(tile):
    trial = matmul((2, 67, 424), (424, 72), dtype=torch.float16, transposed="b", epilogue=True)
    in_pieces(trial, [128, 256, 40]).check_launches(1, TMA_TILES[tile])


@needs_tma
@pytest.mark.parametrize("tile", [TMA_TILES["resident"], Tile(64, 32, 64, 4, 3, 4, tma=True)])
def test_tma_slides_over_pieces(tile):
    trial = conv((2, 192, 7, 6), (40, 192, 3, 3), dtype=torch.float16, epilogue=True, pads=[1] * 4)
    geometry = implicit_gemm.tma_geometry
    with mock.patch.object(implicit_gemm, "tma_geometry", lambda _, *x: geometry(HOPPER, *x)):
        in_pieces(trial, [128, 64]).check_launches(1 + (tile.splits > 1), tile)


def planned(widths, filters, taps, device=HOPPER):
    first, *others = [(8, width, 40, 40) for width in widths]
    shapes = [first, (filters, sum(widths), taps, taps), *others]
    names = [f"input{2 + index}" for index in range(len(others))]
    prologues = [[step("Concat", "input0", *names, axis=1)]]
    trial = trial_of_shapes("FusedConv", shapes, torch.float16, prologues=prologues)
    return trial.call(device).plan()


@pytest.mark.parametrize("taps", [1, 3])
def test_no_block_that_tma_is_offered_crosses_a_seam(taps):
    tiles = [tile for tile in planned([192, 256], 256, taps).candidates if tile.tma]
    assert tiles and not any(192 % tile.k for tile in tiles)


@pytest.mark.parametrize(
    ("arguments", "launches"),
    [
        (([256, 256], 256, 3), 1),
        (([256, 256], 256, 3, AMPERE), 2),
        (([256, 256], 256, 1, AMPERE), 1),
        (([240, 272], 128, 1), 1),
        (([240, 272], 4096, 1), 2),
    ],
    ids=["3x3", "3x3 without TMA", "1x1 without TMA", "few filters", "TMA is worth a copy"],
)
def test_a_copy_is_made_where_it_pays(arguments, launches):
    assert len(planned(*arguments).launches) == launches
