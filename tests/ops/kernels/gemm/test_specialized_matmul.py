"""The warp-specialised kernel: itself on a GPU, and elsewhere its source on stand-ins for Gluon."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from ort_triton.ep.eager.direct import LoadedPlan, torch_dtype
from ort_triton.ops.kernels.conv import implicit_gemm
from ort_triton.ops.kernels.gemm import specialized_matmul
from ort_triton.ops.planning.plan import Output
from ort_triton.ops.planning.product import Tile

from support.candidates import SPECIALIZED_TILES, plan_with, specialized_tiles_for
from support.kernels import (
    DEVICE,
    ON_GPU,
    Trial,
    assert_close,
    channels_last,
    needs_tma,
    random,
    step,
)
from support.other_sizes import Layer
from support.stand_ins import fake_gluon
from support.trials import conv, convolve, gated_matmul, in_pieces, matmul

pytestmark = needs_tma

HALF = torch.float16
PING_PONG, THREE, HALVES, _ = SPECIALIZED_TILES.values()
SMALL = Tile(64, 32, 16, 4, 2, tma=True, consumers=2, ping_pong=True)
on_stand_ins = pytest.mark.skipif(ON_GPU, reason="it would hang a GPU")


@pytest.fixture(scope="module", autouse=True)
def _stand_ins():
    kernel = specialized_matmul._specialized_matmul
    runnable = kernel if ON_GPU else fake_gluon.interpreted(kernel)
    with mock.patch.object(specialized_matmul, "_specialized_matmul", runnable):
        yield


def planned(trial, tile, programs=2, outputs=None):
    """With few programs, so that each takes several tiles on a GPU too."""
    call = trial.call()
    device = replace(call.device, multiprocessors=programs)
    plan = plan_with(replace(call, device=device, outputs=outputs or call.outputs), tile)
    assert plan.launches[0].kernel.__name__ == "_specialized_matmul"
    return plan


def check(trial, tile, programs=2):
    plan = planned(trial, tile, programs)
    assert len(plan.launches) == 1
    with mock.patch.object(trial, "call", return_value=trial.call(plan.device)):
        trial.check(tile)


def test_the_lines_take_turns_in_a_long_epilogue():
    trial = matmul((2, 230, 72), (72, 160), dtype=HALF, transposed="b", epilogue=True)
    trial.attributes["epilogue"] = [*trial.attributes["epilogue"], step("Gelu", "step2")]
    trial.expected = torch.nn.functional.gelu(trial.expected)
    assert planned(trial, PING_PONG).launches[0].arguments["extent"].rolled
    check(trial, PING_PONG)


def results_of(trial, tile, *dtypes):
    plan = planned(trial, tile, outputs=[Output(np.dtype(each)) for each in dtypes])
    shapes = [([int(n) for n in y.shape], torch_dtype(y.dtype)) for y in plan.outputs]
    outputs = [torch.full(shape, 113, dtype=dtype, device=DEVICE) for shape, dtype in shapes]
    LoadedPlan(plan).run([x.to(DEVICE) for x in trial.inputs], outputs)
    return [launch.kernel.__name__ for launch in plan.launches], [y.cpu() for y in outputs]


def product(m, k, n, dtype=HALF, **options):
    return matmul((m, k), (k, n), dtype=dtype, transposed="b", **options)


@pytest.mark.parametrize(
    ("tile", "n"),
    [("ping-pong", 160), ("ping-pong", 35), ("three", 96), ("halves", 136), ("narrow", 32)],
)
def test_edges_and_an_epilogue(tile, n):
    """Only a multiple of 32 columns is stored in vectors."""
    tile = SPECIALIZED_TILES[tile]
    check(product(tile.m + 7, 3 * tile.k + 8, n, epilogue=True), tile)


@pytest.mark.parametrize(("tiles", "steps"), [(1, 1), (2, 5), (3, 2), (4, 3), (7, 1)])
@pytest.mark.parametrize("ping_pong", [True, False], ids=["in turn", "together"])
def test_a_program_takes_its_tiles_through_a_ring_of_two_slots(ping_pong, tiles, steps):
    tile = SMALL if ping_pong else SMALL._replace(m=128, ping_pong=False)
    check(product(tiles * tile.m - 3, 16 * steps, 32), tile, programs=1)


def test_a_batch():
    check(matmul((2, 35, 40), (40, 24), dtype=HALF, transposed="b"), SMALL)


def test_bf16():
    check(product(70, 40, 64, torch.bfloat16, epilogue=True), SMALL)


@pytest.mark.parametrize(("gate", "width"), [("halves", 96), ("pairs", 96), ("halves", 35)])
def test_gates(gate, width):
    check(gated_matmul((70, 72), (72, 2 * width), gate), PING_PONG._replace(m=64))


def test_pieces():
    check(in_pieces(product(70, 88, 40, epilogue=True), [32, 48, 8]), SMALL)


@pytest.mark.parametrize(("stride", "nhwc"), [(1, False), (2, True)])
def test_a_shortcut_in_tf32(stride, nhwc):
    """Values from fp16 are exact in TF32."""
    shapes = [(3, 40, 5, 6), (32, 40, 1, 1), (3, 24, 5 * stride, 6 * stride), (32, 24, 1, 1)]
    x, w, skip, u = (channels_last(random(*s, dtype=HALF).float() / 4) for s in shapes)
    expected = convolve(x.double(), w.double())
    expected += convolve(skip.double(), u.double(), strides=stride)
    attributes = {"shortcut": [2, 3], "shortcut_strides": [stride] * 2}
    trial = Trial("FusedConv", [x, w, skip, u], attributes, expected, None, nhwc, tf32=True)
    check(trial, SMALL._replace(m=128))


def test_several_outputs():
    trial = product(70, 40, 64)
    trial.attributes["epilogue"] = [step("Relu", "anchor"), step("Return", "anchor", "step0")]
    kernels, (sums, rectified) = results_of(trial, SMALL, np.float32, np.float16)
    assert len(kernels) == 1
    assert_close(sums, trial.expected)
    assert_close(rectified, trial.expected.relu())


@pytest.mark.parametrize("n", [64, 40])
def test_index_maps_on_an_operand_and_on_the_output(n):
    trial = product(70, 24, n)
    table, rows = random(9, n, dtype=HALF), torch.arange(70) * 5 % 9
    trial.inputs += [table, rows]
    trial.attributes["epilogue"] = [
        step("Gather", "input2", "input3", axis=0),
        step("Add", "anchor", "step0"),
        step("Roll", "step1", axis=1, start=5),
    ]
    trial.expected = (trial.expected + table[rows]).roll(-5, 1)
    check(trial, SMALL)


@pytest.mark.parametrize("tile", [SMALL, THREE], ids=["in turn", "together"])
def test_a_quantised_result_has_its_range_noted(tile):
    """Lanes past the edges compute 50, far above any element."""
    trial = product(300, 64, 24)
    trial.inputs.append(random(300, 24, dtype=HALF) - 50)
    steps = [step("Add", "anchor", "input2"), step("Add", "step0", 50)]
    trial.attributes["epilogue"] = [*steps, step("Return", "step1", quantized=0)]
    kernels, (y, q, scale, zero) = results_of(trial, tile, "f2", "u1", "f4", "u1")
    assert kernels == ["_specialized_matmul", "_quantize"]
    assert_close(y, trial.expected + trial.inputs[2] + 50)
    assert scale == (y.max().float() - y.min().float()) / 255
    assert torch.equal(q, ((y.float() / scale).round() + zero).clamp(0, 255).byte())


WINDOWS = {
    "padded": ((2, 32, 7, 6), (32, 32, 3, 3), {"pads": [1] * 4}),
    "strided": ((2, 16, 11, 12), (24, 16, 3, 2), {"strides": [1, 2], "pads": [1, 0, 2, 1]}),
    "dilated": ((2, 16, 8, 9), (19, 16, 2, 3), {"dilations": [3, 1], "strides": [2, 1]}),
    "5 taps": ((1, 16, 11, 5), (32, 16, 5, 2), {"pads": [2, 0, 2, 1]}),
    "9 taps in 1-D": ((1, 32, 200), (24, 32, 9), {"pads": [8, 0]}),
    "3-D": ((2, 16, 3, 5, 4), (24, 16, 2, 3, 1), {"pads": [1, 1, 0] * 2, "strides": [2, 1, 1]}),
}


@pytest.mark.parametrize("interleaved", [False, True], ids=["plain", "interleaved"])
@pytest.mark.parametrize("name", WINDOWS)
def test_convolutions(name, interleaved):
    x, w, attributes = WINDOWS[name]
    tile = SMALL._replace(m=192 if interleaved else 128, interleaved=interleaved)
    check(conv(x, w, dtype=HALF, epilogue=name == "padded", **attributes), tile)


@pytest.mark.parametrize("tile", [THREE, HALVES], ids=["three", "halves"])
def test_consumers_share_the_interleaved_lines_of_pieces(tile):
    trial = conv((1, 48, 7, 9), (40, 48, 3, 1), dtype=HALF, pads=[1, 0] * 2)
    geometry = implicit_gemm.tma_geometry
    with mock.patch.multiple(
        implicit_gemm,
        tma_geometry=lambda device, *args: geometry(replace(device, capability=90), *args),
        reads_pieces=lambda *_: True,
    ):
        check(in_pieces(trial, [16, 32]), tile._replace(k=16, interleaved=True))


@pytest.mark.parametrize("interleaved", [False, True], ids=["plain", "interleaved"])
def test_an_infinity_spoils_only_its_own_windows_of_a_channels_first_output(interleaved):
    trial = conv((1, 16, 9, 6), (32, 16, 3, 2), dtype=HALF)
    trial.inputs[0][0, 3, 4, 2] = torch.inf
    trial.expected = convolve(*(x.double() for x in trial.inputs))
    assert trial.expected.isinf().sum() == 32 * 3 * 2
    check(replace(trial, channels_last=False), SMALL._replace(m=128, interleaved=interleaved))


def test_one_plan_serves_other_sizes():
    shapes = [(2, 16, 7, 6), (1, 16, 2, 11), (3, 16, 13, 2)]
    trials = [conv(x, (32, 16, 3, 1), dtype=HALF, pads=[1, 0] * 2) for x in shapes]
    tile = SMALL._replace(m=128, interleaved=True)
    assert len(Layer(trials).served_by(trials[0], tile, general=True)) == len(trials)


@on_stand_ins
def test_the_stand_ins_notice_a_slot_that_is_never_released():
    with (
        mock.patch.object(fake_gluon._STAND_INS["mbarrier"], "arrive"),
        pytest.raises(RuntimeError, match="wait forever"),
    ):
        check(product(64, 48, 32), SMALL)


@on_stand_ins
def test_the_stand_ins_notice_a_slot_that_is_released_too_soon():
    hopper = fake_gluon._STAND_INS["hopper"]
    wait = hopper.warpgroup_mma_wait
    with (
        mock.patch.object(hopper, "warpgroup_mma_wait", lambda n, deps: wait(2 * n, deps)),
        pytest.raises(AssertionError, match="Not equal to tolerance"),
    ):
        check(product(64, 48, 32), SMALL)


LARGE = {
    "product": lambda: product(8200, 1032, 1056, epilogue=True),
    "odd width": lambda: product(8200, 520, 1001, torch.bfloat16),
    "even width": lambda: product(8200, 520, 70, epilogue=True),
    "3x3 of odd width": lambda: conv((4, 64, 57, 55), (255, 64, 3, 3), dtype=HALF, epilogue=True),
    "narrow 3x3": lambda: conv((16, 64, 57, 55), (21, 64, 3, 3), dtype=HALF),
    "channels first": lambda: replace(
        conv((4, 64, 57, 55), (72, 64, 3, 3), dtype=HALF, epilogue=True), channels_last=False
    ),
    "gate of odd width": lambda: gated_matmul((8200, 512), (512, 2 * 341)),
    "gate": lambda: gated_matmul((8200, 512), (512, 2 * 1056)),
    "3x3": lambda: conv((16, 128, 57, 55), (128, 128, 3, 3), dtype=HALF, pads=[1] * 4),
    "few filters": lambda: conv((4, 32, 30001), (32, 32, 9), dtype=HALF, pads=[4, 4]),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
def test_every_offered_tile_is_right_and_gives_the_same_bits_in_each_run(name):
    trial = LARGE[name]()
    tiles = specialized_tiles_for(trial.call())
    assert tiles
    for tile in tiles:
        first = trial.run(tile)
        assert_close(first, trial.expected)
        assert all(torch.equal(trial.run(tile), first) for _ in range(9)), tile
