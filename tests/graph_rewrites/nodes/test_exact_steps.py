"""Integers, and floats before a jump, give a fused node the very results of the model's nodes."""

import numpy as np
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import configs, op_types
from support.graphs import assert_equivalent, ints, parse_model, random_feed, run_reference
from support.sessions import assert_kernels_agree, open_session


@pytest.mark.parametrize(
    "nodes",
    [
        "m = Mul(x, large)  a = Add(m, x)  y = Mod(a, odd)",
        "q = Div(x, odd)  r = Mod<fmod=1>(q, odd)  y = Sub(q, r)",
        "n = Cast<to=6>(x)  s = Mul(n, n)  b = Cast<to=2>(s)  y = Cast<to=7>(b)",
        "e = Equal(x, large)  c = Clip(x, odd)  y = Where(e, odd, c)",
    ],
)
def test_an_integer_chain_is_one_exact_kernel(nodes):
    numbers = {"large": np.int64(2**53 + 1), "odd": np.int64(-1001)}
    model = parse_model(f"(int64[N] x) => (y) {{ {nodes} }}", **numbers)
    feeds = [{"x": ints(0, 7, -7, 2**24 + 1, 2**53, 2**53 + 1, -(2**53) - 1, 2**62 + 3)}]
    result = rewrite_model(model).model
    assert op_types(result) == ["FusedElementwise"]
    assert_equivalent(result, model, feeds)
    assert_kernels_agree(result, model, feeds)


def test_arithmetic_on_sizes_stays_on_the_host():
    text = "(float[N,W] x) => (y) { s = Shape(x)  n = Mul(s, s)  y = Sub(n, s) }"
    result = rewrite_model(parse_model(text))
    assert op_types(result.model) == ["Shape", "Mul", "Sub"]
    assert not result.report.left_alone


@pytest.mark.parametrize("jump", ["Floor(p)", "Cast<to=7>(p)", "GreaterOrEqual(p, one)"])
def test_a_product_in_fp16_is_rounded_before_a_jump(jump):
    """There 0.1 * 10 is 1, and in fp32 the same factors give 0.99976."""
    text = f"(float16[1] x) => (y) {{ p = Mul(x, ten)  y = {jump} }}"
    result = rewrite_model(parse_model(text, dtype=np.float16, ten=10, one=1)).model
    assert op_types(result) == ["FusedElementwise"]
    assert open_session(result).run(None, {"x": np.float16([0.1])}) == [1]


def test_steps_that_lead_to_no_jump_round_only_once():
    text = "(float16[4] x) => (y) { f = Floor(x)  p = Mul(f, x)  y = Tanh(p) }"
    (config,) = configs(rewrite_model(parse_model(text)).model)
    assert [step.get("type") for step in config.attributes["epilogue"]] == ["float16", None, None]


@pytest.mark.parametrize(
    ("ending", "rounding"),
    [
        *((f"{op}(m)", "float32") for op in ("Sqrt", "Log", "Acos")),
        ("Pow(m, fraction)", "float32"),
        ("Pow(m, whole)", None),
        ("Tanh(m)", None),
    ],
)
@pytest.mark.parametrize("element", ["float", "float16"])
def test_a_sum_before_the_edge_of_a_domain_rounds_its_terms_to_fp32(element, ending, rounding):
    text = f"""({element}[4] a, {element}[4] b) => (y) {{
        p = Mul(a, a)  q = Mul(b, b)  d = Sub(p, q)  m = Min(d, a)  y = {ending}
    }}"""
    dtype = np.float32 if element == "float" else np.float16
    (config,) = configs(rewrite_model(parse_model(text, dtype=dtype, fraction=1.5, whole=3)).model)
    types = [step.get("type") for step in config.attributes["epilogue"]]
    assert types == [None, None, rounding, None, None]


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Mul(a, a)  q = Mul(b, b)  d = Sub(p, q)",
        "p = Mul(a, b)  n = Neg(p)  m = Abs(p)  d = Add(m, n)",
    ],
)
def test_the_root_of_products_that_cancel_is_zero(nodes):
    """A fused multiply-add would leave a rounding error, which is as often negative as not."""
    model = parse_model(f"(float[999] a, float[999] b) => (y) {{ {nodes}  y = Sqrt(d) }}")
    feed = dict.fromkeys("ab", random_feed(model)["a"])
    assert not run_reference(model, feed)[0].any()
    assert_kernels_agree(rewrite_model(model).model, model, [feed])


@pytest.mark.parametrize("jump", ["Floor(a)", "Round(a)", "Sin(a)", "Mod<fmod=1>(a, step)"])
def test_conversion_to_fp16_keeps_the_digits_before_a_jump(jump):
    """In fp16 these numbers would be off by up to 2, and the results all wrong."""
    text = f"""(float[6,16] x) => (y) {{
        a = Mul(x, wide)  j = {jump}  s = Cos(j)  h = MatMul(s, w)  y = Relu(h)
    }}"""
    model = parse_model(text, wide=3000, step=7, w=(16, 16))
    result, feed = rewrite_model(model, precision="fp16").model, random_feed(model)
    assert {tensor.data_type for tensor in result.graph.initializer if len(tensor.dims) > 1} == {10}
    (actual,), (expected,) = open_session(result).run(None, feed), run_reference(model, feed)
    np.testing.assert_allclose(actual, expected, atol=4e-3)
