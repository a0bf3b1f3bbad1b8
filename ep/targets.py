"""The GPUs that can be compiled for without having one."""

from __future__ import annotations

from ..ops.plan import Device
from .devices import Mode, device_at, execution_mode

# A name is the driver's own, because tuning results are kept by it.
_GPUS = {
    "a10g": ("NVIDIA A10G", 86, 80, 99),
    "a100": ("NVIDIA A100-SXM4-80GB", 80, 108, 163),
    "h100": ("NVIDIA H100 80GB HBM3", 90, 132, 227),
    "h200": ("NVIDIA H200", 90, 132, 227),
    "l4": ("NVIDIA L4", 89, 58, 99),
    "l40s": ("NVIDIA L40S", 89, 142, 99),
}
GPU_NAMES = tuple(_GPUS)


def target(gpu: str | None) -> Device:
    """The named GPU, or else this machine's first."""
    mode = execution_mode()
    if mode is Mode.INTERPRETER:
        raise RuntimeError("Triton cannot compile while TRITON_INTERPRET is set: unset it")
    if gpu is None and mode is Mode.CUDA:
        return device_at(0, True)
    if not isinstance(gpu, str) or gpu.lower() not in _GPUS:
        cause = "there is no GPU here" if gpu is None else f"the GPU {gpu!r} is not known"
        raise ValueError(f"{cause}: name the one to compile for with --gpu ({', '.join(_GPUS)})")
    name, capability, multiprocessors, shared_kib = _GPUS[gpu.lower()]
    return Device(name, capability, multiprocessors, shared_kib * 1024, True)
