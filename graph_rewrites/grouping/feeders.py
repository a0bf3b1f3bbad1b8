"""The steps that a kernel runs as it loads: prologues, and the side branches of an epilogue."""

from __future__ import annotations

import heapq
from collections.abc import Collection

import onnx_ir as ir

from ...ops.spec.program import MAX_STEPS
from ..graph.quantized import dequantizer_of
from ..graph.quantizers import is_dequantize
from ..graph.values import FLOATS
from ..nodes.anchor import Anchor
from ..nodes.movements import REPEATING
from .concats import joining_steps
from .dataflow import Dataflow
from .groups import Group

_MAX_SIDE_STEPS = 8
"""A side computation on a broadcast operand is repeated for every element of the result."""

MAX_READS, _MAX_READS_BY_ANCHOR = 16, 2
"""At how many places a tensor may be read for one element. An anchor has few registers to spare."""

_MAX_MOVES = 256
"""For one element, over all steps. Each takes some 25 of a kernel's limited instructions."""

Path = tuple[object, ...]
"""The movements between a value and a group's result. Each path takes a load of its own."""


def feed(flow: Dataflow, group: Group) -> None:
    """Give an anchor's group its prologues, and the side branches of its epilogue."""
    anchor = group.anchor
    assert anchor is not None
    group.epilogue = with_feeders(flow, group.epilogue, _MAX_SIDE_STEPS)
    for index in anchor.loaded_operands:
        x = group.operand(index)
        taps = flow.movements[x].taps if x in flow.movements else 1
        is_own = x in flow.unclaimed and len(flow.readers[x]) == 1 and taps <= _MAX_READS_BY_ANCHOR
        narrows = index == 0 and anchor.op.narrows_input and not anchor.takes_prologue
        if is_own and narrows and _is_lone_narrowing(flow, x):
            group.narrowing, (x,) = x.producer(), flow.sources[x]
            steps = _views_before(flow, x, is_own=len(flow.readers[x]) == 1)
        else:
            steps = _prologue(flow, anchor, index, is_own) or _views_before(flow, x, is_own)
        if steps:
            group.prologues[index] = steps


def _prologue(flow: Dataflow, anchor: Anchor, index: int, is_own: bool) -> set[ir.Value]:
    """What this anchor's kernel can do for an operand, beyond the views that all of them take."""
    x = anchor.operands[index].value
    if dequantizer := dequantizer_of(x):  # Or the weight would be stored expanded.
        return {x, dequantizer.outputs[0]}
    if index == 0 and (joining := joining_steps(x, flow)):
        return joining
    if is_own and index in anchor.computed:
        return with_feeders(flow, [x], most_reads=MAX_READS)
    if is_own and index in anchor.read_once:
        return with_feeders(flow, [x], _MAX_SIDE_STEPS)
    if anchor.op.takes_any_view:
        return _all_views_before(flow, x)
    if index == 0 and anchor.takes_prologue and (is_own or flow.widens(x)):
        steps = with_feeders(flow, [x]) if is_own else {x, *_views_before(flow, flow.sources[x][0])}
        is_strided = all(step not in flow.movements or flow.is_view(step) for step in steps)
        return steps if is_strided or anchor.op.takes_maps else set()
    if anchor.op.dequantizes_input and flow.widens(x) and is_dequantize(x.producer()):
        return {x, *_views_before(flow, flow.sources[x][0])}
    return set()


def _is_lone_narrowing(flow: Dataflow, x: ir.Value) -> bool:
    """Whether it is a Cast from float32 that no other step would share a launch with."""
    if flow.op_of(x) != "Cast":
        return False
    (source,) = flow.sources[x]
    is_alone = source not in flow.unclaimed or flow.is_view(source)
    return is_alone and source.dtype == ir.DataType.FLOAT and x.dtype in FLOATS


def _views_before(flow: Dataflow, x: ir.Value, is_own: bool = False) -> set[ir.Value]:
    steps: set[ir.Value] = set()
    while x in flow.unclaimed and len(steps) < MAX_STEPS:
        if not (flow.is_view(x) if is_own else flow.is_free_view(x)):
            break
        steps.add(x)
        (x,) = flow.sources[x]
        is_own = is_own and len(flow.readers[x]) == 1
    # Behind them may be a copy, which can put its result in any order at no cost.
    return steps if not (is_own and x in flow.unclaimed) else set()


def _all_views_before(flow: Dataflow, x: ir.Value) -> set[ir.Value]:
    steps: set[ir.Value] = set()
    while x in flow.unclaimed and len(steps) < MAX_STEPS:
        if x.is_graph_output() or not flow.is_view_or_repeat(x):
            break
        steps.add(x)
        (x,) = flow.sources[x]
    return steps


def with_feeders(
    flow: Dataflow,
    members: Collection[ir.Value],
    room: int = MAX_STEPS,
    most_reads: int = _MAX_READS_BY_ANCHOR,
    recounts: bool = False,
) -> set[ir.Value]:
    """Add the free steps that these steps read, and the steps that feed nothing else.

    `room` is how many of the latter, though never more than a program holds. With `recounts`,
    arithmetic on lengths and positions is repeated too, since storing it would take a launch.
    """
    steps, own = set(members), set(members)
    paths: dict[ir.Value, set[Path]] = {value: {()} for value in steps}
    repeated: set[ir.Value] = set()
    waiting: list[int] = []

    def moves_of(step: ir.Value) -> int:
        movement = flow.movements.get(step)
        return len(paths[step]) * max(movement.taps, len(movement.tensors)) if movement else 0

    def visit(reader: ir.Value) -> None:
        movement = flow.movements.get(reader)
        for index, source in enumerate(flow.sources[reader]):
            if source in flow.unclaimed and source not in steps:
                heapq.heappush(waiting, -flow.position[source])
                ways = range(movement.taps if movement and index == 0 else 1)
                longer = {(*p, reader, index, n) for p in paths[reader] for n in ways}
                paths.setdefault(source, set()).update(longer if movement else paths[reader])
                if reader in repeated or (movement and movement.op in REPEATING and index == 0):
                    repeated.add(source)

    for member in own:
        visit(member)
    moves = sum(map(moves_of, own))
    while waiting and len(steps) < MAX_STEPS:
        value = flow.values[-heapq.heappop(waiting)]
        if value in steps:
            continue
        movement, is_own = flow.movements.get(value), own.issuperset(flow.readers[value])
        if len(paths[value]) * (movement.taps if movement else 1) > most_reads:
            continue
        if moves + moves_of(value) > _MAX_MOVES:
            continue
        if not (flow.is_view(value) or flow.widens(value)):
            is_cheap = value not in repeated or flow.op_of(value) == "Cast" or movement
            if not ((is_own or (recounts and flow.counts(value))) and is_cheap and room > 0):
                continue
            room -= 1
        elif not (is_own or flow.widens(value) or flow.is_free_view(value)):
            continue
        steps.add(value)
        moves += moves_of(value)
        own.update([value] * is_own)
        visit(value)
    return steps
