"""A second session on the same model skips the rewrite, and no other session does."""

import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ort_triton import InferenceSession, ModelError, ep, register_op, rewrite_model
from ort_triton.ep.compile import cache
from ort_triton.graph_rewrites.files import saving
from ort_triton.graph_rewrites.files.splitting import SplitModel
from ort_triton.ops.planning import registry
from ort_triton.session import opener, rewrite_cache
from ort_triton.session import providers as placing
from ort_triton.session.session_options import DATA_FOLDER

from support.fp16_cases import OVERFLOWING, assert_near
from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.sessions import assert_runs_like, providers, run_python
from support.user_ops import launch_scale, one_node

WEIGHT = np.random.default_rng(0).standard_normal((32, 64), "f")


def layers(w=WEIGHT):
    text = """(float[N,32] x) => (y) {
        ["dense"] p = Gemm(x, w, b)  last = Constant<value_int=1>()  s = CumSum(p, last)
        y = Gemm(s, v)
    }"""
    return parse_model(text, w=w, b=(64,), v=(64, 17))


MODEL, OTHER = layers(), layers(-WEIGHT)
FEED = random_feed(MODEL)


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_TRITON_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ORT_TRITON_CACHE_MODELS")


@pytest.fixture
def path(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def start(source, options=None, **more):
    """The session, and whether the model was spared even its parsing."""
    with mock.patch.object(opener, "load_model", side_effect=opener.load_model) as load:
        return InferenceSession(source, options, providers(), **more), not load.called


def is_warm(source, options=None, like=MODEL, **more):
    session, warm = start(source, options, **more)
    assert_runs_like(session, like, FEED, np.float16 if more.get("precision") else None)
    return warm


def entries():
    return sorted((cache.folder() / cache.MODELS).glob("*"))


def save_apart(model, folder):
    folder.mkdir()
    path = folder / "model.onnx"
    copy = onnx.load_from_string(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_second_session_is_like_the_first(path, precision):
    (first, was_warm), (second, warm) = (start(path, precision=precision) for _ in "ab")
    assert warm and not was_warm
    assert first.report.left_alone and str(second.report) == str(first.report)
    cold, found = first._engine.prepared, second._engine.prepared
    assert replace(found, source=cold.source, blobs={}) == cold
    assert [output.name for output in second.get_outputs()] == ["y"]
    assert second._model_path == str(path)
    np.testing.assert_array_equal(second.run(None, FEED), first.run(None, FEED))


def test_another_process_finds_it(path):
    script = """import sys, ort_triton
from ort_triton.session import opener

opener.load_model = None
print(ort_triton.InferenceSession(sys.argv[1]).report)"""
    report = start(path)[0].report
    assert run_python("-c", script, path).stdout.strip() == str(report)


def test_the_content_counts_and_neither_the_name_nor_the_time(path):
    assert not is_warm(path)
    for source in (shutil.copy(path, path.with_name("copy.onnx")), path.read_bytes(), MODEL):
        assert is_warm(source)
    before = path.stat()
    path.write_bytes(OTHER.SerializeToString())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert not is_warm(path, like=OTHER)


def test_models_that_differ_only_in_their_external_data(tmp_path):
    one, other = save_apart(MODEL, tmp_path / "one"), save_apart(OTHER, tmp_path / "other")
    assert one.read_bytes() == other.read_bytes()
    for warm in (False, True):
        assert is_warm(one) == is_warm(other, like=OTHER) == warm
    assert start(one)[0]._engine.prepared.data_files == {one.with_name("weights")}
    one.with_name("weights").unlink()
    with pytest.raises(ModelError, match="is missing"):
        start(one)


@pytest.mark.parametrize("name", ["model.onnx", "weights"])
def test_a_file_that_is_replaced_during_the_start_is_not_kept(tmp_path, monkeypatch, name):
    path = save_apart(MODEL, tmp_path / "one")
    file, passes = path.with_name(name), opener.passes

    def replace_the_file(*arguments):
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(content + b"\x28\x07")  # In a model, its version.
        return passes(*arguments)

    monkeypatch.setattr(opener, "passes", replace_the_file)
    assert not is_warm(path) and not entries()


def test_each_option_has_an_entry_of_its_own(path):
    calmer = {"x": FEED["x"] / 2}
    halves = [{}, {"keep_fp32": "dense"}, {"sample_inputs": FEED}, {"sample_inputs": calmer}]
    variants = [{}, {"initializers_as_constants": True}]
    variants += [{"precision": "fp16"} | more for more in halves]
    for warm in (False, True):
        assert [start(path, **more)[1] for more in variants] == [warm] * len(variants)


def test_samples_that_are_not_arrays_have_no_key(path):
    start(path, precision="fp16", sample_inputs={"x": FEED["x"].tolist()})
    assert not entries()


def test_the_code_and_the_mode_count(path, monkeypatch):
    assert not is_warm(path)
    monkeypatch.setattr(rewrite_cache, "_CODE", "another release")
    assert not is_warm(path)
    monkeypatch.setattr(placing, "execution_mode", lambda: ep.Mode.BODIES)
    for warm in (False, True):
        with mock.patch.object(placing, "_say_once"):
            session, was_warm = start(path)
        assert was_warm == warm
        assert_outputs_agree(session.run(None, FEED), run_reference(MODEL, FEED))


def test_ordinary_options_find_the_same_entry(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_free_dimension_override_by_name("not in the model", 3)
    assert [is_warm(path), is_warm(path, options), is_warm(path, options)] == [False, True, True]


def test_sizes_that_the_options_fix_count(path):
    def batch_of(size):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("N", size)
        session, warm = start(path, options)
        return session.get_inputs()[0].shape[0], warm

    assert not is_warm(path)
    assert list(map(batch_of, [2, 5, 2])) == [(2, False), (5, False), (2, True)]
    assert start(path)[0].get_inputs()[0].shape[0] == "N"


@pytest.mark.parametrize("way", ["override", "supply", "memory", "folder"])
def test_weights_from_the_options_pass_the_cache_by(tmp_path, way):
    path, other = save_apart(MODEL, tmp_path / "one"), save_apart(OTHER, tmp_path / "other")
    value, data = ort.OrtValue.ortvalue_from_numpy(-WEIGHT), other.with_name("weights").read_bytes()
    options = ort.SessionOptions()
    if way == "override":
        options.add_initializer("w", value)
    elif way == "supply":
        options.add_external_initializers(["w"], [value])
    elif way == "memory":
        options.add_external_initializers_from_files_in_memory(["weights"], [data], [len(data)])
    else:
        options.add_session_config_entry(DATA_FOLDER, str(other.parent))
    assert not is_warm(path, options, like=OTHER) and not entries()
    assert not is_warm(path)
    assert not is_warm(path, options, like=OTHER)
    assert is_warm(path)


def test_a_file_that_is_already_rewritten(path):
    rewrite_model(path, path)
    assert [is_warm(path), is_warm(path)] == [False, True]
    assert start(path)[0].report is None
    options = ort.SessionOptions()
    options.add_initializer("w", value := ort.OrtValue.ortvalue_from_numpy(-WEIGHT))
    with pytest.raises(ValueError, match="open the original"):
        start(path, options)
    del value  # The options do not keep it alive.


def test_a_model_that_onnx_runtime_saves_does_not_refer_to_the_cache(path):
    assert not is_warm(path)
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(saved := path.with_name("optimized.onnx"))
    start(path, options)
    initializers = onnx.load(saved, load_external_data=False).graph.initializer
    assert initializers and not any(tensor.external_data for tensor in initializers)


def test_a_users_op_is_checked_again_when_it_changes(path, monkeypatch):
    def with_factor(plan, x, *, factor: float):
        launch_scale(plan, x, plan.output(x.shape, x.dtype), factor)

    def with_gain(plan, x, *, gain: float = 1):
        with_factor(plan, x, factor=gain)

    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))
    onnx.save(one_node("Cached<factor=2.0>"), path)
    register_op("Cached", domain="user")(with_factor)
    assert [start(path)[1], start(path)[1]] == [False, True]
    register_op("Cached", domain="user")(with_gain)
    with pytest.raises(ValueError, match="has no attribute 'factor'"):
        start(path)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_a_second_session_recovers_from_an_overflow(path):
    model, (calm, wild) = OVERFLOWING["residual_stream_before_a_norm"]()
    onnx.save(model, path)
    for warm in (False, True):
        session, was_warm = start(path, precision="fp16", sample_inputs=calm)
        assert was_warm == warm and not session.report.kept_in_fp32
        for feed in (wild, calm):
            assert_near(session.run(None, feed), run_reference(model, feed))
        assert "too large for fp16" in str(session.report)


def test_a_model_too_large_for_one_file(path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 0)
    assert [is_warm(path), is_warm(path)] == [False, True]


def test_many_sizes_stay_where_shape_inference_can_read_them():
    names = ", ".join(f"y{index}" for index in range(512))
    text = f"(int8[512] x) => ({names}) {{ {names} = Split(x, sizes)  }}"
    model = parse_model(text, sizes=np.ones(512, np.int64))
    split = SplitModel(model.SerializeToString())
    assert onnx.load_from_string(split.graph("weights")) == model


def flip_a_bit(entry):
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)


@pytest.mark.parametrize("damage", [os.unlink, lambda entry: os.truncate(entry, 0), flip_a_bit])
def test_damage_to_any_part_costs_one_rewrite(path, damage):
    start(path)
    assert len(entries()) == 4
    for entry in entries():
        damage(entry)
        assert [is_warm(path), start(path)[1]] == [False, True]


def test_sessions_that_start_together_leave_one_entry(path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: InferenceSession(path, providers=providers()), range(4)))
    assert len(entries()) == 4 and is_warm(path)


def test_a_session_outlives_the_cache(path):
    session, warm = [start(path) for _ in "ab"][1]
    shutil.rmtree(cache.folder())
    session.set_providers(providers())
    assert warm
    assert_runs_like(session, MODEL, FEED)


def test_a_cache_that_cannot_be_written(path):
    cache.folder().write_text("A file in the folder's place stops even root.")
    assert [is_warm(path), is_warm(path)] == [False, False]


def test_only_the_owner_can_read_an_entry(path):
    start(path)
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in entries()} == {0o600}


def test_a_model_that_is_not_on_disk_is_written_only_on_request(monkeypatch):
    with os.fdopen(os.memfd_create("decrypted"), "wb", buffering=0) as file:
        file.write(content := MODEL.SerializeToString())
        for source in (MODEL, content, f"/proc/self/fd/{file.fileno()}"):
            assert not start(source)[1] and not entries()
    monkeypatch.setenv("ORT_TRITON_CACHE_MODELS", "all")
    assert [is_warm(content), is_warm(MODEL)] == [False, True]


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[MODEL.SerializeToString()]).start()
    assert not is_warm(pipe) and not entries()


@pytest.mark.parametrize(("name", "value"), [("MODELS", "none"), ("MODELS_MB", "0")])
def test_it_can_be_turned_off(path, monkeypatch, name, value):
    start(path)
    monkeypatch.setenv(f"ORT_TRITON_CACHE_{name}", value)
    assert not start(path)[1]
    shutil.rmtree(cache.folder())
    assert not start(path)[1] and not entries()
    monkeypatch.setenv(f"ORT_TRITON_CACHE_{name}", "off")
    with pytest.raises(ValueError, match=f"ORT_TRITON_CACHE_{name} must be .* 'off'"):
        start(path)


def test_a_model_above_the_bound_displaces_no_other(path, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_CACHE_MODELS_MB", "1")
    start(path)
    large = parse_model("(float[N,512] x) => (y) { y = MatMul(x, w) }", w=(512, 512))
    onnx.save(large, other := path.with_name("large.onnx"))
    assert [start(source)[1] for source in (other, other, path)] == [False, False, True]
