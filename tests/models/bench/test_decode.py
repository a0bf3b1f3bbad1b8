"""The decode benchmark, rehearsed on the CPU."""

import json
from dataclasses import replace

import pytest

import ort_triton
from ort_triton.cli.commands import main
from ort_triton.models.bench.decode.measure import Trial, kernels_of_a_step
from ort_triton.models.bench.decode.report import CARD, CEILINGS, format_decode_results
from ort_triton.models.bench.decode.workloads import USUAL, Workload
from ort_triton.models.bench.models.contenders import CONTENDERS
from ort_triton.models.bench.results import Results, Row


def test_a_row_is_timed_and_checked(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = ["--contenders", "untuned", "ort-default", "--device", "cpu", "--runs", "1"]
    assert main(["bench-decode", "tiny-cache9", *options, "--json", f"{tmp_path}/out.json"]) == 0
    _, *rows = json.loads((tmp_path / "out.json").read_text())["timings"]
    assert [(row["contender"], 0 < row["error"] < 2e-3) for row in rows] == [
        ("untuned", True),
        ("ort-default", True),
    ]
    weights, cache = 2 * 64 * (128 + 64 + 3 * 96) + 64 * 80, 4 * 2 * 10 * 16
    assert rows[0]["bytes"] == 2 * (weights + cache)
    assert "vs ORT best" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["tiny-q4-batch2-cache7", "tiny-q8-prefill20"])
def test_the_reference_is_what_onnx_runtime_computes(name, tmp_path):
    trial = Trial(Workload.named(name), tmp_path, "cpu", ort_triton.InferenceSession)
    trial.make_model()
    reference = trial.make_reference()
    assert trial.time(CONTENDERS["ort-default"], reference, runs=1)["error"] < 2e-3
    shorter = replace(trial, workload=replace(trial.workload, past=max(trial.workload.past - 1, 0)))
    if shorter != trial:
        with pytest.raises(RuntimeError, match="its output is wrong"):
            shorter.time(CONTENDERS["ort-default"], reference, runs=1)


def test_rows_are_named_by_their_sizes():
    sizes = [(w.bits, w.batch, w.past, w.new, w.capacity) for w in map(Workload.named, USUAL)]
    assert sizes[3:] == [
        (4, 1, 512, 1, 1024),
        (None, 1, 512, 1, 1024),
        (None, 8, 512, 1, 1024),
        (None, 1, 8000, 1, 8192),
        (None, 1, 0, 2048, 2048),
    ]
    for name in ("7b", "135m-q3", "135m-batch0", "135m-cache8-prefill8"):
        with pytest.raises(ValueError, match="not of the form"):
            Workload.named(name)


def test_the_report_has_the_best_of_each_side_and_a_line_for_each_kernel_of_a_layer():
    names, ends = ["embed", *["qkv", "mlp"] * 2, "head"], [2, 3, 6, 7, 12, 20]
    spans = [(t, t + end, name) for t in (0, 50, 99) for name, end in zip(names, ends, strict=True)]
    kernels = kernels_of_a_step(spans[2:], steps=2)  # The profiler has missed the first launches.
    times = {"untuned-graph": 0.5, "untuned": 0.6, "ort-graph": 1.5, "ort-default": 1}
    case = Workload.named("1b").case
    rows = [Row(case, n, {"median_ms": t, "error": 0, "bytes": 1e9}) for n, t in times.items()]
    rows += [Row(case, "kernels", {"kernels": kernels})]
    rows += [Row(CARD, CEILINGS, {"bytes_per_second": 4e12})]
    report = format_decode_results(Results("", "", {}, {}, rows))
    lines = [line.split() for line in report.splitlines()]
    assert ["1b", "2.00x", "50%", "0.0e+00", "0.0e+00"] in lines
    assert lines[-4:] == [
        ["embed", "1", "2.0", "2.0"],
        ["qkv", "2", "1.0", "2.0"],
        ["mlp", "2", "4.0", "8.0"],
        ["head", "1", "8.0", "8.0"],
    ]
