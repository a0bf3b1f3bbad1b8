"""Compile bundles, and run them on a driver that only records what it is asked."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import ort_triton
from ort_triton.ep.host import wire

SUPPORT = Path(__file__).parent
STAND_INS = SUPPORT / "stand_ins"
RELEASE = SUPPORT.parent / "release"
LIBRARY = "libort_triton.so"
HEADER_BYTES = 40

_scratch = tempfile.TemporaryDirectory()


def build(*arguments):
    command = [os.environ.get("CXX", "c++"), "-std=c++17", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@functools.cache
def _folder_of_mock_driver():
    build("-shared", "-fPIC", STAND_INS / "mock_driver.cc", "-o", f"{_scratch.name}/libcuda.so.1")
    return _scratch.name


def with_mock_driver(capability=90):
    """An environment whose one GPU has this capability. With 0 it has none."""
    path = filter(None, [_folder_of_mock_driver(), os.environ.get("LD_LIBRARY_PATH")])
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(path),
        "MOCK_CAPABILITY": str(capability),
        "TRITON_INTERPRET": "0",
    }


def job(folder, **changes):
    return {"model": folder / "model.onnx", "libraries": [folder / LIBRARY]} | changes


def run_jobs(*jobs, capability=90):
    """What mock_host.py made of each job, in one process."""
    command, text = (
        [sys.executable, "-P", STAND_INS / "mock_host.py"],
        json.dumps(jobs, default=str),
    )
    with tempfile.NamedTemporaryFile() as log:
        environment = with_mock_driver(capability) | {"MOCK_LOG": log.name}
        result = subprocess.run(
            command, input=text, env=environment, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def resealed(content):
    """A file of plans with its size and checksum made right again."""
    payload = content[HEADER_BYTES:]
    return content[: HEADER_BYTES - 16] + wire.encode((len(payload), zlib.crc32(payload))) + payload


def copy_of(bundle, folder, change=bytes):
    """A copy with today's library, whose file of plans has gone through `change`."""
    shutil.copytree(bundle, folder)
    shutil.copy(ort_triton.get_library_path(), folder)
    (folder / "plans.bin").write_bytes(change((bundle / "plans.bin").read_bytes()))
    return folder


def for_the_cpu(content):
    """Swap the providers that the ops are listed for, so the CPU provider launches kernels."""
    cpu, cuda = map(wire.encode, ("CPUExecutionProvider", "CUDAExecutionProvider"))
    return resealed(cpu.join(part.replace(cpu, cuda) for part in content.split(cuda)))
