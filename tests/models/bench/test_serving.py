import warnings

import numpy as np
import onnx
import pytest

from ort_triton import InferenceSession
from ort_triton.cli.commands import main
from ort_triton.models.bench.results import Results
from ort_triton.models.bench.serving import measures
from ort_triton.models.bench.serving.bundles import compare

from support.graphs import parse_model
from support.kernels import ON_GPU
from support.sessions import small_gemm

pytestmark = pytest.mark.filterwarnings("ignore:ort-triton is not using a GPU")


def bench(model, folder, *options):
    path, report = folder / "my modèl.onnx", folder / "résults.json"
    onnx.save(model, path)
    code = main(["bench-serving", str(path), "--json", str(report), "--precision=fp32", *options])
    rows = Results.load(report, "bench-serving").timings
    figures = {row.contender: row.figures for row in rows if row.case.model == str(path)}
    return code, figures, [row.failure for row in rows if row.failure]


def test_start_up_and_variants_of_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    options = "--gpu", "h100", "--parts", "start", "variants"
    code, figures, failures = bench(small_gemm(), tmp_path, *options)
    assert (code, failures) == (0, [])
    starts = [figures[name] for name in ("empty cache", "stock", "warm, rewritten file", "warm")]
    assert all(0 < start["opening_s"] < start["first_answer_s"] for start in starts)
    assert [start["kernels_compiled"] > 0 for start in starts] == [ON_GPU, False, False, False]
    assert (figures["warm"]["graph_run_ms"] is not None) == ON_GPU
    assert figures["variants"]["sizes"] == "batches 1 to 64"
    assert 1 <= figures["variants"]["most_per_layer"] <= 16
    assert figures["warm"]["slowest_new_size_ms"] == max(figures["warm"]["new_sizes_ms"]) > 0
    assert "slowest_new_size_ms" in capsys.readouterr().out


def test_a_model_with_no_open_size_is_refused(tmp_path):
    model = parse_model("(float[2,4] x) => (y) { y = Relu(x) }")
    code, _, failures = bench(model, tmp_path, "--parts", "start")
    assert (code, failures) == (1, ["the model's inputs have no open size"])


def test_a_misspelt_axis_is_refused(tmp_path, capsys):
    onnx.save(small_gemm(), path := tmp_path / "model.onnx")
    assert main(["bench-serving", str(path), "--parts=rewriting", "--dim=lenght=8"]) == 1
    assert "no model has an open axis named 'lenght'" in capsys.readouterr().err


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


def test_the_soak_sees_a_leak():
    kept = []

    class Leaking(InferenceSession):
        def run(self, *arguments):
            kept.append(b"x" * 2**22)
            warnings.warn("no graph", RuntimeWarning, stacklevel=1)
            return super().run(*arguments)

    figures = measures.soak(Leaking, runs=10, shapes=2)
    assert figures["runs_of_each_session"] == len(kept) // 2 == 10
    assert figures["host_growth_mib"] > 24
    assert "no graph" in figures["warnings"]
    assert figures["answers_changed_by_graphs"] == 0


def test_the_soak_sees_a_graph_that_changes_the_answer():
    class Stale(InferenceSession):
        def __init__(self, model, cuda_graph):
            super().__init__(model, cuda_graph=cuda_graph)
            self.offset = cuda_graph

        def run(self, *arguments):
            return [y + self.offset for y in super().run(*arguments)]

    assert measures.soak(Stale, runs=1, shapes=2)["answers_changed_by_graphs"] == 10


def test_a_model_with_an_open_length_is_soaked_itself(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    model = parse_model("(float[N,L,4] x) => (y) { y = Relu(x) }")
    code, figures, failures = bench(model, tmp_path, "--parts", "soak", "--soak-runs", "1")
    assert (code, failures) == (0, [])
    assert figures["soak"]["shapes"] == 500
    assert [len(figures["soak"][name]) for name in ("sweep_s", "host_mib", "gpu_mib")] == [5] * 3


def test_rewriting_is_measured(tmp_path):
    onnx.save(small_gemm(), path := tmp_path / "model.onnx")
    assert measures.rewriting(path, tmp_path)["cpu_s"] > 0
    assert list(measures.rewriting_growth([8])) == ["cpu_s_for_8_nodes"]
