import json
import re
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch._inductor import config as inductor

from ort_triton import ep
from ort_triton.models import sessions
from ort_triton.models.bench.host import measure_ceilings
from ort_triton.models.bench.models import measure, runners
from ort_triton.models.bench.models.cases import prepare_case
from ort_triton.models.bench.models.contenders import CONTENDERS, choose
from ort_triton.models.bench.models.forms import applies, make_form
from ort_triton.models.bench.models.panels import panels_of
from ort_triton.models.bench.models.report import format_profile, summarise
from ort_triton.models.bench.models.standings import has_failed, judged
from ort_triton.models.bench.models.stored import load_stored
from ort_triton.models.bench.models.suite import Method, _with_float_models, run_benchmark
from ort_triton.models.bench.results import CaseName, Results, Row
from ort_triton.models.bench.serving.report import ORT_DEFAULT, OURS, OURS_FP16
from ort_triton.models.validate.requests import Request
from ort_triton.models.workers import turns
from ort_triton.models.workers.process import NOT_REACHED, Outcome
from ort_triton.models.workers.run import Run, Settings, usable_cores
from ort_triton.models.zoo.architectures import ZOO, Architecture
from ort_triton.models.zoo.catalog import ZooModel, find_model

from support.graphs import parse_model
from support.hand_made import ROOT
from support.models.commands import run_command, small_resnet_file
from support.models.small_zoo import shrink_transformers

A, B = (CaseName(name, "seeded", "fp16", 1) for name in "ab")


@pytest.fixture
def case(tmp_path):
    return prepare_case(Request(small_resnet_file(tmp_path)), 2, tmp_path)


def time_on_cpu(contender, case, model=None):
    return measure.time_contender(CONTENDERS[contender], case, model or case.files.stock, "cpu", 1)


def results_of(*rows):
    timings = [
        Row(case, name, {"median_ms": ms, "p10_ms": ms, "p90_ms": ms, "error": 1e-3})
        for case, name, ms in rows
    ]
    return Results("a card", "2000-01-01", {"torch": "2"}, {}, timings)


def save(results, path):
    path.write_text(json.dumps(results.to_json()))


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
        assert (
            0 < timing.figures["p10_ms"] <= timing.figures["median_ms"] <= timing.figures["p90_ms"]
        )
        assert timing.figures["error"] < 1e-5
    assert capsys.readouterr().out == summarise(results) + "\n"


def test_a_wrong_or_stale_output_is_not_timed(case, tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="output is wrong"):
        time_on_cpu("ort-default", replace(case, reference=[-case.reference[0]]))
    monkeypatch.setattr(runners.BoundSession, "load", lambda *_: None)
    with pytest.raises(RuntimeError, match="output is wrong"):
        time_on_cpu("ort-default", case)


@pytest.mark.skipif(ep.execution_mode() is ep.Mode.CUDA, reason="needs a host with no GPU")
def test_without_a_gpu_nothing_is_timed_on_the_cpu_unasked(case):
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        run_command("bench", case.files.original)


def test_a_session_on_another_provider_is_refused(case, monkeypatch):
    monkeypatch.setattr(sessions.ort.InferenceSession, "get_providers", lambda _: ["Other"])
    with pytest.raises(RuntimeError, match="CPUExecutionProvider and got Other"):
        sessions.open_session(case.files.stock, "cpu")


@pytest.mark.skipif(ep.execution_mode() is ep.Mode.CUDA, reason="our nodes then need the GPU")
def test_suites_share_a_run_and_kept_caches_report_no_first_run(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    model, stored = small_resnet_file(tmp_path), tmp_path / "results.json"
    np.savez(inputs := tmp_path / "five.npz", image=np.ones((5, 3, 16, 16)))
    also = f"'{model}' --inputs '{inputs}' --precision fp32 --contenders ort-best"
    options = ["--batch", 2, "--contenders", "untuned", "ours", "--also", also, "--keep-caches"]
    assert run_command("bench", model, *options, "--device", "cpu", "--json", stored) == 0
    timings = Results.load(stored).timings
    assert [(row.case.precision, row.case.batch, row.contender) for row in timings] == [
        *(("fp16", 2, name) for name in ("ours", "untuned")),
        *(("fp32", 5, f"ort-graph{suffix}") for suffix in ("", "-nhwc", "-nhwc-fused")),
    ]
    assert all(row.figures["median_ms"] and not row.figures["first_run_seconds"] for row in timings)
    assert ["left" in row.figures for row in timings] == [True] * 2 + [False] * 3


@pytest.fixture
def turns_taken(tmp_path, monkeypatch):
    """Makes Inductor eager, and lists its calls among the needs that are asked for."""
    events = []
    pool = SimpleNamespace(send=lambda need: events.append(need.name), recv=usable_cores)

    def compile_eagerly(graph, example_inputs, config_patches):
        events.append("compile")
        return lambda *inputs: events.append("run") or graph(*inputs)

    shrink_transformers(monkeypatch, tmp_path)
    monkeypatch.setattr("torch._dynamo.lookup_backend", lambda name: compile_eagerly)
    monkeypatch.setattr(turns, "pool", pool)
    monkeypatch.setattr(turns, "_need", turns.Need.CPU)
    # These undo the runner's settings.
    settings = inductor.patch(freezing=False, layout_optimization=True)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True), settings:
        yield events


@pytest.mark.parametrize(
    ("name", "attention"), [("bert", "Attention"), ("gpt2", "MultiHeadAttention")]
)
def test_text_models_meet_fully_fused_baselines(
    name, attention, turns_taken, tmp_path, monkeypatch
):
    case = prepare_case(Request(ZooModel(name, length=16), exporter="torchscript"), 1, tmp_path)
    assert not applies(CONTENDERS["ort-graph-nhwc"], case)
    assert applies(CONTENDERS["ort-graph-plain"], case)
    plain, _ = make_form("plain", case, tmp_path / "plain.onnx")
    ops = Counter(node.op_type for node in onnx.load(plain).graph.node)
    assert (ops[attention], ops["SkipLayerNormalization"], ops["GatherND"]) == (2, 5, 0)
    for contender in ("ort-graph-plain", "torch-compile", "torch-compile-lean"):
        fields = time_on_cpu(contender, case, plain)
        assert fields["error"] < 1e-5
        assert fields["cosine"] > 0.99999

    monkeypatch.setattr(runners.BoundSession, "load", lambda *_: None)
    with pytest.raises(RuntimeError, match="output is wrong"):
        time_on_cpu("ort-default", case)


def test_torch_has_the_gpu_for_its_first_run_but_not_to_compile(turns_taken, tmp_path):
    case = prepare_case(Request(ZooModel("dcgan"), exporter="torchscript"), 8, tmp_path)
    assert not applies(CONTENDERS["ort-graph-optimized"], case)
    assert time_on_cpu("torch-compile", case)["error"] < 1e-5
    building, compiling = ["SHARED_GPU", "CPU"], ["SHARED_GPU", "CPU", "compile"]
    assert turns_taken[:8] == [*building, *compiling, "WHOLE_GPU", "run", "CPU"]

    assert time_on_cpu("ort-default", case)["error"] < 1e-5
    outputs = np.zeros(case.output_shapes[0])
    outputs[case.samples], outputs[1] = case.reference[0], np.nan
    assert 1 not in case.samples
    assert case.error_of([outputs]) == np.inf


@pytest.mark.parametrize("contender", ["torch-compile", "torch-max-autotune"])
def test_inductor_compiles_in_the_contenders_mode(contender, tmp_path, monkeypatch):
    def stop(*_):
        settings = inductor.max_autotune, inductor.coordinate_descent_tuning
        raise RuntimeError(f"lowering with {settings}, graphs {inductor.triton.cudagraphs}")

    monkeypatch.setenv("ORT_TRITON_ZOO", str(tmp_path))
    monkeypatch.setitem(ZOO, "mlp", Architecture("MLP", torch.nn.Tanh, (16,)))
    monkeypatch.setattr("torch._inductor.graph.GraphLowering.run", stop)
    case = prepare_case(Request(ZooModel("mlp"), exporter="torchscript"), 2, tmp_path)
    is_on = contender == "torch-max-autotune"
    with (
        inductor.patch(freezing=False, layout_optimization=True, fx_graph_cache=False),
        torch.backends.cudnn.flags(enabled=True),
        pytest.raises(RuntimeError, match=rf"lowering with \({is_on}, {is_on}\), graphs False"),
    ):
        time_on_cpu(contender, case)


def test_autotuning_times_with_the_whole_gpu_and_compiles_without_it(turns_taken, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.scheduler import Scheduler
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    timers = {
        benchmarker: "benchmark_gpu",
        AlgorithmSelectorCache: "benchmark_in_current_process",
        Scheduler: "benchmark_codegened_module",
    }
    for owner, name in (*timers.items(), (CachingAutotuner, "_precompile_config")):
        monkeypatch.setattr(owner, name, lambda *_: turns_taken.append("called"))
    with runners.timing_kernels_alone():
        for owner, name in timers.items():
            getattr(owner, name)()
        assert turns_taken == ["WHOLE_GPU", "called", "CPU"] * 3
        with turns.holding(turns.Need.WHOLE_GPU):
            turns_taken.clear()
            CachingAutotuner._precompile_config()
            (thread := threading.Thread(target=CachingAutotuner._precompile_config)).start()
            thread.join()
            assert turns_taken == ["CPU", "called", "WHOLE_GPU", "called"]


def test_max_autotune_searches_on_a_quiet_host(tmp_path, monkeypatch):
    solitary = {}

    async def do(self, label, job, verdict):
        if label.endswith("preparing"):
            return Outcome(job.work())
        solitary[label.split()[-1]] = job.is_solitary
        return Outcome(failure="not run")

    monkeypatch.setenv("ORT_TRITON_ZOO", str(tmp_path))
    monkeypatch.setitem(ZOO, "mlp", Architecture("MLP", torch.nn.Tanh, (16,)))
    monkeypatch.setattr(Run, "do", do)
    request = Request(ZooModel("mlp"), exporter="torchscript")
    expected = {"torch-compile": False, "torch-max-autotune": True}
    run_benchmark([(request, choose(expected))], Method("cpu"), Settings())
    assert solitary == expected


def test_max_autotune_has_its_own_columns_where_it_ran():
    results = results_of(
        *[(A, "ours-graph", 1.0), (A, "torch-compile", 9.0), (A, "torch-max-autotune", 8.0)],
        *[(A, "torch-max-autotune-lean", 7.0), (B, "ours-graph", 1.0), (B, "torch-compile", 1.8)],
    )
    summary = summarise(results)
    assert line_of(summary.partition("Model")[2], "a ")[-4:] == ["9.000", "7.000", "9.00x", "7.00x"]
    assert line_of(summary, "Geometric mean")[2:] == ["3.00x", "5.00x", "(1", "of", "2)"]
    assert "autotune" not in summarise(results_of((A, "ours-graph", 1.0)))


def test_ratios_use_the_best_ort_variant_that_worked():
    results = results_of(
        *[(A, "ours-graph", 1.0), (A, "ort-graph", 3.0), (A, "ort-graph-nhwc", 2.0)],
        *[(B, "ours-graph", 1.0), (B, "ort-graph", 4.5), (B, "torch-compile", 1.5)],
    )
    results.timings.append(Row(B, "ort-graph-nhwc", failure="it faulted"))
    summary = summarise(results)
    assert line_of(summary.partition("Model")[2], "a ")[-2:] == ["2.00x", "-"]
    assert line_of(summary, "Geometric mean")[2:] == ["3.00x", "1.50x", "(1", "of", "2)"]
    assert judged(results).problems() == ["b fp16 batch 1, ort-graph-nhwc: it faulted"]


@pytest.mark.parametrize(
    ("case", "contender", "fails"),
    [(A, "ort-graph-nhwc", False), (B, "ort-graph-nhwc", True), (A, "ours", True)],
)
def test_one_working_variant_of_ort_best_is_enough(case, contender, fails):
    results = results_of((A, "ort-graph", 2.0))
    results.timings.append(Row(case, contender, failure="unsupported"))
    assert has_failed(results) == fails
    assert f"{contender}: unsupported" in summarise(results)


def test_ort_default_stands_in_where_no_graph_runs_and_a_huge_ratio_is_capped():
    results = results_of((A, "untuned-graph", 1.0), (A, "ort-default", 40.0))
    results.timings += [Row(A, "ort-graph", failure="a node is on the CPU")]
    results.timings += results_of((B, "untuned-graph", 1.0), (B, "ort-graph", 1.8)).timings
    summary = summarise(results)
    assert "40.00x" in summary and "over 5x" in summary
    assert line_of(summary, "Geometric mean")[2:] == ["3.00x"]
    assert not has_failed(results)


def test_a_quantised_model_meets_the_cpu_provider_and_our_own_fp16():
    int8 = replace(A, model="a:qdq")
    times = {"untuned-graph": 1.0, "ort-default": 9.0, "ort-cpu": 7.0, "ort-graph": 8.0}
    results = results_of(*((int8, *each) for each in times.items()), (A, "untuned-graph", 1.5))
    line = line_of(summarise(results).partition("Model")[2], "a:qdq")
    assert line[-2:] == ["7.00x", "1.50x"]
    results.timings[0].figures.update(error=0.02, cosine=0.99, rounding_error=0.03)
    assert not has_failed(results)
    results.timings[0].figures["error"] = 0.04
    assert has_failed(results)


def test_each_float_model_is_entered_once_beside_its_quantised_forms():
    who = [CONTENDERS[name] for name in ("untuned-graph", "untuned", "ort-default")]
    asked = {"bert:qdq": (1, 8), "bert:dynamic": (8,), "bert": (1,)}
    entries = [(Request(find_model(n, seeded=True), "fp16", b), who) for n, b in asked.items()]
    added = [entry for entry in _with_float_models(entries) if entry not in entries]
    assert [(r.model, batch, c) for r, c in added for batch in r.batches] == [
        (ZooModel("bert"), 8, who[:1])
    ]
    with pytest.raises(ValueError, match="needs one of qdq"):
        find_model("bert:int3")


@pytest.mark.parametrize(
    ("form", "op", "samples"),
    [
        ("qdq", "QuantizeLinear", 4),
        ("qoperator", "QLinearMatMul", 4),
        ("dynamic", "MatMulInteger", 6),
    ],
)
def test_the_zoo_quantises_a_model_for_a_case(form, op, samples, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_ZOO", str(tmp_path))
    monkeypatch.setitem(ZOO, "mlp", Architecture("MLP", lambda: torch.nn.Linear(16, 8), (3, 16)))
    case = prepare_case(
        Request(find_model(f"mlp:{form}"), "fp16", exporter="torchscript"), 6, tmp_path
    )
    assert op in case.op_types
    assert (case.output_shapes, len(case.reference[0])) == ([(6, 3, 8)], samples)
    assert onnx.load(case.files.stock).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 6
    rivals = [
        name for name, each in CONTENDERS.items() if each.runtime != "ours" and applies(each, case)
    ]
    assert rivals == ["ort-default", "ort-cpu", "ort-graph"]
    assert 0 < case.rounding_error < 0.05
    assert time_on_cpu("ort-cpu", case)["rounding_error"] == case.rounding_error


def test_a_slow_contender_is_cut_off(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(measure, "time", clock)
    assert measure.time_runs(lambda: setattr(clock, "now", clock.now + 2), 200) == [2.0] * 3


def test_the_nodes_left_to_ort_are_counted_even_if_our_run_failed(tmp_path):
    text = """(float[N,2,2] x) => (float[?] y) {
        a = Det(x)  b = Relu(x)  c = Det(b)  u = Unique(a)  order = ArgMax(a)
        y = ScatterElements(c, order, u)
    }"""
    onnx.save(parse_model(text), path := tmp_path / "model.onnx")
    case = prepare_case(Request(path), 1, tmp_path)
    _, facts = make_form(CONTENDERS["untuned"].form, case, tmp_path / "rewritten.onnx")
    left = {"Det": 2, "Unique": 1, "ArgMax": 1, "ScatterElements": 1}
    assert facts == {"left": left, "core_left": 1}
    results = results_of()
    results.timings.append(Row(A, "untuned-graph", facts, "it cannot be captured"))
    assert re.search(r" 5 +1  2 Det, 1 ", summarise(results))


def test_our_error_is_held_to_stock_error():
    results = results_of((A, "ort-default", 2.0), (A, "ours", 1.0))
    assert not judged(results).problems()
    results.timings[1].figures["error"] = 1.6e-3
    assert has_failed(results)
    assert "above the limit of 1.50e-03" in judged(results).problems()[0]


def test_each_node_is_set_against_the_ceiling_that_binds_it():
    node = {"op_type": "Conv", "description": "1x8", "choice": "tile", "seconds": 8e-6}
    nodes = [
        node | {"name": "dense", "flops": 4e8, "bytes": 1e6},
        node | {"name": "thin", "flops": 1e6, "bytes": 2e6},
    ]
    ceilings = {"bytes_per_second": 1e12, "flops_per_second": 1e14}
    table = format_profile(Row(A, "nodes", {"tuned": True, "nodes": nodes} | ceilings))
    assert line_of(table, "dense")[3:7] == ["8.0", "4.0", "2.0", "math"]
    assert line_of(table, "thin")[3:7] == ["8.0", "2.0", "4.0", "memory"]
    assert line_of(table, "total")[1:] == ["16.0", "6.0", "2.7"]
    assert min(measure_ceilings("cpu", "fp32").values()) > 0


def test_ort_best_is_unknown_until_every_variant_has_had_its_turn():
    results = results_of((A, "ours-graph", 1.0), (A, "ort-graph", 3.0))
    results.timings.append(Row(A, "ort-graph-nhwc", failure=NOT_REACHED))
    assert "3.00x" not in summarise(results)
    assert has_failed(results)


def test_markdown_takes_each_case_whole_from_the_last_run_that_finished_it(tmp_path, capsys):
    other, files = replace(A, model="other"), [tmp_path / "first.json", tmp_path / "second.json"]
    first = results_of(
        *[(A, "ours-graph", 9.0), (A, "ort-graph", 9.0), (A, "torch-compile", 9.0)],
        *[(B, "untuned-graph", 1.0), (B, "ort-graph", 8.0), (other, "ort-graph", 7.0)],
    )
    save(first, files[0])
    later = results_of((A, "ours-graph", 1.0), (A, "untuned-graph", 1.1), (A, "ort-graph", 2.0))
    later.timings.append(Row(B, "ort-graph", failure=NOT_REACHED))
    save(later, files[1])

    assert run_command("bench", "a", "b", "--from", *files) == 0
    text = capsys.readouterr().out
    assert "other |" not in text
    assert (
        "| Model | Batch | Ours | Untuned | ORT best | vs ORT best | Untuned / tuned |\n"
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: |\n"
        "| a | 1 | 1.000 | 1.100 | 2.000 | 2.00x | 1.10x |\n"
        "| b † | 1 | 1.000 | - | 8.000 | 8.00x | - |\n"
        "| **Geometric mean** |  |  |  |  | **3.16x** | **1.10x (1 of 2)** |\n"
        "| **Worst row** |  |  |  |  | **2.00x** | **1.10x** |\n"
    ) in text
    run_command("bench", "b", "--from", *files)
    assert "Ours is untuned throughout." in capsys.readouterr().out

    with pytest.raises(ValueError, match="no such results for 'c'"):
        run_command("bench", "c", "--from", *files)
    save(replace(later, card="another card"), files[1])
    run_command("bench", "a", "--from", *files)
    text = capsys.readouterr().out
    assert re.findall(r"^(.* card),", text, re.MULTILINE) == ["a card", "another card"]
    assert "| a | 1 | 9.000 |" in text.partition("another card")[0]


def test_the_chart_is_drawn_from_stored_results(tmp_path):
    stored, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    rows = (A, "untuned-graph", 1.14), (A, "ort-graph", 4.56), (A, "ort-graph-nhwc", 7.89)
    save(results_of(*rows), stored)
    assert run_command("bench", "--from", stored, "--chart", chart) == 0
    drawing = chart.read_text()
    assert all(text in drawing for text in ("4.00x", "Your models", "a card", "untuned"))
    assert "The zoo" not in drawing and "torch.compile" not in drawing

    with pytest.raises(OSError, match="it is a folder"):
        run_command("bench", "--from", stored, "--chart", tmp_path)

    save(results_of(*rows[1:]), stored)
    with pytest.raises(ValueError, match="nothing to chart"):
        run_command("bench", "--from", stored, "--chart", chart)

    stored.write_text(json.dumps([1]))
    for other in (stored, ROOT / "benchmarks/ops.json"):
        with pytest.raises(ValueError, match="was not written by"):
            run_command("bench", "--from", other, "--chart", chart)


def test_the_chart_has_a_panel_for_each_group(tmp_path):
    files = [tmp_path / name for name in ("serving.json", "models.json")]
    gains = {"denoiser": 0.5, "a.onnx": 3.0, "swin_t": 2.0, "bert@512 eager": 40.0, "vit": 1.8}
    rows = [(replace(A, model=model), "ort-graph", gain) for model, gain in gains.items()]
    rows += [(case, "ours-graph", 1.0) for case, *_ in rows]
    save(results_of(*rows, (replace(A, model="vit"), "torch-compile", 1.5)), files[1])
    called, wrong = CaseName("vit", batch=1), CaseName("unet", batch=1)
    calls = [
        Row(called, ORT_DEFAULT, {"run_ms": 6.0}),
        Row(called, OURS, {"run_ms": 2.0}),
        Row(called, OURS_FP16, {"run_ms": 1.5}),
        Row(wrong, ORT_DEFAULT, {"run_ms": 6.0}),
        Row(wrong, OURS, {"run_ms": 1.0}, "its answer is wrong"),
        Row(CaseName("bert", precision="fp32"), "warm", {"new_ms": 1.0}),
    ]
    save(Results("another card", "2000-01-01", {}, {}, calls, "bench-serving"), files[0])

    panels = panels_of(load_stored(files, [], ["fp16"], serving=True))
    assert [(each.title, [round(x.mean, 2) for x in each.series]) for each in panels] == [
        ("The zoo", [3.0, 1.5]),
        ("The field", [2.0]),
        ("Held out", [0.5]),
        ("Your models", [3.0]),
        ("As users call it", [3.0, 4.0]),
    ]
    assert run_command("bench", "--from", *files, "--chart", chart := tmp_path / "chart.svg") == 0
    expected = "1.80x worst", "40x", "mean 1.50x (1 of 2)", "0.50x", "a card", "another card"
    assert all(text in chart.read_text() for text in expected)
    chosen = panels_of(load_stored(files, ["vit"], None, serving=True))
    assert [each.rows for each in chosen] == [["ViT-B/16"]] * 2
