"""What ONNX Runtime opens and onnx-ir alone would not."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from ort_triton.graph_rewrites import ModelError, rewrite_model

from support.fused import op_types
from support.graphs import assert_outputs_agree, parse_model, random_feed, run_reference
from support.sessions import assert_kernels_agree

ML = "ai.onnx.ml"


def test_map_output():
    text = f"""(float[N,2] x) => (seq(map(int64, float[])) y) {{
        h = MatMul(x, w)  y = {ML}.ZipMap<classlabels_int64s=[4,5,6]>(h)
    }}"""
    model = parse_model(text, domains=[ML], w=(2, 3))
    before = model.SerializeToString()
    rewritten, feed = rewrite_model(model).model, random_feed(model)
    assert model.SerializeToString() == before
    assert op_types(rewritten) == ["FusedMatMul", "ZipMap"]
    assert rewritten.graph.output == model.graph.output
    (rows,), (expected,) = run_reference(rewritten, feed), run_reference(model, feed)
    assert rows == [pytest.approx(row) for row in expected]


def test_map_input_does_not_hide_the_types_after_it():
    text = f"""(map(int64, float[]) x) => (float[1,3] y) {{
        v = {ML}.DictVectorizer<int64_vocabulary=[7,8,9]>(x)  c = Cast<to=1>(v)  y = Mul(c, k)
    }}"""
    model, feed = parse_model(text, domains=[ML], k=(3,)), {"x": {7: 2.0, 9: -1.0}}
    rewritten = rewrite_model(model).model
    assert "Cast" not in op_types(rewritten)
    assert rewritten.graph.input == model.graph.input
    assert_outputs_agree(run_reference(rewritten, feed), run_reference(model, feed))


MAP = helper.make_map_type_proto(8, helper.make_tensor_type_proto(1, []))
TYPES = {
    "map": MAP,
    "optional maps": helper.make_optional_type_proto(helper.make_sequence_type_proto(MAP)),
    "optional": helper.make_optional_type_proto(helper.make_tensor_type_proto(1, ["N"])),
    "sparse": helper.make_sparse_tensor_type_proto(1, [2, 3]),
    "opaque": onnx.TypeProto(opaque_type={"domain": "acme", "name": "Handle"}),
}


@pytest.mark.parametrize("kind", TYPES.values(), ids=TYPES)
def test_types_of_unknown_ops_are_kept(kind):
    x, t, y = (helper.make_value_info(name, kind) for name in "xty")
    nodes = [helper.make_node("Step", [a], [b], domain="acme", like=kind) for a, b in ("xt", "ty")]
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("acme", 1)]
    graph = helper.make_graph(nodes, "main", [x], [y], value_info=[t])
    result = rewrite_model(helper.make_model(graph, opset_imports=imports)).model.graph
    assert (result.input, result.value_info, result.output) == ([x], [t], [y])
    assert [node.attribute[0].tp for node in result.node] == [kind, kind]


def test_sparse_constants_and_sparse_initializers_of_subgraphs():
    text = """(float[3] x, bool c) => (float[3] y) {
        k = Constant<value_int=0>()
        y = If(c) <then_branch = a () => (float[3] t) { t = Add(x, w) },
                   else_branch = b () => (float[3] e) { e = Mul(x, k) }>
    }"""
    model, at = parse_model(text), numpy_helper.from_array(np.int64([0, 2]))
    sparse = helper.make_sparse_tensor(numpy_helper.from_array(np.float32([5, 7]), "w"), at, [3])
    model.graph.node[0].attribute[0].CopyFrom(helper.make_attribute("sparse_value", sparse))
    model.graph.node[1].attribute[0].g.sparse_initializer.append(sparse)
    rewritten = rewrite_model(model).model
    for condition, expected in ((True, [7, 2, 9]), (False, [10, 0, 14])):
        feed = {"x": np.full(3, 2, np.float32), "c": np.array(condition)}
        assert_outputs_agree(run_reference(rewritten, feed), [np.float32(expected)])


def in_latin_1(model):
    return model.SerializeToString().replace(b"~", b"\xe9")


def test_names_and_docs_that_are_not_utf8(tmp_path):
    text = """(float[N,40] x) => (y) {
        ["dense~"] "p~" = MatMul(x, w)  ["best~"] "s~" = Hardmax("p~")  y = MatMul("s~", u)
    }"""
    model = parse_model(text, w=(40, 40), u=(40, 40))
    model.doc_string = model.graph.node[1].doc_string = "caf~"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N~"
    model.metadata_props.add(key="author", value="Ren~")
    for tensor in model.graph.initializer:
        tensor.raw_data = tensor.raw_data.replace(b"~", b"}")
    content = in_latin_1(model)
    original = onnx.ModelProto.FromString(content)
    result = rewrite_model(content, tmp_path / "out.onnx")
    assert result.model == rewrite_model(original).model == onnx.load(tmp_path / "out.onnx")
    assert op_types(result.model) == ["FusedMatMul", "Hardmax", "FusedMatMul"]
    assert result.model.doc_string == b"caf\xe9"
    assert result.model.metadata_props == original.metadata_props
    assert result.model.graph.input == original.graph.input
    assert str(result.report).encode()
    assert_kernels_agree(result.model, original, [random_feed(model)])


def test_a_name_that_looks_like_an_escape_stays_apart():
    text = '(float[2] x) => ("y~", "y\U0010ffe9") { "y~" = Sin(x)  "y\U0010ffe9" = Cos(x) }'
    outputs = rewrite_model(in_latin_1(parse_model(text))).model.graph.output
    assert [info.name for info in outputs] == [b"y\xe9", "y\U0010ffe9"]


def test_attributes_that_are_not_utf8():
    text = f"""(int64[2] x) => (int64[2] y) {{
        s = {ML}.CategoryMapper<cats_int64s=[1], cats_strings=["a~"], default_string="b~">(x)
        y = {ML}.CategoryMapper<cats_int64s=[5,6], cats_strings=["a~","b~"]>(s)
    }}"""
    rewritten = rewrite_model(in_latin_1(parse_model(text, domains=[ML]))).model
    assert rewritten.graph.node[0].attribute[1].strings == [b"a\xe9"]
    assert run_reference(rewritten, {"x": np.int64([1, 2])})[0].tolist() == [5, 6]


def test_ort_format_is_neither_read_nor_written(tmp_path):
    model, options = parse_model("(float[2] x) => (y) { y = Neg(x) }"), ort.SessionOptions()
    with pytest.raises(ModelError, match=r"out\.ORT: cannot be written: .* named \.ort"):
        rewrite_model(model, tmp_path / "out.ORT")
    assert not list(tmp_path.iterdir())

    options.optimized_model_filepath = str(tmp_path / "in.ort")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    for source in (tmp_path / "in.ort", (tmp_path / "in.ort").read_bytes()):
        with pytest.raises(ModelError, match=r"in ONNX Runtime's \.ort format"):
            rewrite_model(source)
