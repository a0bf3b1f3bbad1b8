"""Sessions with ONNX Runtime's real CUDA provider, on stand-ins for GPUs."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ort_triton import InferenceSession, rewrite_model

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.sessions import library_options, small_gemm
from support.stand_ins.fake_cuda import memory_at, recorded_launches

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.mark.fake_cuda(90, 90)
def test_our_kernels_and_onnx_runtimes_are_launched_on_the_chosen_gpu():
    text = "(float[2,16] x) => (y) <int64 last = {1}> { p = MatMul(x, w)  y = CumSum(p, last) }"
    model = parse_model(text, w=(16, 8))
    session, waits = InferenceSession(model, providers=[(CUDA, {"device_id": 1})]), []
    with recorded_launches(waits.append) as launches:
        session.run(None, random_feed(model))
    product, sums = launches
    assert product.is_ours and product.gpu == 1 and product.stream in waits
    assert len({word for word in product.arguments if memory_at(word) == "device"}) == 3
    assert not sums.is_ours and "CumSum" in sums.kernel


def ours_and_others(session):
    """The launches of one run of `small_gemm`."""
    with recorded_launches() as launches:
        session.run(None, random_feed(small_gemm()))
    return [x for x in launches if x.is_ours], [x for x in launches if not x.is_ours]


def assert_right_on_the_cpu(session):
    feed = random_feed(small_gemm())
    with recorded_launches() as launches:
        assert_outputs_agree(session.run(None, feed), run_reference(small_gemm(), feed))
    assert not launches


@pytest.mark.fake_cuda(90, 90)
def test_a_provider_in_the_options_keeps_its_settings(tmp_path):
    options = ort.SessionOptions()
    options.add_provider(CUDA, {"device_id": "1", "use_tf32": "0"})
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = InferenceSession(small_gemm(), options)
    chosen = session.get_provider_options()[CUDA]
    assert (chosen["device_id"], chosen["use_tf32"]) == ("1", "0")
    assert [launch.gpu for launch in ours_and_others(session)[0]] == [1]
    assert [str(path) for path in tmp_path.iterdir()] == [session.end_profiling()]

    options = ort.SessionOptions()
    options.add_provider(CPU, {})
    assert_right_on_the_cpu(InferenceSession(small_gemm(), options))


@pytest.mark.fake_cuda(90, 90)
def test_tensorrt_is_left_out_if_it_does_not_load(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Please install TensorRT libraries")

    monkeypatch.setattr(ort.capi._pybind_state, "register_tensorrt_plugins_as_custom_ops", fail)
    names = ort.get_available_providers()
    settings = [{"device_id": 1} if name == CUDA else {} for name in names]
    with pytest.warns(RuntimeWarning, match="leaves out TensorrtExecutionProvider"):
        session = InferenceSession(small_gemm(), None, names, settings)
    assert [launch.gpu for launch in ours_and_others(session)[0]] == [1]


@pytest.mark.fake_cuda
def test_the_cpu_when_it_comes_first_or_the_options_have_served_a_gpu():
    session = InferenceSession(small_gemm(), providers=[CPU, CUDA])
    assert session.get_providers() == [CPU, CUDA]
    assert_right_on_the_cpu(session)

    options = ort.SessionOptions()
    assert ours_and_others(InferenceSession(small_gemm(), options, [CUDA]))[0]
    for model in (small_gemm(), rewrite_model(small_gemm()).model):
        for providers in ([CPU], [CPU, CUDA]):
            assert_right_on_the_cpu(InferenceSession(model, options, providers))
    assert_right_on_the_cpu(ort.InferenceSession(small_gemm().SerializeToString(), options, [CPU]))
    assert ours_and_others(InferenceSession(small_gemm(), options, [CUDA]))[0]


@pytest.mark.fake_cuda(75)
def test_an_old_gpu_runs_what_a_stock_session_would():
    original = small_gemm().SerializeToString()
    rewritten = rewrite_model(original).model.SerializeToString()
    expected = ours_and_others(ort.InferenceSession(original, providers=[CUDA]))
    assert expected[1]
    for source in (original, rewritten):
        with pytest.warns(RuntimeWarning, match="as it is: Tesla T4 has compute capability 7.5"):
            session = InferenceSession(source)
        assert session._engine.prepared.source is source
        assert ours_and_others(session) == expected
    assert ours_and_others(ort.InferenceSession(rewritten, library_options(), [CUDA])) == expected


@pytest.mark.fake_cuda(90, 75)
def test_each_gpu_is_judged_by_itself():
    model, options = rewrite_model(small_gemm()).model, ort.SessionOptions()
    assert ours_and_others(InferenceSession(model, options))[0]
    with pytest.warns(RuntimeWarning, match="Tesla T4"):
        session = InferenceSession(model, options, [(CUDA, {"device_id": 1})])
    ours, others = ours_and_others(session)
    assert not ours and {launch.gpu for launch in others} == {1}
    with pytest.raises(ValueError, match="device_id is 2, but the last GPU here is 1"):
        InferenceSession(model, options, [(CUDA, {"device_id": 2})])


@pytest.mark.fake_cuda
def test_an_override_that_lies_on_the_gpu():
    weight = np.arange(128, dtype=np.float32).reshape(16, 8)
    owner = ort.OrtValue.ortvalue_from_numpy(weight, "cuda")
    borrowed = ort.OrtValue.from_dlpack(owner)
    options = ort.SessionOptions()
    options.add_initializer("w", borrowed)
    served = onnx.load_from_string(InferenceSession(small_gemm(), options)._engine.prepared.source)
    [packed] = [onnx.numpy_helper.to_array(x) for x in served.graph.initializer if len(x.dims) > 1]
    assert sorted(packed.flat) == list(weight.flat)
