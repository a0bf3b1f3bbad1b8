"""Runs a plan on torch tensors, through the same launcher as a session."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from ...ops.planning.plan import Plan
from ..bridge.callback import get_library_path
from ..cuda.devices import INTERPRETER
from ..host import executable, wire
from ..host.library import native_library


class LoadedPlan:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.ordinal = ordinal = plan.device.ordinal
        if ordinal == INTERPRETER:
            get_library_path()  # The library calls Python for each launch.
        description = executable.described(plan, with_cubins=True)
        message, self._scratch_bytes = wire.encode(description), int(description[1])
        self._library, self._handle = native_library(), ctypes.c_void_p()
        place = (len(plan.inputs), ordinal, ctypes.byref(self._handle))
        _check(self._library.ort_triton_load(message, len(message), *place))
        weakref.finalize(self, self._library.ort_triton_unload, self._handle)

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Launch on torch's current stream."""
        sources, targets = ([t.data_ptr() for t in tensors] for tensors in (inputs, outputs))
        if self.ordinal == INTERPRETER:
            # NaN, to expose unwritten reads.
            scratch, stream = torch.full((self._scratch_bytes,), 0xFF, dtype=torch.uint8), None
        else:
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self.ordinal)
            stream = torch.cuda.current_stream(self.ordinal).cuda_stream
        buffers = (_array(sources), _array(targets), scratch.data_ptr())
        _check(self._library.ort_triton_launch(self._handle, *buffers, stream))


def torch_device(ordinal: int) -> torch.device:
    return torch.device("cpu") if ordinal == INTERPRETER else torch.device("cuda", ordinal)


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def _array(addresses: Sequence[int]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(addresses))(*addresses)


def _check(error: bytes | None) -> None:
    if error:
        raise RuntimeError(error.decode())
