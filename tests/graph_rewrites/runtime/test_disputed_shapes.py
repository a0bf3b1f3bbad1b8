"""The result opens, although ONNX's inference is wrong about a node that folding lays bare."""

import random

import numpy as np
import pytest
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.graph_rewrites.shapes import trial_runs

from support.graphs import (
    assert_equivalent,
    assert_outputs_agree,
    ints,
    parse_model,
    random_feed,
    run_reference,
)
from support.sessions import assert_kernels_agree

PINNED = "size pinned, since ONNX infers another"
CONSTANTS = {
    "w": (2, 2, 3, 3),
    "last": ints(-1),
    "far": ints(2**63 - 1),
    "scales": [1, 1, 0.7, 0.7],
}


def hidden_from_the_loader(call, size, opset=18):
    """A computed Reshape hides the size of `t`. It then meets a tensor of its real size."""
    head = f"float[N,2,{size},{size}] x"
    body = f"end = Concat<axis=0>(far)  ratio = Concat<axis=0>(scales)  {call}"
    alone = parse_model(f"({head}) => (float[] t) {{ {body} }}", opset=opset, **CONSTANTS)
    _, _, rows, columns = run_reference(alone, random_feed(alone))[0].shape
    text = f"""({head}, float[{rows},{columns}] r) => (float[N,2,?,?] y) {{
        {body}  to = Concat<axis=0>(same)  u = Reshape(t, to)  y = Add(u, r)
    }}"""
    return parse_model(text, opset=opset, same=ints(0, 0, 0, 0), **CONSTANTS)


def assert_opens_and_agrees(model):
    result, feed = rewrite_model(model), random_feed(model)
    for rewritten in (result.model, rewrite_model(result.model).model):
        assert_outputs_agree(run_reference(rewritten, feed), run_reference(model, feed))
    return result


DILATED = 'auto_pad="SAME_UPPER", dilations=[2,1], kernel_shape=[2,2]'


@pytest.mark.parametrize(
    "call",
    [
        "t = Slice(x, last, end, last, last)",
        "t = Resize(x, , ratio)",
        't = ConvTranspose<auto_pad="SAME_LOWER", strides=[2,2], output_padding=[1,1]>(x, w)',
        "t = ConvTranspose<output_shape=[9,9]>(x, w)",
        "t = AveragePool<kernel_shape=[2,2], strides=[5,5], ceil_mode=1>(x)",
        f"t = MaxPool<{DILATED}>(x)",
        "p = MaxPool<kernel_shape=[2,2], strides=[5,5], ceil_mode=1>(x)  t = Tanh(p)",
        f"p, at = MaxPool<{DILATED}>(x)  t = Cast<to=1>(at)",
        f"p = MaxPool<{DILATED}>(x)  t = MaxPool<{DILATED}>(p)",
    ],
)
def test_a_disputed_size_is_pinned(call):
    model = hidden_from_the_loader(call, 10)
    result = assert_opens_and_agrees(model)
    assert PINNED in result.report.simplified
    assert_kernels_agree(result.model, model, [random_feed(model, N=3)])


def test_a_disputed_size_of_0_is_not_stated():
    text = """(float[N,4,1,1] x, int64[2] to) => (float[?,?] y) {
        t = MaxPool<ceil_mode=1, kernel_shape=[3,2], pads=[0,1,0,1], strides=[2,1]>(x)
        r = Relu(t)  y = Reshape<allowzero=1>(r, to)
    }"""
    model = parse_model(text, opset=23)
    feed = {"x": np.ones((2, 4, 1, 1), np.float32), "to": ints(0, 3)}
    assert_equivalent(rewrite_model(model).model, model, [feed])


def test_an_undisputed_size_is_not():
    model = hidden_from_the_loader("t = MaxPool<kernel_shape=[3,3], ceil_mode=1>(x)", 10)
    assert PINNED not in assert_opens_and_agrees(model).report.simplified


def test_random_windows():
    draw, pinned = random.Random(0), 0
    for _ in range(80):
        op = draw.choice(["AveragePool", "ConvTranspose", "LpPool", "MaxPool"])
        stride, gap, flag = draw.randint(2, 4), draw.randint(1, 2), draw.randint(0, 1)
        padding = draw.choice(['auto_pad="SAME_UPPER"', 'auto_pad="VALID"', "pads=[1,0,2,2]"])
        window = f"kernel_shape=[3,3], strides=[{stride},2], dilations=[1,{gap}], {padding}"
        call = f"t = {op}<{window}, ceil_mode={flag}>(x)"
        if op == "ConvTranspose":
            call = f"t = {op}<{window}, output_padding=[{flag},0]>(x, w)"
        try:
            model = hidden_from_the_loader(call, draw.randint(5, 9), draw.choice([19, 22]))
        except (Fail, InvalidArgument, RuntimeException):
            continue
        pinned += PINNED in assert_opens_and_agrees(model).report.simplified
    assert pinned > 5


@pytest.mark.parametrize(
    ("call", "operand"),
    [("Pad(x, k)", np.int64([[0, 1, 0, 0, 2, 0]])), ("DFT(x, , k)", ints(1))],
)
def test_an_operand_that_only_the_kernel_takes_is_veiled(call, operand):
    text = f"""(float[1,4,1] x) => (float[?,?,?] y) {{
        to = Concat<axis=0>(shape)  k = Reshape(operand, to)  y = {call}
    }}"""
    assert_opens_and_agrees(
        parse_model(text, opset=20, operand=operand, shape=ints(*operand.shape))
    )


@pytest.mark.parametrize(
    ("branch", "after", "taken"),
    [
        ("r = Slice(h, last, end, last, last)  a = Add(r, h)", "Neg(z)", True),
        ("a = Slice(h, last, end, last, last)", "Add(z, x)", True),
        (f"p = MaxPool<{DILATED}>(h)  a = Reshape(p, to)", "Neg(z)", True),
        (f"a = MaxPool<{DILATED}>(h)", "Reshape(z, to)", True),
        (f"a = MaxPool<{DILATED}>(h)", "Shape(z)", True),
        ("a = Reshape(h, to)", "Neg(z)", False),
    ],
)
def test_a_subgraph_opens_although_what_it_captures_is_folded(branch, after, taken):
    text = f"""(float[1,1,5,2] x, bool c) => ({"int64" if after == "Shape(z)" else "float"}[] y) {{
        end = Concat<axis=0>(far)  to = Concat<axis=0>(four)
        all = Concat<axis=0>(same)  h = Reshape(x, all)
        z = If(c) <then_branch = t () => (float[] a) {{ {branch} }},
                   else_branch = e () => (float[] b) {{ b = Neg(h) }}>
        y = {after}
    }}"""
    model = parse_model(text, four=ints(1, 1, 4, -1), same=ints(0, 0, 0, 0), **CONSTANTS)
    feed = random_feed(model) | {"c": np.array(taken)}
    once = rewrite_model(model).model
    for rewritten in (once, rewrite_model(once).model):
        assert_outputs_agree(run_reference(rewritten, feed), run_reference(model, feed))


@pytest.mark.parametrize("shape", ["1,1,5,W", "2,4096,5,2048"], ids=["narrow", "large"])
def test_a_size_that_no_trial_can_tell_is_veiled(shape):
    text = f"""(float[{shape}] x) => (float[?,?,?,?] y) {{
        p = MaxPool<auto_pad="SAME_UPPER", dilations=[2,2], kernel_shape=[2,3]>(x)
        to = Concat<axis=0>(column)  r = Reshape(e, to)  y = Add(p, r)
    }}"""
    model = parse_model(text, column=ints(4, 1), e=(4,))
    rewritten = rewrite_model(model).model
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    session = InferenceSession(rewritten.SerializeToString(), options, ["CPUExecutionProvider"])
    assert session.get_outputs()[0].shape[2] == 4


def test_a_veil_survives_the_optimiser(monkeypatch):
    monkeypatch.setattr(trial_runs, "_MAX_TRIAL_ELEMENTS", 0)
    text = f"""(float[1,1,5,2] x) => (float[?,?,?,?] y) {{
        p = MaxPool<{DILATED}>(x)  y = LRN<size=1>(p)
    }}"""
    model = parse_model(text)
    result, feed = assert_opens_and_agrees(model), random_feed(model)
    assert "result hidden from ONNX's shape inference" in result.report.simplified
    session = InferenceSession(result.model.SerializeToString(), None, ["CPUExecutionProvider"])
    assert_outputs_agree(session.run(None, feed), run_reference(model, feed))


def test_a_squeeze_with_empty_axes_removes_every_unit_axis():
    text = """(float[1,3,1] x) => (float[?] y) {
        axes = Concat<axis=0>(none, none)  s = Squeeze(x, axes)  y = Concat<axis=0>(s, one)
    }"""
    assert_opens_and_agrees(parse_model(text, none=ints(), one=[1.0]))
