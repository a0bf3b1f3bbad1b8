"""Attention's rare paths assemble for Ampere and Hopper, which takes no GPU."""

import pytest
import torch

from ort_triton.ops.kernels.attention.attention_kernel import Block
from ort_triton.ops.planning.plan import Device

from support import assembly
from support.kernels import step, trial_of_shapes

DEVICES = [Device("A100", 80, 108, 163 * 1024, True), Device("H100", 90, 132, 227 * 1024, True)]
SCALED = [step("Mul", "anchor", 0.125)]
BIASED = [*SCALED, step("Add", "step0", "input3")]
NODES = {
    "a finite future": {"scores": SCALED, "future": [*SCALED, step("Add", "step0", -1e4)]},
    "a filled future": {"scores": SCALED, "future": [step("Identity", -1e4)]},
    "a biased future": {"scores": BIASED, "future": [*BIASED, step("Add", "step1", "-inf")]},
    "hidden rows": {"scores": BIASED, "visible": [step("Greater", "input3", -1e4)]},
    "a guard": {"scores": BIASED, "zero_nan_rows": True},
}


@pytest.mark.parametrize("device", DEVICES, ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "name, dtype, head_size",
    [
        *((name, torch.float16, 64) for name in NODES),
        ("a finite future", torch.bfloat16, 256),
        ("a finite future", torch.float32, 128),
    ],
    ids=str,
)
def test_it_assembles_and_fits(compiling, name, dtype, head_size, device):
    shapes = [(65, 600, head_size)] * 3 + [(600, 600)]
    trial = trial_of_shapes("FusedAttention", shapes, dtype, causal=True, **NODES[name])
    *surveys, (ptx, shared_bytes, _) = compiling(assembly.assemble, trial.call(device))
    assert "mma" in ptx or dtype == torch.float32
    assert shared_bytes <= device.shared_memory
    # The interpreter propagates NaN whether or not it is asked to.
    [(survey, _, _)] = surveys
    assert "max.NaN" in survey


@pytest.mark.parametrize("device", DEVICES, ids=["sm_80", "sm_90"])
def test_shared_heads_and_a_gathered_bias_keep_the_wide_loads(compiling, device):
    shapes = [(3, 8, 256, 64), (3, 2, 256, 64), (3, 2, 256, 64), (3, 8, 256, 32), (3, 8, 256, 256)]
    prologues = [[], [], [], [step("GatherElements", "input3", "input4", axis=3)]]
    attributes = {"scores": BIASED, "prologues": prologues, "causal": True}
    trial = trial_of_shapes("FusedAttention", shapes, torch.float16, **attributes)
    trial.inputs[:] = (x.contiguous() for x in (*trial.inputs[:4], trial.inputs[4].long()))
    [(ptx, shared_bytes, _)] = compiling(assembly.assemble, trial.call(device))
    assert "cp.async.cg" in ptx
    assert shared_bytes <= device.shared_memory


def test_a_masks_ranges_and_streams_of_shared_heads(compiling):
    shapes = [(3, 8, 600, 40), (3, 2, 600, 40), (3, 2, 600, 40), (3, 1, 600, 600)]
    trial = trial_of_shapes("FusedAttention", shapes, torch.float16, **NODES["hidden rows"])
    trial.inputs[:] = (x.contiguous() for x in trial.inputs)
    block = Block(64, 64, 4, 2, tma=True)
    [_, _, (ptx, shared_bytes, _)] = compiling(assembly.assemble, trial.call(DEVICES[1]), block)
    assert "cp.async.bulk.tensor.3d" in ptx
    assert shared_bytes <= DEVICES[1].shared_memory


@pytest.mark.parametrize(("keys", "device"), [(21, DEVICES[1]), (600, DEVICES[0])], ids=["1", "2"])
def test_bytes_are_loaded_wide_in_one_pass_and_in_two(compiling, keys, device):
    weights = [
        step("QuantizeLinear", "anchor", 0.004, to=2),
        step("Table", "step0", entries=[*range(256)], to=2),
    ]
    attributes = {"scores": SCALED, "weights": weights, "zeros": [1, 2, 3]}
    trial = trial_of_shapes("FusedAttention", [(65, keys, 64)] * 3, torch.int8, **attributes)
    [(ptx, shared_bytes, _)] = compiling(assembly.assemble, trial.call(device))
    assert ("cp.async.cg" in ptx) == (keys > 256)
    assert "ld.global.b8" not in ptx and ".local" not in ptx
    assert shared_bytes <= device.shared_memory
