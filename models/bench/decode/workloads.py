"""The rows of the benchmark: which decoder takes which step."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...zoo.decoders import SHAPES, Shape, noise
from ..results import CaseName

if TYPE_CHECKING:
    from ...feeds import Feeds

USUAL = (
    *("135m", "500m", "135m-q4", "500m-q4", "1b"),
    *("135m-batch8", "135m-cache8000", "135m-prefill2048"),
)
FORM = f"{{{','.join(SHAPES)}}}[-q4|-q8][-batchN][-cacheN|-prefillN]"

_NAME = re.compile(
    r"(\w+)(?:-q([48]))?(?:-batchN)?(?:-cacheN|-prefillN)?".replace("N", r"([1-9]\d*)")
)
_USUAL_PAST = 512
_CHECKED_TOKENS = 16
_KEY_SCALE = 2.5
"""Attention is then sharp. Spread evenly over the cache, it would hardly reach the logits."""


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    bits: int | None
    batch: int
    past: int
    """The tokens that are in the cache."""
    new: int

    @classmethod
    def named(cls, name: str) -> Workload:
        if not (match := _NAME.fullmatch(name)) or match[1] not in SHAPES:
            raise ValueError(f"the row {name!r} is not of the form {FORM}")
        bits, batch, cache, prefill = (int(text) if text else None for text in match.groups()[1:])
        past = 0 if prefill else cache or _USUAL_PAST
        return cls(name, SHAPES[match[1]], bits, batch or 1, past, prefill or 1)

    @property
    def case(self) -> CaseName:
        return CaseName(self.name, "seeded", "fp16")

    @property
    def length(self) -> int:
        return self.past + self.new

    @property
    def capacity(self) -> int:
        """ONNX Runtime knows a first prompt, its fastest case, by its filling the whole cache."""
        return 1 << self.past.bit_length() if self.past else self.new

    @property
    def cache_shape(self) -> tuple[int, ...]:
        return self.batch, self.shape.kv_heads, self.capacity, self.shape.head_size

    @property
    def cache_bytes(self) -> int:
        """Of the positions that a step attends to."""
        rows = len(self.shape.caches) * self.batch * self.shape.kv_heads * self.length
        return rows * self.shape.head_size * np.dtype(np.float16).itemsize

    @property
    def checked_tokens(self) -> list[int]:
        return np.unique(np.linspace(0, self.new - 1, _CHECKED_TOKENS).astype(int)).tolist()

    def tokens(self, as_decoy: bool = False) -> Feeds:
        """A decoy has other words and, if there is room, a later place, where it spoils nothing."""
        ids = np.random.default_rng(as_decoy).integers(0, self.shape.words, (self.batch, self.new))
        length = min(self.length + as_decoy, self.capacity)
        return {"ids": ids, "last": np.full(self.batch, length - 1, np.int32)}

    def cache(self, index: int) -> np.ndarray:
        """Keys and values alternate. Whoever reads beyond the past finds noise there."""
        scale = 1 if index % 2 else _KEY_SCALE
        return noise(np.random.default_rng([2, index]), self.cache_shape, scale, np.float16)
