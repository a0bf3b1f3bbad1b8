import cProfile
import pstats

import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.graph_rewrites.attention.siblings import merge_siblings
from ort_triton.graph_rewrites.files.loading import load_model
from ort_triton.graph_rewrites.pipeline import passes, run_passes

from support.fused import op_types, rewritten
from support.graphs import assert_equivalent, parse_model

WEIGHTS = {"u": (8, 8), "v": (8, 4), "w": (8, 6), "bias": (4,)}
MERGED = ["FusedMatMul", "FusedElementwise"]
THREE = "a = MatMul(x, u)  p = MatMul(x, v)  b = Add(p, bias)  c = MatMul(x, w)"


def stored_floats(model):
    floats = (t for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT)
    return sum(np.prod(tensor.dims) for tensor in floats)


@pytest.mark.parametrize("opset", [11, 18])
def test_three_products_become_one_and_a_split(opset):
    model = rewritten(f"(float[N,3,8] x) => (a, b, c) {{ {THREE} }}", opset=opset, **WEIGHTS).model
    assert op_types(model) == MERGED
    assert stored_floats(model) == 8 * 18 + 18
    assert rewrite_model(model).model == model


def test_gemms_merge_however_their_weights_are_stored():
    body = "a = Gemm<transB=1>(x, u)  b = Gemm(x, v, bias)  c = Gemm<transB=1>(x, t)"
    result = rewritten(f"(float[N,8] x) => (a, b, c) {{ {body} }}", t=(5, 8), **WEIGHTS)
    assert op_types(result.model) == MERGED


@pytest.mark.parametrize(
    "outputs, body",
    [
        ("a, c", "a = MatMul(x, u)  c = MatMul(x, w)"),
        ("r, b, c", f"{THREE}  r = Relu(a)"),
        ("a, b, c, d", f"{THREE}  s = Hardmax(x)  d = MatMul(s, u)"),
        ("a, b, c", THREE.replace("MatMul(x, w)", "MatMul(x, u)")),
        ("a, b, c", THREE.replace("MatMul(x, w)", "Gemm<alpha=2.0>(x, w)")),
    ],
    ids=["only two", "an epilogue", "a weight read elsewhere", "a weight read twice", "scaled"],
)
def test_left_apart(outputs, body):
    result = rewritten(f"(float[N,8] x) => ({outputs}) {{ {body} }}", **WEIGHTS)
    assert not result.report.simplified["product merged with its siblings"]


def test_layers_that_share_weights_share_the_merged_ones():
    again = "d = MatMul(a, u)  q = MatMul(a, v)  e = Add(q, bias)  f = MatMul(a, w)"
    model = rewritten(f"(float[N,8] x) => (b, c, d, e, f) {{ {THREE}  {again} }}", **WEIGHTS).model
    assert op_types(model) == MERGED * 2
    assert stored_floats(model) == 8 * 18 + 18


def test_a_tied_head_reads_the_embedding_in_place():
    body = "e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t)"
    model = parse_model(f"(int64[N,3] ids) => (y) {{ {body} }}", table=(50, 8))
    result = rewrite_model(model).model
    assert_equivalent(result, model)
    assert op_types(result) == ["FusedElementwise", "FusedMatMul"]
    assert stored_floats(result) == 50 * 8


def calls_to_merge(count, family_size):
    """Every product is an output, and `family_size` of them read each input."""
    inputs = ", ".join(f"float[N,4] x{i}" for i in range(count // family_size))
    outputs = ", ".join(f"float[N,2] y{i}" for i in range(count))
    body = " ".join(f"y{i} = MatMul(x{i // family_size}, w{i})" for i in range(count))
    weights = {f"w{i}": (4, 2) for i in range(count)}
    model = load_model(parse_model(f"({inputs}) => ({outputs}) {{ {body} }}", **weights))
    run_passes(model, passes()[: passes().index(merge_siblings)])
    with cProfile.Profile() as profile:
        report = run_passes(model, [merge_siblings])
    assert report.simplified["product merged with its siblings"] == count
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("family_size", [3, None])
def test_the_work_is_linear(family_size):
    few, many = (calls_to_merge(count, family_size or count) for count in (60, 240))
    assert many < 4.2 * few
