import os

import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import ModelError, load_model, rewrite_model
from ort_triton.graph_rewrites.files import saving

from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def make_model():
    text = "(float[2,30] x) => (y) { p = MatMul(x, w)  y = MatMul(p, u) }"
    return parse_model(text, w=(30, 20), u=(20, 40))


def save_with_data(path, location="weights é.data"):
    onnx.save(make_model(), path, save_as_external_data=True, location=location)
    return path.with_name(location)


def point_data_at(path, location):
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(proto.SerializeToString())


def assert_runs_like_the_original(model):
    feed = random_feed(make_model())
    assert_outputs_agree(run_reference(model, feed), run_reference(make_model(), feed))


def assert_refused(source, cause, *args):
    with pytest.raises(ModelError, match=cause) as caught:
        rewrite_model(source, *args)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_every_kind_of_source_gives_the_same_result(tmp_path):
    path, output = tmp_path / "mon modèle.onnx", tmp_path / "résultat 1.onnx"
    onnx.save(make_model(), path)
    expected = rewrite_model(make_model(), output).model
    assert onnx.load(output) == expected
    assert all(rewrite_model(s).model == expected for s in (path, str(path), path.read_bytes()))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (make_model().SerializeToString()[:-900], "truncated"),
        (make_model().SerializeToString()[:2], "truncated"),
        (b"<!DOCTYPE html><title>Not found</title>", "not an ONNX model"),
        (LFS_POINTER, "Git LFS pointer"),
    ],
    ids=["empty", "truncated", "header only", "html", "lfs"],
)
def test_bad_file_is_named(tmp_path, content, cause):
    path = tmp_path / "bad.onnx"
    path.write_bytes(content)
    assert assert_refused(path, cause).startswith(str(path))
    assert_refused(content, cause)


def test_unreadable_path(tmp_path):
    assert_refused(tmp_path / "absent.onnx", "No such file")
    assert_refused(tmp_path, "directory")
    with pytest.raises(TypeError, match="not int"):
        load_model(3)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('y = Add(x, "gho\nst")', r"nothing defines the value 'gho\\nst'"),
        ("a = Neg(y)  y = Neg(a)", "cycle"),
        ("y = Neg(x)  y = Abs(x)", "not valid ONNX"),
    ],
)
def test_invalid_graph(body, cause):
    assert_refused(parse_model(f"(float[2] x) => (float[2] y) {{ {body} }}"), cause)


def nested(depth):
    model = parse_model("(float[1] x, bool[1] c) => (float[1] y) { y = Neg(x) }")
    graph = model.graph
    for level in range(depth):
        other = onnx.parser.parse_graph(f"g () => (z{level}) {{ z{level} = Abs(x) }}")
        inner = onnx.parser.parse_graph(f"g () => (y{level}) {{ y{level} = Neg(x) }}")
        node, branches = graph.node[0], {"else_branch": other, "then_branch": inner}
        node.CopyFrom(onnx.helper.make_node("If", ["c"], [*node.output], **branches))
        graph = node.attribute[1].g
    return model


def test_subgraphs_nest_as_deep_as_a_file_can_hold():
    for source in (nested(31), nested(31).SerializeToString()):
        assert rewrite_model(source).report.fused == {"Abs": 31, "Neg": 1}
    for source in (nested(32), nested(400), nested(40).SerializeToString()):
        assert_refused(source, "nested more than 31 deep")


def test_damaged_tensor():
    model = make_model()
    model.graph.initializer[0].raw_data = bytes(8)
    assert_refused(model, "'w' is damaged")
    model.graph.initializer[0].ClearField("raw_data")
    assert_refused(model, "'w' is damaged: it has no data")


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializer(indices):
    model = parse_model("(float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    positions = onnx.numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, positions, [2, 2]))
    outputs = run_reference(rewrite_model(model).model, {"x": np.ones((2, 2), np.float32)})
    assert_outputs_agree(outputs, [np.float32([[1, 6], [8, 1]])])


def test_result_does_not_depend_on_the_inputs_data_file(tmp_path):
    data = save_with_data(tmp_path / "in.onnx")
    result = rewrite_model(tmp_path / "in.onnx", tmp_path / "in.onnx")
    data.unlink()
    assert_runs_like_the_original(result.model)
    assert_runs_like_the_original(tmp_path / "in.onnx")


def test_model_and_data_may_be_links_into_a_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    for index, file in enumerate([snapshot / "m.onnx", save_with_data(snapshot / "m.onnx")]):
        file.symlink_to(file.rename(blobs / str(index)))
    assert_runs_like_the_original(rewrite_model(snapshot / "m.onnx").model)


def test_bad_external_data(tmp_path):
    path = tmp_path / "m.onnx"
    data = save_with_data(path)
    assert_refused(path.read_bytes(), "was not loaded")
    assert_refused(onnx.load(path, load_external_data=False), "was not loaded")
    data.write_bytes(data.read_bytes()[:-1])
    assert_refused(path, "too short")
    data.write_bytes(LFS_POINTER)
    assert_refused(path, "Git LFS pointer")
    data.unlink()
    assert_refused(path, "'weights é.data' is missing")


def test_external_data_outside_the_folder_is_refused(tmp_path):
    path = tmp_path / "inner" / "m.onnx"
    path.parent.mkdir()
    outside = save_with_data(path).rename(tmp_path / "outside.data")
    (path.parent / "link").symlink_to(outside)
    for location in ("../outside.data", str(outside), "link"):
        point_data_at(path, location)
        assert_refused(path, "outside the model's folder")


def test_bad_destination(tmp_path):
    path = tmp_path / "m.onnx"
    data = save_with_data(path)
    before = contents(tmp_path)
    assert_refused(path, "weights of the input", data)
    assert_refused(path, "folder does not exist", tmp_path / "absent" / "out.onnx")
    assert_refused(path, "not a regular file", tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("limit", "good_writes"), [(2**30, 0), (0, 0), (0, 1)])
def test_full_disk_damages_nothing(tmp_path, monkeypatch, limit, good_writes):
    path = tmp_path / "m.onnx"
    save_with_data(path, "m.onnx.data")
    before, remaining = contents(tmp_path), iter(range(good_writes))

    def fsync(descriptor):
        if next(remaining, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", limit)
    monkeypatch.setattr(os, "fsync", fsync)
    assert_refused(path, "No space left", path)
    assert contents(tmp_path) == before


def test_large_model_is_saved_with_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 0)
    path = tmp_path / "m é.onnx"
    data = save_with_data(path, "m é.onnx.data")
    original_data = data.read_bytes()
    path.chmod(0o640)
    for _ in range(2):
        result = rewrite_model(path, path)
        assert result.model == onnx.load(path, load_external_data=False)
        assert all(tensor.external_data for tensor in result.model.graph.initializer)
        assert_runs_like_the_original(path)
    assert data.read_bytes() == original_data
    assert len(contents(tmp_path)) == 3
    assert path.stat().st_mode & 0o777 == 0o640
    assert "output path" in rewrite_model(path).report.notes[0]
