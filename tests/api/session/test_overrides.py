"""Weights that come from a session's options, and not from the model's file."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from ort_triton import InferenceSession, ep, rewrite_model
from ort_triton.graph_rewrites.files import saving

from support.graphs import assert_outputs_agree, parse_model, random_feed
from support.sessions import assert_runs_like, providers

FOLDER = "session.model_external_initializers_file_folder_path"
RNG = np.random.default_rng(0)
SHAPES = {"w": (32, 32), "b": (32,), "scale": (32,)}
OWN, OTHER = ({k: RNG.standard_normal(shape, "f") for k, shape in SHAPES.items()} for _ in "ab")
VALUES = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in OTHER.items()}


def layers(**weights):
    """`w` is repacked and square, `scale` is folded away, and `b` stays as it is."""
    text = """(float[N,32] x) => (y) {
        doubled = Add(scale, scale)  p = Gemm(x, w, b)  y = Mul(p, doubled)
    }"""
    return parse_model(text, **OWN | weights)


def weights_of(model):
    return {each.name: numpy_helper.to_array(each).copy() for each in model.graph.initializer}


def overriding(*names, values=VALUES):
    options = ort.SessionOptions()
    for name in names:
        options.add_initializer(name, values[name])
    return options


def save_apart(model, folder):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def assert_serves(source, options, expected):
    """Twice, since the options must be left fit for another session."""
    for _ in range(2):
        session = InferenceSession(source, options, providers())
        assert_runs_like(session, expected, random_feed(expected))


@pytest.mark.parametrize("names", [["w"], ["b"], ["scale"], ["w", "b", "scale"]], ids=str)
def test_an_override_is_used_and_the_model_is_still_fused(names):
    assert_serves(layers(), overriding(*names), layers(**{name: OTHER[name] for name in names}))


def test_an_override_of_a_constant_node_and_of_a_branchs_weight():
    def model(c, k):
        text = f"""(float[2,32] x, bool flag) => (y) {{
            c = Constant<value_floats={c}>()  p = MatMul(x, w)
            q = If(flag) <
                then_branch = a () => (float[1] t) <float[1] k = {{{k}}}> {{ t = Neg(k) }},
                else_branch = b () => (float[1] e) <float[1] k = {{{k}}}> {{ e = Abs(k) }}>
            r = Mul(p, c)  y = Add(r, q)
        }}"""
        return parse_model(text, w=(32, 32))

    arrays = {"c": np.float32([3]), "k": np.float32([-7])}
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    session = InferenceSession(model([2.0], 1.0), overriding("c", "k", values=values), providers())
    for flag in (False, True):
        feed = random_feed(model([2.0], 1.0)) | {"flag": np.array(flag)}
        assert_runs_like(session, model([3.0], -7.0), feed)


def test_an_override_of_a_type_that_numpy_lacks():
    def model(array):
        text = "(float[2,32] x) => (y) { f = Cast<to=1>(w)  y = MatMul(x, f) }"
        return parse_model(text, w=array.astype(ml_dtypes.bfloat16))

    bits = OTHER["w"].astype(ml_dtypes.bfloat16).view(np.uint16)
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert_serves(model(OTHER["w"].T), overriding("w", values={"w": value}), model(OTHER["w"]))


def test_an_override_of_another_shape_is_left_to_onnx_runtime():
    model, single = parse_model("(float[32] x) => (y) { y = Add(x, b) }", b=(32,)), np.float32([3])
    value = ort.OrtValue.ortvalue_from_numpy(single)
    with pytest.warns(RuntimeWarning, match="override the weight 'b', .* another type, shape"):
        session = InferenceSession(
            model, overriding("b", values={"b": value}), ["CPUExecutionProvider"]
        )
    feed = random_feed(model)
    assert_outputs_agree(session.run(None, feed), [feed["x"] + 3])


def test_a_rewritten_model_takes_an_override_only_of_what_it_kept():
    rewritten = rewrite_model(layers()).model
    assert_serves(rewritten, overriding("b"), layers(b=OTHER["b"]))
    for model in (rewritten, rewrite_model(rewritten).model):
        for name in ("w", "scale"):
            with pytest.raises(ValueError, match=f"'{name}', which was folded or repacked"):
                InferenceSession(model, overriding(name), providers())


def test_a_weight_that_was_replaced_for_only_one_of_its_readers():
    model = parse_model(
        "(float[32,32] x) => (y, z) { n = Neg(w)  y = Add(x, n)  z = Mul(x, w) }", w=(32, 32)
    )
    with pytest.raises(ValueError, match="'w', which was folded or repacked"):
        InferenceSession(rewrite_model(model).model, overriding("w"), providers())


def test_a_file_with_no_record_takes_only_its_own_weights():
    rewritten = rewrite_model(layers()).model
    rewritten.graph.ClearField("metadata_props")
    arrays = weights_of(rewritten)
    own = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    assert_serves(rewritten, overriding(*own, values=own), layers())
    for model in (rewritten, rewrite_model(rewritten).model):
        with pytest.raises(ValueError, match="'b', which was folded or repacked"):
            InferenceSession(model, overriding("b"), providers())


@pytest.fixture(params=["small", "too large for bytes"])
def any_size(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 0)


@pytest.mark.parametrize("names", [["w"], ["w", "b", "scale"]], ids=str)
def test_external_initializers(names, any_size, tmp_path):
    path, options = save_apart(layers(), tmp_path), ort.SessionOptions()
    options.add_external_initializers(names, [VALUES[name] for name in names])
    if len(names) == len(VALUES):
        (tmp_path / "weights").unlink()
    assert_serves(path, options, layers(**{name: OTHER[name] for name in names}))


@pytest.mark.parametrize("read", [str, lambda path: path.read_bytes()], ids=["path", "bytes"])
def test_external_data_in_another_folder(read, any_size, tmp_path):
    options = overriding("b")
    options.add_session_config_entry(FOLDER, str(tmp_path / "there"))
    save_apart(layers(w=OTHER["w"]), tmp_path / "there")
    source = read(save_apart(layers(), tmp_path / "here"))
    assert_serves(source, options, layers(w=OTHER["w"], b=OTHER["b"]))


@pytest.mark.parametrize("read", [str, lambda path: path.read_bytes()], ids=["path", "bytes"])
def test_external_data_in_memory(read, tmp_path):
    content = save_apart(layers(**OTHER), tmp_path / "there").with_name("weights").read_bytes()
    options = ort.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["weights"], [content], [len(content)])
    assert_serves(read(save_apart(layers(), tmp_path / "here")), options, layers(**OTHER))


def test_probing_leaves_no_files_and_runs_no_kernels(tmp_path):
    options, before = overriding("w"), ep.launch_count()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    profile = InferenceSession(layers(), options, providers()).end_profiling()
    assert set(map(str, tmp_path.iterdir())) == {profile, options.optimized_model_filepath}
    assert onnx.load(options.optimized_model_filepath).graph.name == "main"
    assert ep.launch_count() == before
