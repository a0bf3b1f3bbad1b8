import re
import subprocess

import pytest
from triton import knobs

from ort_triton.ep.ptx_repairs import repaired

# %half2 is never written. That is what makes ptxas 12.8 and 12.9 lose the 63.
KERNEL = """
.version 8.7
.target sm_90a
.address_size 64
.visible .entry add(.param .u64 out, .param .u16 value) {
    .reg .b16 %half<5>;
    .reg .b32 %pair<3>;
    .reg .b64 %address;
    ld.param.u64 %address, [out];
    ld.param.u16 %half1, [value];
    mov.b32 %pair0, {%half1, %half2};
    mov.b32 %pair1, 63;
    OPERATION %pair2, %pair0, %pair1;
    mov.b32 {%half3, %half4}, %pair2;
    st.global.b16 [%address], %half3;
    ret;
}
"""


@pytest.mark.parametrize("operation", ["add.s16x2", "min.u16x2", "max.s16x2"])
def test_the_constant_of_a_paired_operation_reaches_the_machine_code(operation, tmp_path):
    source, cubin = tmp_path / "kernel.ptx", tmp_path / "kernel.cubin"
    source.write_text(repaired(KERNEL.replace("OPERATION", operation)))
    assert "16x2" not in source.read_text()
    subprocess.run([knobs.nvidia.ptxas.path, "-arch=sm_90a", source, "-o", cubin], check=True)
    assert "0x3f" in subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)


def test_other_code_is_untouched():
    ptx = KERNEL.replace("OPERATION", "add.f16x2")
    assert repaired(ptx) == ptx


def step(first_factor="{%r0,%r1,%r2,%r3}"):
    """Two products as Triton pipelines them, and the refill of the last step's buffer."""
    product = f"""
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%f0,%f1,%f2,%f3}}, {first_factor}, %rd1, 1;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 1;"""
    return product * 2 + "\n    bar.sync 0;\n    cp.async.cg.shared.global [%r4], [%rd2], 16;\n"


def outline(ptx):
    return " ".join(re.findall(r"mma(?=_async)|wait_group\S* \d|cp(?=\.async)|bra|ret", ptx))


WAIT = "wait_group.sync.aligned 0"


@pytest.mark.parametrize(
    ("ptx", "expected"),
    [
        (f"$L__BB0_1:{step()}@%p1 bra $L__BB0_1;\nret;", f"mma mma cp {WAIT} bra ret"),
        (f"{step() * 2}ret;", f"mma mma cp {WAIT} mma mma cp {WAIT} ret"),
        (f"{step()}wgmma.{WAIT};\nret;", f"mma mma cp {WAIT} ret"),
    ],
    ids=["a loop", "unrolled", "waited for"],
)
def test_products_from_registers_end_before_the_next_step(ptx, expected):
    assert outline(repaired(ptx)) == expected


def test_products_from_shared_memory_still_overlap_the_next_step():
    loop = f"$L__BB0_1:{step('%rd0')}@%p1 bra $L__BB0_1;"
    assert repaired(loop) == loop
