"""The sessions of a program that has called `install`."""

import gc
import logging
import os
import pickle
import queue
import signal
import sys
import weakref
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession

import ort_triton
from ort_triton import ep
from ort_triton.ep.bridge import answers
from ort_triton.session import opener

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.sessions import assert_runs_like, small_gemm
from support.stand_ins import fake_cuda

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
GPU = [(CUDA, {"use_tf32": 0}), CPU]
MODEL = small_gemm()
FEED = random_feed(MODEL)


class Picklable(InferenceSession):
    """Defined before any `install`, and much as InsightFace's is."""

    def __init__(self, model_path, **kwargs):
        super().__init__(model_path, **kwargs)
        self.model_path, self.kwargs, self.calls = model_path, kwargs, 0

    def run(self, *args):
        self.calls += 1
        return super().run(*args)

    def __getstate__(self):
        return self.model_path, self.kwargs

    def __setstate__(self, state):
        self.__init__(state[0], **state[1])


@pytest.fixture(autouse=True)
def _installed():
    classes = {kind: dict(vars(kind)) for kind in (InferenceSession, ort.IOBinding)}
    with mock.patch.dict(os.environ):
        ort_triton.install()
        yield
    logging.getLogger("ort_triton").setLevel(logging.NOTSET)
    for kind, before in classes.items():
        for name in vars(kind).keys() - before.keys():
            delattr(kind, name)
        kind.__init__ = before["__init__"]


@pytest.fixture
def path(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def said(capsys):
    """The lines since the last call. None may go to stdout."""

    def lines():
        out, err = capsys.readouterr()
        assert not out
        return err.splitlines()

    return lines


@pytest.fixture
def failing_plans(monkeypatch):
    def plan(details):
        raise RuntimeError("no kernel today")

    monkeypatch.setattr(answers, "_plan", plan)
    monkeypatch.setattr(answers.stored, "read", lambda node, device: [])


def assert_is_stock(session):
    before = ep.launch_count()
    assert_outputs_agree(session.run(None, FEED), run_reference(MODEL, FEED))
    assert ep.launch_count() == before


def by_run(session, feed):
    return session.run(output_names=None, input_feed=feed)


def by_values(session, feed):
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}
    return [value.numpy() for value in session.run_with_ort_values(None, values)]


def by_binding(session, feed, make=InferenceSession.io_binding):
    binding = make(session)
    binding.bind_cpu_input("x", feed["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def by_binding_class(session, feed):
    return by_binding(session, feed, ort.IOBinding)


def by_callback(session, feed):
    replies = queue.Queue()
    session.run_async(None, feed, lambda *reply: replies.put(reply), "mine")
    results, user_data, error = replies.get(timeout=120)
    assert (user_data, error) == ("mine", "")
    return results


def with_threads():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2  # For run_async.
    return options


every_way = pytest.mark.parametrize(
    "call", [by_run, by_values, by_binding, by_binding_class, by_callback]
)
either_precision = pytest.mark.parametrize("precision", [None, "fp16"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arguments",
    [
        (None, GPU),
        (ort.SessionOptions(), [CUDA], [{"use_tf32": "0"}]),
        (None, ("AbsentExecutionProvider", GPU[0])),
    ],
)
def test_a_session_that_asks_for_cuda_is_ours_and_says_so_once(path, said, arguments):
    session = InferenceSession(path, *arguments, disabled_optimizers=["NopElimination"], odd=1)
    assert type(session) is InferenceSession and session._model_path == str(path)
    assert session.report.fused.total() == 1
    assert [each.name for each in session.get_outputs()] == ["y"]
    assert_runs_like(session, MODEL, FEED)
    [line] = said()
    assert line.startswith(f"ort-triton: {path}: 2 nodes became 1")


@pytest.mark.parametrize("providers", [None, [], [CPU], [(CPU, {})]])
def test_a_session_for_the_cpu_is_untouched(path, said, providers):
    session = InferenceSession(path, providers=providers)
    assert_is_stock(session)
    assert not hasattr(session, "report") and not said()


@pytest.mark.parametrize("logger", [None, "ort_triton"])
def test_our_log_reaches_only_a_program_that_names_it(path, caplog, logger, monkeypatch):
    # A stored plan logs nothing.
    monkeypatch.setenv("ORT_TRITON_CACHE", str(path.parent / "cache"))
    with caplog.at_level(logging.INFO, logger):
        InferenceSession(path, providers=GPU).run(None, FEED)
    assert any(each.name.startswith("ort_triton") for each in caplog.records) == bool(logger)


def test_a_subclass_keeps_its_methods_and_pickles(path, said):
    session = pickle.loads(pickle.dumps(Picklable(path, providers=GPU)))
    assert_runs_like(session, MODEL, FEED)
    assert session.calls == 1 and session.report and len(said()) == 2


def test_a_session_moves_to_the_gpu_and_back(said):
    session = InferenceSession(MODEL.SerializeToString())
    for _ in range(2):
        session.set_providers(GPU)
        assert_runs_like(session, MODEL, FEED)
        assert session.report and len(said()) == 1
        session.set_providers([CPU])
        assert_is_stock(session)
        assert not hasattr(session, "report") and session.get_providers() == [CPU]


def test_a_session_is_freed_with_its_last_reference(path):
    gc.disable()
    try:
        session = InferenceSession(path, providers=GPU)
        engine = weakref.ref(session._ort_triton._ours._engine)
        del session
        assert engine() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:ort-triton is not using a GPU")
def test_our_own_class_keeps_its_own_options(path, said):
    ort_triton.install(precision="fp16")
    assert_runs_like(ort_triton.InferenceSession(path, providers=GPU), MODEL, FEED)
    assert not said()


@every_way
@either_precision
def test_every_way_to_run_launches_kernels(path, call, precision):
    ort_triton.install(precision=precision)
    session, before = InferenceSession(path, with_threads(), GPU), ep.launch_count()
    computed_in = precision and np.float16
    assert_outputs_agree(call(session, FEED), run_reference(MODEL, FEED), computed_in=computed_in)
    assert ep.launch_count() > before


def test_the_report_follows_a_recovery_from_overflow():
    ort_triton.install(precision="fp16")
    model = parse_model("(float[N,16] x) => (y) { y = MatMul(x, w) }", w=(16, 8))
    session = InferenceSession(model.SerializeToString(), providers=GPU)
    first, feed = session.report, {"x": FEED["x"] * 1e6}
    assert_outputs_agree(session.run(None, feed), run_reference(model, feed))
    assert session.report is not first and len(session.get_outputs()) == 1


def test_a_failed_rewrite_gives_the_stock_session(path, said, monkeypatch):
    monkeypatch.setattr(opener, "run_passes", mock.Mock(side_effect=KeyError("a\nbug")))
    session = InferenceSession(path, providers=GPU)
    assert_is_stock(session)
    [line] = said()
    assert session.report is None and "left to ONNX Runtime: rewriting it failed" in line


def test_a_failed_start_gives_the_stock_session(path, said):
    ort_triton.install(precision="fp16", keep_fp32="absent")
    assert_is_stock(InferenceSession(path, providers=GPU))
    [line] = said()
    assert "left to ONNX Runtime" in line and "'absent'" in line


def test_a_model_that_the_program_saves_has_none_of_our_nodes(path, said):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(saved := path.with_name("saved.onnx"))
    InferenceSession(path, options, GPU)
    assert {node.domain for node in onnx.load(saved).graph.node} <= {"", "com.microsoft"}
    assert "saves its model" in said()[0]


@every_way
@either_precision
def test_a_run_that_only_we_fail_gets_the_stock_answer(path, said, failing_plans, call, precision):
    ort_triton.install(precision=precision)
    session = InferenceSession(path, with_threads(), GPU)
    assert session.report and said()
    path.unlink()
    for _ in range(2):
        assert_outputs_agree(call(session, FEED), run_reference(MODEL, FEED))
    [line] = said()
    assert "since a run failed" in line and "no kernel today" in line and session.report is None


@pytest.mark.parametrize("question", ["_check_node", "_plan"])
def test_a_signal_handlers_exit_is_no_failure_of_ours(path, monkeypatch, question):
    monkeypatch.setattr(answers.stored, "read", lambda node, device: [])
    monkeypatch.setattr(answers, question, lambda _: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit, match="3"):
            InferenceSession(path, providers=GPU).run(None, FEED)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_run_that_the_program_cancels_is_not_repeated(path):
    session, options = InferenceSession(path, providers=GPU), ort.RunOptions()
    options.terminate = True
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, FEED, options)
    assert session._ort_triton._stock is None


def test_a_run_that_may_have_overwritten_its_input_is_not_repeated(failing_plans):
    model = parse_model("(float[4,16] x) => (y) { y = MatMul(x, w) }", w=(16, 16))
    session = InferenceSession(model.SerializeToString(), providers=GPU)
    value, binding = ort.OrtValue.ortvalue_from_numpy(np.ones((4, 16), "f")), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    with pytest.raises(RuntimeError, match="no kernel today"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("feed", "opens_stock"),
    [
        ({}, False),
        ({"x": np.ones((2, 16)), "z": np.ones((2, 8), "f")}, False),
        ({"x": np.ones((2, 15), "f"), "z": np.ones((2, 8), "f")}, False),
        ({"x": np.ones((2, 16), "f"), "z": np.ones((3, 8), "f")}, True),
    ],
)
def test_bad_input_gets_onnx_runtimes_error_and_we_go_on(said, feed, opens_stock):
    text = '(float[N,16] x, float[M,8] z) => (y) { p = MatMul(x, w)  ["sum"] y = Add(p, z) }'
    model = parse_model(text, w=(16, 8))
    session = InferenceSession(model.SerializeToString(), providers=GPU)
    with pytest.raises(Exception) as expected:
        run_reference(model, feed)
    with pytest.raises(expected.type if not opens_stock else Exception) as error:
        session.run(None, feed)
    if opens_stock:
        assert "Add node. Name:'sum'" in str(error.value)
    else:
        assert str(error.value) == str(expected.value)
    assert bool(session._ort_triton._stock) == opens_stock and len(said()) == 1
    assert_runs_like(session, model, random_feed(model, N=2, M=2))


def test_a_missing_file_gets_onnx_runtimes_error(tmp_path, said):
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.NoSuchFile):
        InferenceSession(tmp_path / "absent.onnx", providers=GPU)
    assert not said()


def test_a_program_without_stderr_keeps_its_stdout(path, said):
    with mock.patch("sys.stderr", None):
        assert InferenceSession(path, providers=GPU).report
    assert not said()


@pytest.mark.fake_cuda
def test_on_the_cuda_provider(path, said):
    for providers in (None, [CPU, CUDA]):  # ONNX Runtime runs these on the CPU.
        with fake_cuda.recorded_launches() as launches:
            (session := InferenceSession(path, providers=providers)).run(None, FEED)
        assert not launches and not hasattr(session, "report") and not said()

    options = ort.SessionOptions()
    options.add_provider(CUDA, {})
    for arguments in ((None, ort.get_available_providers()), (options,)):
        session = InferenceSession(path, *arguments)
        for call in (by_run, by_binding_class):
            with fake_cuda.recorded_launches() as launches:
                call(session, FEED)
            assert launches and all(each.is_ours for each in launches)
        assert session.get_providers() == [CUDA, CPU] and len(said()) == 1


@pytest.mark.fake_cuda
def test_a_failed_run_moves_to_the_cuda_providers_own_kernels(path, said, failing_plans):
    session = InferenceSession(path, providers=[(CUDA, {"use_tf32": 0})])
    with fake_cuda.recorded_launches() as launches:
        by_binding(session, FEED)
    assert launches and not any(each.is_ours for each in launches)
    assert session.get_provider_options()[CUDA]["use_tf32"] == "0" and len(said()) == 2
