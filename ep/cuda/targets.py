"""The GPUs that can be compiled for without having one."""

from __future__ import annotations

from ...ops.planning.plan import Device
from .devices import Mode, device_at, execution_mode

# A name is the driver's own, because tuning results are kept by it. The numbers are the
# compute capability, the multiprocessors, and the KiB of shared memory that one block may have.
_GPUS = {
    "a10": ("NVIDIA A10", 86, 72, 99),
    "a10g": ("NVIDIA A10G", 86, 80, 99),
    "a100": ("NVIDIA A100-SXM4-80GB", 80, 108, 163),
    "b200": ("NVIDIA B200", 100, 148, 227),
    "h100": ("NVIDIA H100 80GB HBM3", 90, 132, 227),
    "h200": ("NVIDIA H200", 90, 132, 227),
    "l4": ("NVIDIA L4", 89, 58, 99),
    "l40s": ("NVIDIA L40S", 89, 142, 99),
    "rtx3090": ("NVIDIA GeForce RTX 3090", 86, 82, 99),
    "rtx4090": ("NVIDIA GeForce RTX 4090", 89, 128, 99),
    "rtx5090": ("NVIDIA GeForce RTX 5090", 120, 170, 99),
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
