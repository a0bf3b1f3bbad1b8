"""What a rewrite did, and what it left alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

_NAMES_SHOWN = 3
_LISTS_OF_NODES = ("left_alone", "kept_in_fp32", "unfused_attention")


class Refusal(Exception):
    """The reason that a node is left alone."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


@dataclass(frozen=True)
class LeftAlone:
    node: str
    op_type: str
    reason: str

    @classmethod
    def of(cls, node: ir.Node, reason: str) -> LeftAlone:
        return cls(name_of(node), node.op_type, reason)


@dataclass
class Report:
    nodes_before: int = 0
    nodes_after: int = 0
    fused: Counter[str] = field(default_factory=Counter)
    """How many custom nodes there are of each pattern, such as "Conv + bias + ReLU"."""
    simplified: Counter[str] = field(default_factory=Counter)
    """How often each clean-up applied, such as "BatchNormalization folded"."""
    left_alone: list[LeftAlone] = field(default_factory=list)
    """Each node that ONNX Runtime still runs, apart from reshapes and arithmetic on sizes."""
    notes: list[str] = field(default_factory=list)
    """Advice and warnings about the model as a whole."""
    kept_in_fp32: list[LeftAlone] = field(default_factory=list)
    """The products and the unknown ops that `precision="fp16"` did not convert."""
    unfused_attention: list[LeftAlone] = field(default_factory=list)
    """Each Softmax that looks like part of attention, but became a node of its own."""
    unmatched: dict[str, str] = field(default_factory=dict)
    """Each of your ops whose registered patterns match nothing, with what came closest."""
    refusals: dict[ir.Node, LeftAlone] = field(default_factory=dict, repr=False)
    """The latest reason for each node, until the last pass sees which of them are left."""

    def leave_alone(self, node: ir.Node, reason: Refusal) -> None:
        self.refusals[node] = LeftAlone.of(node, str(reason))

    def keep_in_fp32(self, node: ir.Node, reason: str) -> None:
        self.kept_in_fp32.append(LeftAlone.of(node, reason))

    def to_data(self) -> dict[str, Any]:
        """For JSON, once the last pass has run."""
        data = {name: value for name, value in vars(self).items() if name != "refusals"}
        return data | {name: [vars(entry) for entry in data[name]] for name in _LISTS_OF_NODES}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Report:
        counts = {name: Counter(data[name]) for name in ("fused", "simplified")}
        nodes = {name: [LeftAlone(**entry) for entry in data[name]] for name in _LISTS_OF_NODES}
        fields: dict[str, Any] = data | counts | nodes
        return cls(**fields)

    def __str__(self) -> str:
        sections = {
            "Fused": [_counted(count, what) for what, count in self.fused.most_common()],
            "Simplified": [_counted(count, what) for what, count in self.simplified.most_common()],
            "Left alone": _by_reason(self.left_alone),
            "Not fused as attention": _by_reason(self.unfused_attention),
            "Kept in fp32": _by_reason(self.kept_in_fp32),
            "Not matched": [f"  {op}: {reason}" for op, reason in self.unmatched.items()],
            "Notes": [f"  {note}" for note in self.notes],
        }
        lines = [f"Nodes: {self.nodes_before} before, {self.nodes_after} after"]
        for title, entries in sections.items():
            if entries:
                lines += ["", f"{title}:", *map(printable, entries)]
        return "\n".join(lines)


def printable(text: str) -> str:
    """Escape what would let a name from a model start a new line or drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def name_of(node: ir.Node) -> str:
    """What the report calls a node. One without a name goes by that of its result."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def _by_reason(entries: list[LeftAlone]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        groups.setdefault((entry.op_type, entry.reason), []).append(entry.node)
    return [
        _counted(len(nodes), f"{op_type}: {reason}{_examples(nodes)}")
        for (op_type, reason), nodes in groups.items()
    ]


def _counted(count: int, what: str) -> str:
    return f"{count:6}  {what}"


def _examples(nodes: list[str]) -> str:
    shown = [node for node in nodes if node][:_NAMES_SHOWN]
    more = f" and {len(nodes) - len(shown)} more" if len(nodes) > len(shown) else ""
    return f" ({', '.join(shown)}{more})" if shown else ""
