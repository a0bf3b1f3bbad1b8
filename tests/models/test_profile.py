"""`ort-triton profile`. With no GPU, a stand-in gives our nodes their times."""

import json
from unittest import mock

import numpy as np
import onnx
import pytest

from ort_triton.cli.commands import main
from ort_triton.ep.tuning.profiles import NodeProfile
from ort_triton.ep.tuning.workbench import Workbench
from ort_triton.models.profile.measure import Ceilings, Profile, profile_model
from ort_triton.models.profile.report import format_profile, trace_of

from support.graphs import parse_model, random_feed
from support.kernels import ON_GPU
from support.sessions import small_cnn

CEILINGS = Ceilings(bytes_per_second=1e12, flops_per_second=1e14, launch_seconds=1e-6)


@pytest.fixture
def profiled(tmp_path, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(Workbench, "seconds", mock.Mock(return_value=5e-6))

    def profile(model, feed):
        onnx.save(model, path := tmp_path / "model.onnx")
        return profile_model(path, feed)

    return profile


def node(name, microseconds, flops=0, traffic=0, factor_bytes=2):
    return NodeProfile(name, "Op", "", "", microseconds / 1e6, flops, traffic, ["_k"], factor_bytes)


@pytest.mark.parametrize(
    "given, microseconds, bound",
    [
        ({}, 1, "launch"),
        ({"traffic": 3e6, "flops": 2e8}, 3, "memory"),
        ({"traffic": 3e6, "flops": 2e8, "factor_bytes": 4}, 4, "math"),
        ({"flops": 4e8, "factor_bytes": 1}, 2, "math"),
    ],
)
def test_a_floor_is_the_largest_of_three(given, microseconds, bound):
    assert CEILINGS.floor_of(node("a", 9, **given)) == (pytest.approx(microseconds / 1e6), bound)


def test_the_most_to_gain_comes_first_and_like_nodes_add_up():
    nodes = [
        node("slow", 50, traffic=48e6),
        node("a", 4),
        node("lone", 7, traffic=2e6),
        node("b", 4),
    ]
    *_, first, second, third, total = format_profile(Profile(nodes, [], {}, CEILINGS)).splitlines()
    assert first.split() == ["a", "2", "Op", "8.0", "2.0", "4.0x", "6.0", "launch", "k"]
    assert (second.split()[0], third.split()[0]) == ("lone", "slow")
    assert total.split()[:4] == ["total", "4", "65.0", "52.0"]


def test_a_node_that_beats_its_floor_hides_no_gain_of_another():
    nodes = [node("lookup", 2, traffic=90e6), node("slow", 10)]
    total = format_profile(Profile(nodes, [], {}, CEILINGS)).splitlines()[-1]
    assert total.split() == ["total", "2", "12.0", "3.0", "4.0x", "9.0"]


@pytest.mark.parametrize(
    "text, untimed",
    [
        ("s = SplitToSequence(x)  y = ConcatFromSequence<axis=1>(s)", "y"),
        ("a = Cast<to=16>(x)  u = Cast<to=16>(w)  b = ScatterND(a, i, u)  y = Cast<to=1>(b)", "b"),
    ],
    ids=["a sequence", "bf16"],
)
def test_a_node_that_cannot_be_timed_is_named(profiled, text, untimed):
    model = parse_model(f"(float[2,8] x, int64[1,1] i) => (y) {{ {text} }}", w=(1, 8))
    profile = profiled(model, {"x": np.ones((2, 8), np.float32), "i": np.zeros((1, 1), np.int64)})
    assert f"for an input: {untimed}" in format_profile(profile)


def test_a_model_that_computes_nothing():
    assert "No node was timed" in format_profile(Profile([], [], {}, CEILINGS))


def test_leftovers_lie_among_our_nodes(profiled):
    profile = profiled(model := small_cnn(), random_feed(model, N=2))
    ops = [each.op_type for each in profile.nodes]
    assert ops == ["FusedConv", "FusedPool", "CumSum", "FusedConv", "FusedReduce", "FusedMatMul"]
    left = profile.nodes[2]
    assert profile.leftovers == {left.name}
    assert (left.description, left.bytes) == (
        "2x8x4x4 -> 2x8x4x4",
        2 * 256 * 4 + 8,
    )  # And its axis.
    assert all(each.seconds > 0 and each.kernels for each in profile.nodes if each is not left)

    slices = [event for event in trace_of(profile)["traceEvents"] if event["ph"] == "X"]
    assert [event["tid"] for event in slices] == [0, 0, 1, 0, 0, 0]
    ends = np.cumsum([event["dur"] for event in slices])
    np.testing.assert_allclose([event["ts"] for event in slices[1:]], ends[:-1])
    assert left.seconds > 0


def test_a_loop_is_timed_whole_and_its_nodes_apart(profiled):
    text = """(float[2,8] x, int64 n) => (y) {
        t = Tanh(x)
        y = Loop(n, "", x) <body = step (int64 i, bool go, float[2,8] h)
            => (bool on, float[2,8] s) {
            on = Identity(go)  p = MatMul(h, w)  s = Add(p, t)
        }>
    }"""
    feed = {"x": np.ones((2, 8), np.float32), "n": np.array(3)}
    profile = profiled(parse_model(text, w=(8, 8)), feed)
    assert [each.op_type for each in profile.nodes] == ["FusedElementwise", "Loop"]
    assert [each.op_type for each in profile.inner] == ["FusedMatMul"]
    assert "In subgraphs" in format_profile(profile)


@pytest.mark.gpu
def test_the_command(tmp_path, capsys):
    onnx.save(small_cnn(), path := tmp_path / "model.onnx")
    assert main(["profile", str(path), "--batch=2", f"--trace={tmp_path / 'trace.json'}"]) == 0
    assert "CumSum" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == 2 + 6


def test_the_trace_does_not_replace_the_model(tmp_path, capsys):
    onnx.save(model := small_cnn(), path := tmp_path / "model.onnx")
    (link := tmp_path / "link").symlink_to(path)
    assert main(["profile", str(path), f"--trace={link}"]) == 1
    assert "--trace would overwrite" in capsys.readouterr().err
    assert onnx.load(path) == model


@pytest.mark.skipif(ON_GPU, reason="there is a GPU")
def test_the_command_needs_a_gpu(tmp_path, capsys):
    onnx.save(small_cnn(), path := tmp_path / "model.onnx")
    assert main(["profile", str(path)]) == 1
    assert "NVIDIA GPU" in capsys.readouterr().err
