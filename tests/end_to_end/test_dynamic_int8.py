"""A dynamically quantised model on ONNX Runtime's CUDA provider, which lacks its quantiser."""

import numpy as np
import pytest

from ort_triton import InferenceSession

from support.graphs import parse_model, random_feed
from support.stand_ins.fake_cuda import graph_count, recorded_launches


@pytest.mark.fake_cuda
def test_it_stays_on_the_gpu_and_is_replayed():
    text = """(float[N,64] x) => (y) {
        r = Relu(x)  q, s, z = DynamicQuantizeLinear(r)
        i = MatMulInteger(q, w, z)  f = Cast<to=1>(i)  h = Mul(f, s)
        q2, s2, z2 = DynamicQuantizeLinear(h)
        i2 = MatMulInteger(q2, w, z2)  f2 = Cast<to=1>(i2)  y = Mul(f2, s2) }"""
    model = parse_model(text, w=np.ones((64, 64), np.int8))
    # ONNX Runtime refuses this option for a graph with a copy between the host and the GPU.
    graphed = [("CUDAExecutionProvider", {"enable_cuda_graph": 1})]
    assert "CUDAExecutionProvider" in InferenceSession(model, providers=graphed).get_providers()
    session = InferenceSession(model, providers=["CUDAExecutionProvider"])
    for _ in range(4):
        with recorded_launches() as launches:
            session.run(None, random_feed(model, N=99))
    assert [launch.is_ours for launch in launches] == [True] * 5
    assert graph_count("replayed")
