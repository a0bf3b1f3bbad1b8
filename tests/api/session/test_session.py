import importlib.metadata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_triton
from ort_triton import InferenceSession, ep, rewrite_model
from ort_triton.ep.cuda import runtime
from ort_triton.graph_rewrites.files import saving
from ort_triton.session import providers as providers_module

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.sessions import assert_runs_like, library_options, providers, run_python, small_gemm


def saved(model, folder, **options):
    path = folder / "my modèl.onnx"
    onnx.save(model, path, **options)
    return path


@pytest.mark.parametrize(
    "source_of",
    [
        saved,
        lambda model, folder: str(saved(model, folder)),
        lambda model, folder: saved(model, folder, save_as_external_data=True, size_threshold=0),
        lambda model, folder: model.SerializeToString(),
        lambda model, folder: model,
    ],
    ids=["Path", "str", "external data", "bytes", "ModelProto"],
)
@pytest.mark.parametrize("rewritten", [False, True], ids=["original", "rewritten"])
def test_any_source_is_rewritten_once_and_runs_on_kernels(source_of, rewritten, tmp_path):
    model = small_gemm()
    source = source_of(rewrite_model(model).model if rewritten else small_gemm(), tmp_path)
    session = InferenceSession(source, providers=providers())
    assert isinstance(session, ort.InferenceSession)
    assert session.report is None if rewritten else session.report.fused.total() == 1
    assert_runs_like(session, model, random_feed(model))


@pytest.mark.filterwarnings("ignore:ort-triton is not using a GPU")
def test_the_default_providers_and_fp16():
    model = small_gemm()
    session = InferenceSession(model, precision="fp16")
    with ep.record_nodes() as nodes:
        assert_runs_like(session, model, random_feed(model), np.float16)
    assert any(x.dtype == np.float16 for _, call in nodes for x in call.inputs)


def test_a_model_too_large_for_one_file(monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 0)
    model = parse_model("(float[N,32] x) => (y) { y = MatMul(x, w) }", w=(32, 32))
    session = InferenceSession(model, providers=providers())
    folder = Path(session._engine.prepared.folder.name)
    assert len(list(folder.glob("*.data"))) == 1
    assert_runs_like(session, model, random_feed(model))
    del session
    assert not folder.exists()


def test_options_can_serve_several_sessions():
    model = small_gemm()
    for options in [ort.SessionOptions()] * 2 + [library_options()]:
        assert_runs_like(InferenceSession(model, options, providers()), model, random_feed(model))


def test_without_a_driver_the_bodies_run_and_it_says_so_once(tmp_path):
    script = """import sys, warnings
import numpy as np
import onnxruntime as ort
import ort_triton

warnings.simplefilter("always")
options = ort.SessionOptions()
options.register_custom_ops_library(ort_triton.get_library_path())
rewritten = ort_triton.rewrite_model(sys.argv[1]).model.SerializeToString()
sessions = [ort_triton.InferenceSession(source) for source in (sys.argv[1], rewritten)]
sessions.append(ort.InferenceSession(rewritten, options, ["CPUExecutionProvider"]))
feed = {"x": np.ones((2, 16), np.float32)}
np.save(sys.argv[2], [session.run(None, feed)[0] for session in sessions])
assert ort_triton.ep.launch_count() == 0"""
    model, outputs = small_gemm(), tmp_path / "outputs.npy"
    result = run_python("-c", script, saved(model, tmp_path), outputs, without_kernels=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("not using a GPU. It runs the nodes' standard ONNX bodies") == 1
    expected = run_reference(model, {"x": np.ones((2, 16), np.float32)})
    assert_outputs_agree(list(np.load(outputs)), expected * 3)


def test_asking_for_the_cpu_beside_a_gpu_runs_the_bodies(monkeypatch):
    monkeypatch.setattr(providers_module, "execution_mode", lambda: ep.Mode.CUDA)
    model, before = small_gemm(), ep.launch_count()
    feed = random_feed(model)
    session = InferenceSession(model, providers=["CPUExecutionProvider"])
    assert_outputs_agree(session.run(None, feed), run_reference(model, feed))
    assert ep.launch_count() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"providers": "CUDAExecutionProvider"}, "providers must be a list"),
        ({"providers": ("CUDAExecutionProvider", {})}, "providers must be a list"),
        ({"sess_options": ["CUDAExecutionProvider"]}, "must be SessionOptions, not list"),
        ({"precison": "fp16"}, "unexpected keyword argument 'precison'"),
    ],
)
def test_a_mistaken_argument_is_named(arguments, message):
    with pytest.raises(TypeError, match=message):
        InferenceSession(small_gemm(), **arguments)


def test_set_providers_keeps_the_kernels():
    model = small_gemm()
    session = InferenceSession(model, providers=providers())
    session.set_providers(providers())
    assert_runs_like(session, model, random_feed(model))


@pytest.mark.fake_cuda
def test_set_providers_refuses_to_move_a_session_and_leaves_it_usable():
    model = small_gemm()
    feed, session = random_feed(model), InferenceSession(model, providers=["CPUExecutionProvider"])
    with pytest.raises(ValueError, match="create a new one"):
        session.set_providers(["CUDAExecutionProvider"])
    assert_outputs_agree(session.run(None, feed), run_reference(model, feed))


def test_the_cpu_package_over_the_gpu_one_gets_the_repair_command(monkeypatch):
    monkeypatch.setattr(runtime, "execution_mode", lambda: ep.Mode.CUDA)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(RuntimeError, match="pip install onnxruntime-gpu"):
        runtime.preload_cuda_libraries.__wrapped__()


def hand_written(node):
    text = f"(float[5] x, float[5] t) => (float y) {{ {node} }}"
    return parse_model(text, domains=["ort_triton"])


def test_a_node_with_plain_attributes():
    model = hand_written('y = ort_triton.SmoothL1Loss<beta=2.0, reduction="sum">(x, t)')
    feed = {"x": np.float32([0, 1, -1, 3, -4]), "t": np.zeros(5, np.float32)}
    assert InferenceSession(model, providers=providers()).run(None, feed) == [5.5]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = ort_triton.Unheard(x)", r"not registered: import the module .*register_op"),
        ("y = ort_triton.SmoothL1Loss<betta=2.0>(x, t)", "no attribute 'betta'"),
        ("h = ort_triton.SmoothL1Loss(x, t)  y = Sin(h)", "'h' has no type: add a value_info"),
    ],
)
def test_a_faulty_custom_node_is_explained(node, message):
    with pytest.raises(ValueError, match=message):
        InferenceSession(hand_written(node), providers=providers())


def test_a_node_without_a_body_cannot_run_without_kernels(monkeypatch):
    monkeypatch.setattr(providers_module, "execution_mode", lambda: ep.Mode.BODIES)
    model = hand_written("y = ort_triton.SmoothL1Loss(x, t)")
    with pytest.raises(ValueError, match="needs a GPU or TRITON_INTERPRET=1"):
        InferenceSession(model, providers=["CPUExecutionProvider"])


def test_every_public_name_loads():
    assert all(hasattr(ort_triton, name) for name in ort_triton.__all__)
    assert ort_triton.__version__ == importlib.metadata.version("ort-triton")
    assert not hasattr(ort_triton, "unheard")
