"""Products and convolutions of bytes and of 8-bit floats, on each path that they can take."""

from dataclasses import replace

import pytest
import torch

from ort_triton.ops.planning.product import Tile

from support.candidates import plan_with
from support.kernels import Trial, channels_last, needs_tma, random, step
from support.trials import convolve, integer_product

I8, U8 = torch.int8, torch.uint8
SAME = {"pads": [1] * 4}
THREADS = Tile(64, 32, 64, 4, 3)
TMA = {
    "small": Tile(64, 32, 128, 4, 3, early=True, tma=True),
    "panels": Tile(128, 160, 64, 8, 3, tma=True),
    "resident": Tile(128, 128, 128, 4, 3, tma=True, resident=2),
}


def requantized(trial):
    """The scale is a power of 2, so that every rounding is the reference's."""
    scale = 2.0 ** (trial.expected.abs().mean() / 32).log2().round().item()
    trial.attributes["epilogue"] = [
        step("Cast", "anchor", to=1),
        step("QuantizeLinear", "step0", scale, -3, to=3),
    ]
    return replace(
        trial, expected=((trial.expected / scale).round() - 3).clamp(-128, 127), dtype=I8
    )


def by_depth(trial):
    trial.inputs[1] = trial.inputs[1].T.contiguous().T
    return trial


def with_weight_sums(trial):
    trial.attributes["weight_sums"] = len(trial.inputs)
    trial.inputs.append(trial.inputs[1].sum(1, dtype=torch.int32).flatten(1).contiguous())
    return replace(trial, constants=(1, len(trial.inputs) - 1))


def launches(trial, choice=None):
    trial.check(choice)
    return plan_with(trial.call(), choice).launches


def kernels(trial, choice=None):
    return [launch.kernel.__name__ for launch in launches(trial, choice)]


@needs_tma
@pytest.mark.parametrize("tile", TMA)
@pytest.mark.parametrize("zero", [None, (144,)], ids=["symmetric", "zero points"])
def test_a_product_through_tma(zero, tile):
    trial = by_depth(integer_product((70, 208), (208, 144), (I8, I8), (None, zero)))
    for each in (trial, requantized(replace(trial, attributes={**trial.attributes}))):
        assert kernels(each, TMA[tile]) == ["_tma_matmul"]


@pytest.mark.parametrize(
    "tile",
    [
        THREADS,
        THREADS._replace(splits=2),
        pytest.param(TMA["small"]._replace(k=64), marks=needs_tma),
        pytest.param(TMA["panels"]._replace(splits=2), marks=needs_tma),
    ],
    ids=["threads", "split", "TMA", "split TMA"],
)
@pytest.mark.parametrize(
    ("x", "w", "window"),
    [
        ((2, 64, 5, 4), (19, 64, 3, 3), SAME),
        (
            (1, 64, 7, 6),
            (8, 64, 2, 3),
            {"pads": [2, 0, 1, 3], "strides": [2, 1], "dilations": [1, 2]},
        ),
        ((1, 64, 9), (8, 64, 5), {"pads": [4, 1]}),
    ],
    ids=["3x3", "uneven", "1-D"],
)
def test_the_zero_point_is_taken_out_where_the_padding_was_read_as_0(x, w, window, tile):
    trial = requantized(with_weight_sums(integer_product(x, w, (I8, I8), ((), None), **window)))
    assert launches(trial, tile)[0].arguments["corrections"]


def test_large_sums_of_weights_are_taken_out_exactly():
    x, w = torch.full((1, 512, 2, 2), -128, dtype=I8), torch.full((2, 512, 3, 3), 127, dtype=I8)
    w[1], x[0, 0, 0, 0] = -127, -127
    attributes = {**SAME, "zero_points": [2, None], "epilogue": [step("Cast", "anchor", to=1)]}
    inputs = [channels_last(x), channels_last(w), torch.tensor(-128, dtype=I8)]
    expected = convolve(x.double() + 128, w.double(), **SAME)
    trial = with_weight_sums(Trial("FusedConv", inputs, attributes, expected, torch.float32))
    assert torch.equal(trial.run(THREADS).double(), expected)


def test_an_int32_result_is_exact_and_never_split():
    trial = with_weight_sums(
        integer_product((1, 64, 3, 3), (8, 64, 3, 3), (I8, I8), ((), None), **SAME)
    )
    assert launches(trial)[0].arguments["corrections"]
    assert all(tile.splits == 1 for tile in trial.call().plan().candidates)


@pytest.mark.parametrize(
    ("zeros", "splits"), [(((), (5,)), True), (((3, 1), None), False)], ids=str
)
def test_k_is_split_unless_rows_have_zero_points_of_their_own(zeros, splits):
    trial = requantized(by_depth(integer_product((3, 4096), (4096, 5), (U8, I8), zeros)))
    split = [tile for tile in trial.call().plan().candidates if tile.splits > 1]
    assert bool(split) == splits
    trial.check(repr(split[0]) if split else None)


@pytest.mark.parametrize("dtypes", [(I8, I8), (U8, U8)], ids=str)
@pytest.mark.parametrize(
    ("x", "w", "group", "expected"),
    [
        ((1, 3, 8, 8), (8, 3, 3, 3), 1, ["_elementwise", "_stem"]),
        ((1, 12, 6, 5), (12, 1, 3, 3), 12, ["_depthwise"]),
        ((1, 32, 5, 4), (32, 4, 3, 3), 8, ["_elementwise", "_narrow_groups"]),
    ],
    ids=["stem", "depthwise", "groups"],
)
def test_thin_layers(x, w, group, expected, dtypes):
    trial = integer_product(x, w, dtypes, ((), (w[0], 1, 1)), group=group, strides=[2, 2], **SAME)
    assert kernels(trial) == expected


def test_a_stem_quantises_its_input_in_the_launch_that_widens_it():
    x, w = random(1, 3, 8, 8, scale=20), random(8, 3, 3, 3, dtype=I8)
    prologue = [step("QuantizeLinear", "input0", 0.25, 7, to=3)]
    attributes = {"prologues": [prologue], "zero_points": [2, None], "strides": [2, 2], **SAME}
    centred = (4 * x.double()).round().clamp(-128 - 7, 127 - 7)
    expected = convolve(centred, w.double(), strides=[2, 2], **SAME)
    trial = Trial("FusedConv", [x, w, torch.tensor(7, dtype=I8)], attributes, expected, torch.int32)
    assert kernels(replace(trial, constants=(1,))) == ["_elementwise", "_stem"]


@pytest.mark.parametrize("tf32", [False, True], ids=["as fp16", "as they are"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("op", ["FusedMatMul", "FusedConv"])
def test_8_bit_floats(op, dtype, tf32):
    """Their products are small integers, which no tensor core rounds."""
    shapes = [(9, 64), (64, 5)] if op == "FusedMatMul" else [(1, 32, 4, 3), (8, 32, 3, 3)]
    a, b = (random(*shape, scale=2).round().to(dtype) for shape in shapes)
    window = SAME if op == "FusedConv" else {}
    expected = convolve(a.double(), b.double(), **SAME) if window else a.double() @ b.double()
    trial = Trial(op, [a, b], window, expected, torch.float32, tf32=tf32, constants=(1,))
    is_widened = launches(trial)[-1].arguments["arithmetic"].float8 == ""
    assert is_widened != (tf32 and not 0 < trial.call().device.capability < 89)
