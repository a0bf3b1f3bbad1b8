"""Recording a program's calls, and replaying them."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ort_triton.cli.commands import main
from ort_triton.models.bench.programs.recording import Recording
from ort_triton.models.bench.programs.suite import format_program_results
from ort_triton.models.bench.results import CaseName, Results, Row

from support.hand_made import ROOT
from support.sessions import small_gemm


def test_a_recorded_program_is_replayed_by_every_contender(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_gemm(), "model.onnx")

    def start():
        providers = [("CUDAExecutionProvider", {"device_id": 0})]
        session = ort.InferenceSession("model.onnx", providers=providers)
        return lambda rows: session.run(None, {"x": np.ones((rows, 16), np.float32)})

    Recording.of("rows", start, [2, 65]).save(tmp_path / "calls.json")
    [(_, small)], [(_, large)] = Recording.load(tmp_path / "calls.json").calls()
    assert (small["x"] == 1).all() and large["x"].shape == (65, 16) and large["x"].std() > 0.5

    assert main(["bench-programs", "calls.json", "--json", "results.json"]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["timings"]
    assert [row["error"] < 0.01 for row in rows if "error" in row] == [True, True]
    assert "ORT, CPU provider" in capsys.readouterr().out


def test_a_ratio_is_to_the_best_setting_over_the_requests_that_it_ran():
    times = {"ours, fp32": [1, 100], "ORT, a": [4], "ORT, b": [5, 500]}
    rows = [Row(CaseName("x"), name, {"new_ms": ms, "again_ms": ms}) for name, ms in times.items()]
    assert format_program_results(Results("", "", {}, {}, rows)).count("4.00x") == 2


@pytest.mark.parametrize("name", ["rapidocr.json", "piper.json"])
def test_a_missing_model_is_named_at_once(name, tmp_path, capsys):
    path = ROOT / "benchmarks" / "calls" / name
    assert main(["bench-programs", str(path), "--models", str(tmp_path)]) == 1
    assert ".onnx" in capsys.readouterr().err
