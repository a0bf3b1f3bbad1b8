"""Finds a plan that the GPU has room for.

Planners only estimate what their kernels need. The compiler knows, so it has the last word.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ops.planning.plan import Plan
from ...ops.planning.registry import Call
from ..compile.compiler import compiled
from ..host.executable import shortage, variants_of
from .choices import best_plan


def fitted(call: Call, preferred: Plan) -> Plan:
    """The first of the call's plans that fits. If none does, `preferred` is left to say why."""
    return preferred if fits(preferred) else next(filter(fits, _alternatives(call)), preferred)


def fits(plan: Plan) -> bool:
    return not any(shortage(compiled(variant), plan.device) for variant in variants_of(plan))


def _alternatives(call: Call) -> Iterator[Plan]:
    yield from call.plans()
    call = replace(call, last_resort=True)
    yield best_plan(call)
    yield from call.plans()
