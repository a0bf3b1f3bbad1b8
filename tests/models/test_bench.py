import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from ort_triton import ep
from ort_triton.models import measure, runners, sessions
from ort_triton.models.cases import file_case, zoo_case
from ort_triton.models.contenders import CONTENDERS
from ort_triton.models.results import CaseName, Profile, Results, Timing
from ort_triton.models.roofline import format_profile, measure_ceilings
from ort_triton.models.summary import has_failed, problems, summarise
from ort_triton.models.zoo import ZooModel

from support.commands import run_command, small_resnet_file

A, B = (CaseName(name, "seeded", "fp16", 1) for name in "ab")


@pytest.fixture
def case(tmp_path):
    return file_case(small_resnet_file(tmp_path), "fp32", 2, {}, {}, tmp_path)


def time_on_cpu(contender, case, folder):
    return measure.time_contender(CONTENDERS[contender], case, "cpu", 1, folder, folder)


def results_of(*rows):
    timings = [Timing(case, name, ms, ms, ms, error=1e-3) for case, name, ms in rows]
    return Results("a card", "2000-01-01", {"torch": "2"}, {}, timings)


def line_of(text, start):
    return next(line for line in text.splitlines() if line.startswith(start)).split()


def test_a_whole_run_goes_on_past_a_broken_model(tmp_path, capsys):
    broken, stored = tmp_path / "broken.onnx", tmp_path / "results.json"
    broken.write_bytes(b"")
    options = ["--contenders", "ort-graph", "ort-default", "--precision", "fp32", "--batch", 2]
    options += ["--device", "cpu", "--runs", 3, "--json", stored]
    assert run_command("bench", broken, small_resnet_file(tmp_path), *options) == 1

    results = Results.load(stored)
    assert {"onnxruntime", "torch", "triton"} <= results.versions.keys()
    assert [timing.contender for timing in results.timings] == ["ort-default", "ort-graph"] * 2
    assert all("it is empty" in timing.failure for timing in results.timings[:2])
    for timing in results.timings[2:]:
        assert 0 < timing.p10_ms <= timing.median_ms <= timing.p90_ms
        assert timing.error < 1e-5
    assert capsys.readouterr().out == summarise(results) + "\n"


def test_a_wrong_or_stale_output_is_not_timed(case, tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="output is wrong"):
        time_on_cpu("ort-default", replace(case, reference=[-case.reference[0]]), tmp_path)
    monkeypatch.setattr(runners.BoundSession, "load", lambda *_: None)
    with pytest.raises(RuntimeError, match="output is wrong"):
        time_on_cpu("ort-default", case, tmp_path)


@pytest.mark.skipif(ep.execution_mode() is ep.Mode.CUDA, reason="needs a host with no GPU")
def test_without_a_gpu_nothing_is_timed_on_the_cpu_unasked(case):
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        run_command("bench", case.original)


def test_a_session_on_another_provider_is_refused(case, monkeypatch):
    monkeypatch.setattr(sessions.ort.InferenceSession, "get_providers", lambda _: ["Other"])
    with pytest.raises(RuntimeError, match="CPUExecutionProvider and got Other"):
        sessions.open_session(case.stock, "cpu")


@pytest.mark.skipif(ep.execution_mode() is ep.Mode.CUDA, reason="our nodes then need the GPU")
def test_a_tuned_contender_needs_tuning_to_have_succeeded(case, tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="tuning failed"):
        time_on_cpu("ours", case, tmp_path)
    monkeypatch.setattr(ep, "tune", lambda nodes: None)
    monkeypatch.setattr(measure, "_WARM_UP_RUNS", 0)
    seconds = measure.tune_case(case, "cpu", tmp_path, tmp_path)
    assert time_on_cpu("ours", case, tmp_path)["tuning_seconds"] == seconds


def test_torch_compiles_before_its_turn_and_runs_only_in_it(tmp_path, monkeypatch):
    events = []

    def compile_eagerly(graph, example_inputs):
        events.append("compile")
        return lambda *inputs: events.append("run") or graph(*inputs)

    monkeypatch.setenv("ORT_TRITON_ZOO", str(tmp_path))
    monkeypatch.setattr("torch._dynamo.lookup_backend", lambda name: compile_eagerly)
    monkeypatch.setattr("torch._inductor.config.freezing", False)
    monkeypatch.setattr(runners, "wait_for_turn", lambda: events.append("turn") or 0.0)
    case = zoo_case(ZooModel("dcgan"), "fp32", 8, "torchscript")
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True):  # Undoes the runner's settings.
        assert time_on_cpu("torch-compile", case, tmp_path)["error"] < 1e-5
    assert events[:2] == ["compile", "turn"]
    assert set(events[2:]) == {"run"}

    assert time_on_cpu("ort-default", case, tmp_path)["error"] < 1e-5
    outputs = np.zeros(case.output_shapes[0])
    outputs[case.samples], outputs[1] = case.reference[0], np.nan
    assert 1 not in case.samples
    assert case.error_of([outputs]) == np.inf


def test_ratios_use_the_best_ort_variant_that_worked():
    results = results_of(
        *[(A, "ours-graph", 1.0), (A, "ort-graph", 3.0), (A, "ort-graph-nhwc", 2.0)],
        *[(B, "ours-graph", 1.0), (B, "ort-graph", 8.0), (B, "torch-compile", 1.5)],
    )
    results.timings.append(Timing(B, "ort-graph-nhwc", failure="it faulted"))
    summary = summarise(results)
    assert line_of(summary, str(A))[-2:] == ["2.00x", "-"]
    assert line_of(summary, "geometric mean")[2:] == ["4.00x", "1.50x", "(1", "of", "2)"]
    assert problems(results) == ["b fp16 batch 1, ort-graph-nhwc: it faulted"]


@pytest.mark.parametrize(
    ("case", "contender", "fails"),
    [(A, "ort-graph-nhwc", False), (B, "ort-graph-nhwc", True), (A, "ours", True)],
)
def test_one_working_variant_of_ort_best_is_enough(case, contender, fails):
    results = results_of((A, "ort-graph", 2.0))
    results.timings.append(Timing(case, contender, failure="unsupported"))
    assert has_failed(results) == fails
    assert f"{contender}: unsupported" in summarise(results)


def test_our_error_is_held_to_stock_error():
    results = results_of((A, "ort-default", 2.0), (A, "ours", 1.0))
    assert not problems(results)
    results.timings[1] = replace(results.timings[1], error=1.6e-3)
    assert "above the limit of 1.50e-03" in problems(results)[0]


def test_each_node_is_set_against_the_ceiling_that_binds_it():
    node = {"op_type": "Conv", "description": "1x8", "choice": "tile", "seconds": 8e-6}
    nodes = [
        node | {"name": "dense", "flops": 4e8, "bytes": 1e6},
        node | {"name": "thin", "flops": 1e6, "bytes": 2e6},
    ]
    table = format_profile(Profile(A, True, 1e12, 1e14, nodes))
    assert line_of(table, "dense")[3:7] == ["8.0", "4.0", "2.0", "math"]
    assert line_of(table, "thin")[3:7] == ["8.0", "2.0", "4.0", "memory"]
    assert line_of(table, "total")[1:] == ["16.0", "6.0", "2.7"]
    assert min(measure_ceilings("cpu", "fp32").values()) > 0


def test_the_chart_is_drawn_from_stored_results(tmp_path):
    stored, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    results_of((A, "ours-graph", 1.23), (A, "ort-graph", 4.56), (A, "ort-graph-nhwc", 7.89)).save(
        stored
    )
    assert run_command("bench", "--from", stored, "--chart", chart) == 0
    drawing = chart.read_text()
    assert all(text in drawing for text in ("<!-- 1.23 -->", "<!-- 4.56 -->", "a card"))
    assert "<!-- 7.89 -->" not in drawing

    with pytest.raises(OSError, match="it is a folder"):
        run_command("bench", "--from", stored, "--chart", tmp_path)

    stored.write_text(json.dumps([1]))
    with pytest.raises(ValueError, match="was not written by"):
        run_command("bench", "--from", stored)
