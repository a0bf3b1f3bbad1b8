import warnings

import onnx
import onnxruntime as ort
import pytest

import ort_triton
from ort_triton.ops.planning import registry
from ort_triton.session import stock_sessions

from support.graphs import parse_model
from support.sessions import library_options, open_rewritten, open_session, providers, small_gemm
from support.user_ops import launch_scale, one_node


@pytest.fixture
def notices(monkeypatch):
    monkeypatch.setattr(stock_sessions, "_was_said", False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [each for each in caught if "none of its nodes" in str(each.message)]


@pytest.mark.parametrize("is_file", [True, False])
def test_a_plain_model_is_pointed_out_once(notices, tmp_path, is_file):
    model = small_gemm()
    model.doc_string = "exported in site-packages/ort_triton/models"
    onnx.save(model, path := tmp_path / "plain.onnx")
    for _ in range(2):
        ort.InferenceSession(path if is_file else path.read_bytes(), library_options(), providers())
    [notice] = notices()
    assert notice.filename == __file__ and "rewrite_model" in str(notice.message)


def test_a_rewritten_model_and_a_session_without_the_library_are_not(notices):
    open_rewritten(small_gemm())
    open_session(small_gemm(), ort.SessionOptions())
    ort.InferenceSession(small_gemm().SerializeToString(), providers=providers())
    assert not notices()


def test_nor_is_a_users_op(notices, monkeypatch):
    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))

    @ort_triton.register_op("Double", domain="user")
    def double(plan, x):
        launch_scale(plan, x, plan.output(x.shape), 2)

    open_session(one_node("Double"))
    assert not notices()


def test_nor_are_our_own_sessions_and_their_probes(notices):
    options = library_options()
    options.add_free_dimension_override_by_name("N", 2)
    model = parse_model("(float[N,2,2] x) => (y) { y = Det(x) }")
    assert not ort_triton.InferenceSession(model, options, providers()).report.fused
    assert not notices()
