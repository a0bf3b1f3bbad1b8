"""Whatever ONNX Runtime's session opens, ours opens, and shows to its caller in the same way."""

import onnx
import onnxruntime as ort
import pytest

from ort_triton import InferenceSession, ModelError, rewrite_model
from ort_triton.session import opener

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.sessions import assert_runs_like, providers, small_gemm

CPU = ["CPUExecutionProvider"]


def assert_served_as_it_is(source, reason, options=None):
    with pytest.warns(RuntimeWarning, match=f"serves this model as it is: .*{reason}") as said:
        session = InferenceSession(source, options, providers())
    assert [warning.filename for warning in said] == [__file__]
    assert session.report is None
    feed = random_feed(small_gemm())
    assert_outputs_agree(session.run(None, feed), run_reference(small_gemm(), feed))


def test_the_ort_format(tmp_path):
    path, options = tmp_path / "model.ort", ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort.InferenceSession(small_gemm().SerializeToString(), options, CPU)
    told = ort.SessionOptions()
    told.add_session_config_entry("session.load_model_format", "ORT")
    for source, options in [(path, None), (path.read_bytes(), None), (path.read_bytes(), told)]:
        assert_served_as_it_is(source, r"\.ort format", options)
    with pytest.raises(ModelError, match=r"\.ort format"):
        rewrite_model(path)


def stumble(model, report):
    model.graph.outputs.clear()
    raise KeyError("a bug\nin a pass")


def spoil(model, report):
    model.graph[0].op_type = "Unheard"


@pytest.mark.parametrize(
    ("bad_pass", "reason"), [(stumble, "KeyError: .a bug"), (spoil, "Unheard")]
)
def test_a_rewrite_that_fails_or_does_not_open(bad_pass, reason, monkeypatch):
    monkeypatch.setattr(opener, "passes", lambda *options, **more: [bad_pass])
    assert_served_as_it_is(small_gemm(), reason)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty.* open it either"),
        (b"\xff" * 99, "not an ONNX model"),
    ],
)
def test_a_file_that_neither_can_open(content, cause, tmp_path):
    path = tmp_path / "bad.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=f"bad.onnx: .*{cause}"):
        InferenceSession(path, providers=providers())


def test_a_model_that_onnx_runtime_refuses_gets_its_error_and_no_warning():
    model = parse_model("(float[2] x) => (float[2] y) { y = other.Unheard(x) }", domains=["other"])
    with pytest.raises(Exception, match=r"Unheard.* is not a registered"):
        InferenceSession(model, providers=providers())


def test_a_node_name_that_is_not_utf8():
    content = small_gemm().SerializeToString().replace(b"dense", b"d\xe9ns\xff")
    session = InferenceSession(content, providers=providers())
    assert_runs_like(session, small_gemm(), random_feed(small_gemm()))


def description(session):
    meta = session.get_modelmeta()
    values = (
        *session.get_inputs(),
        *session.get_outputs(),
        *session.get_overridable_initializers(),
    )
    return (
        [(value.name, value.type, value.shape) for value in values],
        {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")},
        (session._model_path, session._model_bytes, session.get_providers()),
        session.get_session_options().logid,
    )


@pytest.mark.parametrize("read", [str, lambda path: path.read_bytes()], ids=["path", "bytes"])
def test_what_libraries_read(read, tmp_path):
    model, path = small_gemm(), tmp_path / "model.onnx"
    model.producer_name, model.doc_string, model.model_version = "maker", "about", 3
    model.domain, model.graph.doc_string = "org.example", "the graph"
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", 1, [8]))
    onnx.helper.set_model_props(model, {"names": "cat, dog"})
    onnx.save(model, path)
    options = ort.SessionOptions()
    options.logid = "mine"
    stock = ort.InferenceSession(read(path), options, providers())
    session = InferenceSession(read(path), options, providers())
    assert vars(stock).keys() <= vars(session).keys()
    assert description(session) == description(stock)
    session.set_providers(providers())
    assert description(session) == description(stock)
    assert_runs_like(session, model, random_feed(model))


def test_the_options_that_a_session_returns_serve_another():
    model = small_gemm()
    options = InferenceSession(model, providers=providers()).get_session_options()
    for _ in range(2):
        assert_runs_like(InferenceSession(model, options, providers()), model, random_feed(model))


def test_a_provider_that_this_build_lacks():
    model = small_gemm()
    with pytest.warns(RuntimeWarning, match="leaves out ROCMExecutionProvider"):
        session = InferenceSession(model, providers=["ROCMExecutionProvider", *providers()])
    assert_runs_like(session, model, random_feed(model))


@pytest.mark.parametrize("by", ["name", "denotation"])
def test_free_dimension_overrides(by):
    model, options = small_gemm(), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    override = getattr(options, f"add_free_dimension_override_by_{by}")
    override("N" if by == "name" else "DATA_BATCH", 3)
    stock = ort.InferenceSession(model.SerializeToString(), options, providers())
    session = InferenceSession(model, options, providers())
    assert session.get_inputs()[0].shape == [3, 16]
    assert session.get_outputs()[0].shape == stock.get_outputs()[0].shape
    assert_runs_like(session, model, random_feed(model, N=3))

    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    stock = ort.InferenceSession(model.SerializeToString(), options, providers())
    session = InferenceSession(model, options, providers())
    assert session.get_inputs()[0].shape == stock.get_inputs()[0].shape
