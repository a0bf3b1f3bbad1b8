import os
import re

import pytest

from ort_triton.cli import doctor
from ort_triton.cli.commands import main
from ort_triton.ep.compile import cache
from ort_triton.ep.cuda import devices
from ort_triton.ops.planning.plan import Device

from support.sessions import run_python

REPAIR = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"


def test_a_broken_installation_is_explained(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('half of it is missing')")
    (tmp_path / "torch.py").write_text("import os; os._exit(7)")
    (tmp_path / "a file").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("ORT_TRITON_CACHE", str(tmp_path / "a file" / "cache"))
    result = run_python("-m", "ort_triton", "doctor", without_kernels=True)
    assert (result.returncode, result.stderr) == (1, "")
    failed = re.findall(r"^FAIL +(\S+)", result.stdout, re.M)
    assert failed == ["onnxruntime-gpu", "torch", "driver", "cache"]
    assert f"half of it is missing). Repair it with: {REPAIR}" in result.stdout
    assert "torch: it does not import (exit code 7)" in result.stdout


@pytest.mark.parametrize(
    ("versions", "providers", "problem"),
    [
        ({"onnxruntime-gpu": "1.31.0", "onnxruntime": "1.31.0"}, "CPUExecutionProvider", REPAIR),
        ({"onnxruntime-gpu": "1.31.0"}, "CPUExecutionProvider", REPAIR),
        ({"onnxruntime-gpu": "1.20.0"}, "CUDAExecutionProvider", "not supported"),
    ],
    ids=["both packages", "overwritten", "too old"],
)
def test_the_wrong_onnxruntime(versions, providers, problem, monkeypatch):
    monkeypatch.setattr(doctor, "_version_of", versions.get)
    monkeypatch.setattr(doctor, "_in_new_process", lambda code: (providers, None))
    assert problem in doctor._package("onnxruntime-gpu").problem


def test_a_sound_installation(monkeypatch, tmp_path, capsys):
    """The GPU is made up. The trial run is real, in the interpreter if need be."""
    monkeypatch.setattr(doctor, "execution_mode", lambda: devices.Mode.CUDA)
    monkeypatch.setattr(doctor, "_IMPORTS", {"onnx": "import onnx"})
    monkeypatch.setattr(devices, "driver_version", lambda: 12080)
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    monkeypatch.setattr(devices, "device_at", lambda *_: Device("Made-up", 90, 1, 1, True))
    monkeypatch.setenv("ORT_TRITON_CACHE", str(tmp_path))
    cache.write("kernels", cache.key_of(), bytes(10**6))
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert "0.0 MB of at most 8000, keeps none" in printed
    for fact in ("CUDA 12.8", "Made-up, compute capability 9.0", "1 kernels", "1.0 MB of", "ran"):
        assert fact in printed
