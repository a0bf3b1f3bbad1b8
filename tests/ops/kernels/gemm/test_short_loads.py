"""Rows of 4-byte or 8-byte vectors are read in place, unless a copy pays for itself."""

import pytest
import torch

from ort_triton.ops.planning.plan import Device
from ort_triton.ops.planning.product import Tile

from support.kernels import every_float, random, step, trial_of_shapes
from support.trials import matmul

HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)


def columns_from(start, depth):
    return [[step("Slice", "input0", starts=[start], ends=[start + depth], axes=[1])]]


@every_float
@pytest.mark.parametrize(("start", "depth"), [(58, 58), (116, 116), (4, 136), (1, 136)])
def test_a_range_of_columns(start, depth, dtype):
    trial = matmul((70, depth), (depth, 58), dtype=dtype, transposed="b", epilogue=True)
    before, after = (random(70, n, dtype=dtype) for n in (start, -(start + depth) % 8))
    trial.inputs[0] = torch.cat([before, trial.inputs[0], after], 1)
    trial.attributes["prologues"] = columns_from(start, depth)
    trial.check_launches(1, Tile(64, 32, 64, 4, 3))


@pytest.mark.parametrize(
    ("rows", "start", "depth", "columns", "launches"),
    [
        (25088, 58, 58, 58, 1),
        (6272, 116, 116, 116, 1),
        (6272, 4, 128, 128, 1),
        (6272, 1, 128, 128, 2),
        (8192, 4, 2048, 4096, 2),
        (8192, 0, 2050, 4096, 3),
    ],
    ids=["4 bytes", "8 bytes", "an offset", "single elements", "large", "large and padded"],
)
def test_a_copy_is_made_where_it_pays(rows, start, depth, columns, launches):
    shapes = [(rows, 2 * depth), (columns, depth)]
    trial = trial_of_shapes(
        "FusedMatMul", shapes, torch.float16, prologues=columns_from(start, depth)
    )
    trial.inputs[1] = trial.inputs[1].T
    plan = trial.call(HOPPER).plan()
    assert len(plan.launches) == launches
    assert {tile.repack for tile in plan.candidates} == {False, True}, "tuning tries both"
