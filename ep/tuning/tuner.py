"""Finds the fastest of each planner's candidates, and profiles nodes."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ...ops.planning.plan import Plan
from ...ops.planning.registry import Call
from ..bridge.answers import record_nodes as record_nodes
from ..compile.compiler import compile_ahead
from ..compile.progress import progress
from ..compile.variants import CompileError
from ..host.executable import variants_of
from ..planning import choices
from ..planning.fitting import fits, fitted
from .workbench import Workbench, agree

# Timing a node alone misjudges it a little, so a smaller gain over the default is not taken.
_LEAST_GAIN = 0.003
_LEAST_SECONDS_SAVED = 0.25e-6

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuned:
    name: str
    choice: str
    default_seconds: float
    seconds: float


def tune(nodes: Sequence[tuple[str, Call]], compare_all: bool = False) -> list[Tuned]:
    """Store the fastest correct candidate of each distinct node. New sessions then use it.

    With `compare_all` the losers' outputs are checked too, which finds a miscompiled one.
    """
    contests = compiled_contests(nodes)
    results = []
    for key, contest in progress(contests.items(), "Timing nodes", len(contests)):
        start = time.perf_counter()
        results.append(tuned := _find_winner(*contest, compare_all))
        choices.store(key, tuned.choice)
        _log.info(
            "tuned node %r in %.2f s: %s takes %.1f us, and the default %.1f us",
            *(tuned.name, time.perf_counter() - start, tuned.choice),
            *(1e6 * tuned.seconds, 1e6 * tuned.default_seconds),
        )
    return results


def compiled_contests(nodes: Sequence[tuple[str, Call]]) -> dict[str, tuple[str, Call, list[Plan]]]:
    """By key, each distinct node that has a choice, with a plan for every candidate.

    The plans start with the first that fits the GPU, which is what runs without tuning.
    """
    compile_ahead(variant for _, call in nodes for variant in variants_of(call.plan()))
    contests: dict[str, tuple[str, Call, list[Plan]]] = {}
    for name, call in nodes:
        call = replace(call, last_resort=fitted(call, call.plan()).last_resort)
        default = call.plan()
        key = choices.key_of(call, default)
        if len(default.candidates) > 1 and default.launches and key not in contests:
            plans = [*itertools.dropwhile(lambda plan: not fits(plan), call.plans())]
            contests[key] = name, call, plans or [default]
    compile_ahead(v for _, _, plans in contests.values() for p in plans for v in variants_of(p))
    return contests


def _find_winner(name: str, call: Call, plans: Sequence[Plan], compare_all: bool) -> Tuned:
    """`plans` starts with the default."""
    bench = Workbench(call)
    times = {0: bench.seconds(plans[0])}
    for index in range(1, len(plans)):
        with contextlib.suppress(CompileError):  # Such as a tile too large for this GPU.
            times[index] = bench.seconds(plans[index])
    to_beat = times[0] * (1 - _LEAST_GAIN) - _LEAST_SECONDS_SAVED
    ranked = sorted(times, key=lambda index: times[index] if index else to_beat)
    # The winner is checked against the default or, if it is the default, against the runner-up.
    pair = [ranked[0], 0 if ranked[0] else ranked[:2][-1]]
    right = pair
    first, second = (bench.outputs(plans[index]) for index in pair)
    if compare_all or not agree(first, second, bench.quantizes):
        right = _majority(bench, {index: plans[index] for index in times})
        for index in (index for index in ranked if index not in right):
            warnings.warn(
                f"{name!r}: {plans[index].choice} computes other values than "
                f"{plans[right[0]].choice}, so it is not used",
                stacklevel=3,
            )
    winner = next(index for index in ranked if index in right)
    return Tuned(name, str(plans[winner].choice), times[0], times[winner])


def _majority(bench: Workbench, plans: Mapping[int, Plan]) -> list[int]:
    """The largest set of plans that agree. A miscompiled default is outvoted; in a tie it wins."""
    camps: list[tuple[list[torch.Tensor], list[int]]] = []
    for index, plan in plans.items():
        outputs = bench.outputs(plan)
        allies = (m for theirs, m in camps if agree(outputs, theirs, bench.quantizes))
        if members := next(allies, None):
            members.append(index)
        else:
            camps.append((outputs, [index]))
    return max((members for _, members in camps), key=len)
