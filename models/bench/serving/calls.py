"""Models as most are published and called: an fp32 file with open sizes, and `run()` on arrays."""

from __future__ import annotations

import pickle
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ...feeds import Feeds, describe_shapes
from ...sessions import check_that_kernels_ran
from ...validate.precisions import ModelFiles
from ...validate.requests import Request
from ...workers.turns import Need, wait_for
from ...zoo.catalog import ZooModel
from ...zoo.export import exported
from ..models.cases import decoys_of
from ..models.measure import WRONG, time_runs
from ..results import Figures
from .answers import Answer, verdict
from .machine import keep_until_weighed, outlast_background, take_machine
from .served import Opener, Served

_OPSET = 17
_RUNS_TO_SETTLE = 5
_MOST_RUNS = 200
_BACKGROUND_SECONDS = 45
_LEAST_LIMIT = 0.02


@dataclass(frozen=True)
class Call:
    path: Path
    feeds: Feeds
    stock_answer: Path
    """Where stock ONNX Runtime's worker leaves it for ours, with the error that they may have."""


def call_of_zoo(model: ZooModel, folder: Path) -> Call:
    path = exported(model, exporter="torchscript", opset=_OPSET)
    feeds = Request(model).feeds(
        ModelFiles("fp32", path, path, path), model.architecture.batch or 1
    )
    return Call(path, feeds, folder / "answer")


def call_of_file(served: Served, folder: Path) -> Call:
    return Call(served.path, served.feeds(served.usual), folder / "answer")


def time_stock(call: Call, opener: Opener) -> Figures:
    figures, answer, other = _time(call, opener)
    # With seeded weights, the answer to other inputs may be closer than `WRONG`.
    limit = min(max(other.error(answer) / 2, _LEAST_LIMIT), WRONG)
    call.stock_answer.write_bytes(pickle.dumps((answer, limit)))
    return figures


def time_ours(call: Call, opener: Opener) -> Figures:
    with warnings.catch_warnings(record=True) as said:
        figures, answer, _ = _time(call, opener)
    check_that_kernels_ran()
    figures["warnings"] = [str(warning.message) for warning in said]
    if not call.stock_answer.exists():
        return figures | {"failure": "there is no answer of ONNX Runtime's to compare with"}
    stock, limit = pickle.loads(call.stock_answer.read_bytes())
    return figures | verdict([answer.error(stock)], limit)


def _time(call: Call, opener: Opener) -> tuple[Figures, Answer, Answer]:
    """The times, the answer, and that to other values. Those go first, to expose a stale replay."""
    wait_for(Need.SHARED_GPU)
    keep_until_weighed(session := opener(call.path))
    decoys = decoys_of(call.feeds)
    other = Answer.of(session.run(None, decoys))
    for feeds in (decoys, call.feeds):
        for _ in range(_RUNS_TO_SETTLE):
            session.run(None, feeds)
    run = partial(session.run, None, call.feeds)
    has_ended = outlast_background(run, _BACKGROUND_SECONDS)
    take_machine()
    seconds = time_runs(run, _MOST_RUNS)
    low, median, high = np.percentile(seconds, [10, 50, 90]) * 1e3
    times = {"run_ms": median, "p10_ms": low, "p90_ms": high, "runs": len(seconds)}
    facts = {"shapes": describe_shapes(call.feeds), "background_ended": has_ended}
    return times | facts, Answer.of(run()), other
