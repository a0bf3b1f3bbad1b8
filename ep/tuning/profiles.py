"""What each node costs on its own, with the plan that a new session would use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...ops.planning.registry import Call
from ...ops.planning.tensor import FLOATS
from ..planning.choices import best_plan
from ..planning.fitting import fitted
from .workbench import Workbench


@dataclass(frozen=True)
class NodeProfile:
    name: str
    op_type: str
    description: str
    choice: str
    seconds: float
    flops: int
    bytes: int
    """The least that must cross memory: each input and output once."""
    kernels: Sequence[str] = ()
    factor_bytes: int = 2
    """The size of an element that it multiplies."""


def profile(nodes: Sequence[tuple[str, Call]]) -> list[NodeProfile]:
    """Nodes that are alike are timed once."""
    known: dict[str, NodeProfile] = {}
    profiles = []
    for name, call in nodes:
        if (key := likeness(call)) not in known:
            known[key] = _timed(name, call)
        profiles.append(replace(known[key], name=name))
    return profiles


def likeness(call: Call) -> str:
    return repr((call.op.domain, call.op.name, call.config, call.inputs, call.outputs))


def describe_shapes(inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> str:
    sides = (("x".join(map(str, shape)) or "scalar" for shape in x) for x in (inputs[:2], outputs))
    return " -> ".join(map(", ".join, sides))


def _timed(name: str, call: Call) -> NodeProfile:
    plan = fitted(call, best_plan(call))
    # Floats are cast to the weight's type, and packed weights are expanded to the floats'.
    factors = sorted(plan.inputs[:2], key=lambda x: (x.dtype not in FLOATS, x.dtype.itemsize))
    return NodeProfile(
        name,
        call.op.name,
        describe_shapes([x.shape for x in plan.inputs], [y.shape for y in plan.outputs]),
        plan.choice or "",
        Workbench(call).seconds(plan) if plan.launches else 0.0,
        plan.flops,
        sum(int(x.size) * x.dtype.itemsize for x in (*call.inputs, *plan.outputs)),
        [launch.kernel.__name__ for launch in plan.launches],
        factors[0].dtype.itemsize,
    )
