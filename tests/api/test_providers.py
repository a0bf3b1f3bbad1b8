"""Sessions with ONNX Runtime's real CUDA provider, on stand-ins for GPUs."""

import pytest

from ort_triton import InferenceSession

from support.fake_cuda import memory_at, recorded_launches
from support.graphs import parse_model, random_feed

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.mark.fake_cuda(90, 90)
def test_our_kernels_and_onnx_runtimes_are_launched_on_the_chosen_gpu():
    model = parse_model("(float[2,16] x) => (y) { p = MatMul(x, w)  y = Sin(p) }", w=(16, 8))
    session, waits = InferenceSession(model, providers=[(CUDA, {"device_id": 1})]), []
    with recorded_launches(waits.append) as launches:
        session.run(None, random_feed(model))
    product, sine = launches
    assert product.is_ours and product.gpu == 1 and product.stream in waits
    assert len({word for word in product.arguments if memory_at(word) == "device"}) == 3
    assert not sine.is_ours and "Sin" in sine.kernel
