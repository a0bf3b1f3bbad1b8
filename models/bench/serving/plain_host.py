"""Runs a model on the GPU as a host without ort-triton would. `bundles` starts it by path.

Its arguments are the model and the library, or "" for the one that asks Python. Each line of
input calls a method of `Host`, and each line of output is the reply, in JSON.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import sys
import time
from typing import Any

import numpy as np
import onnxruntime as ort


class Host:
    def __init__(self, model: str, library: str) -> None:
        if not library:
            ep = importlib.import_module("ort_triton.ep")
            ep.preload_cuda_libraries()
            library = ep.get_library_path()
        self._model, self._library = model, library
        self._options = ort.SessionOptions()
        self._options.log_severity_level = 3
        self._options.register_custom_ops_library(library)
        self._bound: list[tuple[ort.InferenceSession, ort.IOBinding]] = []
        self._outputs: dict[str, ort.OrtValue] = {}
        self._inputs: dict[str, ort.OrtValue] = {}

    def run(self, feeds: str, outputs: str, provider_options: dict[str, Any]) -> dict[str, Any]:
        """Run once, from one .npz file to another."""
        session = self._open(provider_options)
        names = [output.name for output in session.get_outputs()]
        results: Any = dict(zip(names, session.run(None, dict(np.load(feeds))), strict=True))
        np.savez(outputs, **results)
        return {
            "launches": ctypes.CDLL(self._library).ort_triton_launch_count(),
            "imported": sorted({"ort_triton", "torch", "triton"} & sys.modules.keys()),
        }

    def bind(self, feeds: str, outputs: str, provider_options: dict[str, Any]) -> int:
        """Make a session to time, on tensors like those in these files, and return its number."""
        session = self._open(provider_options)
        binding = session.io_binding()
        for path, values, bind in (
            (feeds, self._inputs, binding.bind_ortvalue_input),
            (outputs, self._outputs, binding.bind_ortvalue_output),
        ):
            for name, array in np.load(path).items():
                if name not in values:
                    values[name] = ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)
                bind(name, values[name])
        self._bound.append((session, binding))
        return len(self._bound) - 1

    def time(self, number: int, seconds: float) -> float:
        """The median duration of the runs that fit in `seconds`. Each waits for the GPU."""
        session, binding = self._bound[number]
        moments = [time.perf_counter()]
        while moments[-1] < moments[0] + seconds or len(moments) < 5:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            moments.append(time.perf_counter())
        return float(np.median(np.diff(moments)))

    def _open(self, provider_options: dict[str, Any]) -> ort.InferenceSession:
        provider = "CUDAExecutionProvider"
        providers = [(provider, provider_options)]
        session = ort.InferenceSession(self._model, self._options, providers, enable_fallback=0)
        if provider not in session.get_providers():
            raise RuntimeError("ONNX Runtime could not load its CUDA provider")
        return session


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    host = Host(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"result": getattr(host, method)(*arguments)}
        except Exception as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)
