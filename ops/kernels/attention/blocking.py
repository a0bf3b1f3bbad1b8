"""Plan attention for many queries: the blocks of them, and of their keys, that a program takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...maps.mapped import Mapped, Source
from ...planning.dynamic import Dynamic, known_multiple
from ...planning.plan import Plan
from ...planning.sizes import ceil_div, likely_less, round_up, rounded, surely_less
from ...planning.tensor import Tensor
from ...tile.addressing import launch
from ...tile.epilogue import EpilogueArgs
from ...tile.programs import in_memory
from .attention_kernel import Block, attention_kernel
from .batch import Batch
from .mask_ranges import mask_ranges
from .matrices import padded
from .running_softmax import Problem
from .scoring import Scoring
from .streams import Stream, can_stream
from .survey import surveyed
from .weighing_kernel import weighing_kernel

_SMALL = Block(32, 32, 4, 2)
_FEWEST_SURVEYED = 512
"""With fewer keys, another launch costs what it might save."""
_MOST_HELD = 256
"""The keys whose scores fit the registers of warps that have 16 queries each."""


def launch_blocks(
    plan: Plan, batch: Batch, p: Problem, epilogue: EpilogueArgs, *, may_skip: bool
) -> None:
    """It `may_skip` the keys that a mask hides, if their scores are monotone."""
    batch = replace(batch, scores=_with_gathers_stored(plan, batch.scores))
    p = p._replace(scores=batch.formula(batch.scores._replace(code=p.scores.code)))
    block = plan.choose(_blocks(plan, batch, p))
    if (may_skip or p.weighs_future) and likely_less(_FEWEST_SURVEYED, batch.keys):
        if may_skip and (ranges := mask_ranges(plan, batch)):
            p = p._replace(ranges=(ranges,))
        if p.ranges or p.weighs_future:
            p = surveyed(plan, batch, p)
    edge = block.keys if p.causal or p.history.lengths else _edge(batch.keys, block)
    launch(
        plan,
        attention_kernel,
        batch.matrices * ceil_div(batch.queries, block.queries),
        p._replace(edge=edge),
        tuple(Stream.of(x, block.keys) for x in (batch.k, batch.v) if block.tma),
        *(epilogue, block),
        num_warps=block.warps,
        num_stages=block.stages,
        maxnreg=block.registers,
        spread=True,
    )


def _with_gathers_stored(plan: Plan, scores: Scoring) -> Scoring:
    """Between two products, each load that depends on another would hold up the tensor cores."""
    stored = (
        in_memory(plan, x) if _is_irregular(x) and _gathers(x) else x for x in scores.operands
    )
    return scores._replace(operands=tuple(stored))


def _is_irregular(x: Source) -> bool:
    return isinstance(x, Mapped) and x.ndim - 1 in x.irregular_axes


def _gathers(x: Source) -> bool:
    return len(x.footprints) > 2


def launch_weighing(plan: Plan, batch: Batch, p: Problem, epilogue: EpilogueArgs) -> None:
    tiles = _operands(batch)
    blocks = [each for each in _blocks(plan, batch, p) if not each.tma]
    room = round_up(rounded(batch.keys), padded(1))
    is_held = 0 < room <= _MOST_HELD and surely_less(batch.keys, room + 1)
    whole = [Block(64, room, 4, 1), Block(128, room, 8, 1)] if is_held else []
    whole = [block for block in whole if _fits(plan, block, batch.k, batch.v, tiles)]
    block = plan.choose([*whole, *blocks])
    launch(
        plan,
        weighing_kernel,
        batch.matrices * ceil_div(batch.queries, block.queries),
        *(p._replace(edge=_edge(batch.keys, block)), epilogue, block),
        _cut_into_powers(room) if block in whole else (),
        num_warps=block.warps,
        num_stages=block.stages,
        spread=True,
    )


def _cut_into_powers(size: int) -> tuple[int, ...]:
    """The bounds of ranges that are ever smaller powers of 2."""
    return tuple(sorted({size >> bit << bit for bit in range(size.bit_length() + 1)}))


def _operands(batch: Batch) -> list[Source]:
    read = (*batch.scores.operands, *batch.visible.operands, *batch.weights.operands)
    return [x for index, x in enumerate(read) if x not in read[:index]]  # A set would fix sizes.


def _edge(keys: int, block: Block) -> int:
    if known_multiple(keys) % block.keys == 0:
        return 0
    return block.keys if isinstance(keys, Dynamic) else padded(keys % block.keys)


def _blocks(plan: Plan, batch: Batch, p: Problem) -> list[Block]:
    """Short blocks of queries until there are enough of them to fill the GPU."""
    k, v, operands = batch.k, batch.v, _operands(batch)
    keys, width = rounded(v.shape[-2]), padded(k.shape[-1]) + padded(v.shape[-1])
    programs = rounded(batch.matrices) * ceil_div(rounded(batch.queries), 128)
    crowded = [Block(128, 32, 4, 3), Block(128, 64, 8, 3), Block(128, 64, 4, 3)]
    sparse = [Block(64, 128, 4, 2), Block(64, 64, 4, 3), Block(16, 128, 4, 2), Block(64, 32, 4, 2)]
    if keys > 256 or width > 128:
        crowded, sparse = [crowded[1]], [sparse[1], sparse[0], sparse[3]]
    elif keys <= 64:
        sparse = sparse[1::2]
    is_narrow = max(x.shape[-1] * x.dtype.itemsize for x in (k, v)) <= 128
    if keys > 256 and is_narrow and not p.future.operands:
        if not operands and all(can_stream(plan.device, x, batch.keys) for x in (k, v)):
            stages = 3 if programs <= plan.device.multiprocessors else 2
            streamed = Block(64, 128, 4, stages, tma=True)
            crowded, sparse = [streamed, *crowded], [streamed, *sparse]
        elif operands or p.future.code.instructions:
            # A mask must not cost the second program on each multiprocessor.
            crowded = [Block(128, 64, 8, 3, registers=128)]
            if programs > plan.device.multiprocessors and not p.causal:
                sparse = [*crowded, *sparse]
    if any(map(_is_irregular, operands)):
        # Each score has an address of its own, and its load is hidden only by other programs.
        crowded, sparse = [], [Block(64, 16, 4, 3), Block(64, 32, 4, 2), Block(16, 128, 4, 2)]
    fills = programs >= 2 * plan.device.multiprocessors and likely_less(64, batch.queries)
    blocks = dict.fromkeys(crowded + sparse if fills else sparse + crowded)
    fitting = [b for b in (*blocks, _SMALL) if _fits(plan, b, k, v, operands)]
    return [*fitting, Block(16, 16, 4, 1)]


def _fits(plan: Plan, block: Block, k: Source, v: Source, operands: Sequence[Source]) -> bool:
    itemsize = max(k.dtype.itemsize, v.dtype.itemsize, 2)  # Bytes become fp16.
    if itemsize == 4 and not plan.device.tf32 and block != _SMALL:
        return False  # Without tensor cores, its products would not fit the registers.
    query_bytes = (padded(k.shape[-1]) + padded(v.shape[-1])) * itemsize
    loads = (t for x in operands for t in x.footprints)
    tiles = (x.dtype.itemsize * (block.queries if _has_rows(x) else 1) for x in loads)
    key_bytes = (query_bytes + sum(tiles)) * (block.stages + itemsize // 4)
    return block.keys * key_bytes + block.queries * query_bytes < plan.device.shared_memory


def _has_rows(x: Tensor) -> bool:
    is_long = x.ndim > 1 and (isinstance(x.shape[-2], Dynamic) or x.shape[-2] > 1)
    return is_long and x.strides[-2] != 0
