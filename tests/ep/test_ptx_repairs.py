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


def loop(first_factor):
    product = f"""
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%f0,%f1,%f2,%f3}}, {first_factor}, %rd1, 1;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 1;"""
    return f"$L__BB0_1:{product * 2}\n    bar.sync 0;\n    @%p1 bra $L__BB0_1;\n    ret;\n"


def test_products_from_registers_end_with_their_step_of_a_loop():
    lines = [line.strip() for line in repaired(loop("{%r0,%r1,%r2,%r3}")).splitlines()]
    assert [line for line in lines if "wait" in line] == [lines[-3]]
    assert lines[-4:-1] == [
        "bar.sync 0;",
        "wgmma.wait_group.sync.aligned 0;",
        "@%p1 bra $L__BB0_1;",
    ]


def test_products_from_shared_memory_still_overlap_the_next_step():
    assert repaired(loop("%rd0")) == loop("%rd0")
