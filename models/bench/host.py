"""The machine that results are from: what it is, and what it can do at best."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from ..workers.turns import Need, wait_for


def describe_host(device: str) -> tuple[str, str, dict[str, str]]:
    """The card, the date and the versions."""
    import torch

    # isort: split
    import onnxruntime
    import triton

    card = "the CPU, with no GPU kernels or graphs"
    versions = {each.__name__: str(each.__version__) for each in (onnxruntime, torch, triton)}
    if device == "cuda":
        card, cudnn = torch.cuda.get_device_name(), torch.backends.cudnn.version()
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(cudnn)}
    versions["python"] = platform.python_version()
    return card, datetime.now(UTC).date().isoformat(), versions


def measure_ceilings(device: str, precision: str) -> dict[str, float]:
    """The bandwidth of a large copy, and the rate of a large product of random matrices."""
    import torch

    wait_for(Need.WHOLE_MACHINE)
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
