"""Each node's time beside the best that the device could do."""

from __future__ import annotations

from ...table import format_table
from .results import Profile


def format_profile(profile: Profile) -> str:
    """A node's floor is the larger of its arithmetic and its traffic, each at the ceiling."""
    rows, total, total_floor = [], 0.0, 0.0
    for node in profile.nodes:
        floor, bound = max(
            (node["flops"] / profile.flops_per_second, "math"),
            (node["bytes"] / profile.bytes_per_second, "memory"),
        )
        seconds = node["seconds"]
        total, total_floor = total + seconds, total_floor + floor
        label = [node["name"], node["op_type"], node["description"]]
        rows.append([*label, *_times(seconds, floor), bound, node["choice"]])
    rows.append(["total", "", "", *_times(total, total_floor), "", ""])
    headings = ["node", "op", "shapes", ">us", ">floor", ">x floor", "bound", "choice"]
    return (
        f"{profile.case}, {'tuned' if profile.tuned else 'untuned'}. Measured ceilings: "
        f"{profile.bytes_per_second / 1e12:.2f} TB/s, "
        f"{profile.flops_per_second / 1e12:.0f} TFLOP/s.\n{format_table(headings, rows)}"
    )


def _times(seconds: float, floor: float) -> list[str]:
    return [
        f"{seconds * 1e6:.1f}",
        f"{floor * 1e6:.1f}",
        f"{seconds / floor:.1f}" if floor else "-",
    ]
