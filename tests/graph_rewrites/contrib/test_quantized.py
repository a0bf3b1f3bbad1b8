"""MatMulNBits and GatherBlockQuantized, against ONNX Runtime's CPU kernels."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import load_model, rewrite_model
from ort_triton.graph_rewrites.files.saving import to_proto
from ort_triton.graph_rewrites.pipeline import passes, run_passes
from ort_triton.graph_rewrites.runtime.widening import widen

from support.blocked_weights import assert_products_read_blocks, blocked, stored
from support.contrib import TYPES, contrib_model, reasons, spelled
from support.fused import op_types
from support.graphs import assert_equivalent, assert_outputs_agree, ints, run_reference
from support.sessions import launches_of, open_session


def product_model(call, constants, k, n, **options):
    text = f"(REAL[B,S,{k}] x) => (REAL[B,S,{n}] y) {{ y = {call.format('x')} }}"
    return contrib_model(text, **options, **constants)


@pytest.mark.parametrize(
    "bits, block, k, zero, element, opset, kernels",
    [
        (4, 32, 64, None, "float16", 21, True),
        (4, 16, 41, "packed", "float", 11, True),
        (4, 16, 48, "float", "float", 13, True),
        (4, 64, 192, "float", "float16", 18, False),
        (4, 256, 24, "packed", "float", 13, False),
        (8, 128, 300, None, "float", 11, False),
        (8, 16, 40, "packed", "float16", 21, True),
        (2, 32, 96, None, "float", 21, False),
        (2, 16, 70, "packed", "float", 18, True),
    ],
)
def test_a_product(bits, block, k, zero, element, opset, kernels):
    call, constants = blocked("w", k, 5, bits=bits, block=block, zero=zero, dtype=TYPES[element])
    model = product_model(call, constants, k, 5, element=element, opset=opset)
    result = spelled(model, kernels=kernels)
    assert op_types(result) == ["FusedMatMul"]
    assert_products_read_blocks(result, 1)
    assert rewrite_model(result).model == result


def test_bfloat16():
    call, constants = blocked("w", 32, 4, zero="packed", dtype=ml_dtypes.bfloat16)
    model = product_model(call, constants, 32, 4, element="bfloat16", opset=21)
    result = rewrite_model(model).model
    assert stored(result) == [("bfloat16", 4, 2), ("uint8", 4, 2), ("uint8", 4, 16)]
    onnx.checker.check_model(result, full_check=True)
    wide = [load_model(each) for each in (result, model)]
    for each in wide:
        widen(each)
    assert_equivalent(*map(to_proto, wide))


def test_flat_constants_a_bias_and_options_that_change_nothing():
    _, constants = blocked("w", 40, 6, zero="packed")
    constants |= {"w_s": constants["w_s"].ravel(), "w_z": np.full(12, 0x88, np.uint8)}
    constants |= {"order": np.arange(40, dtype=np.int32) // 16, "b": (6,)}
    call = "ms.MatMulNBits<K=40, N=6, block_size=16, accuracy_level=1>({}, w, w_s, w_z, order, b)"
    model = product_model(call, constants, 40, 6)
    assert stored(spelled(model)) == [("float32", 6, 3), ("uint8", 6, 24)]
    assert rewrite_model(model).report.fused == {"4-bit MatMul + bias": 1}


@pytest.mark.parametrize(
    "attributes, inputs, reason",
    [
        ("", "w, w_s, , shuffled", "g_idx"),
        (", weight_prepacked=1", "w, w_s", "prepacked|does not accept"),
        (", tiled=1", "w, w_s", "unknown|does not accept"),
        (", bits=8", "w, w_s", "does not have the size"),
        ("", "w, few", "a number for each block"),
        ("", "w, w_s, w", "a number for each block"),
        ("", "w, fed", "not constant"),
    ],
)
def test_products_that_are_left_alone(attributes, inputs, reason):
    text = f"""(float[B,32] x, float[4,2] fed) => (float[B,4] y) {{
        y = ms.MatMulNBits<K=32, N=4, block_size=16{attributes}>(x, {inputs})
    }}"""
    shuffled = np.arange(32, dtype=np.int32) % 2
    model = contrib_model(text, shuffled=shuffled, few=(4,), **blocked("w", 32, 4)[1])
    assert any(each in reasons(model)["MatMulNBits"] for each in reason.split("|"))
    read = set(model.graph.node[0].input) - {"", "x", "fed"}
    assert {tensor.name for tensor in rewrite_model(model).model.graph.initializer} == read


def test_products_that_share_a_weight_each_read_it_packed():
    call, constants = blocked("w", 16, 16, zero="packed")
    text = f"""(float[B,16] x) => (float[B,16] y) {{
        a = {call.format("x")}  r = Relu(a)  y = {call.format("r")}
    }}"""
    result = spelled(contrib_model(text, **constants))
    assert op_types(result) == ["FusedMatMul"] * 2
    assert_products_read_blocks(result, 2)
    assert stored(result) == [("float32", 16, 1), ("uint8", 16, 1), ("uint8", 16, 8)]


def test_branches_store_their_weight_once():
    call, constants = blocked("w", 32, 8)
    text = f"""(float[B,32] x, bool c) => (float[B,8] y) {{ y = If(c) <
        then_branch = one () => (float[B,8] a) {{ a = {call.format("x")} }},
        else_branch = two () => (float[B,8] b) {{ p = {call.format("x")}  b = Relu(p) }}
    > }}"""
    model = contrib_model(text, opset=18, **constants)
    result = rewrite_model(model)
    x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    assert_equivalent(result.model, model, [{"x": x, "c": np.array(c)} for c in (True, False)])
    assert result.report.fused == {"4-bit MatMul": 1, "4-bit MatMul + ReLU": 1}
    assert stored(result.model) == [("float32", 8, 2), ("uint8", 8, 16)]


def test_no_weight_is_expanded_or_even_copied():
    call, constants = blocked("w", 4096, 4096, block=128)
    model = load_model(product_model(call, constants, 4096, 4096))
    tracemalloc.start()
    report = run_passes(model, passes())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.fused == {"4-bit MatMul": 1}
    assert peak < constants["w"].nbytes / 2


IDS = {"ids": ints(0, 6, -1, 3, -7, 3).reshape(2, 3)}


def lookup_model(kind, bits, has_zero, width=48, attributes="", element="float"):
    rng, blocks = np.random.default_rng(0), -(-width // 16)
    if kind == "uint8":
        shapes = (7, width * bits // 8), (7, -(-blocks * bits // 8))
    else:
        shapes = (7, width), (7, blocks)
    table, zero = (rng.integers(0, 256, shape).astype(kind) for shape in shapes)
    text = f"""(int64[B,S] ids) => (REAL[B,S,?] y) {{
        y = ms.GatherBlockQuantized<bits={bits}, block_size=16{attributes}>(
            table, ids, scales{", zero" * has_zero})
    }}"""
    return contrib_model(
        text, element=element, opset=21, table=table, zero=zero, scales=(7, blocks)
    )


@pytest.mark.parametrize(
    "kind, bits, has_zero, width, element",
    [
        (ml_dtypes.int4, 4, False, 48, "float16"),
        (ml_dtypes.int4, 4, True, 37, "float"),
        (ml_dtypes.uint4, 4, False, 32, "float"),
        (ml_dtypes.uint4, 4, True, 48, "float"),
        ("uint8", 4, False, 48, "float"),
        ("uint8", 4, True, 48, "float16"),
        ("uint8", 8, True, 40, "float"),
        ("uint8", 8, False, 32, "float"),
        ("uint8", 2, True, 48, "float"),
    ],
)
def test_a_lookup_is_one_launch(kind, bits, has_zero, width, element):
    model = lookup_model(kind, bits, has_zero, width, element=element)
    result = spelled(model, [IDS], kernels=True)
    assert rewrite_model(model).report.fused == {f"{bits}-bit Gather": 1}
    assert launches_of(result, IDS) == 1


def test_a_lookup_out_of_range_gives_zeros_and_an_empty_one_nothing():
    model = lookup_model("uint8", 4, True)
    result = spelled(model, [{"ids": np.zeros((2, 0), np.int64)}])
    (rows,) = open_session(result).run(None, {"ids": ints(7, 2, -8)[None]})
    assert not rows[0, ::2].any()
    assert_outputs_agree([rows[:, 1:2]], run_reference(model, {"ids": ints(2)[None]}))


def test_a_lookup_of_columns_is_left_alone():
    model = lookup_model(ml_dtypes.int4, 4, False, attributes=", gather_axis=1")
    assert "does not look up rows" in reasons(model, IDS)["GatherBlockQuantized"]


@pytest.mark.parametrize("width, zero", [(32, None), (40, "packed")])
def test_an_embedding_that_is_tied_to_the_head_is_stored_once(width, zero):
    """As onnxruntime-genai writes it."""
    call, constants = blocked("w", width, 7, zero=zero)
    blocks = -(-width // 16)
    text = f"""(int64[B,S] ids) => (float[B,S,7] y) {{
        table = Reshape(w, rows)
        padded = ms.GatherBlockQuantized<block_size=16>(table, ids, w_s{", w_z" * bool(zero)})
        e = Slice(padded, start, end, last)  y = {call.format("e")}
    }}"""
    sizes = {"rows": ints(7, 8 * blocks), "start": ints(0), "end": ints(width), "last": ints(-1)}
    result = spelled(contrib_model(text, opset=21, **sizes, **constants), [IDS], kernels=True)
    assert op_types(result) == ["FusedElementwise", "FusedMatMul"]
    points = [("uint8", 7, blocks)] * bool(zero)
    assert stored(result) == [("float32", 7, blocks), *points, ("uint8", 7, 8 * blocks)]
