"""A session in fp16 gives the right answer although a value overflows."""

import gc
import os
import queue
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi._pybind_state import OrtValueVector

from ort_triton import InferenceSession, ep, rewrite_model
from ort_triton.session import providers
from ort_triton.session.engine import Engine
from ort_triton.session.opener import Opener

from support.caches import served_decoder, step
from support.fp16_cases import DELICATE, OVERFLOWING, assert_near
from support.fused import configs
from support.graphs import parse_model, random_feed, run_reference
from support.kernels import DEVICE
from support.sessions import deep_chain, small_cnn
from support.sessions import providers as usual_providers

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

MODEL, (CALM, WILD) = OVERFLOWING["residual_stream_before_a_norm"]()


def in_fp16(model=MODEL, options=None, cuda=None, **more):
    return InferenceSession(model, options, usual_providers(**cuda or {}), precision="fp16", **more)


@pytest.fixture
def engines():
    """Counts the ONNX Runtime sessions that are opened."""
    with mock.patch.object(Engine, "__init__", autospec=True, side_effect=Engine.__init__) as spy:
        yield spy


@pytest.fixture(params=["kernels", "bodies"])
def launches_kernels(request, monkeypatch):
    if request.param == "bodies":
        monkeypatch.setattr(providers, "execution_mode", lambda: ep.Mode.BODIES)
    return request.param == "kernels"


@pytest.mark.filterwarnings("ignore:ort-triton is not using a GPU")
@pytest.mark.parametrize("name", OVERFLOWING)
def test_the_answer_is_right_and_the_session_learns(name, launches_kernels, engines):
    model, (calm, wild) = OVERFLOWING[name]()
    session, before = in_fp16(model), ep.launch_count()
    assert_near(session.run(None, calm), run_reference(model, calm))
    assert engines.call_count == 1
    assert not session.report.kept_in_fp32
    assert (ep.launch_count() > before) == launches_kernels

    assert_near(session.run(None, wild), run_reference(model, wild))
    opened = engines.call_count
    if launches_kernels:  # The CPU provider computes some bodies in fp32.
        assert opened == 3
        assert "too large for fp16" in str(session.report)
    for feed in (wild, calm):
        assert_near(session.run(None, feed), run_reference(model, feed))
    assert engines.call_count == opened


@pytest.mark.parametrize("name", DELICATE)
def test_masks_and_the_like_raise_no_alarm(name, engines):
    model, feeds = DELICATE[name]()
    session = in_fp16(model)
    for feed in feeds:
        assert_near(session.run(None, feed), run_reference(model, feed))
    assert engines.call_count == 1


def test_what_fits_stays_in_fp16():
    session = in_fp16()
    session.run(None, WILD)
    assert [entry.node for entry in session.report.kept_in_fp32] == ["o"]
    assert "In fp16: 2 of 3 products" in str(session.report)


def test_samples_spare_the_session_its_second_start(engines):
    assert_near(in_fp16(sample_inputs=WILD).run(None, WILD), run_reference(MODEL, WILD))
    assert engines.call_count == 1


def test_a_wrong_name_is_an_error_and_no_reason_to_fall_back():
    with pytest.raises(ValueError, match="the name of no node"):
        in_fp16(keep_fp32=["nowhere"])


def test_the_alarm_is_one_more_node_and_is_not_seen():
    session, saved = in_fp16(small_cnn()), rewrite_model(small_cnn(), precision="fp16").report
    assert session.report.fused - saved.fused == {"sum": 1}
    assert session.report.nodes_after == saved.nodes_after + 1
    assert [output.name for output in session.get_outputs()] == ["y"]
    assert len(session.get_output_memory_infos()) == 1


@pytest.mark.parametrize(("weight", "steps"), [([[1, -1], [-1, 1]], 1), ([[1, -1], [-1, -1]], 3)])
def test_a_relu_needs_no_help_after_weights_of_both_signs(weight, steps, monkeypatch):
    monkeypatch.setattr(Opener, "_wants_regions", lambda self: False)
    text = "(float[2,4] x) => (y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, w) }"
    model = parse_model(text, w=np.tile(np.float32(weight), (2, 2)))
    served = onnx.load_from_string(in_fp16(model)._engine.prepared.source)
    assert len(configs(served)[1].attributes["epilogue"]) == steps


def test_guarded_attention_is_still_one_node():
    model, _ = DELICATE["guarded_row_of_minus_infinity"]()
    assert in_fp16(model).report.fused == {"Cast": 1, "MatMul": 1, "Attention + mask": 1, "sum": 1}


def test_infinite_inputs_keep_their_meaning_and_change_nothing(engines):
    model = parse_model("(float[2,4] x) => (y) { h = MatMul(x, w)  y = Relu(h) }", w=(4, 4))
    feed, session = random_feed(model), in_fp16(model)
    feed["x"][0, 0] = np.inf
    for _ in range(2):
        assert_near(session.run(None, feed), run_reference(model, feed))
    assert engines.call_count == 2
    assert not session.report.kept_in_fp32


def by_name(session, feed):
    return session.run(["y"], feed)


def test_an_overflow_in_an_output_that_is_not_asked_for():
    text = "(float[1,4] x) => (y, h) { h = MatMul(x, big)  y = MatMul(h, faint) }"
    model = parse_model(text, big=np.eye(4, dtype="f") * 1e3, faint=np.eye(4, dtype="f") * 1e-3)
    feed = {"x": np.float32([[100, 1, 2, 3]])}
    assert_near(in_fp16(model).run(["h"], feed), run_reference(model, feed)[1:])


def asynchronously(session, feed):
    answers = queue.Queue()
    session.run_async(None, feed, lambda results, *_: answers.put(results), None)
    return answers.get(timeout=200)


def with_values(session, feed):
    values = {"x": ort.OrtValue.ortvalue_from_numpy(feed["x"])}
    return [value.numpy() for value in session.run_with_ort_values(None, values)]


def with_vectors(session, feed, buffers=()):
    feeds, fetches = OrtValueVector(), OrtValueVector()
    feeds.push_back(ort.OrtValue.ortvalue_from_numpy(feed["x"])._get_c_value())
    for buffer in buffers:
        fetches.push_back(ort.OrtValue.ortvalue_from_numpy(buffer)._get_c_value())
    cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [cpu])
    return [value.numpy().copy() for value in fetches]


def with_filled_vectors(session, feed):
    return with_vectors(session, feed, [np.zeros_like(feed["x"])])


def with_a_new_binding(session, feed):
    binding = ort.IOBinding(session)
    binding.bind_cpu_input("x", feed["x"])
    binding.clear_binding_outputs()
    binding.bind_output("y", DEVICE.type)
    session.run_with_iobinding(binding)
    binding.clear_binding_outputs()
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert len(binding.get_outputs()) == len(binding.get_outputs_as_ortvaluevector()) == 1
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    "run",
    [by_name, asynchronously, with_values, with_vectors, with_filled_vectors, with_a_new_binding],
)
def test_every_way_to_run(run):
    session = in_fp16()
    for feed in (CALM, WILD, WILD, CALM):
        assert_near(run(session, feed), run_reference(MODEL, feed))


@pytest.mark.parametrize("captures", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_a_binding_outlasts_the_recovery(captures):
    session = in_fp16(cuda={"enable_cuda_graph": captures})
    x, y = (ort.OrtValue.ortvalue_from_numpy(CALM["x"].copy(), DEVICE.type) for _ in range(2))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    for feed in (CALM, CALM, CALM, WILD, WILD, CALM, WILD):
        x.update_inplace(feed["x"])
        session.run_with_iobinding(binding)
        assert_near([y.numpy()], run_reference(MODEL, feed))


def test_a_run_that_has_overwritten_its_input_cannot_be_repeated():
    session, state = in_fp16(), ort.OrtValue.ortvalue_from_numpy(WILD["x"].copy(), DEVICE.type)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    with pytest.raises(RuntimeError, match="has overwritten the input 'x'"):
        session.run_with_iobinding(binding)


def test_a_step_with_caches_in_place_is_repeated_and_the_generation_goes_on():
    model = served_decoder(layers=1)
    session, rows = in_fp16(model), np.zeros((1, 2, 8, 16), np.float32)
    pasts = {"pk0": rows[:, :, :0], "pv0": rows[:, :, :0]}
    binding = session.io_binding()
    binding.bind_output("x1")
    for name in pasts:
        cache = ort.OrtValue.ortvalue_from_numpy(rows.copy(), DEVICE.type)
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(name[1:], cache)
    for length, scale in enumerate((1, 1e5, 1), start=1):
        feed = step(model, [length], 1, 0) | pasts
        feed["x0"] *= scale
        expected, *presents = run_reference(model, feed)
        pasts = dict(zip(pasts, presents, strict=True))
        for name in ("x0", "mask"):
            binding.bind_cpu_input(name, feed[name])
        session.run_with_iobinding(binding)
        result, *caches = binding.copy_outputs_to_cpu()
        assert_near([result, *(x[:, :, :length] for x in caches)], [expected, *presents])
    assert "too large for fp16" in str(session.report)


SPELLED = "t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  p = Softmax(s)  o = MatMul(p, v)"


@pytest.mark.parametrize(
    "attention",
    [
        f"k = Concat<axis=2>(pk, nk)  v = Concat<axis=2>(pv, nv)  {SPELLED}",
        'o, k, v = Attention(q, nk, nv, "", pk, pv)',
        f"k = Identity(nk)  v = Identity(nv)  {SPELLED}",
    ],
    ids=["appended", "by the op", "a first step"],
)
def test_a_returned_key_whose_score_is_minus_infinity(attention):
    text = f"""(float[1,S,16] x, float[1,1,P,16] pk, float[1,1,P,16] pv) => (y, k, v) {{
        a = MatMul(x, wq)  b = MatMul(x, wk)  c = MatMul(x, wv)
        q = Unsqueeze(a, one)  nk = Unsqueeze(b, one)  nv = Unsqueeze(c, one)
        {attention}  y = MatMul(o, u)
    }}"""
    same = np.eye(16, dtype=np.float32)
    weights = {"wq": same / -1000, "wk": 100 * same, "wv": same, "u": (16, 16)}
    model = parse_model(text, opset=23, ir_version=10, one=np.int64([1]), **weights)
    feed = random_feed(model, S=2, P=3)
    feed["x"][0, :, 0] = 1, 1000
    assert_near(in_fp16(model).run(None, feed), run_reference(model, feed))


def test_later_changes_to_the_options_do_not_reach_the_recovery():
    session = in_fp16(options=(options := ort.SessionOptions()))
    other = ort.OrtValue.ortvalue_from_numpy(np.ones((8, 8), np.float32))
    options.add_initializer("w", other)
    for feed in (WILD, WILD, CALM):
        assert_near(session.run(None, feed), run_reference(MODEL, feed))


@pytest.mark.gpu
def test_replays_go_on_after_the_recovery():
    model = deep_chain()
    session, calm = in_fp16(model), random_feed(model)
    for feeds in ([calm] * 4, [{"x": 1e5 * calm["x"]}] + [calm] * 4):
        before = session.cuda_graphs
        for feed in feeds:
            assert np.isfinite(session.run(None, feed)).all()
        assert session.cuda_graphs.replays == 2
    assert session.cuda_graphs is not before


def test_threads_recover_once(engines):
    session, feeds = in_fp16(), [CALM, WILD] * 4
    with ThreadPoolExecutor(4) as pool:
        for feed, result in zip(
            feeds, pool.map(lambda f: session.run(None, f), feeds), strict=True
        ):
            assert_near(result, run_reference(MODEL, feed))
    assert engines.call_count == 3


def test_the_original_may_be_deleted_or_changed_in_memory(tmp_path):
    proto = onnx.load_from_string(MODEL.SerializeToString())
    onnx.save(proto, path := tmp_path / "model.onnx")
    sessions = in_fp16(path), in_fp16(proto)
    path.unlink()
    proto.Clear()
    for session in sessions:
        assert_near(session.run(None, WILD), run_reference(MODEL, WILD))


def test_an_overwritten_original_is_an_error(tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    os.utime(path, (0, 0))
    session = in_fp16(path)
    onnx.save(small_cnn(), path)
    with pytest.raises(RuntimeError, match=r"model\.onnx has changed since the session began"):
        session.run(None, WILD)


@pytest.mark.parametrize("is_external", [False, True])
def test_the_options_weights_are_used_in_the_recovery(is_external):
    model, options = onnx.load_from_string(MODEL.SerializeToString()), ort.SessionOptions()
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "w")
    array = onnx.numpy_helper.to_array(weight).copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    weight.raw_data = bytes(array.nbytes)
    if is_external:
        onnx.external_data_helper.set_external_data(weight, "absent")
        weight.ClearField("raw_data")
        options.add_external_initializers(["w"], [value])
    else:
        options.add_initializer("w", value)
    session = in_fp16(model.SerializeToString(), options)
    array[:] = 0
    assert_near(session.run(None, WILD), run_reference(MODEL, WILD))


def test_a_session_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        session = in_fp16()
        session.run(None, CALM)
        engine = weakref.ref(session._engine)
        del session
        assert engine() is None
    finally:
        gc.enable()
