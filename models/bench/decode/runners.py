"""A decoder set up to take the same step again and again, on buffers that stay on the device."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from ...feeds import Feeds
from ...workers.turns import Need, holding
from ..models.runners import captured, timing_kernels_alone
from .workloads import Workload

Answer = list[np.ndarray]
"""The logits of the checked tokens, and the last layer's keys and values for those."""


def _answer(workload: Workload, logits: Any, caches: list[Any]) -> list[Any]:
    positions = [workload.past + token for token in workload.checked_tokens]
    return [logits[:, workload.checked_tokens], *(cache[:, :, positions] for cache in caches)]


class BoundDecoder:
    """Each cache's past and present are one buffer."""

    def __init__(self, session: ort.InferenceSession, workload: Workload, device: str) -> None:
        def on_device(array: np.ndarray) -> ort.OrtValue:
            return ort.OrtValue.ortvalue_from_numpy(array, device, 0)

        self._session, self._workload = session, workload
        self._binding = binding = session.io_binding()
        self._tokens = {name: on_device(x) for name, x in workload.tokens(as_decoy=True).items()}
        for name, value in self._tokens.items():
            binding.bind_ortvalue_input(name, value)
        logits = np.zeros((workload.batch, workload.new, workload.shape.words), np.float16)
        self._logits, self._caches = on_device(logits), []
        binding.bind_ortvalue_output("logits", self._logits)
        for index, name in enumerate(workload.shape.caches):
            self._caches.append(cache := on_device(workload.cache(index)))
            binding.bind_ortvalue_input(f"past.{name}", cache)
            binding.bind_ortvalue_output(f"present.{name}", cache)
        binding.synchronize_inputs()

    def run(self) -> None:
        """Run once and wait for the device."""
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def load(self, tokens: Feeds) -> None:
        for name, array in tokens.items():
            self._tokens[name].update_inplace(array)
        self._binding.synchronize_inputs()

    def answer(self) -> Answer:
        caches = [cache.numpy() for cache in self._caches[-2:]]
        return _answer(self._workload, self._logits.numpy(), caches)


class EagerDecoder:
    def __init__(self, workload: Workload, model: Path, dtype: str, device: str) -> None:
        import torch

        from .torch_decoder import TorchDecoder

        self._workload = workload
        self._module = TorchDecoder(workload, model, getattr(torch, dtype), device)
        self._forward: Callable[..., torch.Tensor] = self._module
        decoys = workload.tokens(as_decoy=True)
        self._tokens = {name: torch.tensor(x, device=device) for name, x in decoys.items()}
        self._step: Callable[[], None] = self._call
        self._synchronize = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize

    def _call(self) -> None:
        import torch

        with torch.no_grad():
            self._logits = self._forward(**self._tokens)

    def run(self) -> None:
        self._step()
        self._synchronize()

    def load(self, tokens: Feeds) -> None:
        import torch

        for name, array in tokens.items():
            self._tokens[name].copy_(torch.from_numpy(array))

    def answer(self) -> Answer:
        parts = _answer(self._workload, self._logits, self._module.caches[-2:])
        return [part.cpu().numpy() for part in parts]


class CompiledDecoder(EagerDecoder):
    """torch.compile of the whole step, with coordinate descent tuning, replayed as a CUDA graph."""

    def __init__(self, workload: Workload, model: Path, device: str) -> None:
        import torch
        import torch._inductor.config

        super().__init__(workload, model, "float16", device)
        torch._inductor.config.coordinate_descent_tuning = True
        torch._inductor.config.compile_threads = len(os.sched_getaffinity(0))
        self._forward = torch.compile(self._module, fullgraph=True, dynamic=False)
        self._synchronize()
        with holding(Need.CPU), timing_kernels_alone():
            self.run()
        if device == "cuda":
            self._step = captured(self._call)
