"""A host of bundles that imports only ONNX Runtime, for a process with the mock driver.

Its input is a JSON list of jobs, and it prints a list of what came of each. ORT's CUDA provider
needs a real driver, so the nodes are placed on the CPU provider, as `bundles.for_the_cpu` arranges.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

LOG = Path(os.environ["MOCK_LOG"])


def python_backed_library():
    from ort_triton import ep
    from ort_triton.ep.bridge import answers
    from ort_triton.ep.host.library import native_library

    native_library().ort_triton_warm_up(True)  # Each run takes the best plans, as a bundle's do.
    answers.PLACEMENTS[ep.Mode.CUDA] = [("CPUExecutionProvider", 0)]
    return ep.get_library_path()


def zeros(declared, size, misaligned):
    """`size` is that of every open axis, or a dictionary of them by name."""
    named = size if isinstance(size, dict) else dict.fromkeys(declared.shape, size)
    shape = [named[axis] if isinstance(axis, str) else axis for axis in declared.shape]
    dtype = {"tensor(float)": "float32"}.get(declared.type, declared.type[7:-1])
    return np.zeros(np.prod(shape) + 1, dtype)[misaligned:][: np.prod(shape)].reshape(shape)


def do(outcome, model, libraries, sizes=(1,), misaligned=False):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    outcome["stage"] = "register"
    for library in libraries:
        options.register_custom_ops_library(library or python_backed_library())
    outcome["stage"] = "open"
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
    outcome["stage"] = "run"
    for size in sizes:
        outputs = session.run(
            None, {each.name: zeros(each, size, misaligned) for each in session.get_inputs()}
        )
        outcome["shapes"] = [output.shape for output in outputs]
        outcome["each"].append(outcome["shapes"])


outcomes = []
for job in json.load(sys.stdin):
    LOG.write_text("")
    outcome = {"error": None, "each": []}
    try:
        do(outcome, **job)
    except Exception as error:
        outcome["error"] = str(error)
    for kind in ("load", "launch"):
        outcome[kind] = [line for line in LOG.read_text().splitlines() if line.startswith(kind)]
    outcome["imported"] = sorted({"ort_triton", "torch", "triton"} & sys.modules.keys())
    outcomes.append(outcome)
print(json.dumps(outcomes))
