"""Makes the plan that a node asks for: once for identical layers, and compiling ahead."""

from __future__ import annotations

import threading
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

_shared: dict[Hashable, bytes] = {}
_sharing = threading.Lock()


def encoded_plan(node: Node, signature: Sequence[int], session: Iterable[Node]) -> bytes:
    """`session` is read only if a kernel has to be compiled."""
    key = node.layer, tuple(signature)
    if message := _shared.get(key):
        return message
    call = node.call_for(signature)
    plan = best_plan(call)
    variants = executable.variants_of(plan)
    if not all(map(compiler.cached, variants)):
        plans = [plan, *predicted_plans(node, call, session)]
        compiler.compile_ahead(v for each in plans for v in executable.variants_of(each))
    try:
        message, _ = executable.encode(plan, variants)
    except TooLargeError:
        message, _ = executable.encode(fitted(call, plan))
    with _sharing:
        _shared[key] = message
        if len(_shared) > MAX_SHARED:
            del _shared[next(iter(_shared))]
    return message


def forget_plans() -> None:
    with _sharing:
        _shared.clear()
