"""Makes the plans that a run waits for, and compiles ahead for the rest of its session."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from ...ops.planning.dynamic import sample
from ...ops.planning.plan import Device, Plan
from ...ops.planning.registry import Call
from ...ops.planning.sizes import is_open
from ..compile import compiler
from ..host import executable, range_plans
from ..host.nodes import Node, Signature, device_of, signature_of
from . import stored
from .choices import best_plan, tuning_state
from .fitting import fitted
from .lookahead import predicted_calls

_Drafts = list[tuple[Call, Plan]]
"""The best plan and any general one, before they are fitted to the GPU."""

_log = logging.getLogger(__name__)
_foreseen: dict[Hashable, _Drafts] = {}
"""What the last look ahead has planned, for the nodes that are about to ask."""


def plans_for(
    node: Node, signature: Signature, wants_general: bool, session: Iterable[Node]
) -> list[bytes]:
    """The best plan, and then a general one. `session` is read only if a kernel is missing."""
    start, device = time.perf_counter(), device_of(signature)
    call = node.call_for(signature, device)
    drafts = _foreseen.pop(_key_of(call), None) or _drafts(call, best_plan(call), wants_general)
    if not all(compiler.cached(v) for _, plan in drafts for v in executable.variants_of(plan)):
        others = [_drafts(*pair, True) for pair in predicted_calls(node, call, session)]
        ahead = [plan for each in (drafts, *others) for _, plan in each]
        compiler.compile_ahead(v for plan in ahead for v in executable.variants_of(plan))
        _foreseen.clear()
        ours = (each for each in others if each[0][0].op.is_built_in)  # A user's may have state.
        _foreseen.update((_key_of(each[0][0]), each) for each in ours)

    call, draft = drafts[0]
    best = fitted(call, draft)
    plans = [encoded(call, best, signature)]
    for general, draft in drafts[1:] * wants_general:
        with _doing_without(node.name):
            plans.append(encoded(general, fitted(general, draft), signature))
    stored.add(node, device, plans)
    log_plan(node, call, best, time.perf_counter() - start)
    return plans


def best_plans(node: Node, signatures: Iterable[Signature], device: Device) -> list[bytes]:
    """Enough of them for all the signatures, but for those that cannot have a better one."""
    plans: list[bytes] = []
    for signature in signatures:
        if range_plans.fit(plans, signature) is not range_plans.Fit.BEST:
            with _doing_without(node.name):
                call = node.call_for(signature, device)
                plans.append(encoded(call, fitted(call, best_plan(call)), signature))
    stored.add(node, device, plans)
    return plans


def encoded(call: Call, plan: Plan, signature: Signature) -> bytes:
    return range_plans.encode(call, plan.guards, executable.described(plan), signature)


def log_plan(node: Node, call: Call, plan: Plan, seconds: float) -> None:
    _log.info(
        "planned %s node %r for %s in %.1f ms: choice %s, kernels %s",
        *(node.op.name, node.name, [list(map(sample, x.shape)) for x in call.inputs]),
        *(1e3 * seconds, plan.choice, [launch.kernel.__name__ for launch in plan.launches]),
    )


def general_plans(call: Call) -> list[tuple[Call, Plan]]:
    """None where no size is open, or where the planner needs the value of each."""
    call = replace(call, general=True)
    with _doing_without(call.op.name):
        if call.open_sizes:
            plan = best_plan(call)
            if any(plan.guards.value_of(size) is None for size in call.open_sizes):
                return [(call, plan)]
    return []


def _drafts(call: Call, best: Plan, wants_general: bool) -> _Drafts:
    return [(call, best), *(general_plans(call) if wants_general else ())]


def _key_of(call: Call) -> Hashable:
    marks = [(x.buffer.constant, *map(is_open, x.shape)) for x in call.inputs]
    form = repr((call.config, marks, call.outputs))
    return call.op, form, call.device, signature_of(call), tuning_state()


@contextlib.contextmanager
def _doing_without(name: str) -> Iterator[None]:
    """For a plan that no run needs yet. One that comes to need it gets the error."""
    try:
        yield
    except Exception as error:
        _log.info("made no spare plan for %r: %r", name, error)
