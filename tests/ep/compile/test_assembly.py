"""Every kernel assembles for Ampere and Hopper, which takes no GPU."""

import os
import re
from dataclasses import replace

import pytest
import torch

from ort_triton.ops.planning.dynamic import Dynamic
from ort_triton.ops.planning.plan import Device
from ort_triton.ops.planning.product import Tile
from ort_triton.ops.spec.formulas import FORMULAS

from support import assembly, user_products
from support.candidates import TMA_TILES, detours
from support.kernels import step
from support.kernels import trial_of_shapes as trial
from support.trials import BIAS_RESIDUAL_RELU

AMPERE = Device("A100", 80, 108, 163 * 1024, tf32=False)
HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)
HALF, BF16, FLOAT = torch.float16, torch.bfloat16, torch.float32
SAME = {"pads": [1, 1, 1, 1]}
WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], **SAME}
GATE = step("Mul", "input0", "input2")

devices = pytest.mark.parametrize("device", [AMPERE, HOPPER], ids=["sm_80", "sm_90"])


def each_op(dtype=HALF, batch=33):
    x, w = (batch, 64, 28, 28), (64, 64, 3, 3)
    pointwise, gated = (64, 64, 1, 1), [(batch, 256, 14, 14), (64, 256, 1, 1), (batch, 256, 1, 1)]
    stem = trial("FusedConv", [(batch, 3, 128, 128), (64, 3, 7, 7)], dtype, strides=[2, 2])
    epilogue = {"epilogue": BIAS_RESIDUAL_RELU}
    return {
        "conv": trial("FusedConv", [x, w, (64, 1, 1), x], dtype, **SAME, **epilogue),
        "matmul": trial("FusedMatMul", [(batch, 128, 256), (256, 256)], dtype),
        "transposed": trial("FusedConvTranspose", [x, w], dtype, strides=[2, 2]),
        "weight gradient": trial("ConvGradWeight", [x, x], dtype, kernel_shape=[3, 3], **SAME),
        "depthwise": trial("FusedConv", [x, (64, 1, 3, 3)], dtype, group=64, **SAME),
        "narrow groups": trial("FusedConv", [x, (64, 4, 3, 3)], dtype, group=16, **SAME),
        "prologue": trial("FusedConv", gated, dtype, prologues=[[GATE]]),
        "shortcut": trial("FusedConv", [x, pointwise, x, pointwise], dtype, shortcut=[2, 3]),
        "stem": replace(stem, inputs=[tensor.contiguous() for tensor in stem.inputs]),
        "attention": trial(
            "FusedAttention",
            [(batch, 577, 64)] * 3 + [(batch, 1, 577)],
            dtype,
            scores=[step("Add", "anchor", "input3")],
            causal=True,
        ),
        "layer norm": trial("FusedLayerNorm", [(batch, 128, 768)], dtype),
        "group norm": trial("FusedLayerNorm", [(batch, 64, 96, 96)], dtype, axis=1, groups=16),
        "softmax": trial("FusedSoftmax", [(batch, 128, 50000)], dtype, axes=[2]),
        "pool": trial("FusedPool", [x], dtype, kind="max", **WINDOW),
        "pool gradient": trial("AveragePoolGrad", [(batch, 64, 14, 14), x], dtype, **WINDOW),
        "reduction": trial("FusedReduce", [x], dtype, kind="mean", axes=[2, 3]),
        "elementwise": trial("FusedElementwise", [x], dtype, epilogue=[step("Relu", "input0")]),
        "concat": trial("FusedConcat", [x, (batch, 96, 28, 28), x], dtype, axis=1, parts=3),
        "upsample": trial("FusedUpsample", [x], dtype, factors=[1, 1, 2, 2]),
        "layout": replace(trial("LayoutChange", [x], dtype), channels_last=False),
    }


PRODUCTS = ["conv", "matmul", "transposed", "weight gradient", "attention", "prologue", "shortcut"]
IN_REGISTERS = ["narrow groups", "stem"]
OPS = list(each_op())
VECTOR_LOAD = r"ld\.global\S*\.v[24]\.[bf](32|64)"
PAIRED_LOAD = r"ld\.global\S*\.b32"
WIDE_ASYNC_LOAD = r"cp\.async\.(cg\.shared\.global|bulk\.tensor)"


def ptx_of(compiling, trial, device, choice=None):
    """The PTX of all the launches, once each is known to be launchable as the library would."""
    kernels = compiling(assembly.assemble, trial.call(device), choice)
    assert kernels
    for ptx, shared_bytes, arguments in kernels:
        entry = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
        assert entry.count(".param") == len(arguments) + 2
        assert shared_bytes <= device.shared_memory
        assert f".target sm_{device.capability}" in ptx
    return "\n".join(ptx for ptx, _, _ in kernels)


def tensor_core_instruction(device, element):
    return rf"\b{'wgmma' if device is HOPPER else 'mma'}\.\S*\.{element}\.{element}\b"


@devices
@pytest.mark.parametrize("name", OPS)
def test_each_op_in_fp16(compiling, name, device):
    ptx = ptx_of(compiling, each_op()[name], device)
    if name in PRODUCTS + IN_REGISTERS:
        assert re.search(tensor_core_instruction(device, "f16"), ptx)
    wide_load = {"stem": PAIRED_LOAD}.get(
        name, WIDE_ASYNC_LOAD if name in PRODUCTS else VECTOR_LOAD
    )
    assert re.search(wide_load, ptx)


@devices
def test_a_recurrence_loads_its_weights_straight_into_registers(compiling, device):
    lstm = trial("FusedRecurrence", [(80, 16, 1024), (1, 1024, 256)], HALF, kind="lstm")
    _, (ptx, shared_bytes, _) = compiling(assembly.assemble, lstm.call(device))
    assert "mma.sync" in ptx and re.search(VECTOR_LOAD, ptx)
    assert shared_bytes == 256 * 4 * 2, "more than the state passes through shared memory"


@pytest.mark.parametrize("tile", TMA_TILES.values(), ids=TMA_TILES)
def test_tma_tiles_compile_to_bulk_copies(compiling, tile):
    product = trial("FusedMatMul", [(33, 128, 256), (256, 256)], HALF)
    product.inputs[1] = product.inputs[1].T
    assert "cp.async.bulk.tensor" in ptx_of(compiling, product, HOPPER, tile)


@pytest.mark.parametrize("tile", TMA_TILES.values(), ids=TMA_TILES)
def test_a_tma_convolution_multiplies_its_boxes_from_shared_memory(compiling, tile):
    conv = trial("FusedConv", [(33, 128, 28, 28), (256, 128, 3, 3)], HALF, strides=[2, 2], **SAME)
    ptx = ptx_of(compiling, conv, HOPPER, tile)
    assert "cp.async.bulk.tensor.4d" in ptx and "wgmma" in ptx
    assert not re.search(r"wgmma\.mma_async[^;]*\}, ?\{", ptx)


def test_a_convolution_whose_strides_are_partly_open(compiling):
    """Triton 3.6 would lose the constant that follows a run-time item in a nested tuple."""
    call = trial("FusedConv", [(1, 16, 5, 4), (8, 16, 3, 3)], FLOAT, **SAME).call(HOPPER)
    x, w = call.inputs
    x = replace(x, strides=(Dynamic(320, 16), 1, Dynamic(64, 16), 16))
    assert compiling(assembly.assemble, replace(call, inputs=[x, w]))


def test_a_volume_is_copied_in_boxes_of_five_axes(compiling):
    conv = trial("FusedConv", [(4, 64, 8, 28, 28), (128, 64, 3, 3, 3)], HALF, pads=[1] * 6)
    tile, *_ = TMA_TILES.values()
    assert "cp.async.bulk.tensor.5d" in ptx_of(compiling, conv, HOPPER, tile)


@pytest.mark.parametrize("warps", [4, 8])
def test_no_factor_is_overwritten_while_tensor_cores_read_it(compiling, warps):
    """A prologue's result stays in registers. `ptx_of` checks the repaired kernel, as always."""
    shapes = [(33, 480, 14, 14), (112, 480, 1, 1), (33, 480, 1, 1)]
    gated = trial("FusedConv", shapes, HALF, prologues=[[GATE, step("Relu", "step0")]])
    tile = Tile(16 * warps, 128, 64, warps, 4, early=True)
    assert compiling(assembly.races_before_repair, gated.call(HOPPER), tile)
    ptx_of(compiling, gated, HOPPER, tile)


@pytest.mark.parametrize("kernel", user_products.KERNELS, ids=lambda kernel: kernel.__name__)
def test_no_factor_of_a_users_kernel_is_overwritten(compiling, kernel):
    assert compiling(assembly.races_in_users_kernel, kernel.__name__) == []


def test_a_repair_holds_where_the_loop_is_unrolled(compiling):
    shallow = trial("FusedConv", [(32, 64, 28, 28), (16, 64, 1, 1)], HALF)
    shallow.attributes = {"prologues": [[step("Relu", "input0")]]}
    ptx = ptx_of(compiling, shallow, HOPPER, Tile(64, 16, 32, 4, 2, early=True))
    assert "wgmma.wait_group.sync.aligned 1" in ptx
    assert "bra \t$L__BB" not in ptx[ptx.index("wgmma.mma") :]


@devices
@pytest.mark.parametrize("name", ["attention", "prologue", "3xTF32"])
def test_the_hungriest_default_tiles_fit_in_shared_memory(compiling, name, device):
    x, where = (64, 512, 14, 14), step("Where", "input3", "anchor", "-inf")
    hungry = {
        "attention": trial("FusedAttention", [(64, 512, 128)] * 3, FLOAT, scores=[where]),
        "prologue": trial(
            "FusedConv",
            [x, (256, 512, 1, 1), x, x, x],
            FLOAT,
            prologues=[[step("Sum", "input0", "input2", "input3", "input4")]],
        ),
        "3xTF32": trial("FusedConv", [(64, 32, 56, 56), (256, 32, 3, 3)], FLOAT),
    }[name]
    if name == "attention":
        hungry.inputs.append(torch.empty(512, 512, dtype=torch.int64, device="meta"))
    ptx_of(compiling, replace(hungry, tf32=True), device)


@devices
@pytest.mark.parametrize(
    ("dtype", "element"), [(BF16, "bf16"), (FLOAT, "tf32"), (torch.uint8, "s8")], ids=str
)
def test_each_type_runs_on_tensor_cores(compiling, dtype, element, device):
    conv = trial("FusedConv", [(33, 64, 28, 28), (64, 64, 3, 3), ()], dtype, **SAME)
    conv.attributes |= {} if dtype.is_floating_point else {"zero_points": [2, 2]}
    ptx = ptx_of(compiling, replace(conv, tf32=True), device)
    assert re.search(tensor_core_instruction(device, element), ptx)


def test_fp32_stays_off_tensor_cores_without_tf32(compiling):
    assert not re.search(r"mma\.", ptx_of(compiling, each_op(FLOAT)["matmul"], HOPPER))


@pytest.mark.parametrize("name", OPS)
def test_each_op_in_bf16_with_64_bit_offsets(compiling, name):
    wide = each_op(BF16, batch=2**16 + 1)[name]
    assert max(x.numel() for x in wide.inputs) > 2**31
    ptx_of(compiling, wide, HOPPER)


def test_each_path_of_a_product(compiling):
    conv = trial("FusedConv", [(1, 131, 7, 7), (64, 131, 3, 3)], HALF)
    for tile in detours(conv.call(HOPPER)):
        ptx_of(compiling, conv, HOPPER, tile)


def test_no_alignment_is_assumed_of_unaligned_tensors(compiling):
    ptx = ptx_of(compiling, replace(each_op()["elementwise"], aligned=False), HOPPER)
    assert not re.search(r"(ld|st)\.global\S*\.(v\d|b32|b64)", ptx)


@devices
def test_every_primitive(compiling, device):
    """One program of all the formulas, each reading the one before so that none is dropped."""
    others = dict.fromkeys(["Clip", "Where"], ("input0", "input1"))
    attributes = {"Cast": {"to": 9}, "Mod": {"fmod": 1}}
    epilogue = [step("Cast", "input0", to=10), step("Cast", "step0", to=16)]
    for op, formula in FORMULAS.items():
        args = others.get(op, ["input1"] * (formula.__code__.co_argcount != 1))
        epilogue.append(step(op, f"step{len(epilogue) - 1}", *args, **attributes.get(op, {})))
    ptx = ptx_of(
        compiling, trial("FusedElementwise", [(64,), (64,)], FLOAT, epilogue=epilogue), device
    )
    # The interpreter propagates NaN whether or not it is asked to.
    assert "max.NaN.f32" in ptx and "min.NaN.f32" in ptx


@pytest.mark.parametrize("name", OPS)
def test_a_new_batch_size_needs_no_new_kernel(compiling, name):
    def call_for(batch):
        return each_op(batch=batch)[name].call(HOPPER)

    choice = next(iter(call_for(33).plan().candidates), None)
    keys = compiling(assembly.variant_keys, call_for(33), choice)
    assert keys == compiling(assembly.variant_keys, call_for(35), choice)
    assert keys != compiling(assembly.variant_keys, each_op(BF16)[name].call(HOPPER), choice)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_workers_fill_the_cache_and_are_gone_afterwards(compiling, tmp_path):
    epilogues = [[step("Mul", "input0", factor)] for factor in (0.123, 0.456, 0.789, 0.987)]
    calls = [
        trial("FusedElementwise", [(64,)], HALF, epilogue=epilogue).call(HOPPER)
        for epilogue in epilogues
    ]
    keys, exit_codes = compiling(assembly.compile_in_parallel, calls, tmp_path)
    assert {entry.name for entry in (tmp_path / "kernels").iterdir()} == set(keys)
    assert len(exit_codes) == 1  # The helper, which forks the workers and is killed with them.
    assert None not in exit_codes


@pytest.mark.parametrize("damage", [".cubin", ".ptx", ".json", "unwritable"])
def test_a_fault_in_tritons_own_cache_costs_only_time(compiling, tmp_path, damage):
    call = trial("FusedElementwise", [(64,)], HALF, epilogue=[step("Relu", "input0")]).call(HOPPER)
    before, after = compiling(assembly.compile_around_damage, call, tmp_path / "triton", damage)
    assert after == before
