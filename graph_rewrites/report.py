"""What a rewrite did, and what it left alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class LeftAlone:
    node: str
    op_type: str
    reason: str


@dataclass
class Report:
    nodes_before: int = 0
    nodes_after: int = 0
    fused: Counter[str] = field(default_factory=Counter)
    """How many custom nodes there are of each pattern, such as "Conv + bias + ReLU"."""
    simplified: Counter[str] = field(default_factory=Counter)
    """How often each clean-up applied, such as "BatchNormalization folded"."""
    left_alone: list[LeftAlone] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Advice and warnings about the model as a whole."""
