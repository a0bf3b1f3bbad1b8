from dataclasses import replace

import pytest
import torch

from ort_triton.ops.plan import Device
from ort_triton.ops.tiles import Tile

from support.candidates import STREAMED
from support.kernels import ON_GPU, Trial, random, step
from support.trials import conv, matmul

HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)

pytestmark = pytest.mark.skipif(
    ON_GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("n", [200, 35])
@pytest.mark.parametrize("tile", STREAMED)
def test_edges_and_a_tail(tile, n, dtype):
    matmul((2, 67, 136), (136, n), dtype=dtype, transposed="b", tail=True).check(STREAMED[tile])


def test_more_tiles_than_resident_programs():
    a, b, bias = (random(*s, dtype=torch.float16) for s in [(1100, 72), (64, 72), (64,)])
    expected = a.double() @ b.double().T + bias
    trial = Trial(
        "FusedMatMul", [a, b.T, bias], {"tail": [step("Add", "anchor", "input2")]}, expected
    )
    trial.check(STREAMED["resident"])


@pytest.mark.gpu
def test_the_copy_engine_rounds_to_tf32():
    """With positive factors, truncation would make every result about 7e-4 too small."""
    a, b = random(128, 64).abs(), random(128, 64, seed=1).abs().T
    trial = Trial("FusedMatMul", [a, b], {}, tf32=True)
    error = trial.run(Tile(64, 128, 32, 4, 3, streamed=True)) / (a.double() @ b.double()) - 1
    assert error.mean().abs() < 5e-5
    assert 1e-5 < error.abs().max() < 5e-4


def test_only_plain_matrices_on_hopper_are_offered():
    def offered(trial, device=HOPPER):
        return any(tile.streamed for tile in trial.call(device).plan().candidates)

    plain = matmul((512, 256), (256, 512), dtype=torch.float16, transposed="b")
    assert offered(plain)
    assert not offered(plain, replace(HOPPER, capability=80))
    assert not offered(replace(plain, aligned=False))
    assert not offered(replace(plain, inputs=[x.float() for x in plain.inputs]))
    assert not offered(
        replace(plain, inputs=[plain.inputs[0][:1].expand(512, 256), plain.inputs[1]])
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("splits", [1, 3])
def test_a_convolution_streams_its_weights(splits, dtype):
    """Values from fp16 are exact in TF32."""
    trial = conv((2, 80, 9, 7), (48, 40, 3, 3), dtype=torch.float16, group=2, pads=[1] * 4)
    trial = replace(trial, inputs=[x.to(dtype) for x in trial.inputs], tf32=True)
    trial.check(Tile(64, 32, 32, 4, 3, splits, streamed=True))
