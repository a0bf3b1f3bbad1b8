"""Gluon must infer a layout for each value of an epilogue, which only its compiler can show."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from ort_triton.ops.planning.dynamic import Dynamic
from ort_triton.ops.planning.plan import Device, Output

from support import assembly
from support.candidates import SPECIALIZED_TILES, plan_with, specialized_tiles_for
from support.kernels import step, trial_of_shapes
from support.trials import GATES

HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)
PING_PONG, THREE, _, _ = SPECIALIZED_TILES.values()
ONE_LINE = PING_PONG._replace(m=64, n=64)
M, K, N = 4096, 512, 512
ENTRIES = [n * 7 % 256 for n in range(256)]


def product(epilogue=(), *operands, dtype=torch.float16, n=N, k=K, outputs=("f2",), device=HOPPER):
    """An operand is a shape and a type."""
    trial = trial_of_shapes("FusedMatMul", [(M, k), (n, k)], dtype, epilogue=list(epilogue))
    trial.inputs[1] = trial.inputs[1].T
    trial.inputs += [torch.empty(shape, dtype=kind, device="meta") for shape, kind in operands]
    return replace(trial.call(device), outputs=[Output(np.dtype(each)) for each in outputs])


def convolution(filters, channels_last=True):
    shapes = [(16, 64, 56, 56), (filters, 64, 3, 3)]
    trial = trial_of_shapes("FusedConv", shapes, torch.float16, pads=[1] * 4)
    return replace(trial, channels_last=channels_last).call(HOPPER)


def ptx_of(compiling, call, tile):
    ptx, shared_bytes, _ = compiling(assembly.assemble, call, tile)[0]
    assert "setmaxnreg" in ptx and "wgmma" in ptx
    assert shared_bytes <= HOPPER.shared_memory
    return ptx


@pytest.mark.parametrize("tile", [PING_PONG, THREE], ids=["ping-pong", "three"])
def test_a_plain_product_stores_vectors_and_spills_nothing(compiling, tile):
    call = product([step("Add", "anchor", "input2")], ((N,), torch.float16))
    ptx = ptx_of(compiling, call, tile)
    assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}
    assert compiling(assembly.spilled_bytes, call, tile) == 0


def test_an_interleaved_convolution(compiling):
    tile = PING_PONG._replace(m=128, n=64, interleaved=True)
    assert "cp.async.bulk.tensor.4d" in ptx_of(compiling, convolution(64), tile)


def with_open_width(call):
    a, b = call.inputs
    return replace(call, inputs=[a, replace(b, shape=(K, Dynamic(b.shape[1])))])


STORES = {
    "whole vectors": (lambda: product(n=520), None),
    "odd width": (lambda: product(n=521), 1),
    "even width": (lambda: product(n=522), 1),
    "open width, whole vectors": (lambda: with_open_width(product(n=528)), None),
    "open and odd width": (lambda: with_open_width(product(n=521)), 1),
    "odd channels": (lambda: convolution(21), 1),
    "channels first": (lambda: convolution(128, channels_last=False), 0),
    "few channels": (lambda: convolution(16, channels_last=False), None),
}


@pytest.mark.parametrize(("make_call", "axis"), STORES.values(), ids=STORES)
def test_sums_are_exchanged_only_for_stores_that_would_be_scattered(make_call, axis):
    call = make_call()
    [launch] = plan_with(call, specialized_tiles_for(call)[0]).launches
    assert launch.arguments["extent"].store_axis == axis


@pytest.mark.parametrize("name", ["whole vectors", "odd width", "channels first"])
def test_an_exchange_goes_through_shared_memory_that_the_stages_leave(compiling, name):
    make_call, axis = STORES[name]
    call = make_call()
    tile = next(tile for tile in specialized_tiles_for(call) if tile[:2] == (128, 128))
    assert ("ld.shared.v4" in ptx_of(compiling, call, tile)) == (axis is not None)


def chain(*ops):
    return [step(op, f"step{i - 1}" if i else "anchor") for i, op in enumerate(ops)]


EPILOGUES = {
    "index maps": lambda: product(
        [
            step("Gather", "input2", "input3", axis=0),
            step("Add", "anchor", "step0"),
            step("Roll", "step1", axis=1, start=5),
        ],
        ((9, N), torch.float16),
        ((M,), torch.int64),
    ),
    "a gate and scalars": lambda: product(
        [
            step("Mul", "anchor", "input2"),
            *GATES["halves"],
            step("Exp", "input2"),
            step("Sum", "step1", "step2", "step3"),
        ],
        ((), torch.float32),
        n=2 * 251,
    ),
    "integers": lambda: product(
        [
            step("Cast", "anchor", to=6),
            step("Range", start=0, limit=N, delta=1, type="int32"),
            step("Mod", "step1", 3, type="int32"),
            step("BitwiseXor", "step0", "step2", type="int32"),
            step("QuantizeLinear", "step3", 0.3, 7, to=2),
        ],
        outputs=["u1"],
    ),
    "tallies": lambda: product(
        [step("Return", "anchor", quantized=0)], outputs=["f2", "u1", "f4", "u1"]
    ),
    "formulas": lambda: product(chain("Gelu", "Tanh", "Sqrt", "Round")),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_each_kind_of_epilogue_assembles(compiling, name):
    assert "st.global" in ptx_of(compiling, EPILOGUES[name](), ONE_LINE)


def test_they_are_not_offered_for_a_table_behind_an_index_map():
    steps = [
        step("Table", "input2", entries=ENTRIES, to=2),
        step("Roll", "step0", axis=1, start=3),
        step("DequantizeLinear", "step1", 0.1),
        step("Add", "anchor", "step2"),
    ]
    assert not specialized_tiles_for(product(steps, ((M, N), torch.uint8)))


def test_a_shallow_product_is_offered_none():
    assert specialized_tiles_for(product(n=16 * N, k=64))
    assert not specialized_tiles_for(product(n=16 * N, k=32))


def test_they_are_offered_only_for_floats_on_hopper_and_without_a_table():
    assert specialized_tiles_for(product())
    for capability in (80, 89, 100, 120):
        assert not specialized_tiles_for(product(device=replace(HOPPER, capability=capability)))
    assert not specialized_tiles_for(product(dtype=torch.int8, outputs=["i4"]))
    assert not specialized_tiles_for(product(dtype=torch.float32))
    table = step("Table", "step0", entries=ENTRIES, to=2)
    steps = [step("QuantizeLinear", "anchor", 0.5, to=2), table]
    assert specialized_tiles_for(product(steps[:1], outputs=["u1"]))
    assert not specialized_tiles_for(product(steps, outputs=["u1"]))
