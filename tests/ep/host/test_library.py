"""The custom-op library inside a stock session: planning, errors and lifetimes."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from ort_triton import ep, rewrite_model
from ort_triton.ep.bridge import answers
from ort_triton.ops.planning.registry import Call

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.kernels import DEVICE, to_numpy
from support.sessions import (
    assert_runs_like,
    bind,
    library_options,
    open_rewritten,
    open_session,
    run_python,
    small_cnn,
    small_gemm,
)
from support.user_ops import FEED, launch_scale, one_node


def test_a_shape_is_planned_in_its_first_run_only(monkeypatch):
    model, planned, plan = small_cnn(), [], Call.plan
    session = open_rewritten(model)
    monkeypatch.setattr(Call, "plan", lambda *args: planned.append(args) or plan(*args))
    for seed, (batch, is_new) in enumerate([(2, True), (2, False), (3, True), (2, False)]):
        planned.clear()
        assert_runs_like(session, model, random_feed(model, N=batch, seed=seed))
        assert bool(planned) == is_new


def test_a_node_forgets_only_its_least_recent_plans(register):
    @register("Idle")
    def planner(plan, x):
        plan.output([0])

    text = "(float[N] x) => (float[M] y) { y = user.Idle(x) }"
    session = open_session(parse_model(text, domains=["user"]))

    def plans_made(*sizes):
        with ep.record_nodes() as planned:
            for size in sizes:
                session.run(None, {"x": np.zeros(size, np.float32)})
        return len(planned)

    assert plans_made(*range(1, 1025), 1) == 1024
    assert [plans_made(size) for size in (1025, 1, 2)] == [1, 0, 1]


def test_bound_tensors_may_start_anywhere():
    model = small_gemm()
    session, feed = open_rewritten(model), random_feed(model, N=4)
    for x_start, y_start in [(0, 0), (1, 0), (0, 3), (0, 0)]:
        x = torch.zeros(80, device=DEVICE)[x_start:][:64].view(4, 16)
        x.copy_(torch.from_numpy(feed["x"]))
        memory = torch.full((40,), 113.0).to(DEVICE)
        y = memory[y_start:][:32].view(4, 8)
        session.run_with_iobinding(bind(session, {"x": x}, {"y": y}))
        assert_outputs_agree([to_numpy(y)], run_reference(model, feed))
        assert (memory.cpu() == 113).sum() == 8


def test_threads_share_a_session():
    model = small_gemm()
    session = open_rewritten(model)
    feeds = [random_feed(model, N=1 + seed % 5, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda feed: assert_runs_like(session, model, feed), feeds))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("too wide"), "too wide"),
        (KeyError("width"), rf"KeyError: 'width' \(at .*{Path(__file__).name}:\d+\)"),
        (SystemExit(3), "SystemExit: 3"),
        (RuntimeError("\udcff é"), r"\? é"),
    ],
    ids=["deliberate", "bug", "exit", "not UTF-8"],
)
def test_an_exception_in_a_planner_names_the_node_and_is_not_remembered(register, error, message):
    errors = [error]

    @register("Failing")
    def failing(plan, x):
        launch_scale(plan, x, plan.output(x.shape), 2)
        if errors:
            raise errors[0]

    session = open_session(one_node("Failing"))
    with pytest.raises(Exception, match=f"Failing node 'mine': {message}"):
        session.run(None, FEED)
    errors.clear()
    np.testing.assert_array_equal(session.run(None, FEED)[0], 2 * FEED["x"])


@pytest.mark.parametrize(
    ("planner", "kind"),
    [
        (lambda plan, x: plan.output(None), "TypeError"),
        (lambda plan, x: int("many"), "ValueError"),
        (lambda plan, x: np.zeros(3).reshape(2), "ValueError"),
        (lambda plan, x: np.split(x, None), "TypeError"),
    ],
)
def test_a_bug_is_placed_in_the_planner(register, planner, kind):
    register("Buggy")(planner)
    place = f"test_library.py:{planner.__code__.co_firstlineno}"
    with pytest.raises(Exception, match=f"Buggy node 'mine': {kind}: .*{place}"):
        open_session(one_node("Buggy")).run(None, FEED)


def test_ctrl_c_stops_the_run_and_a_live_session_lets_python_exit(tmp_path):
    script = """import signal, sys
import numpy as np
import ort_triton

signal.signal(signal.SIGINT, signal.default_int_handler)

@ort_triton.register_op("Slow", domain="user")
def slow(plan, x):
    plan.output(x.shape)
    signal.raise_signal(signal.SIGINT)

slow_session, session = map(ort_triton.InferenceSession, sys.argv[1:])
try:
    print(slow_session.run(None, {"x": np.ones(4, np.float32)}))
except KeyboardInterrupt:
    print("interrupted")
session.run(None, {"x": np.ones((2, 16), np.float32)})
session.cycle = session
print(ort_triton.ep.launch_count() > 0, sys.getprofile())"""
    paths = [tmp_path / "slow.onnx", tmp_path / "gemm.onnx"]
    onnx.save(one_node("Slow"), paths[0])
    onnx.save(small_gemm(), paths[1])
    result = run_python("-c", script, *paths)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["interrupted", "True", "None"]
    assert "Slow node 'mine': interrupted" in result.stderr


def test_options_may_get_the_library_twice_but_not_a_later_op(register):
    model, options = small_gemm(), library_options()
    options.register_custom_ops_library(ep.get_library_path())
    assert_runs_like(open_session(rewrite_model(model).model, options), model, random_feed(model))
    register("Later")(lambda plan, x: None)
    with pytest.raises(Exception, match="create new SessionOptions"):
        options.register_custom_ops_library(ep.get_library_path())


def test_registering_again_replaces_the_op_in_new_sessions_only(register):
    sessions = {}
    for factor in (2, 3):
        register("Scale")(lambda plan, x, n=factor: launch_scale(plan, x, plan.output(x.shape), n))
        sessions[factor] = open_session(one_node("Scale"))
        for own_factor, session in sessions.items():
            for x in (FEED["x"], FEED["x"][:factor]):  # A shape that it knows, and a new one.
                np.testing.assert_array_equal(session.run(None, {"x": x})[0], own_factor * x)


def test_lists_keep_their_type(register):
    seen = []

    @register("Lists")
    def lists(plan, x, *, integers, reals):
        seen.append(repr((integers, reals)))
        launch_scale(plan, x, plan.output(x.shape), 1)

    open_session(one_node("Lists<integers=[1, -2], reals=[0.25, 3.0]>")).run(None, FEED)
    assert seen[-1] == "([1, -2], [0.25, 3.0])"


def test_a_node_placed_on_the_cpu_names_the_ways_out(monkeypatch):
    monkeypatch.setattr(answers, "execution_mode", lambda: ep.Mode.CUDA)
    source = rewrite_model(small_gemm()).model.SerializeToString()
    with pytest.raises(Exception, match=r"FusedMatMul node .* on the CPU.*TRITON_INTERPRET=1"):
        session = ort.InferenceSession(source, library_options(), ["CPUExecutionProvider"])
        session.run(None, {"x": np.ones((2, 16), np.float32)})  # If the CUDA provider is loaded.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "format version 3 .* upgrade ort-triton"),
        ('{"version": 1, "attr', "attribute 'config' is damaged"),
        ("[]", "attribute 'config' is damaged"),
        ({"input_views": {"1": [0, 0]}}, "attribute 'config' is damaged"),
        ({"attributes": {"colour": 1}}, "no attribute 'colour'"),
        ({"attributes": {"tail": [{"op": "Add"}]}}, "a program is a list"),
        ({"attributes": {"tail": [{"op": "Relu", "args": ["input9"]}]}}, "reads 'input9'"),
        ({"attributes": {"zero_points": [2, None]}}, "a zero point is float32"),
        ({"input_views": {"1": [0, 1, 2]}}, "does not fit a tensor of rank 2"),
        ({"input_views": {"3": [0]}}, "a view for input 3, of 3 inputs"),
        ({"input_views": {}}, "cannot be multiplied"),
        ({"output_views": {"0": [0, None]}}, "drops a non-unit axis"),
    ],
    ids=str,
)
def test_a_config_that_is_newer_damaged_or_at_odds_with_the_tensors(change, message):
    model = rewrite_model(small_gemm()).model
    [config] = model.graph.node[0].attribute
    text = change if isinstance(change, str) else json.dumps(json.loads(config.s) | change)
    config.s = text.encode()
    with pytest.raises(Exception, match=f"FusedMatMul node '.*': .*{message}"):
        open_session(model).run(None, random_feed(model))
