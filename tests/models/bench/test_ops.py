import json
from dataclasses import replace

import pytest

from ort_triton import ep
from ort_triton.models.bench.ops import suite as op_bench
from ort_triton.models.bench.ops.cases import OpCase, all_cases, cases_matching
from ort_triton.models.bench.ops.results import Row, format_op_results
from ort_triton.models.sessions import default_device

from support.commands import run_command

SMALL = all_cases(lambda size: min(size, 4))
without_gpu = pytest.mark.skipif(ep.execution_mode() is ep.Mode.CUDA, reason="there is a GPU")


def small(*names):
    return [case for case in SMALL if case.name in names]


@without_gpu  # There, `ort-triton bench-ops` is the test.
def test_every_case_runs_and_agrees_with_its_baseline(tmp_path):
    results = op_bench.run_op_benchmark(SMALL, tmp_path / "ops.json")
    assert [(row.name, row.failures) for row in results.rows] == [(c.name, []) for c in SMALL]
    assert all(row.baseline and row.untuned for row in results.rows)
    stored = json.loads((tmp_path / "ops.json").read_text())
    assert stored["card"] == results.card
    assert stored["rows"][-1]["untuned"]["seconds"] == results.rows[-1].untuned.seconds
    table = format_op_results(results)
    assert all(case.name in table for case in SMALL)
    assert "ConvInteger+Transpose, on the CPU" in table


def test_traffic_and_arithmetic_are_counted_from_the_shapes():
    cases = small("AveragePoolGrad 2x2 fp16", "Gemm+residual fp16")
    gradient, gemm = op_bench.run_op_benchmark(cases).rows
    assert (gradient.bytes, gradient.flops) == (2 * 4 * 4 * (2 * 2 + 4 * 4), 0)
    assert (gemm.bytes, gemm.flops) == (2 * (4 * 16 + 4), 2 * 4**3)


@without_gpu
@pytest.mark.parametrize("case", small("ConvGradWeight 3x3 NHWC fp16", "Conv 3x3+ReLU NHWC fp16"))
def test_the_kernels_compiled_ahead_are_those_that_a_session_plans(case):
    contest = op_bench._Contest(case, Row(case.name, {}), default_device())
    contest.time_ours()
    assert contest.nodes[0][1].plan().launches == contest.plan.launches


def test_a_failing_case_is_reported_and_the_rest_go_on():
    (good,) = small("SmoothL1Loss none fp16")
    wrong = replace(good, in_torch=lambda x, target: good.in_torch(x, target) * 1.05)
    unfused = OpCase("Softmax", "y = Softmax(x)", {"x": (2, 3)})
    results = op_bench.run_op_benchmark([wrong, unfused, good])
    assert "differs from the baseline's" in results.rows[0].failures[0]
    assert results.rows[0].untuned is None
    assert "not one custom node" in results.rows[1].failures[0]
    assert not results.rows[2].failures
    assert "FAILED Softmax fp16, planning" in format_op_results(results)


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
