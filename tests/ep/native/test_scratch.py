"""Scratch memory lies on the GPU and belongs to one stream, wherever a host binds its tensors."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
import torch
from onnxruntime.capi._pybind_state import OrtDevice

import ort_triton

from support.bundles import LIBRARY
from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.stand_ins.fake_cuda import allocate_pinned, memory_at, recorded_launches

HOST_ACCESSIBLE, NVIDIA = 5, 0x10DE
ROWS, COLUMNS = 17, 64

pytestmark = pytest.mark.skipif(
    ort.__version__.startswith("1.30."), reason="ONNX Runtime 1.30 fails on any pinned output"
)


def deep_product():
    """These rows make so few tiles that K is split, and the parts meet in scratch memory."""
    text = f"(float[N,8192] x) => (float[N,{COLUMNS}] y) {{ h = MatMul(x, w)  y = Relu(h) }}"
    return parse_model(text, w=(8192, COLUMNS))


def bound_to_pinned(session, feed, address, gpu=0):
    binding, pinned = (
        session.io_binding(),
        OrtDevice(OrtDevice.cuda(), HOST_ACCESSIBLE, NVIDIA, gpu),
    )
    binding.bind_cpu_input("x", feed["x"])
    binding._iobinding.bind_output("y", pinned, np.float32, [ROWS, COLUMNS], address)
    return binding


def open_with_python(model, providers, folder):
    return ort_triton.InferenceSession(model, providers=providers)


def open_bundle(model, providers, folder):
    ort_triton.compile_model(model, folder, batches=[ROWS], gpu="h100")
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(folder / LIBRARY))
    return ort.InferenceSession(folder / "model.onnx", options, providers)


@pytest.mark.fake_cuda(90, 90)
@pytest.mark.parametrize(("open_session", "gpu"), [(open_with_python, 0), (open_bundle, 1)])
def test_runs_in_flight_with_pinned_outputs_share_no_scratch(open_session, gpu, tmp_path):
    model, providers = deep_product(), [("CUDAExecutionProvider", {"device_id": gpu})]
    session, feed = open_session(model, providers, tmp_path), random_feed(model, N=ROWS)
    outputs = [allocate_pinned(4 * ROWS * COLUMNS) for _ in range(2)]
    first, second = (bound_to_pinned(session, feed, address, gpu) for address in outputs)
    waiting = [second]

    def run_another_before_the_first_ends(stream):
        if launches and waiting:
            with ThreadPoolExecutor() as threads:
                threads.submit(session.run_with_iobinding, waiting.pop()).result()

    with recorded_launches(run_another_before_the_first_ends) as launches:
        session.run_with_iobinding(first)
    scratch = {}
    for output, product, total in zip(outputs, launches[::2], launches[1::2], strict=True):
        assert output in total.arguments
        [scratch[product.stream]] = filter(memory_at, {*product.arguments} & {*total.arguments})
    assert [memory_at(address) for address in set(scratch.values())] == ["device", "device"]


@pytest.mark.gpu
def test_threads_with_pinned_outputs_get_their_own_results():
    model, together = deep_product(), threading.Barrier(4, timeout=120)
    session = ort_triton.InferenceSession(
        model, providers=[("CUDAExecutionProvider", {"use_tf32": 0})]
    )
    with ort_triton.ep.record_nodes() as nodes:
        session.run(None, feed := random_feed(model, N=ROWS))
    assert all(call.plan().scratch_bytes for _, call in nodes) and nodes

    def serve(factor):
        scaled, y = {"x": feed["x"] * factor}, torch.zeros(ROWS, COLUMNS).pin_memory()
        binding, results = bound_to_pinned(session, scaled, y.data_ptr()), []
        together.wait()
        for _ in range(300):
            session.run_with_iobinding(binding)
            results.append(y.numpy().copy())
        assert_outputs_agree(results[:1], run_reference(model, scaled))
        assert all(np.array_equal(result, results[0]) for result in results)

    with ThreadPoolExecutor(together.parties) as threads:
        list(threads.map(serve, range(1, 1 + together.parties)))
