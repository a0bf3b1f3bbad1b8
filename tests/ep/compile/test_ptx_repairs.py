import re
import subprocess

import pytest
import torch
from triton import knobs

import ort_triton
from ort_triton.ep.compile.ptx_repairs import UnrepairableError, repaired
from ort_triton.ops.planning.dynamic import Dynamic
from ort_triton.ops.planning.sizes import noting_alignment

from support import user_products
from support.kernels import DEVICE, assert_close, random

# %half2 is never written. That is what makes ptxas 12.8 and 12.9 lose the 63.
KERNEL = """
.version 8.7
.target sm_90a
.address_size 64
.visible .entry add(.param .u64 out, .param .u16 value) {
    .reg .b16 %half<5>;
    .reg .b32 %pair<3>;
    .reg .b64 %address;
    .reg .pred %odd;
    ld.param.u64 %address, [out];
    ld.param.u16 %half1, [value];
    mov.b32 %pair0, {%half1, %half2};
    mov.b32 %pair1, 63;
    mov.b32 %pair2, 0;
    setp.ne.u64 %odd, %address, 16;
    OPERATION
    mov.b32 {%half3, %half4}, %pair2;
    st.global.b16 [%address], %half3;
    ret;
}
"""


def machine_code(ptx, folder, ptxas=knobs.nvidia.ptxas):
    source, cubin = folder / "kernel.ptx", folder / "kernel.cubin"
    source.write_text(ptx)
    subprocess.run([ptxas.path, "-arch=sm_90a", source, "-o", cubin], check=True)
    return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)


@pytest.mark.parametrize(
    "operation",
    [
        "add.s16x2 %pair2, %pair0, %pair1;",
        "min.u16x2 %pair2, %pair0, %pair1;",
        "max.s16x2 %pair2, %pair0, %pair1;",
        "min.relu.s16x2 %pair2, %pair0, %pair1;",
        "@%odd add.s16x2 %pair2, %pair0, %pair1;",
        "@ ! %odd add.s16x2 %pair2, %pair0, %pair1;",
        "@%odd /* a; */ add.s16x2 %pair2, /* b, */ %pair0, %pair1;",
        "@%odd // a\n add.s16x2 %pair2, %pair0, // b;\n %pair1;",
        '.pragma "nounroll"; add.s16x2 %pair2, %pair0, %pair1; /* "a" */',
        "@!%odd add.u16x2 %pair2, %pair1, %pair0;",
        "{ .reg .b32 pair; mov.b32 pair, %pair0; add.s16x2 %pair2,pair,\n%pair1; }",
    ],
)
@pytest.mark.parametrize("tool", ["ptxas", "ptxas_blackwell"])
def test_the_constant_of_a_paired_operation_reaches_the_machine_code(operation, tool, tmp_path):
    """Where Triton brings an assembler that is held to be right, this shows that it is."""
    ptxas = getattr(knobs.nvidia, tool)
    version = tuple(map(int, ptxas.version.split(".")))
    ptx = repaired(KERNEL.replace("OPERATION", operation), version)
    assert ("16x2" in ptx) == (version >= (13, 3))
    assert "0x3f" in machine_code(ptx, tmp_path, ptxas)


SUM_FROM_A_CONSTANT = """
.version 8.7
.target sm_90a
.address_size 64
.visible .entry sum(.param .u64 out) {
    .reg .b32 %r<5>;
    .reg .b64 %address;
    ld.param.u64 %address, [out];
    mov.b32 %r0, START;
    mov.b32 %r1, %r0;
    mov.b32 %r2, %r0;
    mov.b32 %r3, %r0;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
        {%r0, %r1, %r2, %r3}, %address, %address, 1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    xor.b32 %r4, RESULT, 5;
    st.global.b32 [%address], %r4;
    ret;
}
"""


@pytest.mark.parametrize(
    "start, result", [("1262485504", "%r0"), ("-1073741824", "%r3"), ("0f40400000", "%r1")]
)
@pytest.mark.parametrize("tool", ["ptxas", "ptxas_blackwell"])
def test_a_product_that_starts_from_a_constant_is_not_dropped(start, result, tool, tmp_path):
    ptxas = getattr(knobs.nvidia, tool)
    ptx = SUM_FROM_A_CONSTANT.replace("START", start).replace("RESULT", result)
    ptx = repaired(ptx, tuple(map(int, ptxas.version.split("."))))
    assert "HGMMA.64x8x16.F32 R" in machine_code(ptx, tmp_path, ptxas)


DESCRIPTORS = """
    bfe.u32 %r2, %r1, 4, 14;
    cvt.u64.u32 %rd1, %r2;
    or.b64 %rd2, %rd1, -9223371899415822336;
    add.s64 %rd3, %rd1, -9223371899415822272;
"""


def test_descriptors_of_two_layouts_at_one_address_are_made_in_halves():
    assert repaired(DESCRIPTORS) == DESCRIPTORS
    both = DESCRIPTORS + "add.s64 %rd4, %rd1, -4611685949707911136;"
    assert repaired(both, (13, 3)) == both
    halves = re.findall(
        r"(\S+) \$low, \$low, (\d+);\s+mov.b64 (\S+), \{\$low, (\d+)", repaired(both)
    )
    assert [(op, to, int(high) << 32 | int(low)) for op, low, to, high in halves] == [
        ("or.b32", "%rd2", 2**64 - 9223371899415822336),
        ("add.s32", "%rd3", 2**64 - 9223371899415822272),
        ("add.s32", "%rd4", 2**64 - 4611685949707911136),
    ]


@pytest.mark.parametrize(
    "ptx",
    [
        f".visible .entry k() {{{DESCRIPTORS}}}\n.func f() {{ add.s64 %rd4, %rd1, 5; }}",
        f"{DESCRIPTORS} add.s64 %rd1, %rd1, -4611685949707911136; add.s64 %rd4, %rd1, 2;",
        ".func f()\n{mov.b32 %r1, 7;}\n.entry k()\n{wgmma.mma_async.f32.f16 {%r1}, %rd1, %rd2;}",
    ],
    ids=["another function's address", "a changed address", "another function's constant"],
)
def test_a_register_is_not_known_by_its_name_alone(ptx):
    assert repaired(ptx) == ptx


def test_a_guard_and_a_clamp_are_kept():
    ptx = repaired("@!%odd max.relu.s16x2 %d, %a, %b;")
    assert re.findall(r"(\S+) mov.b32 %d", ptx) == ["@!%odd"]
    assert len(re.findall(r"max.s16 (\S+), \1, 0;", ptx)) == 2


def test_slashes_in_a_file_name_start_no_comment():
    directive = '.file 1 "/a//b/*.py"'
    assert directive in repaired(f"{directive}\nadd.s16x2 %d, %a, %b; /* c */")


def test_a_paired_operation_that_is_not_understood_is_refused():
    ptx = KERNEL.replace("OPERATION", "add.sat.s16x2 %pair2, %pair0, %pair1;")
    with pytest.raises(UnrepairableError, match=r"add\.sat\.s16x2 wrong: .* ptxas 13\.3"):
        repaired(ptx, (12, 9))
    assert repaired(ptx, (13, 3)) == ptx


def test_other_code_is_untouched():
    ptx = KERNEL.replace("OPERATION", "add.f16x2 %pair2, %pair0, 1; // add.s16x2 %a, %b, %c;")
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


def product(accumulator="%f0", factor="{%r0}", wait=1):
    mma = f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{{accumulator}}}, {factor}, %rd1, 1;"
    waiting = "" if wait is None else f"wgmma.wait_group.sync.aligned {wait};\n"
    return f"{mma}\nwgmma.commit_group.sync.aligned;\n{waiting}"


FIRST, SECOND, END = product(), product("%f1", "{%r1}"), f"wgmma.{WAIT};\nret;"
RELYING_ON_A_PARTIAL_WAIT = {
    "reads the accumulator": f"{FIRST}{SECOND}add.f32 %f9, %f0, %f0;\n",
    "reads it after an empty group": f"{product(wait=None)}wgmma.commit_group.sync.aligned;\n"
    "wgmma.wait_group.sync.aligned 1;\n@%p1 st.global.f32 [%rd2], %f0;\n",
    "multiplies it": f"{FIRST}{product(factor='{%f0}')}",
    "writes a factor": f"{FIRST}{product(factor='{%r1}')}ld.shared.v2.b32 {{%r7, %r0}}, [%r9];\n",
    "refills another product's buffer": f"{FIRST}{SECOND}bar.sync 0;\ncp.async [%r4], [%rd2];\n",
    "refills it across a barrier": f"{product(factor='%rd0')}bar.sync 0;\n{FIRST}cp.async [%r4];\n",
    "jumps past the full wait": f"{FIRST * 2}@%p1 bra on;\nwgmma.{WAIT};\non: neg.f32 %f9, %f0;\n",
    "calls a function": f"{FIRST * 2}call.uni helper, ();\n",
    "writes a factor in the next step": f"again: mov.b32 %r0, %r9;\n{product(wait=None)}"
    "@%p1 bra again;\n",
    "waits only sometimes": f"{product(wait=None)}@%p1 wgmma.{WAIT};\nmov.b32 %r0, %r9;\n",
}


@pytest.mark.parametrize("body", RELYING_ON_A_PARTIAL_WAIT.values(), ids=RELYING_ON_A_PARTIAL_WAIT)
def test_where_one_wait_for_each_step_is_not_proven_enough_every_product_is_waited_for(body):
    commit = "wgmma.commit_group.sync.aligned;"
    assert repaired(body + END) == (body + END).replace(commit, f"{commit} wgmma.{WAIT};")


def test_a_product_may_run_into_the_next_step_if_a_full_wait_protects_its_factor():
    """As in attention."""
    scores = product("%f1", "%rd0", wait=0)
    loop = f"$L__BB0_1:\n{scores}mov.b32 %r0, %f1;\n{product(wait=None)}@%p1 bra $L__BB0_1;\n{END}"
    assert repaired(loop) == loop


@pytest.mark.parametrize(
    "kernel",
    [*user_products.KERNELS, user_products.starts_from_a_constant],
    ids=lambda kernel: kernel.__name__,
)
def test_users_repaired_kernels_compute_their_products(register, kernel):
    side, steps = user_products.SIDE.value, 8

    @register("Products")
    def products(plan, a, b):
        depth = noting_alignment(Dynamic(a.shape[1]))
        plan.launch(kernel, 1, a, b, plan.output((side, side), "float32"), depth)

    a, b = (random(side, steps * side, dtype=torch.float16, seed=s).sign() for s in (0, 1))

    def totals(left, right):
        blocks = zip(left.double().chunk(steps, 1), right.double().chunk(steps, 1), strict=True)
        return torch.stack([x.relu() @ w.T for x, w in blocks]).cumsum(0)

    expected = {
        user_products.two_products: totals(a, b)[-1] - totals(b, a)[-1],
        user_products.reads_its_accumulator: totals(a, b).sum(0),
        user_products.starts_from_a_constant: totals(a, b)[0],
    }.get(kernel, totals(a, b)[-1])
    assert_close(ort_triton.call("Products", a.to(DEVICE), b.to(DEVICE), domain="user"), expected)
