"""A session's runs on arrays, with the large ones moved by a lane and not by ONNX Runtime.

A lane's upload ends before ORT's run starts, and the run, which waits for its streams, ends before
the download starts. So no stream of ours ever has to wait for one of ORT's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..cuda.runtime import CPU_PROVIDER, CUDA_PROVIDER
from .lanes import Lane, Lanes
from .results import address_of

LARGE_INPUTS, LARGE_OUTPUTS = 3 * 2**19, 2**19
"""Below so many bytes, ORT's copies take less time than a lane adds."""
WAIT_BYTES = 2**17
"""ORT waits for each output by itself, which takes as long as copying this much more."""

_MEMORY = 64
"""For so many runs after one with large outputs, another is expected."""
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {
    **{f"tensor({name})": np.dtype(name) for name in ("bool", "float16", "double", *_INTEGERS)},
    "tensor(float)": np.dtype(np.float32),
}


class _Port(NamedTuple):
    dtype: np.dtype
    is_on_gpu: bool


class ArrayRunner:
    def __init__(self, session: ort.InferenceSession, gpu: int) -> None:
        self._session, self._options = session._sess, ort.RunOptions()
        self._inputs = _ports(session.get_inputs(), session.get_input_memory_infos())
        self._outputs = _ports(session.get_outputs(), session.get_output_memory_infos())
        self._input_names, self._output_names = list(self._inputs), list(self._outputs)
        self._host, self._gpu = (
            ort.OrtDevice.make(*device)._get_c_device() for device in (("cpu", 0), ("cuda", gpu))
        )
        # Work on the caller's own stream may be filling a pinned input.
        cuda = session.get_provider_options()[CUDA_PROVIDER]
        has_stream = cuda.get("has_user_compute_stream") == "1"
        self._lanes = Lanes(gpu, int(cuda["user_compute_stream"]) if has_stream else None)
        self._large_outputs_ahead = 0

    @classmethod
    def of(cls, session: ort.InferenceSession, gpu: int) -> ArrayRunner | None:
        """None unless only the CUDA provider has the GPU, and all values are tensors of numbers."""
        inputs, outputs = session.get_inputs(), session.get_outputs()
        is_suitable = (
            session.get_provider_options().keys() - {CPU_PROVIDER} == {CUDA_PROVIDER}
            and all(value.type in _DTYPES for value in (*inputs, *outputs))
            # Such an output would be a view of the caller's input.
            and {value.name for value in inputs}.isdisjoint(value.name for value in outputs)
        )
        return cls(session, gpu) if is_suitable else None

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any] | None:
        """None for an unusual request, which is ORT's to serve or to refuse."""
        if not isinstance(feeds, dict) or len(feeds) != len(self._inputs):
            return None
        size = 0
        for name, (dtype, is_on_gpu) in self._inputs.items():
            if not isinstance(array := feeds.get(name), np.ndarray):
                return None
            if array.dtype != dtype:
                if array.dtype != dtype.newbyteorder():
                    return None
                feeds = feeds | {name: array.astype(dtype)}  # ORT would ignore the order.
            size += array.nbytes * is_on_gpu

        names, has_large_inputs = names or self._output_names, size >= LARGE_INPUTS
        if (has_large_inputs or self._large_outputs_ahead > 0) and self._are_outputs(names):
            lane = self._lanes.take()
            try:
                results = self._run_on(lane, names, feeds, has_large_inputs)
            finally:
                self._lanes.give_back(lane)
        else:
            results = self._session.run(names, feeds, None)

        # The outputs' sizes are known only now, so they decide for the runs to come.
        cost = sum([result.nbytes + WAIT_BYTES for result in results]) - WAIT_BYTES
        if cost >= LARGE_OUTPUTS:
            self._large_outputs_ahead = _MEMORY
        elif self._large_outputs_ahead > 0:
            self._large_outputs_ahead -= 1
        return results

    def _are_outputs(self, names: Sequence[str]) -> bool:
        """And none of them twice."""
        if names is self._output_names:
            return True
        if not isinstance(names, list | tuple):
            return False
        known = {name for name in names if isinstance(name, str) and name in self._outputs}
        return len(known) == len(names)

    def _run_on(
        self, lane: Lane, names: Sequence[str], feeds: Mapping[str, Any], uploads: bool
    ) -> list[np.ndarray]:
        # ORT's values only point at the arrays, which must therefore outlive the run.
        arrays = [np.asarray(feeds[name], order="C") for name in self._input_names]
        inputs, outputs = self._values_of(arrays, lane, uploads), native.OrtValueVector()
        ports = [self._outputs[name] for name in names]
        devices = [self._gpu if port.is_on_gpu else self._host for port in ports]
        self._session.run_with_ortvaluevector(
            self._options, self._input_names, inputs, names, outputs, devices
        )
        values = [(outputs[index], port) for index, port in enumerate(ports)]
        on_gpu = [(value, port.dtype) for value, port in values if port.is_on_gpu]
        downloaded = iter(lane.download(on_gpu))
        return [next(downloaded) if port.is_on_gpu else value.numpy() for value, port in values]

    def _values_of(self, arrays: list[np.ndarray], lane: Lane, uploads: bool) -> Any:
        places: dict[int, int] = {}  # Of those that are on the GPU.
        if uploads:
            ports = enumerate(self._inputs.values())
            moved = [index for index, port in ports if port.is_on_gpu and arrays[index].size]
            if addresses := lane.upload([arrays[index] for index in moved]):
                places = dict(zip(moved, addresses, strict=True))
        values = native.OrtValueVector()
        values.push_back_batch(
            arrays,
            [places.get(index) or address_of(array) for index, array in enumerate(arrays)],
            [array.dtype for array in arrays],
            [array.shape for array in arrays],
            [self._gpu if index in places else self._host for index in range(len(arrays))],
        )
        return values


def _ports(values: Sequence[Any], memories: Sequence[Any]) -> dict[str, _Port]:
    return {
        value.name: _Port(_DTYPES[value.type], memory.name == "Cuda")
        for value, memory in zip(values, memories, strict=True)
    }
