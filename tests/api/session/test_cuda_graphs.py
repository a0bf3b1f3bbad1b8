"""Replays change nothing that a caller sees. With no GPU, these check only the regions' answers."""

import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
import torch

from ort_triton import InferenceSession, ep, rewrite_model, warm_up
from ort_triton.ep.graphs import replays
from ort_triton.session import preparation
from ort_triton.session.providers import Placement

from support.graphs import assert_outputs_agree, ints, parse_model, random_feed, run_reference
from support.kernels import DEVICE, ON_GPU
from support.sessions import bind, deep_chain, providers

MODEL = deep_chain(outputs="y, b")


def open_graphed(model=MODEL, **cuda_options):
    return InferenceSession(model, None, providers(**cuda_options))


def serve(session, sizes, model=MODEL):
    """Run new values at each size, and check the answers only once all have come."""
    feeds = [random_feed(model, seed=seed, N=size) for seed, size in enumerate(sizes)]
    answers = [session.run(None, feed) for feed in feeds]
    for feed, answer in zip(feeds, answers, strict=True):
        assert_outputs_agree(answer, run_reference(model, feed))


def assert_replayed(session, at_least):
    if ON_GPU:
        assert session.cuda_graphs.failure is None
        assert session.cuda_graphs.replays >= at_least
    else:
        assert session.cuda_graphs is None


def test_shapes_take_turns_and_grow():
    session = open_graphed()
    warm_up(session, batches=[2, 3])  # Or a better plan could come, and need a graph of its own.
    serve(session, [2, 3] * 3 + [0, 4000 if ON_GPU else 40, 2, 3])
    assert_replayed(session, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_replays_give_the_same_bits_wherever_the_tensors_lie(precision):
    """Sizes at which a Hopper GPU takes tensor maps, and overlaps its launches."""
    text = """(float[N,64,28,28] x) => (y) {
        a = Conv<pads=[1,1,1,1]>(x, u)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, u)  d = Add(c, x)
        e = Conv(d, v)  f = Relu(e)  g = Conv(f, w)  h = Reshape(g, rows)
        i = MatMul(h, m)  j = Softmax(i)  y = MatMul(j, m)
    }"""
    weights = {"u": (64, 64, 3, 3), "v": (256, 64, 1, 1), "w": (64, 256, 1, 1), "m": (784, 784)}
    model = parse_model(text, rows=ints(-1, 784), **weights)
    graphed, plain = (
        InferenceSession(model, precision=precision, cuda_graph=wanted) for wanted in (True, False)
    )
    assert plain.cuda_graphs is None
    for session in (graphed, plain):
        warm_up(session, batches=[16, 1])
    kept = []
    for seed, size in enumerate([16, 1] * 6):
        x = ort.OrtValue.ortvalue_from_numpy(random_feed(model, seed=seed, N=size)["x"], "cuda")
        kept.append([x, *(s.run_with_ort_values(None, {"x": x})[0] for s in (graphed, plain))])
    for _, replayed, launched in kept:
        assert np.array_equal(replayed.numpy(), launched.numpy())
    assert_replayed(graphed, 8)


def test_bindings_may_move_and_need_not_be_aligned():
    session, runs = open_graphed(), []
    for seed, skip in enumerate([0, 0, 0, 0, 1, 1, 1, 1, 0]):
        x, y, b = (torch.zeros(skip + 2 * n, device=DEVICE)[skip:].view(2, n) for n in (16, 16, 48))
        x.copy_(torch.from_numpy((feed := random_feed(MODEL, seed=seed, N=2))["x"]))
        x.cpu()  # Waits for torch's stream.
        session.run_with_iobinding(bind(session, {"x": x}, {"y": y, "b": b}))
        runs.append((feed, x, y, b))
    for feed, _, *outputs in runs:
        assert_outputs_agree([each.cpu().numpy() for each in outputs], run_reference(MODEL, feed))
    assert_replayed(session, 5)


def test_values_that_the_caller_keeps_are_not_written_again():
    session, feeds = open_graphed(), [random_feed(MODEL, seed=seed, N=2) for seed in range(6)]
    values = [{"x": ort.OrtValue.ortvalue_from_numpy(feed["x"], DEVICE.type)} for feed in feeds]
    kept = []
    for feed in values:
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", feed["x"])
        for name in ("y", "b"):
            binding.bind_output(name, DEVICE.type)
        session.run_with_iobinding(binding, ort.RunOptions())
        kept.append((binding, binding.get_outputs(), session.run_with_ort_values(None, feed)))
    for feed, (_, *answers) in zip(feeds, kept, strict=True):
        for answer in answers:
            assert_outputs_agree([value.numpy() for value in answer], run_reference(MODEL, feed))
    assert_replayed(session, 10)


def test_a_model_that_ends_in_non_max_suppression():
    tail = """s = Sigmoid(e)  boxes = Reshape(s, fours)  t = Reshape(c, fours)
        best = ReduceMax(t, last)  scores = Transpose<perm=[0,2,1]>(best)
        y = NonMaxSuppression(boxes, scores, most, overlap, least)"""
    constants = {"fours": ints(1, -1, 4), "last": ints(2), "most": ints(50)}
    model = deep_chain(tail, "int64[K,3] y", **constants, overlap=0.5, least=0.2)
    session = open_graphed(model)
    serve(session, [3] * 6, model)
    assert_replayed(session, 4)


@pytest.mark.gpu
def test_a_run_that_shrinks_the_arena():
    session, options = open_graphed(arena_extend_strategy="kSameAsRequested"), ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    for seed in range(6):
        feed = random_feed(MODEL, seed=seed, N=5000)
        assert_outputs_agree(session.run(None, feed, options), run_reference(MODEL, feed))
    assert_replayed(session, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [64, replays.CAPACITY])
def test_eight_threads_on_two_sessions(capacity, monkeypatch):
    monkeypatch.setattr(replays, "CAPACITY", capacity)
    sessions, together = [open_graphed(), open_graphed()], threading.Barrier(8, timeout=120)

    def client(index):
        together.wait()
        serve(sessions[index % 2], [1 + (index + step // 25) % 4 for step in range(150)])

    with ThreadPoolExecutor(together.parties) as threads:
        list(threads.map(client, range(together.parties)))
    for session in sessions:
        assert_replayed(session, 10)


def test_run_async():
    options, answers = ort.SessionOptions(), queue.SimpleQueue()
    options.intra_op_num_threads = 2
    session = InferenceSession(MODEL, options, providers())
    for feed in (random_feed(MODEL, seed=seed) for seed in range(4)):
        session.run_async(None, feed, lambda *answer: answers.put(answer), None)
        results, _, error = answers.get(timeout=60)
        assert not error
        assert_outputs_agree(results, run_reference(MODEL, feed))
    assert_replayed(session, 1)


@pytest.mark.gpu
def test_onnx_runtimes_own_capture_holds_a_region():
    session = open_graphed(enable_cuda_graph=1)
    x, y, b = (torch.zeros(2, columns, device=DEVICE) for columns in (16, 16, 48))
    binding, counts = bind(session, {"x": x}, {"y": y, "b": b}), []
    for feed in (random_feed(MODEL, seed=seed, N=2) for seed in range(6)):
        x.copy_(torch.from_numpy(feed["x"]))
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        counts.append(ep.launch_count())
        assert_outputs_agree([y.cpu().numpy(), b.cpu().numpy()], run_reference(MODEL, feed))
    assert counts[-1] == counts[-2]


@pytest.mark.parametrize("was_enabled", [True, False])
def test_memory_patterns_are_off_in_the_session_and_as_they_were_in_the_options(was_enabled):
    options = ort.SessionOptions()
    options.enable_mem_pattern = was_enabled
    session = InferenceSession(MODEL, options, providers())
    assert not session.get_session_options().enable_mem_pattern
    assert options.enable_mem_pattern == was_enabled


OBSTACLES = {
    "If": (
        """s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (float[N,4] p) { p = Sin(x) },
                   else_branch = b () => (float[N,4] q) { q = Cos(x) }>""",
        "decides on the host",
    ),
    "NonZero": ("r = Relu(x)  n = NonZero(r)  y = Cast<to=1>(n)", "depends on the data"),
    "Slice": (
        """a = ArgMax<axis=1, keepdims=0>(x)  e = ReduceMax(a)  y = Slice(x, first, e, last)""",
        "reads 'e' on the host",
    ),
    "RandomNormalLike": ("r = RandomNormalLike(x)  y = Mul(r, zero)", "same random numbers"),
    "GatherND": (
        "d = Cast<to=11>(x)  g = GatherND(d, rows)  y = Cast<to=1>(g)",
        "freed host memory",
    ),
}


def obstructed(body):
    constants = {"zero": 0.0, "first": ints(0), "last": ints(1), "rows": ints(1, 0)[:, None]}
    used = {name: value for name, value in constants.items() if name in body}
    return parse_model(f"(float[N,4] x) => (float[A,B] y) {{ {body} }}", **used)


@pytest.mark.parametrize("op_type", OBSTACLES)
def test_a_node_that_onnx_runtime_cannot_replay_is_named_and_is_no_obstacle_to_us(
    op_type, monkeypatch
):
    monkeypatch.setattr(preparation, "_ORT_VERSION", (1, 30))
    body, reason = OBSTACLES[op_type]
    model, message = obstructed(body), f"the {op_type} node .*{reason}"
    assert re.search(f"CUDA graph: {message}", str(rewrite_model(model).report))
    serve(open_graphed(model), [2] * 4, model)
    monkeypatch.setattr(Placement, "ort_captures", True)
    with pytest.raises(ValueError, match=f"enable_cuda_graph is not safe .*{message}"):
        open_graphed(model)


@pytest.mark.fake_cuda
def test_onnx_runtimes_capture_is_refused_for_an_input_that_is_read_on_the_host(monkeypatch):
    monkeypatch.setattr(Placement, "ort_captures", True)
    with pytest.raises(ValueError, match="not safe for this model: the input 'x' is read on the"):
        InferenceSession(obstructed("h = Hardmax(x)  y = Sin(h)"))
