"""Which schedules get CUDA graphs, and what those launch, on a stand-in driver."""

import gc
from concurrent.futures import ThreadPoolExecutor

import onnxruntime as ort
import pytest

from ort_triton import InferenceSession, ep, warm_up
from ort_triton.ep.graphs import replays

from support.graphs import random_feed
from support.sessions import deep_chain, small_gemm
from support.stand_ins.fake_cuda import capturing, graph_count, recorded_launches, refusing_graphs

pytestmark = pytest.mark.fake_cuda

MODEL = deep_chain()
LAUNCHES = 5


def run(session, *sizes):
    """How many of these runs were replays."""
    before = graph_count("replayed")
    for size in sizes:
        session.run(None, random_feed(MODEL, N=size))
    return graph_count("replayed") - before


def on_gpu(rows=2):
    return ort.OrtValue.ortvalue_from_numpy(random_feed(MODEL, N=rows)["x"], "cuda")


def launches_on(session, x, y, **watchers):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    with recorded_launches(**watchers) as launches:
        session.run_with_iobinding(binding)
    return launches


def work_of(launches):
    """Nothing in a graph comes before its first launch, which so overlaps with nothing."""
    return [(x.kernel, x.arguments, i and x.overlaps) for i, x in enumerate(launches)]


def test_a_replay_makes_the_same_launches_and_follows_what_has_moved():
    session, (x, y, other) = InferenceSession(MODEL), (on_gpu() for _ in range(3))
    direct = launches_on(session, x, y)
    assert len(direct) == LAUNCHES and all(launch.overlaps for launch in direct)
    before = ep.launch_count()
    for _ in range(3):
        assert work_of(launches_on(session, x, y)) == work_of(direct)
    assert ep.launch_count() - before == 3 * LAUNCHES
    assert (len(session.cuda_graphs), session.cuda_graphs.replays) == (1, 2)
    assert (graph_count("instantiated"), graph_count("replaced")) == (1, 0)

    for replaced, tensors in [(1, (other, y)), (2, (other, x)), (4, (x, y))]:
        with capturing():
            direct = launches_on(session, *tensors)
        assert work_of(launches_on(session, *tensors)) == work_of(direct)
        assert graph_count("replaced") == replaced
    assert (session.cuda_graphs.replays, session.cuda_graphs.failure) == (5, None)

    binding = session.io_binding()  # It keeps its input where the workspace was.
    binding.bind_cpu_input("x", random_feed(MODEL, N=2)["x"])
    with capturing():
        direct = launches_on(session, x, y)
    assert work_of(launches_on(session, x, y)) == work_of(direct)
    assert graph_count("replaced") == 4 + LAUNCHES

    graphs = session.cuda_graphs
    del session, binding
    gc.collect()
    assert (len(graphs), graph_count("live")) == (0, 0)


def test_runs_in_flight_have_a_graph_each():
    session, tensors, streams = InferenceSession(MODEL), [on_gpu() for _ in range(3)], set()
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", tensors[0])
    binding.bind_ortvalue_output("y", tensors[2])

    def run_another(launch):
        streams.add(launch.stream)
        if waiting:
            with ThreadPoolExecutor() as threads:
                threads.submit(session.run_with_iobinding, waiting.pop()).result()

    for _ in range(6):
        waiting = [binding]
        assert len(launches_on(session, *tensors[:2], on_launch=run_another)) == 2 * LAUNCHES
    assert (len(streams), len(session.cuda_graphs), session.cuda_graphs.replays) == (2, 2, 8)
    assert session.cuda_graphs.failure is None


def test_shapes_that_take_turns_displace_nothing_and_a_hot_one_does(monkeypatch):
    monkeypatch.setattr(replays, "CAPACITY", 64)  # Two small graphs.
    session = InferenceSession(MODEL)
    with ep.record_nodes():  # So no better plan arrives from the background, and resets a count.
        assert run(session, *[2, 3, 4, 5] * 40) == 2 * 38
        assert graph_count("instantiated") == 2
        assert run(session, *[6] * 18) == 3
    assert (len(session.cuda_graphs), graph_count("live")) == (2, 4)
    assert [run(session, size) for size in (2, 3)] == [0, 1]


def test_rare_shapes_get_only_the_first_graphs_and_steady_ones_get_all():
    session, sizes = InferenceSession(MODEL), range(1025, 1600, 2)
    warm_up(session, batches=sizes)  # So no better plan arrives, and resets a count.
    hot, swept, rare, steady = sizes[0], sizes[1:141], sizes[141:181], sizes[181:281]
    assert run(session, hot, hot, hot) == 1
    assert run(session, *[*swept] * 3) == 0
    assert (run(session, hot), graph_count("instantiated")) == (1, 1)

    run(session, *[size for size in rare for _ in range(7)])
    assert len(session.cuda_graphs) == 8
    feed = random_feed(MODEL, N=hot)
    for _ in range(4096):
        session.run(None, feed)
    assert run(session, rare[-1]) == 0  # Its seven runs no longer count.
    assert (run(session, *[*steady] * 8), len(session.cuda_graphs)) == (100, 108)


def test_where_graphs_are_refused_or_not_wanted_the_launches_are_made_one_by_one():
    for event in ("instantiated", "replayed", "replaced"):
        session, (x, y) = InferenceSession(MODEL), (on_gpu(), on_gpu())
        with refusing_graphs(event):
            for _ in range(8):
                x, y = y, x
                launches = launches_on(session, x, y)
                assert len(launches) == LAUNCHES and y.data_ptr() in launches[-1].arguments
        assert "cuGraph" in session.cuda_graphs.failure
        assert (len(session.cuda_graphs), graph_count("live")) == (0, 0)

    session = InferenceSession(MODEL, cuda_graph=False)
    assert (run(session, *[2] * 10), session.cuda_graphs) == (0, None)
    assert run(InferenceSession(small_gemm()), *[2] * 10) == 0
