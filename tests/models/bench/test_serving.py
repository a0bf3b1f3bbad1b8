import warnings

import numpy as np
import onnx
import pytest

from ort_triton.cli.commands import main
from ort_triton.models.bench.results import CaseName, Results, Row
from ort_triton.models.bench.serving import calls, cpu_parts, report, soak, streams
from ort_triton.models.bench.serving.answers import Answer
from ort_triton.models.bench.serving.bundles import compare
from ort_triton.models.bench.serving.served import with_sizes
from ort_triton.models.sessions import open_reference
from ort_triton.models.zoo.catalog import ZooModel

from support.graphs import parse_model
from support.kernels import ON_GPU
from support.models.small_zoo import shrink_transformers
from support.sessions import small_gemm

pytestmark = pytest.mark.filterwarnings("ignore:ort-triton is not using a GPU")


def saved(model, folder, name="my modèl.onnx"):
    onnx.save(model, path := folder / name)
    return path


def bench(model, folder, *options):
    path, stored = saved(model, folder), folder / "résults.json"
    code = main(["bench-serving", str(path), "--json", str(stored), "--precision=fp32", *options])
    rows = Results.load(stored, "bench-serving").timings
    figures = {row.contender: row.figures for row in rows}
    return code, figures, [row.failure for row in rows if row.failure]


@pytest.fixture
def any_session(monkeypatch):
    """For tests of the measuring itself, whose sessions are stock ones that misbehave."""
    for module in (calls, soak, streams):
        monkeypatch.setattr(module, "check_that_kernels_ran", lambda: None)
    monkeypatch.setattr(streams, "outlast_background", lambda *_, **__: True)

    def opener(change):
        class Session:
            def __init__(self, model):
                self.session, self.runs = open_reference(model), 0

            def run(self, names, feeds):
                self.runs += 1
                return change(self, self.session.run(names, feeds))

        return Session

    return opener


def test_the_parts_of_two_groups_of_files(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    other = saved(parse_model("(float[N,L,4] x) => (y) { y = Relu(x) }"), tmp_path, "other.onnx")
    options = "--gpu=h100", "--requests=5", "--soak-runs=40", "--parts", "start", "shapes", "calls"
    also = f"--also={other} --parts soak variants --dim L=8-32:8"
    code, figures, failures = bench(small_gemm(), tmp_path, *options, also)
    assert (code, failures) == (0, [])

    starts = [figures[name] for name in ("empty cache", "warm", "stock")]
    assert all(0 < start["opening_s"] < start["first_answer_s"] for start in starts)
    assert [start["kernels_compiled"] > 0 for start in starts[:2]] == [ON_GPU, False]
    assert [start["timed_imports"] for start in starts[1:]] == [0, 0]
    for name in ("empty cache", "warm", "stock, HEURISTIC", "stock, DEFAULT"):
        assert len(figures[name]["each_new_ms"]) == 5
        assert 0 < figures[name]["new_ms"] <= figures[name]["worst_ms"]
        assert figures[name]["error"] < 1e-2
    assert figures["ours"]["error"] < 1e-2 and 0 < figures["ours-fp16"]["error"] < 1e-2
    assert figures["soak"]["runs"] >= 40 and figures["soak"]["wrong_answers"] == 0
    assert figures["memory, ours"]["shapes"] == figures["memory, stock"]["shapes"] == 4
    assert figures["variants"]["sizes"] == "L 8 to 32"
    assert 1 <= figures["variants"]["most_per_layer"] <= 16
    printed = capsys.readouterr().out
    assert all(bound in printed for bound in ("<= 150 ms", "<= 0.3 s", ">= 4.5x", "<= 8 MiB"))


def test_a_model_with_no_open_size_is_refused(tmp_path):
    model = parse_model("(float[2,4] x) => (y) { y = Relu(x) }")
    code, _, failures = bench(model, tmp_path, "--parts", "shapes")
    assert (code, failures) == (1, ["the model's inputs have no open size"])


def test_a_misspelt_axis_is_refused(tmp_path, capsys):
    path = saved(small_gemm(), tmp_path)
    assert main(["bench-serving", str(path), "--parts=rewriting", "--dim=lenght=8"]) == 1
    assert "no model has an open axis named 'lenght'" in capsys.readouterr().err


def test_which_axes_change(tmp_path):
    text = "(float[N,H,W] x, float[N,?] z) => (y, w) { y = Relu(x) w = Relu(z) }"
    path = saved(parse_model(text), tmp_path)
    together = with_sizes(path, {}, {"z": [[2], [7]]})
    assert together.usual == {"x": (2, 128, 128), "z": (2, 7)}
    assert together.describe_sizes() == "lengths 1 to 512"
    apart = with_sizes(path, {"H": [3, 5, 7], "W": [4]}, {"z": [[1, 2], [9]]})
    every = [apart.usual, *apart.others(100)]
    assert sorted((each["x"], each["z"]) for each in every) == [
        ((n, h, 4), (n, 9)) for n in (1, 2) for h in (3, 5, 7)
    ]
    assert with_sizes(saved(small_gemm(), tmp_path, "gemm"), {}, {}).count == 64
    with pytest.raises(ValueError, match="axis 1 of input 'z' has no size"):
        with_sizes(path, {}, {})
    with pytest.raises(ValueError, match="which --shape does not fit"):
        with_sizes(path, {}, {"z": [[1]]})


def test_no_request_of_either_stream_has_come_before(tmp_path):
    served = with_sizes(path := saved(small_gemm(), tmp_path), {}, {})
    cold, warm = streams.two_streams(served, path, 60)
    assert sorted(each["x"][0] for each in (served.usual, *cold.shapes, *warm.shapes)) == [
        *range(1, 65)
    ]


@pytest.mark.parametrize("wrong_run", [None, 2, 16])
def test_a_stream_is_checked_when_new_and_when_steady(wrong_run, any_session, tmp_path):
    served = with_sizes(path := saved(small_gemm(), tmp_path), {}, {})
    opener = any_session(lambda session, ys: [-ys[0]] if session.runs == wrong_run else ys)
    stream, _ = streams.two_streams(served, path, 2)
    figures = streams.serve_ours(served, opener, tmp_path / "imports", stream)
    assert ("failure" in figures) == bool(wrong_run) and figures["seen_ms"] > 0


def test_a_call_that_repeats_its_first_answer_is_wrong(any_session, tmp_path):
    call = calls.call_of_file(with_sizes(saved(small_gemm(), tmp_path), {}, {}), tmp_path)
    calls.time_stock(call, open_reference)
    stale = any_session(lambda session, ys: vars(session).setdefault("first", ys))
    assert "an answer is wrong" in calls.time_ours(call, stale)["failure"]


def test_a_zoo_model_is_called_as_most_are_published(monkeypatch, tmp_path):
    shrink_transformers(monkeypatch, tmp_path)
    call = calls.call_of_zoo(ZooModel("bert"), tmp_path)
    model = onnx.load(call.path)
    assert [each.version for each in model.opset_import] == [17]
    axes = model.graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param for axis in axes] == ["batch", "sequence"]
    assert call.feeds["input_ids"].shape == (1, 128)


def test_a_sample_of_a_large_answer_meets_every_column():
    right = np.zeros((50_000, 6), np.float32)
    for column in range(6):
        wrong = right.copy()
        wrong[:, column] = 1
        assert Answer.of([wrong]).error(Answer.of([right])) > 1


def test_figures_are_judged_by_their_targets():
    rows = {
        ("a", "ort-default"): {"run_ms": 20},
        ("a", "ours"): {"run_ms": 1},
        ("b", "ort-default"): {"run_ms": 5},
        ("b", "ours"): {"run_ms": 4},
        ("c", "empty cache"): {"new_ms": 5, "seen_ms": 2, "worst_ms": 99, "first_answer_s": 9},
        ("c", "warm"): {"new_ms": 3, "seen_ms": 2, "worst_ms": 999, "first_answer_s": 1.5},
        ("c", "stock"): {"first_answer_s": 1},
        ("c", "stock, HEURISTIC"): {"new_ms": 90},
        ("c", "stock, DEFAULT"): {"new_ms": 180},
        ("c", "memory, ours"): {"peak_bytes": 3 << 20},
        ("c", "memory, stock"): {"peak_bytes": 2 << 20},
    }
    timings = [Row(CaseName(model), label, figures) for (model, label), figures in rows.items()]
    timings.append(Row(CaseName("a"), "ours-fp16", {"run_ms": 0.1}, "an answer is wrong"))
    found = report.targets(Results("", "", {}, {}, timings))
    assert {each.what: (round(each.value, 6), each.is_met) for each in found} == {
        "warm: new over seen shape": (1.5, True),
        "warm: new shape, vs ORT's best": (30, True),
        "empty cache: new over seen shape": (2.5, False),
        "empty cache: new shape, vs ORT's best": (18, False),
        "empty cache: worst request": (99, True),
        "warm: first answer, after ORT's": (0.5, False),
        "no options: geometric mean": (5, True),
        "no options: the same, each at most 5x": (2.5, False),
        "no options: the worst": (1.25, False),
        "GPU memory over ORT's": (1, False),
    }


def test_the_soak_sees_a_leak(any_session):
    kept = []

    def leak(session, outputs):
        kept.append(b"x" * 2**20)
        warnings.warn("no graph", RuntimeWarning, stacklevel=1)
        return outputs

    figures = soak.soak(any_session(leak), runs=40)
    assert figures["runs"] == len(kept) >= 40
    assert figures["host_growth_mib"] > len(kept) / 2
    assert "no graph" in figures["warnings"] and "failure" not in figures


def test_the_soak_sees_a_kept_result_that_is_overwritten(any_session):
    def reuse(session, outputs):
        if session.runs == 4:  # The first that is kept.
            session.kept = outputs[0]
        elif hasattr(session, "kept"):
            session.kept.fill(np.nan)
        return outputs

    assert soak.soak(any_session(reuse), runs=20)["failure"] == "1 answers were wrong"


@pytest.mark.gpu
def test_a_bundle_is_timed_beside_the_usual_library(tmp_path):
    code, figures, failures = bench(small_gemm(), tmp_path, "--parts", "bundle")
    assert (code, failures) == (0, [])
    assert figures["bundle"]["identical"] and figures["bundle"]["graph_ratio"] > 0


def stand_in_host(seconds, answer=0.0, imported=()):
    def call(method, *arguments):
        if method == "run":
            np.savez(arguments[1], y=np.float32(answer))
            return {"launches": 1, "imported": imported}
        if method == "bind" and arguments[2].get("enable_cuda_graph"):
            raise RuntimeError("cannot capture")
        return seconds

    return call


def test_comparing_hosts_notices_other_bits_and_a_host_that_has_python(tmp_path):
    feeds, usual = {"x": np.zeros(2)}, stand_in_host(0.5)
    figures = compare(stand_in_host(1.0), usual, feeds, tmp_path)
    assert (figures["identical"], figures["bundle_ms"], figures["ratio"]) == (True, 1000, 2)
    assert figures["graph_failure"] == "cannot capture"
    assert not compare(stand_in_host(1.0, answer=-0.0), usual, feeds, tmp_path)["identical"]
    with pytest.raises(RuntimeError, match="did not run on their own"):
        compare(stand_in_host(1.0, imported=["torch"]), usual, feeds, tmp_path)


def test_rewriting_is_measured(tmp_path):
    onnx.save(small_gemm(), path := tmp_path / "model.onnx")
    assert cpu_parts.rewriting(path, tmp_path)["cpu_s"] > 0
    assert list(cpu_parts.rewriting_growth([8])) == ["cpu_s_for_8_nodes"]
