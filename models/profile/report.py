"""A profile as a table, and as a trace in the JSON format that Perfetto opens."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...ep.tuning.profiles import NodeProfile
from ..table import Line, escape, format_table, number
from .measure import Profile

_OURS, _THEIRS = "ort-triton", "ONNX Runtime"


def format_profile(profile: Profile) -> str:
    ceilings = profile.ceilings
    total = sum(node.seconds for node in profile.nodes)
    floor = sum(min(ceilings.floor_of(node).seconds, node.seconds) for node in profile.nodes)
    sums = {"node": "total", ">count": str(len(profile.nodes))} | _times(total, floor)
    inner = format_table(_lines(profile, profile.inner))
    untimed = escape(", ".join(profile.untimed))
    sections = [
        f"This card moves {ceilings.bytes_per_second / 1e9:.0f} GB/s, multiplies at "
        f"{ceilings.flops_per_second / 1e12:.0f} TFLOP/s in fp16, and takes "
        f"{ceilings.launch_seconds * 1e6:.1f} us for a launch.",
        format_table(_lines(profile, profile.nodes), [sums]) or "No node was timed.",
        untimed and f"Not timed, since NumPy has no array of numbers for an input: {untimed}",
        inner and f"In subgraphs, for one run of each:\n\n{inner}",
    ]
    return "\n\n".join(filter(None, sections))


def _lines(profile: Profile, nodes: Sequence[NodeProfile]) -> Iterator[Line]:
    """Nodes that are alike share one, and the most time to be gained comes first."""
    alike: dict[str, list[NodeProfile]] = {}
    for node in nodes:
        alike.setdefault(repr(replace(node, name="", seconds=0)), []).append(node)

    def times(group: Sequence[NodeProfile]) -> tuple[float, float]:
        floor = profile.ceilings.floor_of(group[0]).seconds
        return sum(node.seconds for node in group), floor * len(group)

    for group in sorted(alike.values(), key=lambda group: times(group)[1] - times(group)[0]):
        first = group[0]
        yield {
            "node": first.name,
            ">count": str(len(group)),
            "op": first.op_type,
            **_times(*times(group)),
            "bound": profile.ceilings.floor_of(first).bound,
            "kernels": _kernels(profile, first),
            "shapes": first.description,
        }


def _times(seconds: float, floor: float) -> dict[str, str]:
    return {
        ">us": f"{seconds * 1e6:.1f}",
        ">floor": f"{floor * 1e6:.1f}",
        ">ratio": number(seconds / floor if floor else None, ".1f", "x"),
        ">to gain": f"{max(seconds - floor, 0) * 1e6:.1f}",
    }


def _kernels(profile: Profile, node: NodeProfile) -> str:
    is_theirs = node.name in profile.leftovers
    return f"{_THEIRS}'s" if is_theirs else " + ".join(name.strip("_") for name in node.kernels)


def trace_of(profile: Profile) -> dict[str, Any]:
    """The main graph's nodes end to end, on a track for ours and one for the others."""
    tracks = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": {"name": name}}
        for track, name in enumerate((_OURS, _THEIRS))
    ]
    starts = itertools.accumulate((node.seconds for node in profile.nodes), initial=0.0)
    slices = [
        {"ph": "X", "name": node.name, "cat": node.op_type, "pid": 0}
        | {"tid": int(node.name in profile.leftovers), "args": _details(profile, node)}
        | {"ts": start * 1e6, "dur": node.seconds * 1e6}
        for node, start in zip(profile.nodes, starts, strict=False)
    ]
    return {"traceEvents": [*tracks, *slices], "displayTimeUnit": "ns"}


def _details(profile: Profile, node: NodeProfile) -> dict[str, Any]:
    floor = profile.ceilings.floor_of(node)
    return {
        "shapes": node.description,
        "kernels": _kernels(profile, node),
        "choice": node.choice,
        "flops": node.flops,
        "bytes": node.bytes,
        "floor_us": floor.seconds * 1e6,
        "bound": floor.bound,
    }
