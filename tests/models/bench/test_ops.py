import json
import pickle
from dataclasses import replace
from functools import partial

import pytest

from ort_triton import ep
from ort_triton.models.bench.ops.cases import OpCase, all_cases, cases_matching
from ort_triton.models.bench.ops.measure import time_case
from ort_triton.models.bench.ops.suite import format_op_results, run_op_benchmark
from ort_triton.models.sessions import default_device
from ort_triton.models.workers.run import Settings

from support.commands import run_command

SMALL = all_cases(lambda size: min(size, 4))
without_gpu = pytest.mark.skipif(ep.execution_mode() is ep.Mode.CUDA, reason="there is a GPU")


def small(*names):
    return [case for case in SMALL if case.name in names]


@without_gpu  # There, `ort-triton bench-ops` is the test.
def test_every_case_runs_and_agrees_with_its_baseline():
    rows = {case.name: time_case(case, "cpu") for case in pickle.loads(pickle.dumps(SMALL))}
    assert {name: row.failures for name, row in rows.items()} == {c.name: [] for c in SMALL}
    assert all(row.baseline and row.untuned for row in rows.values())
    assert "ConvInteger+Transpose, on the CPU" in rows["ConvInteger 3x3 NHWC uint8"].baseline.what

    gradient, gemm = rows["AveragePoolGrad 2x2 fp16"], rows["Gemm+residual fp16"]
    assert (gradient.bytes, gradient.flops) == (2 * 4 * 4 * (2 * 2 + 4 * 4), 0)
    assert (gemm.bytes, gemm.flops) == (2 * (4 * 16 + 4), 2 * 4**3)


def test_a_failing_case_is_reported_and_the_rest_go_on(tmp_path):
    (good,) = small("SmoothL1Loss none fp16")
    wrong = replace(good, in_torch=partial(good.in_torch, beta=1.1))
    unfused = OpCase("Softmax", "y = Softmax(x)", {"x": (2, 3)})
    settings = Settings(tmp_path / "ops.json")
    results = run_op_benchmark([wrong, unfused, good], default_device(), settings)
    assert "differs from the baseline's" in results.rows[0].failures[0]
    assert results.rows[0].untuned is None
    assert not results.rows[2].failures
    assert "FAILED Softmax fp16, it is not one custom node" in format_op_results(results)

    stored = json.loads(settings.json_path.read_text())
    assert (stored["card"], stored["bytes_per_second"]) == (results.card, results.bytes_per_second)
    assert stored["rows"][-1]["untuned"]["seconds"] == results.rows[-1].untuned.seconds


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
