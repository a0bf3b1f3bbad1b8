"""How a built-in op's node is saved: one JSON attribute, described in docs/format.md."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .program import Program

DOMAIN = "ort_triton"
OPSET_VERSION = 1
IR_VERSION_WITH_OVERLOADS = 10
FORMAT_VERSION = 2
"""That of the configs that are written. `migration.py` reads the older one."""
REGION = "FusedRegion"
CONFIG_ATTRIBUTE = "config"

MAX_HEAD_SIZE = 256
"""The widest head of FusedAttention, since one program holds it in registers."""

MAX_SPATIAL_AXES = 3
MAX_PHASES = 4096
"""The most that FusedConvTranspose's strides may multiply to: each phase is compiled in."""

View = tuple[int | None, ...]
"""How an op sees a stored tensor: for each axis it sees, the stored axis, or None for a new one.

A convolution sees NCHW, so it reads an NHWC tensor through (0, 3, 1, 2) and its bias through
(0, None, None). Every stored axis appears exactly once. Outputs use the same notation.
"""

T = TypeVar("T")


def seen_through(view: View, stored: Sequence[T], unit: T) -> tuple[T, ...]:
    """Per-axis values (sizes, strides) of a stored tensor, in the order the op sees them."""
    if len(stored) != sum(axis is not None for axis in view):
        raise ValueError(f"the view {list(view)} does not fit a tensor of rank {len(stored)}")
    return tuple(unit if axis is None else stored[axis] for axis in view)


def stored_through(view: View, seen: Sequence[T]) -> tuple[T, ...]:
    """The inverse of `seen_through`."""
    if len(seen) != len(view):
        raise ValueError(f"the view {list(view)} does not fit a result of rank {len(seen)}")
    by_axis = {axis: value for axis, value in zip(view, seen, strict=True) if axis is not None}
    return tuple(by_axis[axis] for axis in range(len(by_axis)))


@dataclass(frozen=True)
class Config:
    """Everything a planner is told about a node, apart from its tensors."""

    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The planner's keyword arguments: JSON values and programs."""
    input_views: Mapping[int, View] = field(default_factory=dict)
    output_views: Mapping[int, View] = field(default_factory=dict)
    constants: tuple[int, ...] = ()
    """Inputs that are weights, of which ONNX Runtime does not tell a node in a subgraph."""

    def to_json(self) -> str:
        fields = {
            "version": FORMAT_VERSION,
            "attributes": self.attributes,
            "input_views": self.input_views,
            "output_views": self.output_views,
            "constants": self.constants,
        }
        present = {name: value for name, value in fields.items() if value}
        return json.dumps(
            present, default=Program.to_json, allow_nan=False, sort_keys=True, separators=(",", ":")
        )

    def check_views(self, input_count: int, output_count: int) -> None:
        for role, views, count in (
            ("input", self.input_views, input_count),
            ("output", self.output_views, output_count),
        ):
            for index in sorted(views.keys() - range(count)):
                raise ValueError(f"there is a view for {role} {index}, of {count} {role}s")

    @classmethod
    def from_json(cls, text: str) -> Config:
        """Parse a saved config. Its attributes stay as saved until an op checks them."""
        try:
            fields = json.loads(text, parse_int=_parse_integer)
            version = fields["version"]
            if version in range(1, FORMAT_VERSION + 1):
                return cls(
                    dict(fields.get("attributes", {})),
                    _parse_views(fields.get("input_views", {})),
                    _parse_views(fields.get("output_views", {})),
                    tuple(map(operator.index, fields.get("constants", ()))),
                )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"attribute '{CONFIG_ATTRIBUTE}' is damaged: {error!r}") from None
        raise ValueError(
            f"the node has format version {version!r} and this ort-triton reads up to version "
            f"{FORMAT_VERSION}: upgrade ort-triton, or rewrite the original model again"
        )


def _parse_integer(text: str) -> int:
    if len(text) > 20 or not -(2**63) <= int(text) < 2**63:
        raise ValueError("an integer needs more than 64 bits")
    return int(text)


def _parse_views(views: Mapping[str, Sequence[int | None]]) -> dict[int, View]:
    for view in views.values():
        axes = sorted(axis for axis in view if axis is not None)
        if axes != list(range(len(axes))) or any(type(axis) is not int for axis in axes):
            raise ValueError(f"the view {view} does not name each stored axis once")
    return {int(index): tuple(view) for index, view in views.items()}
