"""Bad attributes and tensors are refused while planning, by name."""

import math
import re

import pytest
import torch

import ort_triton

from support.kernels import DEVICE, step

X, W = (1, 4, 6, 6), (4, 4, 3, 3)
VALID = {
    "FusedConv": ([X, W], {}),
    "FusedConvTranspose": ([X, W], {}),
    "FusedMatMul": ([(2, 3), (3, 2)], {}),
    "FusedPool": ([X], {"kind": "average", "kernel_shape": [2, 2]}),
    "FusedReduce": ([X], {"kind": "sum", "axes": [1]}),
    "FusedLayerNorm": ([X], {"axis": 1}),
    "FusedSoftmax": ([X], {"axes": [1]}),
    "FusedElementwise": ([X], {"epilogue": [step("Relu", "input0")]}),
    "SmoothL1Loss": ([X, X], {}),
    "SmoothL1LossGrad": ([(), X, X], {}),
    "AveragePoolGrad": ([(1, 4, 5, 5), X], {"kernel_shape": [2, 2]}),
    "ConvGradWeight": ([(1, 4, 4, 4), X], {"kernel_shape": [3, 3]}),
}


def call(op, shapes=None, dtype=torch.float32, **attributes):
    inputs = [torch.empty(shape, dtype=dtype, device=DEVICE) for shape in shapes or VALID[op][0]]
    return ort_triton.call(op, *inputs, **VALID[op][1] | attributes)


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("FusedConv", "strides", [0, 1]),
        ("FusedConv", "strides", [1]),
        ("FusedConv", "strides", 2),
        ("FusedConv", "strides", [1.5, 1]),
        ("FusedConv", "stride", [1, 1]),
        ("FusedConv", "dilations", [1, -1]),
        ("FusedConv", "pads", [0, 0, -1, 0]),
        ("FusedConv", "pads", [2**31 - 1, 0, 0, 0]),
        ("FusedConv", "dilations", [2**30, 1]),
        ("FusedConvTranspose", "strides", [2**16, 2**16]),
        ("FusedConv", "auto_pad", "SAME"),
        ("FusedConv", "group", 0),
        ("FusedConv", "group", 2),
        ("FusedConv", "zero_points", [7, None]),
        ("FusedConvTranspose", "output_padding", [-1, 0]),
        ("FusedConvTranspose", "output_shape", [8]),
        ("FusedConvTranspose", "pads", [9, 9, 9, 9]),
        ("FusedConvTranspose", "group", 3),
        ("FusedPool", "kind", "median"),
        ("FusedPool", "kernel_shape", [0, 2]),
        ("FusedPool", "strides", [1, 0]),
        ("FusedPool", "divisor_override", 0),
        ("FusedPool", "ceil_mode", "yes"),
        ("FusedReduce", "axes", [4]),
        ("FusedLayerNorm", "axis", -5),
        ("FusedLayerNorm", "axes", [1, 4]),
        ("FusedLayerNorm", "groups", 0),
        ("FusedLayerNorm", "groups", 3),
        ("FusedSoftmax", "axes", []),
        ("FusedSoftmax", "axes", [-5]),
        ("FusedSoftmax", "log", "yes"),
        ("SmoothL1Loss", "beta", -1.0),
        ("SmoothL1Loss", "beta", math.nan),
        ("SmoothL1Loss", "reduction", "average"),
        ("SmoothL1LossGrad", "beta", -0.5),
        ("AveragePoolGrad", "divisor_override", 0),
        ("ConvGradWeight", "group", 3),
        ("ConvGradWeight", "strides", [0, 0]),
    ],
    ids=str,
)
def test_an_invalid_attribute_is_named(op, name, value):
    with pytest.raises(ValueError, match=f"attribute '{name}'"):
        call(op, **{name: value})


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        ([step("Det", "input0")], "'Det' is not an op that a program can hold"),
        ([step("Add", "input0")], "Add has the wrong inputs"),
        ([step("Relu", "input0", alpha=1.0)], "alpha"),
        ([step("Relu", "step3")], "'step3', which is not defined"),
        ([step("Relu", "input5")], "reads 'input5'"),
        ([step("Gelu", "input0", approximate="fast")], "approximate"),
        ([step("Sum", *["input0"] * 2000)], "2000 inputs, more than 64"),
        ([step("Elu", "input0", alpha="1")], "'alpha' of Elu must be a number"),
        ([], "reads 'anchor'"),
        ("Relu", "a program is a list"),
    ],
)
def test_an_invalid_program(epilogue, message):
    with pytest.raises(ValueError, match=message):
        call("FusedElementwise", epilogue=epilogue)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("FusedMatMul", [(2, 3), (4, 2)], "[2, 3] and [4, 2] cannot be multiplied"),
        ("FusedMatMul", [(2, 2, 3), (3, 3, 2)], "do not broadcast"),
        ("FusedMatMul", [(2, 3)], "but got 1"),
        ("FusedConv", [(1, 4, 1, 6), W], "does not fit an input of size 1"),
        ("FusedConv", [(1, 4, 3, 3, 3, 3), (4, 4, 3, 3, 3, 3)], "4 spatial axes"),
        ("SmoothL1Loss", [(3,), (4,)], "do not broadcast"),
        ("SmoothL1LossGrad", [X, X, X], "a reduced loss is a scalar"),
        ("AveragePoolGrad", [X, X], "dy has shape [1, 4, 6, 6]"),
        ("ConvGradWeight", [X, X], "dy has shape [1, 4, 6, 6]"),
    ],
    ids=str,
)
def test_shapes_that_do_not_fit(op, shapes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(op, shapes)


def test_a_pool_that_would_take_years_is_refused():
    with pytest.raises(ValueError, match="dwarfs the input"):
        call("FusedPool", kernel_shape=[2**28] * 2, strides=[2**28] * 2)


@pytest.mark.parametrize("op", VALID)
def test_float64_is_refused_rather_than_computed_in_fp32(op):
    with pytest.raises(ValueError, match="float64"):
        call(op, dtype=torch.float64)
