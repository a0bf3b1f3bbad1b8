"""`ort-triton doctor`: what is installed, whether it works, and how to repair it.

Whatever may be broken is imported in another process, since it can crash as well as raise.
"""

from __future__ import annotations

import importlib.metadata
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from packaging.requirements import Requirement

from .. import __version__
from ..ep import Mode, execution_mode, get_library_path
from ..ep.compile import cache
from ..ep.cuda import devices
from ..ep.cuda.runtime import CUDA_PROVIDER, REPAIR_ONNXRUNTIME

_ORT = "onnxruntime-gpu"
_PATIENCE_SECONDS = 120
_IMPORTS = {
    "cuda-bindings": "import cuda.bindings.driver",
    "onnx": "import onnx",
    "onnx-ir": "import onnx_ir",
    _ORT: "import onnxruntime; print(*onnxruntime.get_available_providers())",
    "torch": "import torch",
    "triton": "import triton",
}


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    problem: str | None = None
    """With its cure."""


def run_doctor() -> int:
    problems = []
    for finding in _findings():
        print(f"{'FAIL' if finding.problem else 'ok':5} {finding.subject:16} {finding.state}")
        problems += [f"{finding.subject}: {finding.problem}"] * bool(finding.problem)
    print("", *problems or ["No problem found."], sep="\n")
    return int(bool(problems))


def _findings() -> Iterator[Finding]:
    yield Finding("ort-triton", f"{__version__}, on Python {platform.python_version()}")
    with ThreadPoolExecutor() as threads:
        findings = [*threads.map(_package, _IMPORTS), *_gpus(), _library()]
    yield from (*findings, _cache(), _cached_models())
    if not any(finding.problem for finding in findings):
        launches, error = _in_new_process(f"from {__name__} import run_a_kernel; run_a_kernel()")
        yield Finding("trial run", "failed" if error else f"{launches} kernel ran", error)


def _package(name: str) -> Finding:
    version, (printed, error) = _version_of(name), _in_new_process(_IMPORTS[name])
    state = version or "not installed"
    if name == _ORT and (cpu_version := _version_of("onnxruntime")):
        state += f", beside onnxruntime {cpu_version}"
        problem = "the CPU package onnxruntime and this one overwrite each other's files"
        problem += f", and it does not import ({error})" if error else ""
        return Finding(name, state, f"{problem}. {REPAIR_ONNXRUNTIME}")
    if name == _ORT and (error or CUDA_PROVIDER not in printed):
        problem = f"it does not import ({error})" if error else "it has no CUDA provider"
        return Finding(name, state, f"{problem}. {REPAIR_ONNXRUNTIME}")
    requirements = map(Requirement, importlib.metadata.requires("ort-triton") or [])
    wanted = next(each for each in requirements if each.name == name)
    if error:
        cure = f"Repair it with: pip install --force-reinstall '{wanted}'"
        return Finding(name, state, f"it does not import ({error}). {cure}")
    if version and not wanted.specifier.contains(version, prereleases=True):
        return Finding(name, state, f"this version is not supported. Run: pip install '{wanted}'")
    return Finding(name, state)


def _gpus() -> Iterator[Finding]:
    if execution_mode() is Mode.INTERPRETER:
        yield Finding("GPU", "not used", "TRITON_INTERPRET is set, so kernels run on the CPU")
        return
    try:
        version = devices.driver_version()
    except RuntimeError:
        cure = "Check nvidia-smi, CUDA_VISIBLE_DEVICES and, in a container, that it has --gpus"
        yield Finding("driver", "none", f"no CUDA driver or device was found. {cure}")
        return
    yield Finding("driver", f"CUDA {version // 1000}.{version % 1000 // 10}")
    for ordinal in range(devices.gpu_count()):
        try:
            gpu = devices.device_at(ordinal, True)
            yield Finding(f"GPU {ordinal}", f"{gpu.name}, compute capability {gpu.capability / 10}")
        except RuntimeError as error:
            yield Finding(f"GPU {ordinal}", "not usable", str(error))


def _library() -> Finding:
    try:
        return Finding("library", get_library_path())
    except (OSError, RuntimeError, AttributeError) as error:
        return Finding("library", "does not load", f"{error}. Reinstall ort-triton to build it")


def _cache() -> Finding:
    folder = cache.folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        problem = None
    except OSError as error:
        problem = (
            f"it cannot be written ({error.strerror}), so each process compiles what it lacks. "
            "Set ORT_TRITON_CACHE to another folder"
        )
    (kernels, size), (winners, _) = map(cache.usage, (cache.KERNELS, cache.TUNING))
    state = f"{folder}: {winners} tuned nodes, {kernels} kernels, {size / 1e6:.1f} MB"
    try:
        state += f" of at most {cache.bound(cache.KERNELS) / 1e6:.0f}"
    except ValueError as error:
        problem = str(error)
    return Finding("cache", state, problem)


def _cached_models() -> Finding:
    state = f"{cache.usage(cache.MODELS)[1] / 1e6:.1f} MB"
    try:
        state += f" of at most {cache.bound(cache.MODELS) / 1e6:.0f}, keeps {cache.model_policy()}"
    except ValueError as error:
        return Finding("cached models", state, str(error))
    return Finding("cached models", state)


def run_a_kernel() -> None:
    """Goes through the rewriter, the CUDA provider, the compiler and the library."""
    import numpy as np
    import onnx

    from ..ep import launch_count
    from ..session.inference_session import InferenceSession

    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18]>
        trial (float[16,16] x) => (float[16,16] y) { p = MatMul(x, x)  y = Relu(p) }"""
    )
    [y] = InferenceSession(model).run(None, {"x": np.ones((16, 16), np.float32)})
    if not launch_count() or (y != 16).any():
        sys.exit("the kernel did not run, or gave a wrong answer")
    print(launch_count())


def _version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _in_new_process(code: str) -> tuple[str, str | None]:
    """What the code printed and, if it failed, the last line of its error."""
    command = [sys.executable, "-P", "-c", code]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return "", f"no answer in {_PATIENCE_SECONDS} s"
    printed, errors = (text.decode(errors="replace").strip() for text in (done.stdout, done.stderr))
    last_words = errors.rpartition("\n")[2] or f"exit code {done.returncode}"
    return printed, last_words if done.returncode else None
