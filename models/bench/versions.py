"""The versions that a measurement is recorded with."""

from __future__ import annotations


def library_versions(on_gpu: bool) -> dict[str, str]:
    import torch

    # isort: split
    import onnxruntime
    import triton

    versions = {module.__name__: str(module.__version__) for module in (onnxruntime, torch, triton)}
    if on_gpu:
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return versions
