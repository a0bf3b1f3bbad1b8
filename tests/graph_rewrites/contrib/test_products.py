"""Products, convolutions and activations."""

import itertools

import pytest

from support.contrib import TYPES, contrib_model, reasons, spelled
from support.fused import op_types
from support.graphs import random_feed


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize(
    "call",
    [
        *("Gelu(p)", "BiasGelu(p, b)", "FastGelu(p)", "FastGelu(p, b)"),
        *("QuickGelu(p)", "QuickGelu<alpha=1.0>(p)"),
    ],
)
def test_an_activation_joins_its_product(call, element):
    text = f"(REAL[B,S,8] x) => (REAL[B,S,8] y) {{ p = MatMul(x, w)  y = ms.{call} }}"
    model = contrib_model(text, element=element, w=(8, 8), b=(8,))
    assert op_types(spelled(model)) == ["FusedMatMul"]


@pytest.mark.parametrize(
    "nodes, standard",
    [
        (
            "p = MatMul(x, w)  y = ms.BiasSplitGelu(p, b)",
            "l, r = Split<axis=2, num_outputs=2>(s)  g = Gelu(r)  y = Mul(l, g)",
        ),
        ("p = MatMul(x, w)  y = ms.BiasAdd(p, b, x)", "y = Add(s, x)"),
        ("y = ms.GemmFastGelu(x, w, b)", 'y = Gelu<approximate="tanh">(s)'),
    ],
)
def test_ops_with_no_cpu_kernel(nodes, standard):
    head, weights = "(float[B,S,8] x) => (float[B,S,C] y)", {"w": (8, 8), "b": (8,)}
    like = f"{head} {{ p = MatMul(x, w)  s = Add(p, b)  {standard} }}"
    model = contrib_model(f"{head} {{ {nodes} }}", **weights)
    model = spelled(model, like=contrib_model(like, opset=20, **weights), kernels=True)
    assert op_types(model) == ["FusedMatMul"]


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=4)))
def test_fused_matmul(flags):
    def stored(rows, columns, matrix, batch):
        rows, columns = (columns, rows) if matrix else (rows, columns)
        return f"{rows},B,2,{columns}" if batch else f"B,2,{rows},{columns}"

    names = "transA", "transBatchA", "transB", "transBatchB"
    options = ", ".join(f"{name}={flag}" for name, flag in zip(names, flags, strict=True))
    text = f"""(REAL[{stored("S", 4, *flags[:2])}] a, REAL[{stored(4, "T", *flags[2:])}] b)
        => (REAL[B,2,S,T] y) {{ y = ms.FusedMatMul<alpha=0.3, {options}>(a, b) }}"""
    model = contrib_model(text, element="float16" if flags[0] else "float")
    assert op_types(spelled(model)) == ["FusedMatMul"]


@pytest.mark.parametrize(
    "activation",
    [
        '"Relu"',
        '"Softplus"',
        '"LeakyRelu", activation_alpha=0.2',
        '"HardSigmoid", activation_alpha=0.3, activation_beta=0.4',
        '"Selu", activation_alpha=0.3, activation_gamma=0.4',
    ],
)
def test_fused_gemm(activation):
    text = f"""(float[B,8] x) => (float[B,4] y) {{
        y = ms.FusedGemm<transB=1, alpha=0.5, beta=2.0, activation={activation}>(x, w, c)
    }}"""
    assert op_types(spelled(contrib_model(text, w=(4, 8), c=(4,)))) == ["FusedMatMul"]


@pytest.mark.parametrize("opset", [10, 13])
@pytest.mark.parametrize("inputs", ["x, w", "x, w, b, z", 'x, w, "", z'])
@pytest.mark.parametrize(
    "activation",
    [
        "",
        ', activation="Relu"',
        ', activation="Tanh"',
        ', activation="HardSwish"',
        ', activation="LeakyRelu", activation_params=[0.2]',
        ', activation="Clip", activation_params=[-0.5, 0.7]',
        ', activation="HardSigmoid", activation_params=[0.3, 0.4]',
    ],
)
def test_fused_conv(activation, inputs, opset):
    text = f"""(float[B,4,S,T] x, float[B,6,S,T] z) => (float[B,6,S,T] y) {{
        y = ms.FusedConv<pads=[1,1,1,1], group=2{activation}>({inputs})
    }}"""
    model = contrib_model(text, opset=opset, w=(6, 2, 3, 3), b=(6,))
    assert op_types(spelled(model)) == ["FusedConv"]


@pytest.mark.parametrize("element", TYPES)
def test_nhwc_conv(element):
    head, window = "(REAL[B,S,T,4] x) => (REAL[B,H,W,6] y)", "<pads=[1,0,1,0], strides=[1,2]>"
    weights = {"w": (6, 3, 2, 4), "b": (6,), "element": element}
    like = f"""{head} {{
        i = Transpose<perm=[0,3,1,2]>(x)  k = Transpose<perm=[0,3,1,2]>(w)
        c = Conv{window}(i, k, b)  y = Transpose<perm=[0,2,3,1]>(c)
    }}"""
    model = contrib_model(f"{head} {{ y = ms.NhwcConv{window}(x, w, b) }}", **weights)
    assert op_types(spelled(model, like=contrib_model(like, **weights))) == ["FusedConv"]


def test_a_convolution_that_would_not_fuse_keeps_its_activation():
    text = '(float[B,2,3,3,3,3] x) => (float[] y) { y = ms.FusedConv<activation="Relu">(x, w) }'
    model = contrib_model(text, w=(2, 2, 2, 2, 2, 2))
    assert list(reasons(model, random_feed(model))) == ["FusedConv"]


def test_a_reader_of_dequantized_values_is_spelled():
    text = "(int8[B,8] x) => (float[B,8] y) { d = DequantizeLinear(x, s)  y = ms.BiasGelu(d, b) }"
    model = contrib_model(text, s=0.1, b=(8,))
    assert not reasons(model, random_feed(model))


@pytest.mark.parametrize("call", ["BiasGelu(x)", "Gelu<new=1>(x)", 'QuickGelu<alpha="a">(x)'])
def test_a_malformed_node_is_left_for_the_runtime_to_report(call):
    model = contrib_model(f"(float[B,8] x) => (float[B,8] y) {{ y = ms.{call} }}")
    assert list(reasons(model).values()) == ["ONNX Runtime does not accept it"]
