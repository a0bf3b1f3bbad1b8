import pytest

import ort_triton

from support.fused import op_types
from support.graphs import assert_equivalent, parse_model, random_feed
from support.sessions import assert_kernels_agree

GRAPHS = {
    "plain": "y = LayerNormalization(x, g)",
    "residual": "s = Add(x, skip)  y = LayerNormalization<epsilon=0.01>(s, g, b)",
    "scale first": "s = Mul(g, x)  n = LayerNormalization(s, g, b)  y = Relu(n)",
    "two axes": "s = Sub(skip, x)  n = LayerNormalization<axis=1>(s, plane)  y = Add(n, x)",
    "channels": """t = Transpose<perm=[0,2,1]>(x)  n = LayerNormalization(t, c, c)
                   y = Transpose<perm=[0,2,1]>(n)""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_layer_norm_and_its_neighbours_are_one_node(name):
    text = f"(float[N,5,12] x, float[5,12] skip) => (y) {{ {GRAPHS[name]} }}"
    model = parse_model(text, g=(12,), b=(12,), c=(5,), plane=(5, 12))
    feeds = [random_feed(model, N=batch) for batch in (1, 3)]
    rewritten = ort_triton.rewrite_model(model).model
    assert op_types(rewritten) == ["FusedLayerNorm"]
    assert_equivalent(rewritten, model, feeds)
    assert_kernels_agree(rewritten, model, feeds)
