"""Nodes that ONNX Runtime places on the CPU, because an op before them has no CUDA kernel."""

import ctypes

import numpy as np
import onnxruntime as ort
import pytest

import ort_triton
from ort_triton import rewrite_model

from support.graphs import parse_model, random_feed
from support.sessions import assert_runs_like, library_options, open_session
from support.stand_ins.fake_cuda import memory_at, recorded_launches

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
TABLE = np.linspace(-3, 3, 4 * 1001, dtype=np.float32).reshape(4, 1001)
BEFORE = {
    "standard": """p, i = MaxPool<kernel_shape=[2], strides=[2]>(x)
        u = MaxUnpool<kernel_shape=[2], strides=[2]>(p, i, s)""",
    "ml": "u = ai.onnx.ml.ArrayFeatureExtractor(table, s)",
    "contrib": "r = Sin(x)  pads = Concat<axis=0>(s, s)  u = com.microsoft.Pad(r, pads)",
}


def after(kind):
    dims = "4,3" if kind == "ml" else "A,B,C"
    text = f"""(float[N,3,W] x) => (float[{dims}] y) <float[{dims}] u> {{
        s = Shape(x)  {BEFORE[kind]}  t = Sigmoid(u)  y = Mul(t, u)
    }}"""
    constants = {"table": TABLE} if kind == "ml" else {}
    return parse_model(text, domains=["ai.onnx.ml", "com.microsoft"], **constants)


def ops_on_the_cpu(session):
    parts = session.get_provider_graph_assignment_info()
    return {node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes()}


def floats_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


@pytest.mark.parametrize("kind", BEFORE)
def test_the_answer_is_right(kind):
    model = after(kind)
    session = open_session(rewrite_model(model).model)
    for sizes in ({"N": 2, "W": 6}, {"N": 9, "W": 100}, {"N": 2, "W": 6}):
        assert_runs_like(session, model, random_feed(model, **sizes))


@pytest.mark.fake_cuda(90, 90)
def test_tensors_go_to_the_sessions_gpu_and_back():
    """The test plays the kernel's part."""

    def negate(launch):
        if launch.is_ours:
            source, target = dict.fromkeys(w for w in launch.arguments if memory_at(w) == "device")
            floats_at(target, 12)[:] = -floats_at(source, 12)

    model = after("ml")
    feed, expected = random_feed(model, W=6), -TABLE[:, [2, 3, 6]]
    source, providers = rewrite_model(model).model.SerializeToString(), [(CUDA, {"device_id": 1})]
    for session in (
        ort.InferenceSession(source, library_options(), providers),
        ort_triton.InferenceSession(model, providers=providers),
    ):
        with recorded_launches(on_launch=negate) as launches:
            np.testing.assert_array_equal(session.run(None, feed)[0], expected)
        assert [launch.gpu for launch in launches] == [1]


@pytest.mark.fake_cuda
def test_a_region_keeps_its_inner_values_on_the_gpu():
    def double(launch):
        source, target = dict.fromkeys(w for w in launch.arguments if memory_at(w) == "device")
        floats_at(target, 12)[:] = 2 * floats_at(source, 12)

    text = f"""(float[N,3,W] x) => (float[4,3] y) <float[4,3] u> {{
        s = Shape(x)  {BEFORE["ml"]}  t = Softmax<axis=0>(u)  y = Softmax<axis=1>(t)
    }}"""
    model = parse_model(text, domains=["ai.onnx.ml"], table=TABLE)
    options = library_options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort_triton.InferenceSession(model, options)
    assert "FusedRegion" in ops_on_the_cpu(session)
    with recorded_launches(on_launch=double):
        [y] = session.run(None, random_feed(model, W=6))
    np.testing.assert_array_equal(y, 4 * TABLE[:, [2, 3, 6]])


@pytest.mark.fake_cuda
def test_every_kind_of_op_may_come_before():
    for kind in BEFORE:
        model = after(kind)
        options = library_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = ort_triton.InferenceSession(model, options)
        assert "FusedElementwise" in ops_on_the_cpu(session), kind


@pytest.mark.fake_cuda
def test_a_node_without_a_body():
    text = """(float[N] x) => (float y) {
        n = Size(x)  f = Cast<to=1>(n)  a = Add(x, f)  y = ort_triton.SmoothL1Loss(a, x)
    }"""
    model = parse_model(text, domains=["ort_triton"])
    with recorded_launches() as launches:
        ort_triton.InferenceSession(model).run(None, random_feed(model, N=5))
    assert launches and all(launch.is_ours for launch in launches)


@pytest.mark.fake_cuda
def test_a_session_without_a_gpu_does_not_borrow_one():
    model = after("ml")
    source = rewrite_model(model).model.SerializeToString()
    with pytest.raises(Exception, match=r"on the CPU, .* the session has no GPU"):
        ort.InferenceSession(source, library_options(), [CPU])
    ort.InferenceSession(source, library_options(), [CUDA])
    with pytest.raises(Exception, match=r"on the CPU, .* the session has no GPU"):
        ort.InferenceSession(source, library_options(), [CPU]).run(None, random_feed(model))
