from unittest import mock

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from ort_triton import ep, rewrite_model
from ort_triton.ep.compile import compiler

from support.fused import configs, op_types
from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    parse_model,
    random_feed,
    run_reference,
)
from support.sessions import open_session

GATES = {"LSTM": 4, "GRU": 3}


def layer(op, outputs="y", extra="", attributes="", size=5, ways=2, fed="", text="{}", **options):
    """`extra` are the inputs after R, `fed` more of the graph's, and `text` surrounds the node."""
    dtype, width = options.get("dtype", np.float32), GATES[op] * size
    attributes += ', direction="bidirectional"' * (ways == 2)
    element = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    node = text.format(f"{outputs} = {op}<hidden_size={size}{attributes}>(x, w, r{extra})")
    results = ", ".join(name for name in "yhc" if name in outputs) if text == "{}" else "z"
    weights = {"w": (ways, width, 6), "r": (ways, width, size), "b": (ways, 2 * width)}
    rng = np.random.default_rng(0)
    options |= {n: rng.normal(0, 0.4, shape).astype(dtype) for n, shape in weights.items()}
    return parse_model(f"({element}[T,N,6] x{fed}) => ({results}) {{ {node} }}", **options)


def check(model, feeds, original=None):
    """Through the bodies, and through the kernels."""
    rewritten = rewrite_model(model).model
    assert "FusedRecurrence" in op_types(rewritten)
    assert all(name.startswith("Fused") for name in op_types(rewritten))
    assert_equivalent(rewritten, original or model, feeds)
    before = ep.launch_count()
    with mock.patch.object(compiler, "compile_ahead"):
        session = open_session(rewritten)
        for feed in feeds:
            assert_outputs_agree(session.run(None, feed), run_reference(original or model, feed))
    assert ep.launch_count() > before
    return rewritten


STATES = ", float[2,N,5] h0, float[2,N,5] c0"
LINEAR = ", linear_before_reset=1"
CASES = {
    "lstm": layer("LSTM", "y, h, c", ', b, "", h0, c0', fed=STATES),
    "reverse": layer("LSTM", "y", "", ', direction="reverse"', ways=1, opset=9),
    "last cell": layer("LSTM", '"", "", c', ", b", ways=1),
    "gru": layer("GRU", "y, h", ', b, "", h0', fed=", float[2,N,5] h0"),
    "linear gru": layer("GRU", '"", h', ", b", LINEAR),
    "fed bias": layer("LSTM", "y, h", ", fed", fed=", float[2,40] fed"),
    "linear gru, fed bias": layer("GRU", "y", ", fed", LINEAR, fed=", float[2,30] fed", opset=9),
    "fp16, fed bias": layer(
        "GRU", "y", ", fed", LINEAR, fed=", float16[2,30] fed", dtype=np.float16
    ),
    "fp16": layer("LSTM", "y, h", ", b", dtype=np.float16),
}


@pytest.mark.parametrize("model", CASES.values(), ids=CASES)
def test_any_length_and_batch(model):
    check(model, [random_feed(model, T=3, N=2), random_feed(model, T=1, N=9)])


@pytest.mark.parametrize(("op", "outputs"), [("LSTM", "y, h, c"), ("GRU", "y, h")])
def test_each_row_has_its_own_length(op, outputs):
    model = layer(op, outputs, ", b, n, h0", fed=", int32[N] n, float[2,N,5] h0")
    feed = random_feed(model, T=4, N=3)
    check(model, [feed | {"n": np.int32(lengths)} for lengths in ([4, 0, 2], [1, 3, 2], [0] * 3)])


def test_an_infinite_input_saturates_the_gates():
    model = layer("LSTM", "y", ", b")
    feed = random_feed(model, T=3)
    feed["x"][1, 0, 0] = np.inf
    check(model, [feed])


def test_the_batch_may_come_first():
    """ONNX Runtime has no kernel for that layout, so the reference transposes."""
    signature = "(float[N,T,6] x, float[N,2,5] h0) => (float[N,T,2,5] y, float[N,2,5] h)"
    node = 'LSTM<hidden_size=5, direction="bidirectional", layout={}>({}, w, r, "", "", {})'
    spelled = f"""a = Transpose<perm=[1,0,2]>(x)  s = Transpose<perm=[1,0,2]>(h0)
        u, v = {node.format(0, "a", "s")}
        y = Transpose<perm=[2,0,1,3]>(u)  h = Transpose<perm=[1,0,2]>(v)"""
    model, original = (
        parse_model(f"{signature} {{ {text} }}", w=(2, 20, 6), r=(2, 20, 5))
        for text in ("y, h = " + node.format(1, "x", "h0"), spelled)
    )
    check(model, [random_feed(model, T=4, N=3)], original)


def test_an_exporters_zeros_and_reshapes_cost_no_launch():
    text = """n = Shape<start=1, end=2>(x)  s = Concat<axis=0>(two, n, five)
        h0 = ConstantOfShape(s)  {}
        t = Transpose<perm=[0,2,1,3]>(y)  z = Reshape(t, merged)"""
    sizes = {"two": np.int64([2]), "five": np.int64([5]), "merged": np.int64([0, 0, -1])}
    model = layer("LSTM", "y, h, c", ', b, "", h0, h0', text=text, **sizes)
    rewritten = check(model, [random_feed(model, T=3)])
    assert op_types(rewritten) == ["FusedMatMul", "FusedRecurrence"]
    assert configs(rewritten)[1].attributes["fits_fp16"]


def test_a_state_that_is_fed_may_not_fit_fp16():
    result = rewrite_model(CASES["lstm"])
    assert not any("fits_fp16" in config.attributes for config in configs(result.model))
    assert "LSTM" in result.report.fused


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("'clip'", {"attributes": ", clip=1.0"}),
        ("'input_forget'", {"attributes": ", input_forget=1"}),
        ("activations", {"attributes": ', activations=["Relu", "Tanh", "Tanh"]'}),
        ("peepholes", {"extra": ', b, "", "", "", p', "p": (1, 15)}),
        ("cuDNN is faster", {"size": 400}),
        ("float64", {"dtype": np.float64}),
    ],
)
def test_what_is_left_alone(reason, options):
    result = rewrite_model(layer("LSTM", ways=1, **options))
    [entry] = result.report.left_alone
    assert op_types(result.model) == ["LSTM"] and reason in entry.reason


def test_fed_weights_are_left_alone():
    text = "(float[T,N,6] x, float[1,20,6] w) => (y) { y = LSTM<hidden_size=5>(x, w, r) }"
    [entry] = rewrite_model(parse_model(text, r=(1, 20, 5))).report.left_alone
    assert "not constants" in entry.reason


def fed_bias(op, width, attributes="", more="", **options):
    return layer(op, "y", ", fed", attributes, fed=f", float[2,{2 * width}] fed{more}", **options)


BRANCH = """z = If(go) <
    then_branch = yes () => (y) {{ {} }}, else_branch = no () => (n) {{ n = Unsqueeze(x, axis) }}
>"""
RNN = "(float[T,N,6] x, float[1,10] b) => (y) { y = RNN<hidden_size=5>(x, w, r, b) }"
DEQUANTIZED = """(float[T,N,6] x, float[1,40] b) => (y) {
    w = DequantizeLinear(wq, scale)  r = DequantizeLinear(rq, scale)
    y = LSTM<hidden_size=5, clip=2.0>(x, w, r, b)
}"""
BYTES = {n: np.ones((1, 20, depth), np.int8) for n, depth in {"wq": 6, "rq": 5}.items()}
ON_ORT = {
    "clipped": fed_bias("LSTM", 20, ", clip=2.0"),
    "old opset": fed_bias("GRU", 15, ", clip=2.0", opset=9),
    "rnn": parse_model(RNN, w=(1, 5, 6), r=(1, 5, 5)),
    "weights that we fold": parse_model(DEQUANTIZED, scale=0.1, **BYTES),
    "in a branch": fed_bias("LSTM", 20, ", clip=2.0", ", bool go", text=BRANCH, axis=np.int64([1])),
    "in a body": fed_bias("GRU", 15, LINEAR),
}


@pytest.mark.parametrize("model", ON_ORT.values(), ids=ON_ORT)
def test_onnx_runtime_never_gets_constant_weights_with_a_computed_bias(model, tmp_path):
    """Its CUDA kernels would ignore that bias."""
    rewritten, options = rewrite_model(model).model, ort.SessionOptions()
    feed = random_feed(model, T=3, N=2)
    assert_equivalent(rewritten, model, [feed | {"go": np.array(True)} if "go" in feed else feed])
    options.optimized_model_filepath = str(path := tmp_path / "optimized.onnx")
    ort.InferenceSession(rewritten.SerializeToString(), options, ["CPUExecutionProvider"])
    layers = [node for node in ir.load(path).graph.all_nodes() if node.op_type in (*GATES, "RNN")]
    assert layers
    for node in layers:
        _, w, r, b = (value.is_initializer() for value in node.inputs[:4])
        assert not b and not (w and r)
