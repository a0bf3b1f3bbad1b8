"""What only a compiler shows of a decoding step's kernels: when they load, and how widely."""

import re

import pytest
import torch

from ort_triton.ops.planning.plan import Device

from support import assembly
from support.decoding import Step
from support.trials import normed, projection, quantized_projection

AMPERE, HOPPER = Device("A10", 86, 72, 99 * 1024, True), Device("H100", 90, 132, 227 * 1024, True)
PRODUCTS = {
    "fp16": lambda: normed(projection, (1, 576), 960),
    "4 bits": lambda: normed(quantized_projection, (8, 576), 960, zeros=torch.uint8),
    "8 bits": lambda: quantized_projection((16, 4096), 64, torch.bfloat16, bits=8),
    "fp32": lambda: normed(projection, (1, 384), 384, "standard", dtype=torch.float32),
}


def halves(ptx):
    """Before it waits for the launch ahead of it, and after."""
    return ptx.split("griddepcontrol.wait")


@pytest.mark.parametrize("name", PRODUCTS)
def test_weights_are_in_registers_before_the_rows_are_awaited(compiling, name):
    [(ptx, _, _)] = compiling(assembly.assemble, PRODUCTS[name]().call(HOPPER))
    before, after = halves(ptx)
    assert "ld.global.cg.v4" in before and "st.global" not in before
    assert "mma.sync" in after and "shfl.sync.idx" not in after


@pytest.mark.parametrize(("past", "launches"), [(512, 1), (1024, 2)], ids=["whole", "split"])
def test_a_length_is_read_again_once_it_is_sure_to_be_written(compiling, past, launches):
    step = Step(past=past, lengths=(9,), heads=(6, 2), head_size=64, rotated=True)
    (ptx, shared_bytes, _), *merges = compiling(assembly.assemble, step.call(HOPPER))
    assert 1 + len(merges) == launches
    before, after = halves(ptx)
    assert re.findall(r"(?:ld|st)\S*\.global\S*", before) == ["ld.volatile.global.b32"]
    assert re.search(r"ld\.global\.b32", after)
    # The keys and values go straight to the tensor cores.
    assert set(re.findall(r"ld\.volatile\.global\S*", after)) == {"ld.volatile.global.v4.b32"}
    assert shared_bytes <= 16 * 1024


@pytest.mark.parametrize(
    "call",
    [
        lambda: PRODUCTS["8 bits"]().call(AMPERE),
        lambda: Step(past=4096, lengths=(9,), head_size=128, dtype=torch.bfloat16).call(AMPERE),
        lambda: Step(new=99, past=200, lengths=(99,), head_size=96, window=50).call(AMPERE),
    ],
    ids=["product", "step", "prompt"],
)
def test_they_fit_a_small_gpu(compiling, call):
    assert all(size <= AMPERE.shared_memory for _, size, _ in compiling(assembly.assemble, call()))
