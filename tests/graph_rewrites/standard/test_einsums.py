import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import op_types, rewritten
from support.graphs import assert_equivalent, parse_model, random_feed
from support.sessions import assert_kernels_agree


def einsum(equation, a, b):
    """Each axis is as long as the others, so only the values can show a wrong order."""
    result = ",".join("?" * len(equation.partition("->")[2].strip() or "ij"))
    return f"""(float[{a}] a, float[{b}] b) => (float[{result}] y) {{
        p = Einsum<equation="{equation}">(a, b)  y = Relu(p)
    }}"""


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("ij,jk->ik", "3,3", "3,3"),
        ("ji, kj -> ki", "3,3", "3,3"),
        ("bci,bcj->bij", "N,3,3", "N,3,3"),
        ("bihd,bjhd->hbji", "3,3,3,3", "3,3,3,3"),
        ("bij,bjk->bik", "1,3,3", "3,3,3"),
        ("bchw,oc->bohw", "3,3,3,3", "3,3"),
    ],
)
def test_a_product_fuses_in_any_order_of_axes(equation, a, b):
    model = parse_model(einsum(equation, a, b))
    result = rewrite_model(model).model
    assert op_types(result) == ["FusedMatMul"]
    assert_equivalent(result, model)
    assert_kernels_agree(result, model, [random_feed(model)])


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("ij,jk", "3,3", "3,3"),
        ("ij,ij->ij", "3,3", "3,3"),
        ("i,k->ik", "3", "3"),
        ("ij,j->i", "3,3", "3"),
        ("iij,jk->ik", "3,3,3", "3,3"),
        ("lij,jk->ik", "3,3,3", "3,3"),
        ("ijl,jlk->ik", "3,3,3", "3,3,3"),
        ("bhij,bjk->bhik", "3,3,3,3", "3,3,3"),
        ("ij,jk->ik", "3,K", "L,3"),
    ],
)
def test_anything_else_stays(equation, a, b):
    assert op_types(rewritten(einsum(equation, a, b)).model)[0] == "Einsum"


def test_attention_written_with_einsums():
    model = parse_model(
        """(float[N,S,2,4] x) => (float[N,S,2,4] y) {
            s = Einsum<equation="bihd,bjhd->bhij">(x, x)  scaled = Mul(s, half)  p = Softmax(scaled)
            y = Einsum<equation="bhij,bjhd->bihd">(p, x)
        }""",
        half=0.5,
    )
    result, feeds = rewrite_model(model).model, [random_feed(model, S=5)]
    assert op_types(result) == ["FusedAttention"]
    assert_equivalent(result, model, feeds)
    assert_kernels_agree(result, model, feeds)
