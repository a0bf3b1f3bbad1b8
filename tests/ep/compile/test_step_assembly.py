"""What the interpreter cannot show of typed steps and of sines: their machine code."""

import re

import pytest
import torch

from ort_triton.ops.planning.plan import Device

from support import assembly
from support.kernels import numpy_dtype, step
from support.kernels import trial_of_shapes as trial

HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)


def ptx_of(compiling, op, shapes, dtype, **attributes):
    use = trial(op, shapes, dtype, **attributes)
    use.dtype = dtype
    return "\n".join(ptx for ptx, _, _ in compiling(assembly.assemble, use.call(HOPPER)))


def assert_no_product_is_a_term(compiling, epilogue, instruction, terms=2, dtype=torch.float32):
    """So many of the instruction's first terms are registers."""
    ptx = ptx_of(compiling, "FusedElementwise", [(64, 64)] * 2, dtype, epilogue=epilogue)
    products = set(re.findall(r"\bmul[.\w]*\.f\w+\s+(%\w+)", ptx))
    sums = re.finditer(rf"\b(?:{instruction})[.\w]*\.f\w+\s+%\w+" + r", (%\w+)" * terms, ptx)
    read = {term for each in sums for term in each.groups()}
    assert products and read and products.isdisjoint(read) and "fma." not in ptx


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_typed_product_is_rounded_before_it_is_added(compiling, dtype):
    """ptxas fuses a sum with a product that it reads directly, even where LLVM has not."""
    name = numpy_dtype(dtype).name
    epilogue = [step("Mul", "input0", "input1", type=name), step("Add", "step0", 0.5, type=name)]
    assert_no_product_is_a_term(compiling, epilogue, "add", terms=1, dtype=dtype)


@pytest.mark.parametrize("op", ["Add", "Mean", "Sub", "Sum"])
def test_a_sum_typed_as_fp32_takes_rounded_products(compiling, op):
    products = [step("Mul", name, name) for name in ("input0", "input1")]
    epilogue = [*products, step(op, "step0", "step1", type="float32")]
    assert_no_product_is_a_term(compiling, epilogue, "add|sub")


@pytest.mark.parametrize("terms", [("step0", "step0"), ("step1", "step0"), ("step0", "step1")])
def test_a_product_is_rounded_before_it_meets_itself(compiling, terms):
    epilogue = [step("Mul", "input0", "input1"), step("Relu", "step0"), step("Sub", *terms)]
    assert_no_product_is_a_term(compiling, epilogue, "sub")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
def test_integer_steps(compiling, dtype):
    name = numpy_dtype(dtype).name
    epilogue = [step("Neg", "input0", type=name)]
    for op in ("Add", "Mul", "Div", "BitwiseXor", "Max", "Mod", "BitwiseOr", "Min", "Sub"):
        epilogue.append(step(op, f"step{len(epilogue) - 1}", "input1", type=name))
    ptx = ptx_of(compiling, "FusedElementwise", [(64, 64)] * 2, dtype, epilogue=epilogue)
    assert not re.search(r"\.f(16|32|64)\b", ptx)


def test_a_sine_needs_no_local_memory(compiling):
    epilogue = [step("Sin", "anchor"), step("Cos", "step0", is_small=1)]
    shapes = [(33, 64, 14, 14), (64, 64, 3, 3)]
    ptx = ptx_of(compiling, "FusedConv", shapes, torch.float16, epilogue=epilogue)
    assert "fma.rn.ftz.f32" in ptx and ".local" not in ptx


def test_a_generated_mask_loads_nothing(compiling):
    length = {"op": "Dim", "args": ["input0", 1]}
    epilogue = [
        step("Range", start=0, limit=length, delta=1, type="int64"),
        step("Mod", "step0", 3, type="int64"),
        step("ConstantOfShape", shape=[length, length], value=1, type="bool"),
        step("Trilu", "step2", k=1),
        step("Where", "step3", "step1", -1.0),
    ]
    ptx = ptx_of(compiling, "FusedElementwise", [(2, 64)], torch.float16, epilogue=epilogue)
    assert "st.global.v4" in ptx and "ld.global" not in ptx
