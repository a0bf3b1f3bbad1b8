"""Tile choice for the product kernels."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from .plan import Device
from .sizes import ceil_div, next_power_of_2


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1
    early: bool = False
    repack: bool = False


@dataclass(frozen=True)
class Product:
    """`count` independent products of an m by k matrix and a k by n one."""

    m: int
    n: int
    k: int
    count: int
    itemsize: int
    splittable: bool
    gathers: bool
    """An operand cannot be read in whole vectors as it is stored."""
    run: int = 0

    @property
    def flops(self) -> int:
        return 2 * int(self.m * self.n * self.k * self.count)

    def programs(self, tile: Tile) -> int:
        return ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n) * self.count * tile.splits


def tile_candidates(product: Product, device: Device) -> list[Tile]:
    tiles = []
    k = max(32 // product.itemsize, min(128 // product.itemsize, next_power_of_2(product.k)))
    for (m, n), splits, repack in itertools.product(
        [(64, 32), (64, 64), (128, 64)], (1, 2), {False, product.gathers}
    ):
        if splits == 1 or product.splittable:
            tiles.append(Tile(m, n, k, 4, 3, splits, splits == 1, repack))
    return tiles
