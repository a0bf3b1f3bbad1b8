import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.models.validate import Request, validate

from support.commands import run_command, small_resnet_file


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


@pytest.mark.parametrize(("scale", "status"), [(1, 0), (1.02, 1), (np.nan, 1)])
def test_a_corrupted_rewrite_fails(tmp_path, capsys, scale, status):
    original = small_resnet_file(tmp_path)
    model = rewrite_model(original).model
    weight = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    corrupted = onnx.numpy_helper.to_array(weight) * np.float32(scale)
    weight.CopyFrom(onnx.numpy_helper.from_array(corrupted, weight.name))
    onnx.save(model, rewritten := tmp_path / "rewritten.onnx")

    assert run_command("validate", original, "--rewritten", rewritten, "--batch", 1) == status
    assert ("output 'scores'" in capsys.readouterr().out) == bool(status)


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


def test_bad_arguments_are_refused_before_any_work(tmp_path):
    model = small_resnet_file(tmp_path)
    with pytest.raises(ValueError, match="neither a file nor a zoo model"):
        run_command("validate", "resnet19")
    with pytest.raises(ValueError, match="would overwrite the model"):
        run_command("validate", model, "--json", model)


def test_listing_the_commands_imports_no_framework():
    code = "import sys, ort_triton.models.commands; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "triton", "onnxruntime", "timm", "matplotlib"} & set(modules)
