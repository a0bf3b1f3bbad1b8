"""Plan with a given tile, whether or not the heuristics would offer it for so small a problem."""

from unittest import mock

from ort_triton.ops.planning import tiles
from ort_triton.ops.planning.plan import Plan
from ort_triton.ops.planning.product import Tile

TMA_TILES = {
    "small": Tile(64, 16, 128, 4, 4, early=True, tma=True),
    "small panels": Tile(64, 96, 64, 4, 4, early=True, tma=True),
    "panels": Tile(128, 160, 64, 8, 3, tma=True),
    "resident": Tile(128, 128, 64, 4, 3, tma=True, resident=2),
}
SPECIALIZED_TILES = {
    "ping-pong": Tile(192, 128, 64, 4, 3, tma=True, consumers=2, ping_pong=True),
    "three": Tile(192, 128, 64, 4, 3, tma=True, consumers=3),
    "halves": Tile(256, 128, 64, 4, 2, tma=True, consumers=2),
    "narrow": Tile(256, 16, 32, 4, 3, tma=True, consumers=2, ping_pong=True),
}


def plan_with(call, choice=None):
    """`choice` is the `repr` of a candidate on offer, or any candidate itself."""
    if choice is None or isinstance(choice, str):
        plan = call.plan(choice)
        assert choice in (None, plan.choice)
        return plan
    choose = Plan.choose
    with mock.patch.object(Plan, "choose", lambda plan, _: choose(plan, [choice])):
        return call.plan()


def detours(call):
    """The default tile of a product with its K split, with its operands repacked, and with both."""
    tile = call.plan().candidates[0]
    ways = [(3, False), (1, True), (3, True)]
    return [tile._replace(splits=splits, repack=repack) for splits, repack in ways]


def specialized_tiles_for(call):
    """All with `consumers` that the planner weighs, whichever of them the cost model prefers."""
    found, times = {}, tiles.specialized_times

    def noted(*args):
        found.update(result := times(*args))
        return result

    uncached = tiles._candidates.__wrapped__
    with mock.patch.multiple(tiles, specialized_times=noted, _candidates=uncached):
        call.plan()
    return list(found)
