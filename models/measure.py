"""What a benchmark's workers do. Each prepares alongside others, then takes its turn alone."""

from __future__ import annotations

import gc
import importlib
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from .. import ep
from ..graph_rewrites import rewrite_model
from .cases import Case
from .contenders import Contender
from .feeds import Feeds
from .roofline import measure_ceilings
from .runners import BoundSession, CompiledModule, Runner
from .sessions import open_session
from .workers import ask_for_quiet, wait_for_turn
from .zoo import ZooModel

WRONG = 0.1
"""No rounding explains this relative error, so such a contender's time does not count."""

_WARM_UP_RUNS = 5
_WARM_UP_SECONDS = 0.15
_TUNING_TIME = "tuning-seconds"


def time_contender(
    contender: Contender, case: Case, device: str, runs: int, folder: Path, tuning_folder: Path
) -> dict[str, Any]:
    """The measured fields of a `results.Timing`."""
    # Warming up on other inputs proves that the timed runs are what wrote the checked outputs.
    decoys = {name: _decoy(array) for name, array in case.feeds.items()}
    runner: Runner
    if contender.runtime == "torch":
        assert isinstance(case.model, ZooModel)
        runner = module = CompiledModule(case.model, case.precision, device, decoys)
        fields: dict[str, Any] = {"first_run_seconds": module.first_run_seconds}
    else:
        runner, fields = _start_session(contender, case, device, decoys, folder, tuning_folder)

    for _ in range(_WARM_UP_RUNS):
        runner.run()
    ask_for_quiet()
    runner.load(case.feeds)
    low, median, high = np.percentile(_time_runs(runner, runs), [10, 50, 90]) * 1e3
    error = case.error_of(runner.outputs())
    if error > WRONG:
        raise RuntimeError(f"its output is wrong: the error against fp32 is {error:.2g}")
    return fields | {"median_ms": median, "p10_ms": low, "p90_ms": high, "error": error}


def tune_case(case: Case, device: str, folder: Path, tuning_folder: Path) -> float:
    """Fill the cache for the tuned contenders. The time covers all that `ort-triton tune` does."""
    model = _prepare_ours(case, folder)
    wait_for_turn()
    ask_for_quiet()
    start = time.perf_counter()
    ep.tune(_planned_nodes(model, case, device))
    seconds = time.perf_counter() - start
    (tuning_folder / _TUNING_TIME).write_text(str(seconds))
    return seconds


def profile_case(case: Case, device: str, folder: Path, tuning_folder: Path) -> dict[str, Any]:
    """The measured fields of a `results.Profile`."""
    model = _prepare_ours(case, folder)
    wait_for_turn()
    ask_for_quiet()
    nodes = [asdict(node) for node in ep.profile(_planned_nodes(model, case, device))]
    tuned = (tuning_folder / _TUNING_TIME).exists()
    return {"tuned": tuned, "nodes": nodes, **measure_ceilings(device, case.precision)}


def _start_session(
    contender: Contender, case: Case, device: str, feeds: Feeds, folder: Path, tuning_folder: Path
) -> tuple[Runner, dict[str, Any]]:
    """Create and first run a session, waiting for the turn as late as is harmless."""
    ours = contender.runtime == "ours"
    model = _prepare_ours(case, folder) if ours else case.stock
    fields: dict[str, Any] = {}
    if device == "cuda":
        ep.preload_cuda_libraries()
    if contender.tuned:
        wait_for_turn()  # Tuning has an earlier turn.
        if not (tuning_folder / _TUNING_TIME).exists():
            raise RuntimeError("tuning failed")
        fields["tuning_seconds"] = float((tuning_folder / _TUNING_TIME).read_text())

    start = time.perf_counter()
    session = open_session(model, device, with_library=ours, cuda_options=contender.cuda_options)
    runner = BoundSession(session, device, feeds, case.output_shapes)
    waited = 0.0 if ours else wait_for_turn()  # cuDNN times its kernels in the first run.
    runner.run()
    fields["first_run_seconds"] = time.perf_counter() - start - waited
    if ours:
        if device == "cuda" and not ep.launch_count():
            raise RuntimeError("no kernel of ours ran")
        if not contender.tuned:
            wait_for_turn()
    return runner, fields


def _prepare_ours(case: Case, folder: Path) -> Path:
    """Rewrite the model, and get the slow imports done before the turn and any clock."""
    importlib.import_module(".tuning", ep.__name__)
    path = folder / "rewritten.onnx"
    rewrite_model(case.original, path, precision=case.conversion)
    return path


def _planned_nodes(model: Path, case: Case, device: str) -> Any:
    session = open_session(model, device, with_library=True)
    with ep.record_nodes() as nodes:
        session.run(None, case.feeds)
    return nodes


def _decoy(array: np.ndarray) -> np.ndarray:
    return np.asarray(array / -2, array.dtype) if array.dtype.kind == "f" else array


def _time_runs(runner: Runner, runs: int) -> list[float]:
    gc.disable()
    try:
        warm_at = time.perf_counter() + _WARM_UP_SECONDS  # An idle GPU's clocks are low.
        while time.perf_counter() < warm_at:
            runner.run()
        seconds = []
        for _ in range(runs):
            start = time.perf_counter()
            runner.run()
            seconds.append(time.perf_counter() - start)
        return seconds
    finally:
        gc.enable()
