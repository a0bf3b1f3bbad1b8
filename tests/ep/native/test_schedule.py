"""Regions give the answers, plans and errors of their members, in less memory."""

import ctypes
import json
import random
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_triton
from ort_triton import InferenceSession, ep
from ort_triton.ep.bridge import answers
from ort_triton.graph_rewrites import load_model
from ort_triton.graph_rewrites.files.saving import to_proto
from ort_triton.graph_rewrites.runtime.regions import REGION, form_regions
from ort_triton.ops.planning import registry
from ort_triton.session.custom_nodes import has_kernel

from support.bundles import LIBRARY, RELEASE
from support.graphs import assert_outputs_agree, ints, parse_model, random_feed, run_reference
from support.sessions import (
    ON_GPU,
    assert_runs_like,
    deep_chain,
    library_options,
    open_session,
    providers,
    small_cnn,
)
from support.stand_ins.fake_cuda import graph_count, memory_at, recorded_launches
from support.user_ops import FEED, launch_scale


def in_regions(source):
    model = load_model(source)
    assert form_regions(model, has_kernel)
    return to_proto(model)


def served_ops(session):
    return [node.op_type for node in load_model(session._engine.prepared.source).graph.all_nodes()]


def tangle(seed):
    """Products of many widths, each of a recent value, with an older one added where it fits."""
    rng, widths, lines, weights = random.Random(seed), [8], [], {}
    for index in range(1, 14):
        source, width = rng.randrange(max(0, index - 3), index), rng.choice([8, 24, 72, 136])
        skip = rng.choice([f"v{i}" for i, w in enumerate(widths) if w == width] or [f"p{index}"])
        lines.append(f"p{index} = MatMul(v{source}, w{index})  v{index} = Add(p{index}, {skip})")
        weights[f"w{index}"] = widths[source], width
        widths.append(width)
    unread = {f"v{i}" for i in range(1, 14) if f"(v{i}," not in "".join(lines)}
    outputs = ", ".join(sorted(unread | {"v5"}))
    return parse_model(f"(float[N,8] v0) => ({outputs}) {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize("seed", range(4))
def test_values_share_memory_only_once_they_are_dead(seed):
    session = InferenceSession(model := tangle(seed), None, providers())
    assert served_ops(session) == [REGION]
    for rows in (3, 0, 1):
        assert_runs_like(session, model, random_feed(model, N=rows))


@pytest.mark.fake_cuda
def test_a_long_chain_takes_turns_in_two_places():
    lines = " ".join(f"v{i + 1} = MatMul(v{i}, w)" for i in range(12))
    model = parse_model(f"(float[5,16] v0) => (v12) {{ {lines} }}", w=(16, 16))
    session = InferenceSession(model)
    with recorded_launches() as launches:
        session.run(None, random_feed(model))
    used = {word for launch in launches for word in launch.arguments if memory_at(word)}
    assert len(launches) == 12 and len(used) == 5  # With the input, the weight and the output.
    assert all(address % 256 == 0 for address in used)


def bound_in_place(session, x, device):
    state, binding = ort.OrtValue.ortvalue_from_numpy(x.copy(), device), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    return state, binding


@pytest.mark.parametrize(
    "nodes",
    [
        "p = MatMul(x, w)  y = Tanh(p)",
        "p = MatMul(x, w)  s = Softmax(p)  t = Transpose(x)  y = Add(s, t)",
    ],
    ids=["node", "region"],
)
def test_one_buffer_may_be_an_input_and_an_output(nodes):
    model = parse_model(f"(float[300,300] x) => (float[300,300] y) {{ {nodes} }}", w=(300, 300))
    session, feed = InferenceSession(model, None, providers()), random_feed(model)
    state, binding = bound_in_place(session, feed["x"], "cuda" if ON_GPU else "cpu")
    session.run_with_iobinding(binding)
    assert_outputs_agree([state.numpy()], run_reference(model, feed))


@pytest.mark.fake_cuda
def test_launches_and_replays_read_a_fresh_copy_of_such_an_input():
    def note_what_is_read(launch):
        if len(launches) % 5 == 1:
            source = next(filter(memory_at, launch.arguments))
            read.append((source == state.data_ptr(), ctypes.string_at(source, x.nbytes)))

    session, x, read = InferenceSession(deep_chain()), np.ones((2, 16), np.float32), []
    state, binding = bound_in_place(session, x, "cuda")
    with recorded_launches(on_launch=note_what_is_read) as launches:
        for step in range(5):
            state.update_inplace(x * step)
            session.run_with_iobinding(binding)
            assert state.data_ptr() in launches[-1].arguments
    assert read == [(False, (x * step).tobytes()) for step in range(5)]
    assert session.cuda_graphs.replays == 3


@pytest.mark.parametrize("version", [1, 2])
def test_a_member_is_described_as_the_lone_node_is(version, monkeypatch):
    described, read = [], answers.read_node
    monkeypatch.setattr(answers, "read_node", lambda it: described.append(it) or read(it))
    released = onnx.load(RELEASE / "bundle" / "model.onnx")
    model = released if version == 1 else ort_triton.rewrite_model(small_cnn()).model
    open_session(model)
    alone, described = described, []
    open_session(in_regions(model))
    assert sorted(described) == sorted(alone) and len(alone) > 2


def test_a_loop_whose_body_is_a_region_with_a_growing_input():
    text = """(float[N,16] x) => (float[M,16] y) {
        y = Loop(count, "", x) <body =
                each (int64 i, bool go, float[A,16] s) => (bool on, float[B,16] t) {
            on = Identity(go)  a = user.Scale<factor=2.0>(s)  b = user.Scale<factor=-1.0>(a)
            t = Concat<axis=0>(b, s)
        }>
    }"""
    model = parse_model(text, domains=["user"], count=ints(3)[0])
    body = model.graph.node[0].attribute[0].g
    body.value_info.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in "ab")
    session, expected = InferenceSession(model, None, providers()), np.ones((1, 16), np.float32)
    assert REGION in served_ops(session)
    [y] = session.run(None, {"x": expected})
    for _ in range(3):
        expected = np.concatenate([-2 * expected, expected])
    assert np.array_equal(y, expected)


@pytest.fixture(autouse=True)
def _scale(monkeypatch):
    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))

    @ort_triton.register_op(domain="user")
    def Scale(plan, x, *, factor: float):
        if factor == 0:
            raise ValueError("nothing would be left")
        launch_scale(plan, x, plan.output(x.shape, x.dtype), factor)


def two_scales(second):
    text = f"""(float[N] x) => (float[N] y) <float[N] a> {{
        ["first"] a = user.Scale<factor=2.0>(x)  ["second"] y = user.Scale{second}
    }}"""
    return parse_model(text, domains=["user"])


def test_errors_name_the_member():
    session = InferenceSession(two_scales("<factor=0.0>(a)"), None, providers())
    assert served_ops(session) == [REGION]
    with pytest.raises(Exception, match=r"Message: Scale node 'second': nothing would be left"):
        session.run(None, FEED)
    with pytest.raises(Exception, match=r"Scale node 'second': attribute 'factor' is missing"):
        open_session(in_regions(two_scales("(a)")))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("member1.op", "Absent", "'Absent' of domain 'user', which is not registered"),
        ("member1.inputs", [9], "do not fit together"),
        ("member1.inputs", [1], "do not fit together"),
        ("member0.outputs", [0], "do not fit together"),
        ("member0.outputs", [-1], "do not fit together"),
        ("value2.type", "none", "do not fit together"),
    ],
)
def test_a_damaged_region_is_refused(name, value, message):
    model = in_regions(two_scales("<factor=3.0>(a)"))
    [attribute] = (each for each in model.graph.node[0].attribute if each.name == name)
    attribute.CopyFrom(onnx.helper.make_attribute(name, value))
    with pytest.raises(Exception, match=message):
        open_session(model)


def test_a_profile_has_the_single_nodes(tmp_path):
    model, options = deep_chain(), library_options()
    assert served_ops(InferenceSession(model, options, providers())) == [REGION]
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = InferenceSession(model, options, providers())
    session.run(None, random_feed(model))
    events = json.loads(Path(session.end_profiling()).read_text())
    ops = [event["args"]["op_name"] for event in events if event["cat"] == "Node"]
    assert ops.count("FusedMatMul") == 5


@pytest.mark.fake_cuda
def test_a_bundles_plans_serve_a_region(tmp_path):
    ort_triton.compile_model(model := deep_chain(), tmp_path, batches=[2], gpu="h100")
    options = ort.SessionOptions()
    options.register_custom_ops_library(str(tmp_path / LIBRARY))
    source = in_regions(tmp_path / "model.onnx").SerializeToString()
    session = ort.InferenceSession(source, options, ["CUDAExecutionProvider"], enable_fallback=0)
    with recorded_launches() as launches, ep.record_nodes() as asked:
        for _ in range(4):
            session.run(None, random_feed(model, N=2))
    assert (len(launches), graph_count("replayed"), asked) == (20, 2, [])
    with pytest.raises(Exception, match=r"FusedMatMul node .* has no plan for the inputs"):
        session.run(None, random_feed(model, N=0))
