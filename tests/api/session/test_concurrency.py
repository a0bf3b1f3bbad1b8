"""However runs overlap after a warm-up, they give the bits that a single thread gets."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from ort_triton import InferenceSession, ep, warm_up

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.kernels import ON_GPU
from support.sessions import assert_runs_like, deep_chain, providers, run_python, small_gemm

THREADS = 8


def two_layers():
    """On a GPU the first product is long enough to be split, which takes scratch memory."""
    text = """(float[N,K] x) => (y) <int64 last = {1}> {
        p = MatMul(x, w)  r = Relu(p)  s = CumSum(r, last)  y = MatMul(s, u)
    }"""
    depth = 4096 if ON_GPU else 16
    return parse_model(text.replace("K", str(depth)), w=(depth, 16), u=(16, 8))


def warmed(session):
    """The interpreter has no provisional plans, and is slow."""
    if ON_GPU:
        warm_up(session, batches=range(5, 9))
    return session


@pytest.fixture(scope="module")
def requests():
    """Feeds of several shapes, each with its single-threaded answer."""
    model = two_layers()
    session = warmed(InferenceSession(model, providers=providers()))
    feeds = [random_feed(model, N=5 + seed % 4, seed=seed) for seed in range(THREADS)]
    pairs = [(feed, session.run(None, feed)) for feed in feeds]
    for feed, answer in pairs:
        assert_outputs_agree(answer, run_reference(model, feed), computed_in=np.float16)
    return pairs


def race(session_for, requests):
    """All threads start at once, so they also plan their first shapes together."""
    start, launches = threading.Barrier(THREADS), ep.launch_count()

    def client(index):
        start.wait()
        session = warmed(session_for())
        for step in range(200 if ON_GPU else 2):
            feed, answer = requests[(index + step) % len(requests)]
            np.testing.assert_array_equal(session.run(None, feed), answer)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(client, range(THREADS)))
    assert ep.launch_count() > launches


def test_eight_threads_on_one_session(requests):
    session = InferenceSession(two_layers(), providers=providers())
    race(lambda: session, requests)


def test_sessions_that_are_created_run_and_destroyed_at_once(requests):
    race(lambda: InferenceSession(two_layers(), providers=providers()), requests)


@pytest.mark.gpu
def test_eight_threads_on_the_users_stream(requests):
    stream = torch.cuda.Stream()
    on_stream = providers(user_compute_stream=str(stream.cuda_stream))
    session = InferenceSession(two_layers(), providers=on_stream)
    race(lambda: session, requests)


def test_run_async(requests):
    options, answers = ort.SessionOptions(), queue.SimpleQueue()
    options.intra_op_num_threads = 3  # ORT runs these on its own pool.
    session = warmed(InferenceSession(two_layers(), options, providers()))
    for feed, answer in requests:
        session.run_async(None, feed, lambda *reply: answers.put(reply), answer)
    for results, answer, error in [answers.get(timeout=120) for _ in requests]:
        assert not error
        np.testing.assert_array_equal(results, answer)
    time.sleep(0.1)  # ORT destroys its pool holding the GIL, which a callback needs to return.


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_device_id_is_honoured(cuda_graph):
    model = small_gemm()
    for ordinal in (1, 0, 1):
        session = InferenceSession(model, None, providers(device_id=ordinal), cuda_graph=cuda_graph)
        with ep.record_nodes() as nodes:
            assert_runs_like(session, model, random_feed(model))
        assert {call.device.ordinal for _, call in nodes} == {ordinal}
        for feed in (random_feed(model, seed=seed) for seed in range(3)):
            assert_outputs_agree(session.run(None, feed), run_reference(model, feed))


@pytest.mark.gpu
def test_python_exits_cleanly_with_live_graphs(tmp_path):
    script = """import sys
import numpy as np
import ort_triton

session = ort_triton.InferenceSession(sys.argv[1])
for _ in range(4):
    session.run(None, {"x": np.ones((2, 16), np.float32)})
session.cycle = session
print(session.cuda_graphs.replays)"""
    onnx.save(deep_chain(), path := tmp_path / "chain.onnx")
    result = run_python("-c", script, path)
    assert (result.returncode, result.stdout) == (0, "2\n"), result.stderr
    assert "Traceback" not in result.stderr and "CUDA failure" not in result.stderr


def test_only_a_session_can_be_warmed_up():
    with pytest.raises(TypeError, match="expected an InferenceSession, not str"):
        warm_up("model.onnx", batches=[1])
