"""Makes the plan that a node asks for: once for identical layers, and compiling ahead."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Hashable, Iterable, Sequence

from ..compile import compiler
from ..host import executable
from ..host.executable import TooLargeError
from ..host.nodes import Node
from .choices import best_plan
from .fitting import fitted
from .lookahead import predicted_plans

MAX_SHARED = 64
"""Each node keeps its own plans, so these need to last for only one run."""

_log = logging.getLogger(__name__)
_shared: dict[Hashable, bytes] = {}
_sharing = threading.Lock()


def encoded_plan(node: Node, signature: Sequence[int], session: Iterable[Node]) -> bytes:
    """`session` is read only if a kernel has to be compiled."""
    key = node.layer, tuple(signature)
    if message := _shared.get(key):
        _log.debug("%s node %r shares the plan of an identical layer", node.op.name, node.name)
        return message
    start = time.perf_counter()
    call = node.call_for(signature)
    plan = best_plan(call)
    variants = executable.variants_of(plan)
    if not all(map(compiler.cached, variants)):
        plans = [plan, *predicted_plans(node, call, session)]
        compiler.compile_ahead(v for each in plans for v in executable.variants_of(each))
    try:
        message, _ = executable.encode(plan, variants)
    except TooLargeError:
        message, _ = executable.encode(plan := fitted(call, plan))
    if _log.isEnabledFor(logging.INFO):
        _log.info(
            "planned %s node %r for %s in %.1f ms: choice %s, kernels %s",
            *(node.op.name, node.name, [list(map(int, x.shape)) for x in call.inputs]),
            *(1e3 * (time.perf_counter() - start), plan.choice),
            [launch.kernel.__name__ for launch in plan.launches],
        )
    with _sharing:
        _shared[key] = message
        if len(_shared) > MAX_SHARED:
            del _shared[next(iter(_shared))]
    return message


def forget_plans() -> None:
    with _sharing:
        _shared.clear()
