"""Gates, pieces and offsets must cost a product none of its wide, asynchronous loads."""

import re
from dataclasses import replace

import pytest
import torch

from ort_triton.ops.planning.plan import Device
from ort_triton.ops.planning.product import Tile

from support import assembly
from support.candidates import TMA_TILES
from support.kernels import step, trial_of_shapes
from support.trials import GATES

AMPERE = Device("A100", 80, 108, 163 * 1024, tf32=False)
HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)

WAYS = {
    "sm_80": (AMPERE, Tile(128, 128, 64, 8, 3)),
    "sm_90": (HOPPER, Tile(128, 128, 64, 8, 3)),
    "TMA": (HOPPER, TMA_TILES["resident"]),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_gated_product_of_pieces(compiling, way):
    device, tile = WAYS[way]
    widths = (64, 192, 128) if tile.tma else (48, 208, 128)
    shapes = [(33, 40, widths[0]), (512, 384), *((33, 40, width) for width in widths[1:])]
    trial = trial_of_shapes("FusedMatMul", shapes, torch.float16)
    trial.inputs[1] = trial.inputs[1].T
    trial.attributes = {
        "prologues": [[step("Concat", "input0", "input2", "input3", axis=-1)]],
        "epilogue": [step("Relu", "anchor"), *GATES["halves"], step("Mul", "step1", "step2")],
    }
    [(ptx, _, _)] = compiling(assembly.assemble, trial.call(device), tile)
    assert not re.search(r"ld\.global|\.local|shfl\.sync\.bfly", ptx)
    if tile.tma:
        assert "cp.async.bulk.tensor.3d.shared" in ptx and "st.global" not in ptx
        assert not re.search(r"ld\.shared|ldmatrix", ptx), "the halves pass through shared memory"
    else:
        assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}


@pytest.mark.parametrize(("width", "load_bytes"), [(116, 8), (58, 4)])
def test_a_misaligned_half_is_loaded_asynchronously(compiling, width, load_bytes):
    half = step("Split", "input0", axis=1, part=1, parts=2)
    shapes = [(8, 2 * width, 14, 14), (64, width, 1, 1)]
    trial = trial_of_shapes("FusedConv", shapes, torch.float16, prologues=[[half]])
    [(ptx, _, _)] = compiling(assembly.assemble, trial.call(HOPPER), Tile(64, 64, 32, 4, 3))
    assert "ld.global" not in ptx
    assert set(re.findall(r"cp\.async\.c.*?\], (0x\w+)", ptx)) == {hex(load_bytes)}


@pytest.mark.parametrize("device", [AMPERE, HOPPER], ids=["sm_80", "sm_90"])
def test_a_padded_convolution_of_bytes_loads_asynchronously_and_packs_in_pairs(compiling, device):
    shapes = [(32, 128, 28, 28), (128, 128, 3, 3), (), (128, 9)]
    attributes = {"pads": [1] * 4, "zero_points": [2, None], "weight_sums": 3}
    trial = trial_of_shapes("FusedConv", shapes, torch.int8, **attributes)
    trial.inputs[3], trial.dtype = trial.inputs[3].int(), torch.int8
    trial.attributes["epilogue"] = [step("QuantizeLinear", "anchor", 1024.0, -128, to=3)]
    [(ptx, _, _)] = compiling(assembly.assemble, trial.call(device))
    assert ("cp.async.bulk.tensor" if device is HOPPER else "cp.async.cg") in ptx
    assert ".s32.s8.s8" in ptx and "cvt.pack.sat" in ptx and "st.shared.b8" not in ptx


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_8_bit_floats_use_the_tensor_cores_that_there_are(compiling, capability):
    trial = trial_of_shapes("FusedMatMul", [(512, 256), (384, 256)], torch.float8_e4m3fn)
    trial.inputs[1], trial.dtype, trial.tf32 = trial.inputs[1].T, torch.float16, True
    kernels = compiling(assembly.assemble, trial.call(replace(AMPERE, capability=capability)))
    assert ("e4m3.e4m3" in kernels[-1][0]) == (len(kernels) == 1) == (capability >= 89)
