"""What the device can do at best, and each node's time beside it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from ..table import format_table
from .models.results import Profile


def measure_ceilings(device: str, precision: str) -> dict[str, float]:
    """The bandwidth of a large copy, and the rate of a large product of random matrices."""
    import torch

    on_gpu = device == "cuda"
    synchronize = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize

    def best_seconds(operation: Callable[[], Any], repeats: int = 10) -> float:
        times = []
        for _ in range(3):
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                operation()
            synchronize()
            times.append((time.perf_counter() - start) / repeats)
        return min(times)

    if on_gpu:
        torch.set_float32_matmul_precision("high")
    size, length = (8192, 1 << 27) if on_gpu else (128, 1 << 20)
    dtype = torch.float32 if precision == "fp32" else torch.float16
    left, right, product = torch.randn(3, size, size, device=device, dtype=dtype)
    source, target = torch.randn(2, length, device=device)
    copy_seconds = best_seconds(lambda: target.copy_(source))
    product_seconds = best_seconds(lambda: torch.matmul(left, right, out=product))
    return {
        "bytes_per_second": 2 * source.nbytes / copy_seconds,
        "flops_per_second": 2 * size**3 / product_seconds,
    }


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
