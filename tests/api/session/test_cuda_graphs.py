"""`cuda_graph=True`: on the GPU where there is one, and else on a stand-in for its driver."""

import gc
import queue
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

from ort_triton import InferenceSession, ep, rewrite_model
from ort_triton.ep.graphs import replay
from ort_triton.session import preparation

from support.graphs import assert_outputs_agree, ints, parse_model, random_feed, run_reference
from support.kernels import ON_GPU
from support.sessions import open_rewritten, small_cnn
from support.stand_ins import fake_gpu
from support.stand_ins.fake_gpu import (
    COPY,
    DEVICE_ADDRESS,
    HOST_CALL,
    PAGEABLE_ADDRESS,
    PINNED_ADDRESS,
)

pytestmark = pytest.mark.filterwarnings("error:ort-triton runs this model without")


@pytest.fixture
def fake(monkeypatch):
    return fake_gpu.install(monkeypatch)


@pytest.fixture(autouse=True)
def _some_gpu(request):
    if not ON_GPU:
        request.getfixturevalue("fake")


def open_graphed(model, options=None, **cuda_options):
    providers = [("CUDAExecutionProvider", {"use_tf32": 0} | cuda_options)]
    return InferenceSession(model, options, providers, cuda_graph=True)


def two_outputs():
    """On a GPU, a Concat of unequal parts copies its arguments from pinned memory."""
    text = """(float[N,16] x, float[N,3] z, float[1] unused) => (y, joined) {
        p = Gemm(x, w, b)  y = Tanh(p)  joined = Concat<axis=1>(y, z, x)
    }"""
    return parse_model(text, w=(16, 8), b=(8,))


def serve(session, model, sizes):
    """Run new values at each size, and check the answers only once all have come."""
    feeds = [random_feed(model, seed=seed, N=size) for seed, size in enumerate(sizes)]
    answers = [session.run(None, feed) for feed in feeds]
    for feed, answer in zip(feeds, answers, strict=True):
        assert_outputs_agree(answer, run_reference(model, feed))


@pytest.mark.parametrize("make", [two_outputs, small_cnn])
def test_shapes_take_turns_and_the_caller_keeps_each_answer(make):
    model = make()
    session = open_graphed(model)
    serve(session, model, [5, 1, 3] * 2)
    launches = ep.launch_count()
    serve(session, model, [3, 1, 5, 5, 1])
    assert (len(session.cuda_graphs), session.cuda_graphs.replays) == (3, 5)
    assert ep.launch_count() == launches


def test_a_larger_shape_has_the_graphs_captured_again():
    model = two_outputs()
    session = open_graphed(model)
    serve(session, model, [2, 2, 2, 40])
    assert (len(session.cuda_graphs), session.cuda_graphs.replays) == (0, 1)
    serve(session, model, [2, 40, 2, 2, 40])
    assert (len(session.cuda_graphs), session.cuda_graphs.replays) == (2, 3)


def test_shapes_past_the_bound_run_without_a_graph(monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 2)
    model = two_outputs()
    session = open_graphed(model)
    serve(session, model, [4, 3, 2, 1] * 4)
    assert (len(session.cuda_graphs), session.cuda_graphs.replays) == (2, 4)


@pytest.mark.parametrize("names", [["joined"], ["joined", "y"], ["y", "y"], []])
def test_any_choice_of_outputs(names):
    model = two_outputs()
    session = open_graphed(model)
    for seed in range(4):
        feed = random_feed(model, seed=seed)
        wanted = dict(zip(["y", "joined"], run_reference(model, feed), strict=True))
        assert_outputs_agree(session.run(names, feed), [wanted[name] for name in names or wanted])
    assert session.cuda_graphs.replays == (0 if names == ["y", "y"] else 2)


@pytest.mark.parametrize(
    ("form", "replays"),
    [(np.asfortranarray, 1), (lambda x: x.repeat(2, 1)[:, ::2], 1), (np.ndarray.tolist, 0)],
    ids=["transposed", "strided", "list"],
)
def test_any_form_of_feed(form, replays):
    model = two_outputs()
    session, feed = open_graphed(model), random_feed(model, seed=9)
    serve(session, model, [2, 2])
    assert_outputs_agree(
        session.run(None, feed | {"x": form(feed["x"])}), run_reference(model, feed)
    )
    assert session.cuda_graphs.replays == replays
    serve(session, model, [2, 2, 0, 0, 0])


@pytest.mark.parametrize(
    ("names", "change"),
    [
        (None, lambda feed: feed | {"x": feed["x"].astype(np.int32)}),
        (None, lambda feed: feed | {"x": feed["x"].reshape(4, 8)}),
        (None, lambda feed: feed | {"extra": feed["x"]}),
        (None, lambda feed: {"x": feed["x"]}),
        (["absent"], lambda feed: feed),
    ],
    ids=["type", "shape", "extra input", "missing input", "unknown output"],
)
def test_a_bad_request_gets_onnx_runtimes_own_error(names, change):
    model = two_outputs()
    session, feed = open_graphed(model), change(random_feed(model))
    with pytest.raises(Exception, match=r"Invalid|Unexpected|invalid|missing") as stock:
        InferenceSession(model).run(names, feed)
    for _ in range(3):
        serve(session, model, [2, 2])
        with pytest.raises(stock.type, match=re.escape(str(stock.value))):
            session.run(names, feed)


def test_run_options_are_honoured():
    model = two_outputs()
    session, options = open_graphed(model), ort.RunOptions()
    serve(session, model, [2, 2, 2])
    options.terminate, options.log_severity_level = True, 4
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, random_feed(model), options)


def test_eight_threads_on_two_sessions_beside_one_without_graphs():
    model = two_outputs()
    sessions = [open_graphed(model), open_graphed(model)]
    sessions.append(InferenceSession(model, None, [("CUDAExecutionProvider", {"use_tf32": 0})]))

    def client(index):
        serve(sessions[index % 3], model, [1 + (index + step) % 4 for step in range(20)])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(client, range(8)))
    assert all(session.cuda_graphs.replays > 20 for session in sessions[:2])


def test_run_async():
    model, answers = two_outputs(), queue.SimpleQueue()
    session = open_graphed(model)
    feeds = [random_feed(model, seed=seed) for seed in range(6)]
    for feed in feeds:
        session.run_async(None, feed, lambda *answer: answers.put(answer), feed)
    for results, feed, error in (answers.get(timeout=60) for _ in feeds):
        assert not error
        assert_outputs_agree(results, run_reference(model, feed))
    assert session.cuda_graphs.replays == 4
    session.run_async(["absent"], feeds[0], lambda *answer: answers.put(answer), None)
    assert "absent" in answers.get(timeout=60)[2]


def test_what_would_keep_values_in_the_arena_is_refused():
    with pytest.raises(RuntimeError, match="io_binding cannot be used with cuda_graph=True"):
        open_graphed(two_outputs()).io_binding()
    assert InferenceSession(two_outputs()).io_binding()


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
def test_a_node_that_cannot_be_replayed_is_named(op_type, monkeypatch):
    monkeypatch.setattr(preparation, "_ORT_VERSION", (1, 30))
    body, reason = OBSTACLES[op_type]
    model, message = obstructed(body), f"the {op_type} node .*{reason}"
    assert re.search(f"CUDA graph: {message}", str(rewrite_model(model).report))
    with pytest.warns(RuntimeWarning, match=f"without a CUDA graph: {message}"):
        session = open_graphed(model)
    assert session.cuda_graphs is None
    serve(session, model, [2] * 4)
    with pytest.raises(ValueError, match=f"enable_cuda_graph is not safe .*{message}"):
        InferenceSession(model, None, ["CUDAExecutionProvider"], [{"enable_cuda_graph": "1"}])


def test_shape_arithmetic_is_no_obstacle():
    text = """(float[N,6] x, float[N,1] z) => (float[A,B] y) {
        s = Shape<end=1>(z)  n = Mul(s, two)  t = Concat<axis=0>(n, rest)
        r = Reshape(x, t)  y = Softmax(r)
    }"""
    model = parse_model(text, two=ints(2), rest=ints(-1))
    session = open_graphed(model)
    serve(session, model, [3, 2] * 4)
    assert session.cuda_graphs.replays == 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "body",
    [
        "s = Shape<end=1>(x)  f = Cast<to=1>(s)  y = Mul(x, f)",
        "s = Sin(x)  h = Hardmax(s)  y = Sin(h)",
        "h = Hardmax(x)  y = Sin(h)",
        "s = Shape(x)  u = Unsqueeze(s, first)  y = Cast<to=1>(u)",
    ],
    ids=["a size as a number", "a CPU node inside", "a CPU node first", "a shape as an output"],
)
def test_work_on_the_host_never_goes_stale(body):
    model = obstructed(body)
    with warnings.catch_warnings(record=True, action="always") as said:
        session = open_graphed(model)
        serve(session, model, [3, 2] * 5)
    assert session.cuda_graphs.replays or any("without a CUDA" in str(w.message) for w in said)
    other = small_cnn()  # Its standard node would report an error that a failed capture left.
    feed = random_feed(other)
    assert_outputs_agree(open_rewritten(other).run(None, feed), run_reference(other, feed))


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ((COPY, PAGEABLE_ADDRESS, DEVICE_ADDRESS), "takes data from the CPU"),
        ((COPY, DEVICE_ADDRESS, PINNED_ADDRESS), "hands its result to the CPU"),
        ((HOST_CALL,), "outside its stream"),
    ],
)
def test_a_capture_that_depends_on_the_host_is_dropped(fake, node, reason):
    fake.nodes += [(COPY, PINNED_ADDRESS, DEVICE_ADDRESS), (COPY, DEVICE_ADDRESS, DEVICE_ADDRESS)]
    model = two_outputs()
    serve(open_graphed(model), model, [2] * 3)
    fake.nodes.append(node)
    session = open_graphed(model)
    with pytest.warns(RuntimeWarning, match=reason) as said:
        serve(session, model, [2] * 5)
    assert (len(said), session.cuda_graphs.replays) == (1, 0)


def test_the_log_tells_of_captures_and_not_of_replays(fake, caplog):
    model = two_outputs()
    session = open_graphed(model)
    caplog.set_level("DEBUG", "ort_triton.ep")
    serve(session, model, [2, 2, 2, 2, 3])
    captured, dropped = caplog.messages
    assert re.fullmatch(r"captured a CUDA graph for \{'x': \(2, 16\), .* in [\d.]+ ms", captured)
    assert dropped.startswith("dropped 1 CUDA graphs")


def test_a_graph_that_leaves_an_output_unwritten_is_dropped(fake, monkeypatch):
    model = two_outputs()
    session = open_graphed(model)
    monkeypatch.setattr(fake, "cuGraphLaunch", lambda graph, stream: (0,))
    with pytest.warns(RuntimeWarning, match="did not reproduce the output 'y'"):
        serve(session, model, [2] * 4)


def test_a_spoiled_capture_is_tried_again_but_not_for_ever(fake):
    model = two_outputs()
    session, fake.spoiled_captures = open_graphed(model), 2
    serve(session, model, [2] * 5)
    assert session.cuda_graphs.replays == 1
    fake.spoiled_captures = 10
    with pytest.warns(RuntimeWarning, match="CUDA error 901"):
        serve(session, model, [1] * 8)
    assert fake.spoiled_captures == 7


def test_an_input_that_ort_wants_on_the_host(fake, monkeypatch):
    on_host = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType(0), 0, ort.OrtMemType(0))
    monkeypatch.setattr(ort.InferenceSession, "get_input_memory_infos", lambda _: [on_host] * 3)
    model = two_outputs()
    with pytest.warns(RuntimeWarning, match="the input 'x' is read on the host"):
        session = open_graphed(model)
    serve(session, model, [2] * 4)
    assert not fake.graphs


def test_options_that_share_the_stream_or_the_arena(fake):
    with pytest.warns(RuntimeWarning, match="user_compute_stream is set"):
        assert open_graphed(two_outputs(), user_compute_stream="8").cuda_graphs is None
    options = ort.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    with pytest.warns(RuntimeWarning, match="shares its allocators"):
        assert open_graphed(two_outputs(), options).cuda_graphs is None
    with pytest.raises(ValueError, match="not both"):
        open_graphed(two_outputs(), enable_cuda_graph=True)


def test_a_session_takes_its_graphs_and_memory_with_it(fake):
    model = two_outputs()
    session = open_graphed(model)
    serve(session, model, [2, 2, 9, 9, 2])
    assert (len(fake.graphs), len(fake.memory), len(fake.streams)) == (2, 1, 1)
    del session
    gc.collect()
    assert not (fake.graphs or fake.memory or fake.streams)
