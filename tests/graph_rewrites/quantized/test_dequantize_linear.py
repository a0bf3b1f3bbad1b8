import ml_dtypes
import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.blocked_weights import assert_products_read_blocks, stored
from support.contrib import reasons, spelled
from support.fused import op_types
from support.graphs import ints, op_counts, parse_model, random_feed

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4


def weighted(text, dtype=np.int8, shape=(21, 6), grid=(), zero=True, opset=21, scale=1, **more):
    """`DQ` in the text stands for the inputs of a DequantizeLinear."""
    rng = np.random.default_rng(0)
    q, z = (np.asarray(rng.integers(0, 256, each)).astype(dtype) for each in (shape, grid))
    s = np.asarray(rng.uniform(0.01, 0.03, grid) * scale, np.float32)
    text = text.replace("DQ", "q, s, z" if zero else "q, s")
    return parse_model(text, opset=opset, ir_version=10, q=q, s=s, z=z, **more)


@pytest.mark.parametrize("dtype", [INT4, UINT4, np.int8, np.uint8])
@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize(
    "attributes, grid", [("<axis=0, block_size=8>", (3, 6)), ("<axis=-1>", (6,)), ("", ())]
)
def test_blocks_channels_and_whole_tensors(dtype, zero, attributes, grid):
    text = f"(float[B,21] x) => (y) {{ w = DequantizeLinear{attributes}(DQ)  y = MatMul(x, w) }}"
    result = spelled(weighted(text, dtype, grid=grid, zero=zero), kernels=zero and dtype == INT4)
    assert op_types(result) == ["FusedMatMul"]
    assert_products_read_blocks(result, 1)
    assert max(stored(result)) == ("uint8", 6, 11 if dtype in (INT4, UINT4) else 21)
    assert len(stored(result)) == (3 if zero or dtype in (UINT4, np.uint8) else 2)


@pytest.mark.parametrize(
    "product", ["t = Transpose(w)  y = MatMul(x, t)", "y = Gemm<transB=1, alpha=2.0>(x, w, b)"]
)
@pytest.mark.parametrize(
    "attributes, grid, opset",
    [("<block_size=8>", (6, 3), 21), ("<axis=0>", (6,), 13), ("", (), 11)],
)
def test_a_weight_that_is_stored_transposed(product, attributes, grid, opset):
    text = f"(float[B,21] x) => (y) {{ w = DequantizeLinear{attributes}(DQ)  {product} }}"
    result = spelled(weighted(text, shape=(6, 21), grid=grid, opset=opset, b=(6,)))
    assert op_types(result) == ["FusedMatMul"]
    assert_products_read_blocks(result, 1)


def test_blocks_across_the_columns_of_a_square_weight():
    text = "(float[B,6] x) => (y) { w = DequantizeLinear<axis=0>(DQ)  y = MatMul(x, w) }"
    assert op_types(spelled(weighted(text, shape=(6, 6), grid=(6,)), kernels=True)) == [
        "FusedMatMul"
    ]


HALF = "(float16[B,21] x) => (y) { d = DequantizeLinear(DQ)  w = Cast<to=10>(d)  y = MatMul(x, w) }"


def test_a_cast_to_fp16_goes_into_the_scales():
    result = spelled(weighted(HALF, grid=(6,), zero=False, opset=13))
    assert_products_read_blocks(result, 1)
    assert stored(result) == [("float16", 6, 1), ("uint8", 6, 21)]


def test_scales_that_would_lose_their_digits_are_not_cast():
    assert stored(spelled(weighted(HALF, scale=1e-4))) == [("float16", 6, 21)]


def test_a_table_that_is_also_the_head_is_stored_once():
    text = """(int64[B,3] ids) => (y) {
        w = DequantizeLinear<block_size=8>(DQ)  e = Gather(w, ids)
        t = Transpose(w)  y = MatMul(e, t)
    }"""
    model = weighted(text, INT4, (6, 16), (6, 2), zero=False)
    result = spelled(model, [{"ids": ints(5, 0, -2)[None]}], kernels=True)
    assert op_types(result) == ["FusedElementwise", "FusedMatMul"]
    assert stored(result) == [("float32", 6, 2), ("uint8", 6, 8)]


@pytest.mark.parametrize(
    "indices",
    [
        "n = Shape<end=1>(x)  m = Squeeze(n)  ids = Range(first, m, one)",
        "ids = Constant<value_ints=[4, 1]>()",
        "ids = Constant<value_int=4>()",
    ],
    ids=["in order", "constant", "one row"],
)
def test_no_lookup_expands_the_table(indices):
    text = f"""(float[B,21] x) => (float[?,?] y) {{
        w = DequantizeLinear(DQ)  {indices}  e = Gather(w, ids)  y = Add(x, e)
    }}"""
    model = weighted(text, shape=(6, 21), first=np.int64(0), one=np.int64(1))
    result = spelled(model, [random_feed(model)], kernels=True)
    assert op_counts(result)["FusedElementwise"] == 1
    assert ("float32", 6, 21) not in stored(result)


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w)  r = Relu(p)  y = QuantizeLinear(r, s)",
        "a = QuantizeLinear(x, s, wide)  d = DequantizeLinear(a, s, wide)  y = MatMul(d, w)",
    ],
)
def test_a_product_of_floats_between_quantisers(body):
    text = f"(float[B,21] x) => (y) {{ w = DequantizeLinear(DQ)  {body} }}"
    assert_products_read_blocks(spelled(weighted(text, wide=np.int16(3))), 1)


@pytest.mark.parametrize(
    "outputs, body, reason",
    [
        ("y, w", "y = MatMul(x, w)", "is an output"),
        ("y, z2", "y = MatMul(x, w)  z2 = Hardmax(w)", "not only a weight"),
        ("y", "t = Transpose(x)  u = Transpose(w)  y = MatMul(u, t)", "not only a weight"),
    ],
)
def test_with_other_readers_only_blocks_stay_quantised(outputs, body, reason):
    text = f"(float[B,21] x) => ({outputs}) {{ w = DequantizeLinear<block_size=2>(DQ)  {body} }}"
    blocks = weighted(text, grid=(21, 3))
    assert reason in reasons(blocks, random_feed(blocks))["DequantizeLinear"]
    assert ("int8", 21, 6) in stored(rewrite_model(blocks).model)
    whole = weighted(text.replace("<block_size=2>", ""))
    assert "DequantizeLinear" not in reasons(whole, random_feed(whole))


def test_a_table_with_a_scale_for_each_column_is_expanded_once():
    text = "(int64[B] ids) => (y) { w = DequantizeLinear<axis=1>(DQ)  y = Gather(w, ids) }"
    model = weighted(text, grid=(6,))
    assert stored(spelled(model, [{"ids": ints(3, 1)}])) == [("float32", 21, 6)]
