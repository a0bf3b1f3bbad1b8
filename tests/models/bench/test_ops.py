import pickle
from dataclasses import replace
from functools import partial

import pytest

from ort_triton import ep
from ort_triton.models.bench.ops.cases import OpCase, all_cases, cases_matching
from ort_triton.models.bench.ops.measure import time_case
from ort_triton.models.bench.ops.suite import format_op_results, run_op_benchmark
from ort_triton.models.bench.results import Results
from ort_triton.models.sessions import default_device
from ort_triton.models.workers.run import Settings

from support.models.commands import run_command

SMALL = all_cases(lambda size: min(size, 4))
without_gpu = pytest.mark.skipif(ep.execution_mode() is ep.Mode.CUDA, reason="there is a GPU")


def small(*names):
    return [case for case in SMALL if case.name in names]


@without_gpu  # There, `ort-triton bench-ops` is the test.
def test_every_case_runs_and_agrees_with_its_baseline():
    rows = [row for case in pickle.loads(pickle.dumps(SMALL)) for row in time_case(case, "cpu")]
    assert not [row.problem for row in rows if row.failure]
    assert [row.contender for row in rows] == ["plan", "baseline", "untuned"] * len(SMALL)
    figures = {(row.case.model, row.contender): row.figures for row in rows}
    integer = figures["ConvInteger 3x3 NHWC uint8", "baseline"]
    assert "ConvInteger+Transpose, on the CPU" in integer["what"]

    gradient, gemm = (
        figures[f"{op} fp16", "plan"] for op in ("AveragePoolGrad 2x2", "Gemm+residual")
    )
    assert (gradient["bytes"], gradient["flops"]) == (2 * 4 * 4 * (2 * 2 + 4 * 4), 0)
    assert (gemm["bytes"], gemm["flops"]) == (2 * (4 * 16 + 4), 2 * 4**3)


def test_a_failing_case_is_reported_and_the_rest_go_on(tmp_path):
    (good,) = small("SmoothL1Loss none fp16")
    wrong = replace(good, label="wrong", in_torch=partial(good.in_torch, beta=1.1))
    unfused = OpCase("Det", "y = Det(x)", {"x": (2, 3, 3)}, dtype="float32")
    settings = Settings(tmp_path / "ops.json")
    results = run_op_benchmark([wrong, unfused, good], default_device(), settings)
    rows = {case.model: rows for case, rows in results.by_case().items()}
    assert "differs from the baseline's" in rows[wrong.name]["untuned"].failure
    assert not any(row.failure for row in rows[good.name].values())
    report = format_op_results(results)
    assert "FAILED Det fp32, plan: it is not one custom node" in report
    assert f"\n{good.name} " in report and f"\n{wrong.name} " not in report
    assert Results.load(settings.json_path, "bench-ops").timings[-1] == results.timings[-1]


def test_cases_are_chosen_by_name():
    assert len({case.name for case in SMALL}) == len(SMALL)
    assert [case.name for case in cases_matching("^leaky")] == ["LeakyRelu fp16", "LeakyRelu fp32"]
    with pytest.raises(ValueError, match=r"no case matches 'nothing'.*LeakyRelu"):
        run_command("bench-ops", "--only", "nothing")
    with pytest.raises(ValueError, match="not a regular expression"):
        run_command("bench-ops", "--only", "(")


@without_gpu
def test_the_command_needs_a_gpu():
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        run_command("bench-ops")
