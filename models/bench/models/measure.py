"""What a benchmark's workers do. They share the machine, except while they time something."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime as ort

from .... import ep
from ....ep.compile import compiler
from ....ep.tuning import tuner
from ...sessions import check_that_kernels_ran, open_session, planned_nodes
from ...workers.turns import Need, all_cores, clock, holding, in_background, wait_for
from ...zoo.catalog import LEAN
from ..host import measure_ceilings
from ..results import Figures
from .cases import Case, decoys_of
from .contenders import ORT_CPU, Contender
from .runners import BoundSession, CompiledModule, Runner

WRONG = 0.1
"""No rounding explains this relative error, so such a contender's time does not count."""

WARM_UP_RUNS = 5

_WARM_UP_SECONDS = 0.1
_ENOUGH_SECONDS = 0.2
_FEWEST_RUNS = 30
_MOST_SECONDS = 1.0
_FEWEST_SLOW_RUNS = 3


def time_contender(
    contender: Contender, case: Case, model: Path, device: str, runs: int
) -> Figures:
    with sharing_gpu(device):
        # Warming up on other inputs proves that the timed runs are what wrote the checked outputs.
        runner, first_run_seconds = _start(contender, case, model, device)
        for _ in range(0 if _leans_on_cpu(contender, case) else WARM_UP_RUNS):
            runner.run()
        runner.load(case.feeds)
    wait_for(Need.WHOLE_MACHINE)
    seconds = time_runs(runner.run, runs)
    outputs = runner.outputs()
    _kept.append(runner)
    refuse_if_wrong(error := case.error_of(outputs), case.rounding_error or 0.0)
    accuracy = {"error": error, "cosine": case.cosine_of(outputs)}
    if case.rounding_error is not None:
        accuracy["rounding_error"] = case.rounding_error
    return summary_of(seconds) | accuracy | {"first_run_seconds": first_run_seconds}


def refuse_if_wrong(error: float, rounding_error: float = 0.0) -> None:
    if error > max(WRONG, rounding_error):
        raise RuntimeError(f"its output is wrong: the error against fp32 is {error:.2g}")


def summary_of(seconds: Sequence[float]) -> Figures:
    low, median, high = np.percentile(seconds, [10, 50, 90]) * 1e3
    return {"median_ms": median, "p10_ms": low, "p90_ms": high, "runs": len(seconds)}


def tune_case(case: Case, model: Path, device: str) -> float:
    """Fill the cache for the tuned contenders. The time covers all that `ort-triton tune` does."""
    with sharing_gpu(device):
        start = clock()
        nodes = planned_nodes(model, device, case.feeds)
        in_background(tuner.compiled_contests, nodes)
        with holding(Need.WHOLE_GPU):
            ep.tune(nodes)
        return clock() - start


def profile_case(contender: Contender, case: Case, model: Path, device: str) -> Figures:
    with sharing_gpu(device):
        nodes = planned_nodes(model, device, case.feeds)
    wait_for(Need.WHOLE_MACHINE)
    profile = {"tuned": contender.tuned, "nodes": [asdict(node) for node in ep.profile(nodes)]}
    return profile | measure_ceilings(device, case.files.precision)


_kept: list[Runner] = []
"""A runner's memory stays taken until the parent has read it and ends the process."""


@contextmanager
def sharing_gpu(device: str) -> Iterator[None]:
    """A session's first run mostly compiles, and others' GPU turns need not wait for that."""
    wait_for(Need.SHARED_GPU)
    if device == "cuda":
        ep.preload_cuda_libraries()
    with patch.object(compiler, "compile_ahead", partial(in_background, compiler.compile_ahead)):
        yield


def _leans_on_cpu(contender: Contender, case: Case) -> bool:
    """The CUDA provider leaves most integer ops to the CPU, unless a graph rules that out."""
    return case.files.is_quantized and contender.runtime == "ort" and not contender.cuda_options


def _start(contender: Contender, case: Case, model: Path, device: str) -> tuple[Runner, float]:
    """A runner that has run once on the decoys, and how long that took."""
    decoys = decoys_of(case.feeds)
    if contender.runtime == "torch":
        assert case.module
        attention = LEAN if contender.is_lean else case.module.attention
        zoo_model = replace(case.module, attention=attention)
        module = CompiledModule(
            zoo_model, case.files.precision, device, decoys, contender.torch_mode
        )
        return module, module.first_run_seconds

    ours, start = contender.runtime == "ours", clock()
    device, options = "cpu" if contender.name == ORT_CPU else device, contender.cuda_options
    if _leans_on_cpu(contender, case):
        session = _open_on_all_cores(model, device)
    else:
        session = open_session(model, device, with_library=ours, cuda_options=options)
    runner = BoundSession(session, device, decoys, case.output_shapes)
    # Conv asks cuDNN's heuristics for a kernel, but FusedConv times the candidates.
    with holding(Need.WHOLE_GPU if "FusedConv" in case.op_types else Need.SHARED_GPU):
        runner.run()
    if ours and device == "cuda":
        check_that_kernels_ran()
    return runner, clock() - start


def _open_on_all_cores(model: Path, device: str) -> ort.InferenceSession:
    """A session's threads keep the cores that they start with."""
    share, cores = os.sched_getaffinity(0), all_cores()
    options = ort.SessionOptions()
    options.intra_op_num_threads = len(cores)
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Others are timed next.
    # It acts only on CPUs whose 8-bit products would otherwise saturate, and be judged wrong.
    options.add_session_config_entry("session.x64quantprecision", "1")
    os.sched_setaffinity(0, cores)
    try:
        return open_session(model, device, options=options)
    finally:
        os.sched_setaffinity(0, share)


def time_runs(run: Callable[[], object], runs: int) -> list[float]:
    gc.disable()
    try:
        warm_at = time.perf_counter() + _WARM_UP_SECONDS  # An idle GPU's clocks are low.
        while time.perf_counter() < warm_at:
            run()
        seconds: list[float] = []
        began = time.perf_counter()
        for _ in range(runs):
            start = time.perf_counter()
            fewest = _FEWEST_SLOW_RUNS if start > began + _MOST_SECONDS else _FEWEST_RUNS
            if start > began + _ENOUGH_SECONDS and len(seconds) >= fewest:
                break
            run()
            seconds.append(time.perf_counter() - start)
        return seconds
    finally:
        gc.enable()
