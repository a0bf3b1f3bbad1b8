import json
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from ort_triton.cli.commands import main
from ort_triton.graph_rewrites import rewrite_model
from ort_triton.models.validate.precisions import files_for
from ort_triton.models.validate.requests import Request
from ort_triton.models.validate.suite import format_rows, validate

from support.blocked_weights import blocked
from support.contrib import contrib_model
from support.graphs import assert_outputs_agree, ints, parse_model, random_feed, run_reference
from support.models.commands import run_command, small_resnet_file


def test_a_good_model_passes_and_a_broken_file_does_not_stop_it(tmp_path, capsys):
    good, broken, report = small_resnet_file(tmp_path), tmp_path / "x.onnx", tmp_path / "rows.json"
    broken.write_bytes(b"")
    assert run_command("validate", broken, good, "--json", report, "--jobs", 2) == 1

    failure, *rows = json.loads(report.read_text())
    assert "it is empty" in failure["problem"]
    assert [row["inputs"] for row in rows] == ["1x3x16x16", "3x3x16x16"]
    for row in rows:
        assert row["problem"] is None
        assert row["nodes_after"] < row["nodes_before"] == 9
        assert row["top1_agreement"] == 1
        assert ("kernels" in row["ran"]) == (row["launches"] > 0)
    table = capsys.readouterr().out
    assert (table.count("FAILED"), table.count("ok\n")) == (1, 2)


def test_a_decoder_whose_attention_normalises_its_heads_is_judged(tmp_path):
    text = """(float[1,new,32] q, float[1,new,16] k, float[1,new,16] v, float[1,1,past,16] keys,
               float[1,1,past,16] values, int32[1] last, int32 total) => (y, new_keys, new_values) {
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<
            num_heads=2, kv_num_heads=1, qk_norm_epsilon=0.5
        >(q, k, v, keys, values, last, total, "", "", "", "", "", "", "", q_gain, k_gain)
    }"""
    model = parse_model(text, domains=["com.microsoft"], q_gain=(16,), k_gain=(16,))
    onnx.save(model, path := tmp_path / "model.onnx")
    (row,) = validate(Request(path, dims={"new": 1, "past": 5}))
    assert row.problem is None and row.launches


def corrupted_rewrite(original, scale):
    model = rewrite_model(original).model
    weight = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    corrupted = onnx.numpy_helper.to_array(weight) * np.float32(scale)
    weight.CopyFrom(onnx.numpy_helper.from_array(corrupted, weight.name))
    onnx.save(model, rewritten := original.with_name("rewritten.onnx"))
    return rewritten


def test_a_corrupted_rewrite_fails(tmp_path, capsys):
    original = small_resnet_file(tmp_path)
    for scale in (1, np.nan):
        (row,) = validate(Request(original, rewritten=corrupted_rewrite(original, scale)))
        assert (row.problem is None) == (scale == 1)
    rewritten = corrupted_rewrite(original, 1.02)
    assert run_command("validate", original, "--rewritten", rewritten, "--batch", 1) == 1
    assert "output 'scores'" in capsys.readouterr().out


def test_a_converted_file_is_judged_against_its_fp32_original(tmp_path):
    (row,) = validate(Request(small_resnet_file(tmp_path), "fp16"))
    assert (row.precision, row.problem) == ("fp16", None)
    assert 1e-5 < row.error < 2e-3
    assert 1e-5 < row.stock_error < 2e-3


def test_an_fp16_file_is_widened_for_its_reference(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        g (float16[n, 64] x) => (float16[n, 64] y) <int64 three = {3}> {
            zero = Constant <value = float16 {0}> ()
            divisor = Cast <to = 10> (three)
            third = Div (x, divisor)
            y = Add (third, zero)
        }""")
    onnx.save(model, path := tmp_path / "half.onnx")
    (row,) = validate(Request(path, "fp32"))
    assert (row.precision, row.problem) == ("fp16", None)
    assert 1e-5 < row.stock_error < 2**-11


def test_several_outputs_of_several_kinds(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        g (float[n, k] x, int64[n] ids) => (float[n, k] y, bool[n] b, seq(float[n, k]) s) {
            y = Relu (x)
            b = Cast <to = 9> (ids)
            s = SequenceConstruct (x, y)
        }""")
    onnx.save(model, path := tmp_path / "model.onnx")
    rows = validate(Request(path, batches=(2, 2, 5), dims={"k": 4}))
    assert [(row.inputs, row.problem) for row in rows] == [("2x4, 2", None), ("5x4, 5", None)]


def test_bad_arguments_are_refused_before_any_work(tmp_path, capsys):
    model = small_resnet_file(tmp_path)
    with pytest.raises(ValueError, match="neither a file nor a zoo model"):
        run_command("validate", "resnet19")
    assert main(["validate", str(model), "--json", str(model)]) == 1
    assert "--json would overwrite" in capsys.readouterr().err
    with pytest.raises(ValueError, match="--json would overwrite"):
        run_command("bench", "dcgan", "--also", shlex.quote(str(model)), "--json", model)


def test_a_report_does_not_replace_external_weights(tmp_path, capsys):
    model, weights = small_resnet_file(tmp_path), tmp_path / "weights.data"
    onnx.save(onnx.load(model), model, save_as_external_data=True, location=weights.name)
    before = weights.read_bytes()
    assert main(["validate", str(model), "--json", str(weights)]) == 1
    assert "which is not a report" in capsys.readouterr().err
    assert weights.read_bytes() == before


@pytest.mark.parametrize("earlier", ["", "[]", '[\n {\n  "model": 1}]', '{\n "command": 1}'])
def test_a_report_replaces_an_earlier_one(tmp_path, earlier):
    (path := tmp_path / "report").write_text(earlier)
    assert main(["validate", str(small_resnet_file(tmp_path)), "--json", str(path)]) == 0
    assert [row["problem"] for row in json.loads(path.read_text())] == [None] * 2


def test_two_reports_cannot_share_a_new_file(tmp_path, capsys):
    path = tmp_path / "new.svg"
    assert main(["bench", "dcgan", f"--json={path}", f"--chart={path}"]) == 1
    assert "would overwrite" in capsys.readouterr().err


def test_listing_the_commands_imports_no_framework():
    code = "import sys, ort_triton.cli.model_commands; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "triton", "onnxruntime", "timm", "matplotlib"} & set(modules)


def validated(folder, original, candidate=None, precision="fp32"):
    """The one row for a fresh rewrite, or for that of a model which may differ."""
    onnx.save(original, path := folder / "original.onnx")
    rewritten = candidate and folder / "rewritten.onnx"
    if candidate:
        rewrite_model(candidate, rewritten)
    (row,) = validate(Request(path, precision, rewritten=rewritten))
    return row


def noisy(first="RandomNormalLike(h)", second="RandomNormalLike(h)"):
    text = f"""(float[3,8] x) => (y) {{
        h = MatMul(x, w)  p = Sigmoid(h)  a = {first}  b = {second}  d = Sub(a, b)  y = Add(p, d)
    }}"""
    return parse_model(text, w=(8, 1500))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_random_nodes_draw_the_same_numbers_on_all_sides(tmp_path, precision):
    row = validated(tmp_path, noisy(second="RandomUniform<shape=[1500]>()"), precision=precision)
    assert row.problem is None
    assert "its random nodes (2) drew the same numbers" in format_rows([row])


@pytest.mark.parametrize(
    ("candidate", "passes"),
    [
        (noisy(), True),
        (noisy(second="Identity(a)"), False),
        (noisy("RandomNormalLike<scale=1.1>(h)"), False),
        (noisy("RandomUniformLike(h)"), False),
    ],
    ids=["same", "merged", "scaled", "uniform"],
)
def test_a_wrong_rewrite_of_random_nodes_fails(tmp_path, candidate, passes):
    assert (validated(tmp_path, noisy(), candidate).problem is None) == passes


def test_bernoulli_is_fixed_and_multinomial_is_explained(tmp_path):
    assert validated(tmp_path, noisy("Bernoulli(p)")).problem is None
    text = "(float[2,50] x) => (y) { s = Sin(x)  y = Multinomial<sample_size=40>(s) }"
    model = parse_model(text)
    other = parse_model(text.replace("<", "<seed=5.0, "))
    assert "cannot be judged" in validated(tmp_path, model, other).problem


def quantised(before=1.0, between=0.01):
    """Ten values lie halfway between two steps, where the last bit decides."""
    text = """(float[1] x) => (y) {
        z = Mul(x, zero)  t = Add(z, ties)  h = Mul(t, before)
        q, step, offset = DynamicQuantizeLinear(h)  p = MatMulInteger(q, w, offset)
        f = Cast<to=1>(p)  g = Mul(f, step)  y = Mul(g, between)
    }"""
    ties = [[0, 255, *np.arange(10) + 0.5, *np.arange(20)]]
    w = np.random.default_rng(0).integers(-50, 50, (32, 8), np.int8)
    numbers = {"zero": 0, "before": [1, 1, *[before] * 30], "between": between}
    return parse_model(text, ties=ties, w=w, **numbers)


def test_ties_that_a_dynamic_quantiser_breaks_otherwise_are_no_fault(tmp_path):
    row = validated(tmp_path, quantised(), quantised(before=1 + 2**-22))
    assert row.problem is None
    assert row.error > 1e-3
    assert "judged node by node" in format_rows([row])


@pytest.mark.parametrize(
    "candidate", [quantised(before=1.05), quantised(between=0.0102)], ids=["before", "after"]
)
def test_a_fault_on_either_side_of_a_dynamic_quantiser_fails(tmp_path, candidate):
    assert "where rounding explains" in validated(tmp_path, quantised(), candidate).problem


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_map_output(tmp_path, precision):
    text = """(float[1,4] x) => (seq(map(int64, float[])) y) {
        h = MatMul(x, w)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(h)
    }"""
    model = parse_model(text, domains=["ai.onnx.ml"], w=(4, 2))
    assert validated(tmp_path, model, precision=precision).problem is None


@pytest.mark.parametrize("like", ["Cast<to=10>(h)", "Cast<to=11>(h)", "Slice(h, zero, zero, one)"])
def test_a_random_node_takes_the_type_and_shape_of_its_input(tmp_path, like):
    text = f"""(float[4,16] x) => (y) {{
        h = MatMul(x, w)  t = {like}  r = RandomUniformLike(t)  y = Add(t, r)
    }}"""
    model = parse_model(text, opset=13, w=(16, 16), zero=ints(0), one=ints(1))
    assert validated(tmp_path, model).problem is None


def test_a_floor_that_would_be_fused_is_cut_first(tmp_path):
    """Probabilities add up to 1 or just under, as the last bits fall."""
    text = """(float[64,50] x) => (y) {
        p = Softmax(x)  s = ReduceSum(p, last)  n = Mul(s, c)  f = Floor(n)  y = Neg(f)
    }"""
    row = validated(tmp_path, parse_model(text, last=ints(1), c=[1, 1.5, 1.5, 1.5, 1.5]))
    assert row.problem is None and row.launches
    assert "its nodes that round (1)" in format_rows([row])


def test_too_many_results_that_round_the_other_way_fail(tmp_path):
    text = """(float[4,16] x) => (y) {
        o = Div(x, x)  n = Mul(o, c)  d = Cast<to=11>(n)
        f = Floor(d)  g = Cast<to=1>(f)  y = Mul(x, g)
    }"""
    original, candidate = (parse_model(text, c=c) for c in (3, 3 - 2**-22))
    assert "differs in 100% of its elements" in validated(tmp_path, original, candidate).problem


def test_a_wrong_type_of_zero_point_is_reported(tmp_path):
    text = """(float[4,16] x) => (y) {
        q = QuantizeLinear(x, step, zero)  y = DequantizeLinear(q, step, zero)
    }"""
    original, candidate = (parse_model(text, step=0.05, zero=t(0)) for t in (np.int8, np.uint8))
    assert "is off by" in validated(tmp_path, original, candidate).problem


def test_the_reference_is_exact_where_a_quantised_product_need_not_be(tmp_path):
    call, constants = blocked("w", 64, 8, block=32)
    call = call.format("x").replace("<", "<accuracy_level=4, ")
    model = contrib_model(f"(float[4,64] x) => (float[4,8] y) {{ y = {call} }}", **constants)
    onnx.save(model, path := tmp_path / "model.onnx")
    reference, feed = files_for(path, "fp32", tmp_path).reference, random_feed(model)
    ours = rewrite_model(model).model
    assert_outputs_agree(run_reference(ours, feed), run_reference(reference, feed))
