"""Masks and positions as the transformers library builds them, and their look-alikes."""

import numpy as np
import onnx_ir as ir
import pytest

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.graph_rewrites.shapes.host_sizes import host_values

from support.fused import op_types, rewritten
from support.graphs import assert_equivalent, ints, op_counts, parse_model, random_feed
from support.normalising import check_normalised, normalise
from support.sessions import assert_kernels_agree

CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "minus": np.int64(-1),
    "first": ints(0),
    "second": ints(1),
    "last": ints(-1),
    "as_batch": ints(1, 2, 3),
    "as_query": ints(0, 1, 3),
    "as_key": ints(0, 1, 2),
    "yes": np.True_,
    "nothing": 0.0,
    "lowest": -3.4e38,
}

POSITIONS = """
    s = Shape(x)  n = Gather(s, zero)  l = Gather(s, two)
    ms = Shape(m)  k = Gather(ms, one)  mask = Cast<to=9>(m)
    rb = Range(zero, n, one)  rq = Range(zero, l, one)  rk = Range(zero, k, one)
    b = Unsqueeze(rb, as_batch)  q = Unsqueeze(rq, as_query)  key = Unsqueeze(rk, as_key)
"""
LOOKUPS = {
    "GatherND": """
        both = Max(b, key)  grid = Shape(both)  eb = Expand(b, grid)  ek = Expand(key, grid)
        ub = Unsqueeze(eb, last)  uk = Unsqueeze(ek, last)  at = Concat<axis=-1>(ub, uk)
        kept = GatherND(mask, at)""",
    "Gather": """
        flat = Flatten<axis=2>(mask)  row = Mul(b, k)  at = Add(key, row)
        found = Gather(flat, at)  kept = Squeeze(found, last)""",
}
APPLIED = """
    always = GreaterOrEqual(q, zero)  still = And(yes, always)  full = And(still, kept)
    bias = Where(full, nothing, lowest)  masked = Add(x, bias)  p = Softmax(masked)
    again = Where(full, nothing, lowest)  twice = Add(p, again)  y = Softmax(twice)
"""


def masked_model(lookup, batch="N", length="L"):
    inputs = f"float[{batch},2,{length},{length}] x, int64[{batch},{length}] m"
    text = f"({inputs}) => (float[?,2,?,?] y) {{ {POSITIONS} {lookup} {APPLIED} }}"
    return parse_model(text, **CONSTANTS)


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_static_padding_mask_is_one_small_launch(lookup):
    model = masked_model(LOOKUPS[lookup], 3, 5)
    result = rewrite_model(model).model
    assert_kernels_agree(result, model, [random_feed(model)])
    working = [op for op in op_types(result) if op not in ("Reshape", "Unsqueeze")]
    assert working == ["FusedElementwise", "FusedSoftmax", "FusedSoftmax"]
    bias = next(node for node in result.graph.node if node.domain).output[0]
    (info,) = (info for info in result.graph.value_info if info.name == bias)
    assert [dim.dim_value for dim in info.type.tensor_type.shape.dim] == [3, 1, 1, 5]


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("length", ["L", 5])
def test_a_dynamic_mask_is_sliced_since_it_may_have_more_rows(lookup, length):
    model = masked_model(LOOKUPS[lookup], length=length)
    feeds = [random_feed(model, N=batch, L=5) for batch in (1, 3)]
    feeds.append(feeds[0] | {"m": feeds[1]["m"]})
    result = normalise(model).model
    assert_equivalent(result, model, feeds)
    left = op_counts(result)
    assert not left.keys() & {"And", "Expand", "GatherND", "GreaterOrEqual", "Range"}
    assert (left["Slice"], left["Where"]) == (1, 1)
    once = rewrite_model(model).model
    assert rewrite_model(once).model == once


@pytest.mark.parametrize(
    ("lookup", "spelled", "changed"),
    [
        ("GatherND", "(ub, uk)", "(uk, ub)"),
        ("GatherND", "(ub, uk)", "(ub, ub)"),
        ("Gather", "Mul(b, k)", "Mul(b, one)"),
        ("Gather", "Add(key, row)", "Sub(key, row)"),
    ],
)
@pytest.mark.parametrize("size", ["N", 4])
def test_indices_in_another_order_are_still_gathered(lookup, spelled, changed, size):
    model = masked_model(LOOKUPS[lookup].replace(spelled, changed), size, size)
    result = normalise(model).model
    assert lookup in op_counts(result)
    assert_equivalent(result, model, [random_feed(model, N=4)])


def test_rows_that_run_into_the_next_are_still_gathered():
    lookup = LOOKUPS["Gather"].replace("Add(key, row)", "Add(column, row)")
    model = masked_model("column = Unsqueeze(rq, as_key)" + lookup)
    feed = random_feed(model, N=2, L=4) | {"m": np.int64([[1, 0, 1], [0, 1, 1], [0, 1, 0]])}
    assert_equivalent(normalise(model).model, model, [feed])


@pytest.mark.parametrize(
    ("comparison", "stays"),
    [
        ("GreaterOrEqual(q, zero)", False),
        ("Less(minus, q)", False),
        ("Greater(q, zero)", True),
        ("LessOrEqual(q, zero)", True),
        ("GreaterOrEqual(q, one)", True),
    ],
)
def test_a_mask_that_hides_nothing_vanishes(comparison, stays):
    text = f"""(float[N,2,L,L] x) => (y) {{
        s = Shape(x)  l = Gather(s, minus)  r = Range(zero, l, one)  q = Unsqueeze(r, as_key)
        seen = {comparison}  full = Expand(seen, s)
        bias = Where(full, nothing, lowest)  masked = Add(x, bias)  y = Softmax(masked)
    }}"""
    model = parse_model(text, **CONSTANTS)
    result = normalise(model).model
    assert_equivalent(result, model, [random_feed(model, L=4)])
    assert ("Where" in op_types(result)) if stays else op_types(result) == ["Softmax"]


def test_an_expand_that_decides_the_shape_stays():
    text = """(float[1,3] x, float[N,3] like) => (y) {
        s = Shape(like)  wide = Expand(w, s)  y = Add(x, wide)
    }"""
    check_normalised(parse_model(text, w=(3,)), "Shape Expand Add")


def test_adding_zero_still_clears_the_sign_of_zero():
    text = "(float[2] x) => (y) { s = Add(x, nothing)  y = Reciprocal(s) }"
    rewritten(text, nothing=0.0, feeds=[{"x": np.float32([-0.0, 0.0])}])


def test_positions_and_token_types_need_no_lookup():
    text = """(float[N,L,4] x) => (float[N,L,4] y) {
        n = Shape<end=1>(x)  l = Shape<start=1, end=2>(x)  both = Concat<axis=0>(n, l)
        at = Slice(counting, first, l, second)
        kinds = GatherElements<axis=1>(zeros, at)  all = Expand(kinds, both)
        kind = Gather(types, all)  typed = Add(x, kind)
        place = Gather(places, at)  y = Add(typed, place)
    }"""
    tables = {"counting": np.arange(8)[None], "zeros": np.zeros((1, 8), np.int64)}
    model = parse_model(text, types=(2, 4), places=(8, 4), **tables, **CONSTANTS)
    feeds = [random_feed(model, L=length) for length in (0, 1, 5, 8)]
    check_normalised(model, "Add Shape Gather Slice Reshape Add", feeds)


def test_a_head_count_follows_from_the_product_that_comes_later():
    text = """(float[N,L,8] x, int64[N,L] m) => (float[N,L,8] y) {
        n = Shape<end=1>(x)  l = Shape<start=1>(m)
        at = Slice(places, first, l)  h = Add(x, at)
        split = Concat<axis=0>(n, l, last, four)  heads = Reshape(h, split)  p = Softmax(heads)
        joined = Concat<axis=0>(n, l, last)  rows = Reshape(p, joined)  y = MatMul(rows, w)
    }"""
    model = parse_model(text, w=(8, 8), places=(6, 8), four=ints(4), **CONSTANTS)
    feeds = [random_feed(model, N=batch, L=3) for batch in (1, 2)]
    check_normalised(model, "Shape Slice Add Reshape Softmax Reshape MatMul", feeds)


def test_only_equal_and_repeatable_nodes_are_shared():
    text = """(float[4] x) => (y) {
        a = Elu<alpha=2.0>(x)  b = Elu<alpha=2.0>(x)  c = Elu<alpha=3.0>(x)
        d = Mul(x, plus)  e = Mul(x, minus)  f = RandomUniformLike(x)  g = RandomUniformLike(x)
        y = Sum(a, b, c, d, e, f, g)
    }"""
    left = op_counts(normalise(parse_model(text, plus=0.0, minus=-0.0)).model)
    assert left == {"Elu": 2, "Mul": 2, "RandomUniformLike": 2, "Sum": 1}


@pytest.mark.parametrize("axis", ["one", "second"])
def test_a_size_reaches_the_gpu_through_a_range(axis):
    text = f"""(int64[N,L] ids) => (y, count) {{
        s = Shape(ids)  l = Gather(s, {axis})  count = Mul(l, l)
        top = ArgMax<axis=1, keepdims=0>(ids)  y = Mul(top, l)
    }}"""
    result = rewritten(text, **CONSTANTS).model
    graph = ir.from_proto(result).graph
    on_host = host_values(graph)
    y, count = graph.outputs
    assert count in on_host and on_host.isdisjoint(y.producer().inputs)
    assert rewrite_model(result).model.graph.node == result.graph.node


@pytest.mark.parametrize(
    "order, width, stays", [("ub, uk", "k", False), ("uk, ub", "k", True), ("ub, uk", "less", True)]
)
def test_a_scatter_over_the_whole_mask_is_its_updates(order, width, stays):
    text = f"""(float[N,L] m) => (float[N,L] y) {{
        s = Shape(m)  n = Gather(s, zero)  k = Gather(s, one)  less = Sub(k, one)
        rb = Range(zero, n, one)  key = Range(zero, {width}, one)  b = Unsqueeze(rb, second)
        both = Add(b, key)  grid = Shape(both)  eb = Expand(b, grid)  ek = Expand(key, grid)
        ub = Unsqueeze(eb, last)  uk = Unsqueeze(ek, last)  at = Concat<axis=-1>({order})
        end = Unsqueeze({width}, first)  part = Slice(m, first, end, second)  new = Relu(part)
        all = ScatterND(m, at, new)  y = Neg(all)
    }}"""
    result = rewritten(
        text, feeds=[{"m": np.float32([[1, -2, 3], [-4, 5, -6], [7, 8, -9]])}], **CONSTANTS
    )
    assert ("ScatterND" in op_types(result.model)) == stays
