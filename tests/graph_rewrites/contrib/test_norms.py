"""The norms with every optional input and output."""

import numpy as np
import pytest

from support.contrib import TYPES, contrib_model, reasons, spelled
from support.fused import op_types
from support.graphs import ints, random_feed

ROW = {"g": (8,), "b": (8,), "c": (8,)}


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize(
    "call",
    [
        "LayerNormalization(x, g, b)",
        "LayerNormalization<axis=1, epsilon=0.1>(x, plane)",
        "SimplifiedLayerNormalization(x, g)",
        "SimplifiedLayerNormalization<axis=-2, epsilon=0.1>(x, plane)",
    ],
)
def test_norms_in_the_default_domain(call, element):
    text = f"(REAL[B,3,8] x) => (REAL[B,3,8] y) {{ y = {call} }}"
    model = contrib_model(text, element=element, plane=(3, 8), **ROW)
    assert op_types(spelled(model)) == ["FusedLayerNorm"]


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("skip", ["B,S,8", "1,S,8", "S,8"])
@pytest.mark.parametrize(
    "op, parameters",
    [
        ("SkipLayerNormalization", "g"),
        ("SkipLayerNormalization<epsilon=0.1>", "g, b, c"),
        ("SkipLayerNormalization", 'g, "", c'),
        ("SkipSimplifiedLayerNormalization", "g"),
        ("SkipSimplifiedLayerNormalization<epsilon=0.1>", "g, c"),
    ],
)
def test_skip_norms_and_their_sums(op, parameters, skip, element):
    text = f"""(REAL[B,S,8] x, REAL[{skip}] s) => (REAL[B,S,8] y, REAL[B,S,8] sum) {{
        y, "", "", sum = ms.{op}(x, s, {parameters})
    }}"""
    assert len(op_types(spelled(contrib_model(text, element=element, **ROW)))) <= 2


@pytest.mark.parametrize("operands", ["p, x", "x, p"])
def test_the_sum_goes_to_the_product_on_either_side(operands):
    text = f"""(float[B,S,8] x) => (float[B,S,8] y) {{
        p = MatMul(x, w)  y = ms.SkipLayerNormalization({operands}, g, b, c)
    }}"""
    model = spelled(contrib_model(text, w=(8, 8), **ROW), kernels=True)
    assert op_types(model) == ["FusedMatMul", "FusedLayerNorm"]


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("segments", [("t", "kinds"), ('""', '""')])
@pytest.mark.parametrize("positions", ["", "B,S", "1,S"])
def test_embeddings(positions, segments, element):
    text = f"""(int32[B,S] ids, int32[B,S] t, int32[B,S] mask, int32[{positions or 1}] p)
        => (REAL[B,S,8] y, int32[B] lengths, REAL[B,S,8] sum) {{
        y, lengths, sum = ms.EmbedLayerNormalization(ids, {segments[0]}, words, places,
            {segments[1]}, g, b, mask{", p" if positions else ""})
    }}"""
    model = contrib_model(text, element=element, words=(4, 8), places=(6, 8), kinds=(2, 8), **ROW)
    mask = np.int32([[1, 1, 1, 0, 0], [0, 1, 2, 1, -1], [0, 0, 0, 0, 0]])
    spelled(model, [random_feed(model, B=3, S=5) | {"mask": mask}], kernels=not positions)


def group_norm_in_standard_ops(head, source, activation, element):
    text = f"""{head} {{ {source}
        wide = Cast<to=1>(s)  first = Transpose<perm=[0,3,1,2]>(wide)
        n = GroupNormalization<num_groups=2>(first, g, b)  last = Transpose<perm=[0,2,3,1]>(n)
        gate = Sigmoid(last)  out = {"Mul(last, gate)" if activation else "Identity(last)"}
        y = CastLike(out, x)
    }}"""
    return contrib_model(text, element=element, opset=21, axes=ints(1, 2), **AFFINE, c=(8,))


AFFINE = {name: np.random.default_rng(ord(name)).standard_normal(8, np.float32) for name in "gb"}


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("activation", [0, 1])
def test_group_norm(activation, element):
    head = "(REAL[B,S,T,8] x) => (REAL[B,S,T,8] y)"
    like = group_norm_in_standard_ops(head, "s = Identity(x)", activation, element)
    text = f"{head} {{ y = ms.GroupNorm<groups=2, activation={activation}>(x, g, b) }}"
    model = contrib_model(text, element=element, **AFFINE)
    assert op_types(spelled(model, like=like, kernels=True)) == ["FusedLayerNorm"]


@pytest.mark.parametrize(
    "shape, skip",
    [("B,S,T,8", "Identity(k)"), ("B,1,1,8", "Identity(k)"), ("B,8", "Unsqueeze(k, axes)")],
)
def test_skip_group_norm(shape, skip):
    head = f"(float[B,S,T,8] x, float[{shape}] k) => (float[B,S,T,8] y, float[B,S,T,8] s)"
    like = group_norm_in_standard_ops(head, f"e = {skip}  s = Sum(x, e, c)", 1, "float")
    text = f"{head} {{ y, s = ms.SkipGroupNorm<groups=2, activation=1>(x, g, b, k, c) }}"
    bias = next(tensor for tensor in like.graph.initializer if tensor.name == "c")
    model = contrib_model(text, **AFFINE)
    model.graph.initializer.append(bias)
    assert len(op_types(spelled(model, like=like))) <= 2


def test_group_norm_with_channels_first():
    head = "(float[B,8,S,T] x) => (float[B,8,S,T] y)"
    like = f"{head} {{ y = GroupNormalization<num_groups=4>(x, g, b) }}"
    text = f"{head} {{ y = ms.GroupNorm<groups=4, activation=0, channels_last=0>(x, g, b) }}"
    model = spelled(contrib_model(text, **AFFINE), like=contrib_model(like, opset=21, **AFFINE))
    assert op_types(model) == ["FusedLayerNorm"]


@pytest.mark.parametrize(
    "element, call, reason",
    [
        ("float", "z, y = LayerNormalization(x, g, b)", "its output 1 is used"),
        ("double", "y = LayerNormalization(x, g, b)", "it is not in float32, float16 or bfloat16"),
        ("float", "y = LayerNormalization<axis=1>(x, g, b)", "its scale or bias is not known to"),
    ],
)
def test_norms_that_are_left_alone(element, call, reason):
    model = contrib_model(f"(REAL[B,1,8] x) => (REAL[] y) {{ {call} }}", element=element, **ROW)
    assert reasons(model, random_feed(model))["LayerNormalization"].startswith(reason)
