"""Programs that move data, before and after an anchor and with none."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ort_triton import call, ep
from ort_triton.ops.maps.evaluation import Evaluation
from ort_triton.ops.planning.dynamic import Dynamic
from ort_triton.ops.planning.tensor import Buffer, Role, Tensor
from ort_triton.ops.spec.program import Program

from support.kernels import DEVICE, Trial, assert_close, channels_last, every_float, random, step


def result_of(shape, *steps):
    x = Tensor.contiguous(Buffer(Role.INPUT), np.dtype(np.float16), shape)
    evaluation = Evaluation(Program.from_json(steps), [x])
    return evaluation[evaluation.results[0]]


def test_the_heads_of_a_packed_projection_are_strides_and_keep_their_static_sizes():
    batch, length = (step("Dim", "input0", axis) for axis in (0, 1))
    keys = result_of(
        (Dynamic(3), Dynamic(7), 192),
        step("Reshape", "input0", shape=[batch, length, 3, 4, 16]),
        step("Transpose", "step0", perm=[2, 0, 3, 1, 4]),
        step("Select", "step1", axis=0, index=1),
    )
    assert (keys.shape, keys.strides, keys.byte_offset) == ((3, 4, 7, 16), (1344, 16, 192, 1), 128)
    assert [type(n) for n in keys.strides] == [Dynamic, int, int, int]
    assert keys.loads_wide_along(-1)


def test_a_concat_is_strides_within_each_of_its_pieces():
    joined = result_of((4, 8), step("Concat", "input0", "input0", "input0", axis=1))
    assert not isinstance(joined, Tensor)
    assert [(x.shape, x.strides) for x in joined.pieces(1)] == [((4, 8), (8, 1))] * 3


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.bool])
def test_copies_are_exact(dtype):
    x = (random(3, 5, dtype=torch.int32).long() % 3 * (2**60 + 1)).to(dtype)
    steps = [
        step("Pad", "input0", pads=[1, 0, 0, 0], constant_value=1),
        step("Concat", "step0", "input0", axis=0),
    ]
    expected = torch.cat([torch.ones_like(x[:1]), x, x])
    Trial("FusedElementwise", [x], {"epilogue": steps}, expected).check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_index_out_of_range_gives_zero_and_reads_nothing(dtype):
    """The table lies among NaNs. In 32 bits, the last index but one would be 1."""
    table, limits = random(5, 8), torch.iinfo(dtype)
    far = [5, -6, limits.min, limits.max, (2**32 + 1) % limits.max + 9 * (dtype == torch.int32), 99]
    indices = torch.tensor([4, -5, -1, *far], dtype=dtype)
    expected = torch.cat([table[[4, 0, 4]], torch.zeros(len(far), 8)])
    for steps, given in (
        ([step("Gather", "input0", "input1")], indices),
        ([step("GatherND", "input0", "input1")], indices[:, None]),
        ([step("GatherElements", "input0", "input1")], indices[:, None].repeat(1, 8)),
    ):
        Trial("FusedElementwise", [table, given], {"epilogue": steps}, expected).check()


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_grid_far_outside_reads_nothing_outside(mode, padding):
    grid = torch.tensor([1e30, -1e30, 3e9, -3e9, 2.0**31, 7.0]).reshape(1, 1, 3, 2)
    steps = [step("GridSample", "input0", "input1", mode=mode, padding_mode=padding)]
    sampled = Trial("FusedElementwise", [torch.ones(1, 2, 3, 4), grid], {"epilogue": steps}).run()
    assert_close(sampled, torch.full((1, 2, 1, 3), float(padding != "zeros")))


@pytest.mark.parametrize(
    "dtype, fill", [(torch.int8, -3), (torch.uint8, 200), (torch.int16, -300)], ids=str
)
def test_padding_whose_highest_bit_is_set_fills_a_whole_vector(dtype, fill):
    x = random(3, 64, dtype=dtype)
    steps = [step("Pad", "input0", pads=[1, 0, 1, 0], constant_value=fill)]
    expected = F.pad(x, (0, 0, 1, 1), value=fill)
    Trial("FusedElementwise", [x], {"epilogue": steps}, expected).check()


@every_float
def test_rows_that_are_gathered_from_a_concat(dtype):
    a, b, rows = random(3, 4, dtype=dtype), random(3, 5, dtype=dtype), torch.tensor([2, 0])
    steps = [step("Concat", "input0", "input1", axis=1), step("Gather", "step0", "input2", axis=0)]
    Trial("FusedElementwise", [a, b, rows], {"epilogue": steps}, torch.cat([a, b], 1)[rows]).check()


def test_a_reflection_of_a_very_long_axis_stays_inside():
    """Twice its length does not fit 32 bits."""
    size = 2**30 + 2**29
    steps = [
        step("Range", start=0, limit=size, delta=1, type="int32"),
        step("Pad", "step0", pads=[3, 0], mode="reflect"),
        step("Slice", "step1", starts=[0], ends=[6], axes=[0]),
    ]
    expected = torch.tensor([3, 2, 1, 0, 1, 2], dtype=torch.int32)
    Trial("FusedElementwise", [expected], {"epilogue": steps}, expected).check()


ROLLED = [
    step("Reshape", "anchor", shape=[2, 3, 4, 8]),
    step("Transpose", "step0", perm=[0, 2, 1, 3]),
    step("Roll", "step1", axis=1, start=1),
    step("Slice", "step2", starts=[1], ends=[3], axes=[2]),
    step("Add", "step3", "input2"),
]


@every_float
def test_a_product_stores_through_a_map_and_reads_its_residual_there(dtype):
    a, b, residual = (random(*s, dtype=dtype) for s in ((2, 12, 16), (16, 8), (2, 4, 2, 8)))
    product = (a.double() @ b.double()).reshape(2, 3, 4, 8).transpose(1, 2)
    expected = product.roll(-1, 1)[:, :, 1:] + residual
    trial = Trial("FusedMatMul", [a, b, residual], {"epilogue": ROLLED}, expected)
    assert len(trial.call().plan().launches) == 1
    trial.check_every_path()


@pytest.mark.parametrize(
    ("steps", "reference"),
    [
        (
            [step("Pad", "anchor", pads=[0, 1, 0, 2], mode="reflect")],
            lambda y: F.pad(y, (1, 2), "reflect"),
        ),
        (
            [step("Transpose", "anchor", perm=[1, 0]), step("Add", "step0", "anchor")],
            lambda y: y + y.T,
        ),
        (
            [step("Slice", "anchor", starts=[9], ends=[-9], axes=[1], steps=[-2])],
            lambda y: y.flip(1)[:, ::2],
        ),
    ],
)
def test_an_epilogue_that_a_kernel_cannot_follow_takes_another_launch(steps, reference):
    a, b = random(6, 16), random(16, 6)
    trial = Trial("FusedMatMul", [a, b], {"epilogue": steps}, reference(a.double() @ b.double()))
    assert len(trial.call().plan().launches) == 2
    trial.check()


def test_any_operand_may_have_a_prologue():
    x, w = channels_last(random(2, 8, 5, 6)), random(4, 16, 3, 3)
    prologues = [
        [step("Pad", "input0", pads=[0, 0, 1, 1] * 2, mode="edge")],
        [step("Split", "input1", axis=1, parts=2, part=1), step("Mul", "step0", 0.5)],
    ]
    expected = F.conv2d(F.pad(x.double(), [1] * 4, "replicate"), w[:, 8:].double() * 0.5)
    Trial("FusedConv", [x, w], {"prologues": prologues}, expected, channels_last=True).check()


def test_several_results_take_one_launch():
    a, b = random(6, 16).to(DEVICE), random(16, 8).to(DEVICE)
    exact, before = a.cpu().double() @ b.cpu().double(), ep.launch_count()
    steps = [step("Relu", "anchor"), step("Transpose", "anchor", perm=[1, 0])]
    outputs = call("FusedMatMul", a, b, epilogue=[*steps, step("Return", "step1", "step0")])
    steps = [step("Neg", "input0"), step("Abs", "input0"), step("Tile", "input1", repeats=[2, 1])]
    outputs += call(
        "FusedElementwise", a, b, epilogue=[*steps, step("Return", "step0", "step2", "step1")]
    )
    assert ep.launch_count() - before == 2
    for output, expected in zip(
        outputs, (exact.T, exact.relu(), -a, b.repeat(2, 1), a.abs()), strict=True
    ):
        assert_close(output, expected.cpu())


def test_a_program_that_moves_data_may_write_to_its_input():
    x = random(70, 70).to(DEVICE)
    expected = x.T.cpu().clone()
    call("FusedElementwise", x, out=x, epilogue=[step("Transpose", "input0", perm=[1, 0])])
    assert torch.equal(x.cpu(), expected)


@pytest.mark.parametrize("aligned", [True, False])
def test_every_block_size(aligned):
    x = channels_last(random(2, 24, 5, 7, dtype=torch.float16))
    steps = [step("Resize", "input0", sizes=[2, 24, 9, 16], mode="linear")]
    expected = F.interpolate(x.double(), (9, 16), mode="bilinear")
    trial = Trial("FusedElementwise", [x], {"epilogue": steps}, expected, aligned=aligned)
    replace(trial, channels_last=aligned).check_every_path()


def doubling(count):
    """Each round reads the one before it at two positions."""
    steps = [step("Neg", "input0")]
    for index in range(count):
        last = f"step{2 * index}"
        steps += [step("Pad", last, pads=[1, -1]), step("Add", last, f"step{2 * index + 1}")]
    return steps


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([step("Reshape", "input0", shape=[5, -1])], "cannot be reshaped"),
        ([step("Reshape", "input0", shape=[0.5])], "'shape' must be an integer"),
        ([step("Reshape", "input0")], "Reshape has the wrong inputs or attributes"),
        ([step("Reshape", "input0", shape=[step("Dim", "input0", 1)])], "axis 1 does not fit"),
        ([step("Reshape", "input0", shape=[step("Div", 1, 0)])], "divided by zero"),
        ([step("Reshape", "input0", shape=[step("Pow", 2, 2)])], "is not a size"),
        ([step("Transpose", 1.0, perm=[])], "cannot take a number"),
        ([step("Gather", "input0", "input0")], "indices must be signed integers"),
        ([step("Tile", "input0", repeats=[2**60])], "more than 2\\^48 elements"),
        (doubling(30), "at over 1024 positions"),
        (
            [step("Concat", x, x, axis=0) for x in ("input0", *(f"step{i}" for i in range(40)))],
            "a Concat reads at over 1024 positions",
        ),
        (
            [step("Pad", "input0", pads=[1, 1], constant_value=[0])],
            "'constant_value' must be a number",
        ),
    ],
)
def test_an_invalid_step_is_refused(steps, message):
    with pytest.raises(ValueError, match=message):
        Trial("FusedElementwise", [random(64)], {"epilogue": steps}).run()


@pytest.mark.parametrize("widths", [(64, 32, 32, 8), (16, 48, 16), (24, 8, 32)])
def test_each_program_of_a_long_concat_picks_its_piece(widths):
    parts = [random(3, 5, width, dtype=torch.float16, seed=i) for i, width in enumerate(widths)]
    scale = random(sum(widths), dtype=torch.float16)
    names = [f"input{i}" for i in range(len(parts) + 1)]
    steps = [step("Concat", *names[:-1], axis=2), step("Mul", "step0", names[-1])]
    expected = torch.cat(parts, 2).double() * scale
    trial = Trial("FusedElementwise", [*parts, scale], {"epilogue": steps}, expected)
    [job] = trial.call().plan().launches[0].arguments["jobs"]
    assert len(job.pieces) == (0 if widths[0] % 16 else len(widths))
    trial.check()
