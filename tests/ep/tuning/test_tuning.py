from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ort_triton import ep
from ort_triton.ep.compile import variants
from ort_triton.ep.compile.variants import CompileError
from ort_triton.ep.planning import choices, fitting
from ort_triton.ep.tuning import tuner
from ort_triton.ep.tuning.workbench import Workbench, agree
from ort_triton.models.feeds import random_feeds

from support.genai_folders import masked_decoder
from support.graphs import random_feed
from support.sessions import assert_runs_like, open_rewritten, open_session, small_cnn, small_gemm
from support.user_ops import FEED, launch_scale, one_node

# Made-up times, so that the order is certain.
SECONDS = {"default": 5, "faster": 4, "wrong": 2, "incomplete": 3, "too large": None, "slower": 6}


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_TRITON_CACHE", str(tmp_path))


@pytest.fixture
def chosen(register, monkeypatch):
    """Registers the op `Tunable`, and lists the candidate that each planning of it chose."""
    chosen = []

    @register("Tunable")
    def tunable(plan, x):
        chosen.append(plan.choose(list(SECONDS)))
        y = plan.output(x.shape)
        read = replace(x, shape=(x.size - 1,)) if chosen[-1] == "incomplete" else x
        launch_scale(plan, read, y, 2.02 if chosen[-1] == "wrong" else 2)

    def seconds(bench, plan):
        if time := SECONDS[plan.choice.strip("'")]:
            return time
        raise CompileError

    monkeypatch.setattr(Workbench, "seconds", seconds)
    return chosen


def recorded(session, feed):
    with ep.record_nodes() as nodes:
        session.run(None, feed)
    return nodes


def test_the_fastest_right_candidate_is_stored_and_used(chosen, tmp_path):
    nodes = recorded(open_session(one_node("Tunable")), FEED)
    assert chosen[-1] == "default"
    with pytest.warns(UserWarning, match="computes other values") as warnings:
        [result] = ep.tune(nodes + nodes)
    assert [str(w.message).split("'")[3] for w in warnings] == ["wrong", "incomplete"]
    assert (result.choice, result.default_seconds, result.seconds) == ("'faster'", 5, 4)

    def choice_for(size):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(
            open_session(one_node("Tunable")).run(None, {"x": x}), [2 * x]
        )
        return chosen[-1]

    assert [choice_for(size) for size in (100, 101, 1000)] == ["faster", "faster", "default"]
    [entry] = (tmp_path / "tuning").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"faster", b"slower"))
    assert choice_for(100) == "default"


@pytest.mark.filterwarnings("ignore:.*computes other values")
def test_the_log_tells_of_the_winner_and_of_its_use(chosen, caplog):
    caplog.set_level("DEBUG", "ort_triton")
    ep.tune(recorded(open_session(one_node("Tunable")), FEED))
    assert "'faster' takes 4000000.0 us, and the default 5000000.0 us" in caplog.text
    assert "from the cache of tuned choices" not in caplog.text
    open_session(one_node("Tunable")).run(None, FEED)
    assert "choice \"'faster'\", from the cache of tuned choices" in caplog.text


def test_ctrl_c_stops_tuning_and_keeps_the_winners_so_far(chosen, monkeypatch, tmp_path):
    session, timed = open_session(one_node("Tunable")), []
    feeds = [{"x": np.ones(size, np.float32)} for size in (4, 100, 1000)]
    nodes = [node for feed in feeds for node in recorded(session, feed)]

    def seconds(bench, plan):
        timed.append(plan)
        if len(timed) == len(SECONDS) + 2:
            raise KeyboardInterrupt
        return SECONDS["default"] + (plan.choice != "'default'")

    monkeypatch.setattr(Workbench, "seconds", seconds)
    with pytest.raises(KeyboardInterrupt):
        ep.tune(nodes)
    assert len(timed) == len(SECONDS) + 2
    assert len(list((tmp_path / "tuning").iterdir())) == 1


def test_comparing_all_finds_a_wrong_loser(register, monkeypatch):
    @register("Tunable")
    def tunable(plan, x):
        launch_scale(plan, x, plan.output(x.shape), 3 if plan.choose([1, 2, 3]) == 3 else 2)

    monkeypatch.setattr(Workbench, "seconds", lambda bench, plan: int(plan.choice))
    with pytest.warns(UserWarning, match="3 computes other values than 1"):
        [result] = ep.tune(recorded(open_session(one_node("Tunable")), FEED), compare_all=True)
    assert result.choice == "1"


def test_a_default_that_is_wrong_is_outvoted(register, monkeypatch):
    @register("Tunable")
    def tunable(plan, x):
        launch_scale(plan, x, plan.output(x.shape), 3 if plan.choose([1, 2, 3]) == 1 else 2)

    monkeypatch.setattr(Workbench, "seconds", lambda bench, plan: int(plan.choice))
    with pytest.warns(UserWarning, match="1 computes other values than 2"):
        [result] = ep.tune(recorded(open_session(one_node("Tunable")), FEED))
    assert result.choice == "2"


def test_a_winner_that_is_no_longer_a_candidate_is_ignored(chosen):
    [(_, call)] = recorded(open_session(one_node("Tunable")), FEED)
    choices.store(choices.key_of(call, call.plan()), "'retired'")
    assert choices.best_plan(call).choice == "'default'"


@pytest.mark.parametrize("changed", ["a loser's kernel", "a function it is given", "ptxas"])
def test_a_winner_is_forgotten_when_any_candidates_code_changes(register, monkeypatch, changed):
    kernel, function = SimpleNamespace(cache_key="kernel"), SimpleNamespace(cache_key="function")

    @register("Tunable")
    def tunable(plan, x):
        choice = plan.choose(["default", "winner", "loser", "faulty"])
        launch_scale(plan, x, plan.output(x.shape), 1 / (choice != "faulty"))
        if choice == "loser":
            plan.launches.append(replace(plan.launches[0], kernel=kernel, arguments={0: function}))

    [(_, call)] = recorded(open_session(one_node("Tunable")), FEED)
    choices.store(choices.key_of(call, call.plan()), "'winner'")
    assert choices.best_plan(call).choice == "'winner'"
    if changed == "ptxas":
        monkeypatch.setattr(variants, "get_ptxas_version", lambda capability: "release 99.9")
    else:
        (kernel if changed == "a loser's kernel" else function).cache_key = "edited"
    assert choices.best_plan(call).choice == "'default'"


def test_built_in_winners_are_forgotten_when_any_kernel_changes(monkeypatch, tmp_path):
    model, source = small_gemm(), tmp_path / "family" / "seldom_chosen.py"
    [(_, call)] = recorded(open_rewritten(model), random_feed(model))
    monkeypatch.setattr(choices, "digest_of_package", choices.digest_of_package.__wrapped__)
    monkeypatch.setattr(choices.ops, "__file__", str(tmp_path / "__init__.py"))
    source.parent.mkdir()
    keys = set()
    for text in ("first", "second", "first"):
        source.write_text(text)
        keys.add(choices.key_of(call, call.plan()))
    assert len(keys) == 2


@pytest.mark.parametrize(("room", "default", "winner"), [(3, 3, 1), (0, -1, -2)])
def test_only_what_fits_the_gpu_is_tuned(register, monkeypatch, room, default, winner):
    """A candidate is its own need for memory, and the larger the slower."""

    @register("Tunable")
    def tunable(plan, x):
        plan.choose([5, -1, -2] if plan.last_resort else [4, 3, 1])
        launch_scale(plan, x, plan.output(x.shape), 2)

    for module in (fitting, tuner):
        monkeypatch.setattr(module, "fits", lambda plan: int(plan.choice) <= room)
    monkeypatch.setattr(Workbench, "seconds", lambda bench, plan: 10 + int(plan.choice))
    [(_, call)] = nodes = recorded(open_session(one_node("Tunable")), FEED)
    assert fitting.fitted(call, choices.best_plan(call)).choice == str(default)
    [result] = ep.tune(nodes)
    assert (result.choice, result.default_seconds) == (str(winner), 10 + default)
    assert fitting.fitted(call, choices.best_plan(call)).choice == str(winner)


def test_built_in_ops_keep_their_answers_with_any_winner():
    model = small_cnn()
    feed = random_feed(model)
    for _, call in recorded(open_rewritten(model), feed):
        default, bench = call.plan(), Workbench(call)
        if default.candidates:
            last = repr(default.candidates[-1])
            assert agree(bench.outputs(call.plan(last)), bench.outputs(default))
            choices.store(choices.key_of(call, default), last)
            assert choices.best_plan(call).choice == last
    assert_runs_like(open_rewritten(model), model, feed)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int32])
def test_one_wrong_element_is_a_disagreement(dtype):
    expected = torch.arange(1000).remainder(7).to(dtype)
    wrong = expected.clone()
    wrong[-1] += 1
    assert agree([expected.clone()], [expected])
    assert not agree([wrong], [expected])


@pytest.mark.parametrize(("dtype", "step"), [(torch.int8, 1), (torch.float16, 0.25)])
def test_after_a_quantiser_a_few_single_steps_are_no_disagreement(dtype, step):
    expected = (torch.arange(1000).remainder(100) * step).to(dtype)

    def moved(count, steps):
        return [expected + (steps * step * (torch.arange(1000) < count)).to(dtype)]

    assert agree(moved(5, 1), [expected], flips=True)
    assert not agree(moved(5, 1), [expected])
    assert not agree(moved(100, 1), [expected], flips=True)
    assert not agree(moved(1, 20), [expected], flips=True)


def test_a_cache_is_timed_in_place_and_half_full():
    model = masked_decoder()
    feed = random_feeds(model, {"new": 1, "past": 15}, in_place=True)
    [call] = (c for _, c in recorded(open_rewritten(model), feed) if c.op.name == "FusedAttention")
    bench, attributes = Workbench(call), call.config.attributes
    assert bench.inputs[attributes["lengths"]].tolist() == [8]
    assert all(output.isfinite().all() for output in bench.outputs(call.plan()))
    addresses = [
        (inputs[index].data_ptr(), present.data_ptr())
        for inputs, outputs in bench.runs(call.plan(), most=2)
        for index, present in zip(attributes["cache"], outputs[-2:], strict=True)
    ]
    assert len({past for past, present in addresses if past == present}) == 4
