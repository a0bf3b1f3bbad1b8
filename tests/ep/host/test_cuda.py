"""What only a GPU can show: native launches, CUDA graphs, streams and the driver's errors."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch

from ort_triton import ep, rewrite_model, warm_up
from ort_triton.ep.host import executable

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.kernels import DEVICE, random, to_numpy
from support.sessions import (
    assert_runs_like,
    bind,
    library_options,
    open_rewritten,
    small_cnn,
    small_gemm,
)

pytestmark = pytest.mark.gpu


def python_calls_during(run):
    """The functions of `ort_triton.ep` that `run` enters."""
    folder, entered = str(Path(ep.__file__).parent), []

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            entered.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return entered


def test_a_steady_run_never_enters_python():
    model = small_cnn()
    session, feed = open_rewritten(model), random_feed(model, N=3)
    assert "_callback" in python_calls_during(lambda: session.run(None, feed))
    assert_runs_like(session, model, random_feed(model, N=2))
    warm_up(session, feeds=[feed])
    before = ep.launch_count()
    assert "_callback" not in python_calls_during(lambda: session.run(None, feed))
    assert ep.launch_count() >= before + 4


def test_a_cuda_graph_replays_launches_and_their_scratch_memory():
    text = """(float[4,8,128,128] x) => (y, total) {
        c = Conv<pads=[1,1,1,1]>(x, w)  y = Relu(c)
        a = ReduceMean(y)  b = ReduceMax(y)  total = Add(a, b)
    }"""
    model = parse_model(text, w=(16, 8, 3, 3))
    session = open_rewritten(model, enable_cuda_graph=1)
    x = torch.empty(4, 8, 128, 128, device=DEVICE)
    outputs = {"y": x.new_empty(4, 16, 128, 128), "total": x.new_empty(1, 1, 1, 1)}
    binding, launches = bind(session, {"x": x}, outputs), []
    with ep.record_nodes() as nodes:
        for seed in range(5):
            values = random(*x.shape, seed=seed, scale=1 + seed)
            x.copy_(values)
            for output in outputs.values():
                output.fill_(113)
            torch.cuda.synchronize()
            session.run_with_iobinding(binding)
            torch.cuda.synchronize()
            launches.append(ep.launch_count())
            expected = run_reference(model, {"x": values.numpy()})
            assert_outputs_agree(list(map(to_numpy, outputs.values())), expected)
    assert sum(call.plan().scratch_bytes > 0 for _, call in nodes) >= 2
    assert launches[-1] == launches[-2], "the last run was not a replay"


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({}, 1e-4, 5e-4), ({"use_tf32": 1}, 1e-4, 5e-4), ({"use_tf32": 0}, 0, 2e-6)],
    ids=["default", "on", "off"],
)
def test_use_tf32_is_honoured(options, least, most):
    model = parse_model("(float[64,128] x) => (y) { y = MatMul(x, w) }", w=(128, 64))
    source, feed = rewrite_model(model).model.SerializeToString(), random_feed(model)
    session = ort.InferenceSession(source, library_options(), [("CUDAExecutionProvider", options)])
    before = ep.launch_count()
    [actual], [expected] = session.run(None, feed), run_reference(model, feed)
    assert ep.launch_count() > before
    assert least <= np.linalg.norm(actual - expected) / np.linalg.norm(expected) < most


def test_kernels_queue_on_the_users_stream():
    model, stream = small_gemm(), torch.cuda.Stream()
    session = open_rewritten(model, user_compute_stream=str(stream.cuda_stream))
    feed = random_feed(model, N=4)
    late = torch.from_numpy(feed["x"]).to(DEVICE)
    x, y = torch.zeros_like(late), late.new_zeros(4, 8)
    binding, unsynchronised = bind(session, {"x": x}, {"y": y}), ort.RunOptions()
    unsynchronised.add_run_config_entry("disable_synchronize_execution_providers", "1")
    torch.cuda.synchronize()
    session.run_with_iobinding(binding)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # A kernel on any other stream would now read zeros.
        x.copy_(late)
        session.run_with_iobinding(binding, unsynchronised)
        result = y.clone()
    torch.cuda.synchronize()
    assert_outputs_agree([to_numpy(result)], run_reference(model, feed))


def test_a_refused_launch_names_the_node(monkeypatch, tmp_path):
    """The driver refuses a block of 2048 threads, and leaves the context usable."""
    model, compiled = small_gemm(), executable.compiled
    with monkeypatch.context() as patch:
        patch.setenv("ORT_TRITON_CACHE", str(tmp_path))  # It would keep the faulty plan.
        patch.setattr(executable, "compiled", lambda variant: replace(compiled(variant), warps=64))
        with pytest.raises(Exception, match=r"FusedMatMul node '.*': cuLaunchKernelEx failed"):
            open_rewritten(model).run(None, random_feed(model))
    assert_runs_like(open_rewritten(model), model, random_feed(model))
