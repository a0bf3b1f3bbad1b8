"""A new shape runs at once on a valid plan, and a better one arrives from the background."""

import ctypes
import gc
import logging
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ort_triton import InferenceSession, warm_up
from ort_triton.ep.compile import workers
from ort_triton.ep.planning import background
from ort_triton.ops.planning.sizes import likely_less

from support.graphs import parse_model
from support.hand_made import ROOT
from support.range_plans import (
    LARGE,
    SMALL,
    processes_with,
    questions,
    rectifier,
    run,
    sized,
    wait_until,
    work_of,
)
from support.sessions import open_rewritten, run_python
from support.user_ops import launch_scale, one_node

pytestmark = pytest.mark.fake_cuda

PLANNER = "ort-triton planner"


def best_work(model, size):
    """A session's first run waits for the best plan."""
    return work_of(InferenceSession(model), size)


def wait_for_the_planner_to_rest():
    [thread] = (each for each in threading.enumerate() if each.name == PLANNER)
    wait_until(lambda: sys._current_frames()[thread.ident].f_code.co_name == "_awaited")


def test_no_run_waits_for_a_built_in_ops_plans(caplog, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_CACHE_MB", "0")  # So no kernel can come through the cache.
    session = InferenceSession(rectifier())
    run(session, SMALL)
    caplog.set_level(logging.INFO, "ort_triton")
    with questions() as askers:
        first = work_of(session, LARGE)
        wait_until(lambda: work_of(session, LARGE) != first)
    assert set(askers) == {PLANNER}
    assert not [line for line in caplog.messages if line.startswith(("compiled", "planned"))]
    assert work_of(session, LARGE) == best_work(rectifier(), LARGE)

    # Here the general plan has a kernel of its own, since the best one needs whole vectors.
    session = InferenceSession(parse_model("(float[N] x) => (y) { y = Tanh(x) }"))
    with questions() as askers:
        run(session, LARGE)
        wait_until(lambda: PLANNER in askers)
        wait_for_the_planner_to_rest()
        askers.clear()
        assert all(work_of(session, size) for size in range(1, 200))
    assert set(askers) <= {PLANNER}


def test_a_users_better_plan_takes_over_a_graph(register):
    may_plan, planners = threading.Event(), []

    @register("Sized")
    def gated(plan, x):
        planners.append(threading.current_thread().name)
        assert planners[-1] != PLANNER or may_plan.wait(300)
        sized(plan, x)

    text = """(float[N] x) => (float[N] y) <float[N] a, float[N] b, float[N] c> {
        a = user.Sized(x)  b = user.Sized(a)  c = user.Sized(b)  y = user.Sized(c)
    }"""
    model = parse_model(text, domains=["user"])
    session = InferenceSession(model)
    run(session, SMALL)
    planners.clear()
    with questions() as askers:
        runs = [work_of(session, 1001) for _ in range(8)]
        assert runs == runs[:1] * 8 and session.cuda_graphs.replays > 0

        may_plan.set()
        wait_until(lambda: work_of(session, 1001) != runs[0])
        replays, better = session.cuda_graphs.replays, [work_of(session, 1001) for _ in range(4)]
    assert (planners, set(askers) - {PLANNER}) == ([PLANNER], set())
    assert better == [best_work(model, 1001)] * 4
    assert (session.cuda_graphs.replays > replays, len(session.cuda_graphs)) == (True, 1)


def test_threads_and_sessions_come_and_go_while_plans_arrive(register):
    register("Sized")(sized)
    model, sizes = one_node("Sized"), [2**n + 1 for n in range(1, 14)]
    shared = InferenceSession(model)
    run(shared, SMALL)

    def client(seed):
        rng = random.Random(seed)
        for _ in range(5):
            own = open_rewritten(model)
            for _ in range(40):
                run(rng.choice([own, shared]), rng.choice(sizes))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(client, range(8)))
    gc.collect()
    best = [best_work(model, size) for size in sizes]
    wait_until(lambda: [work_of(shared, size) for size in sizes] == best)


def test_workers_that_die_are_started_a_few_times_and_runs_go_on(monkeypatch):
    session, pauses = InferenceSession(rectifier()), []
    run(session, SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(workers.sys, "executable", "/bin/false")
        patch.setattr(background._exiting, "wait", pauses.append)
        first = work_of(session, LARGE)
        wait_until(lambda: work_of(session, LARGE) != first or len(pauses) > background._RETRIES)
        wait_for_the_planner_to_rest()
        assert all(work_of(session, LARGE) == first for _ in range(500))
    assert pauses == [0.5, 1, 2, 4]

    run(session, LARGE + 16)
    wait_until(lambda: work_of(session, LARGE) != first)


class _Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]  # noqa: SIM905


def bytes_on_the_heap():
    gc.collect()
    mallinfo = ctypes.CFUNCTYPE(_Heap)(("mallinfo2", ctypes.CDLL(None)))
    return mallinfo().used + mallinfo().mapped


def test_memory_is_bounded_over_thousands_of_shapes(register):
    planned = []

    @register("Exact")
    def exact(plan, x):
        launch_scale(plan, x, plan.output(x.shape), x.size)

    @register("Fussy")
    def fussy(plan, x):
        """One plan is valid for all sizes, and each size has a best one."""
        planned.append(threading.current_thread().name)
        likely_less(x.size.sample, x.size), likely_less(x.size, x.size.sample)
        launch_scale(plan, x, plan.output(x.shape), x.size.sample)

    for name in ("Exact", "Fussy"):
        session, used = InferenceSession(one_node(name)), []
        run(session, 16)
        for first, end in [(1, 1300), (1300, 2836)]:
            planned.clear()
            for size in range(first, end):
                run(session, size)
                if name == "Fussy" and size % 50 == 0:
                    wait_until(lambda: len(planned) >= size - first - 1)  # noqa: B023
            assert set(planned) <= {PLANNER}
            used.append(bytes_on_the_heap())
        # A full book drops 512 plans, so it is as full both times. Each would add about 1 kB.
        assert used[1] - used[0] < 700_000, used


def test_after_a_warm_up_every_shape_repeats_its_launches(register):
    register("Sized")(sized)
    model, sizes = one_node("Sized"), [5, 40, 1001, 70_000]
    for session in (InferenceSession(model), open_rewritten(model)):
        run(session, SMALL)
        run(session, 1001)  # Its wish may come true before the warm-up, during it or later.
        warm_up(session, batches=[5, 40])
        with questions() as askers:
            first = [work_of(session, size) for size in sizes]
        assert set(askers) <= {PLANNER}
        assert first[:2] == [best_work(model, size) for size in sizes[:2]]

        # Another session's better plan is news to all, and the session forgets what it ran.
        other = InferenceSession(model)
        run(other, SMALL)
        wait_until(lambda: work_of(other, 70_000) == best_work(model, 70_000))  # noqa: B023
        for size in range(1, 1500):
            run(session, size)
        assert [work_of(session, size) for size in sizes] == first


LEAVING = """import atexit, os, sys, threading
from unittest import mock
sys.modules["torch"] = mock.MagicMock(Tensor=type("Tensor", (), {}))
sys.path.insert(0, sys.argv[1])
import ort_triton
from ort_triton.ep.compile import workers
from support.range_plans import *
from support.user_ops import one_node

is_planning = threading.Event()

@ort_triton.register_op("Slow", domain="user")
def slow(plan, x):
    if threading.current_thread() is not threading.main_thread():
        is_planning.set()
    launch_scale(plan, x, plan.output(x.shape), 2, block=rounded(x.size, 1))

session = ort_triton.InferenceSession(one_node("Slow") if sys.argv[2] == "user" else rectifier())
run(session, SMALL)
for size in (16, 5, 9, 17, 33, 65, 129, 257, 513, 1025, 2049, 4097):
    run(session, size)
wait_until(lambda: is_planning.is_set() or workers._stoppers)
if child := os.fork():
    print(os.waitpid(child, 0)[1], end="")
else:
    atexit._run_exitfuncs()
    os._exit(0)  # ONNX Runtime's own static destructors hang in a forked process.
"""


def test_a_program_forks_and_ends_while_plans_are_being_made(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::DeprecationWarning")
    for op in ("user", "built-in"):
        result = run_python("-c", LEAVING, ROOT / "tests", op)
        assert (result.returncode, result.stdout, result.stderr) == (0, "0", "")
        wait_until(lambda: set(processes_with(f"TMPDIR={tmp_path}")) <= {str(os.getpid())})
