"""Workers are forked from a process that has done the slow imports but has not touched CUDA."""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from unittest.mock import patch

_IMPORTS = "_ORT_TRITON_PRELOAD"
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextmanager
def fork_server(imports: Sequence[str]) -> Iterator[None]:
    forkserver.set_forkserver_preload([f"{__package__}.process", __name__])
    # The server is a `python -c`, which would let the current folder's files shadow modules.
    with patch.dict(os.environ, {_IMPORTS: " ".join(imports), "PYTHONSAFEPATH": "1"}):
        forkserver.ensure_running()
    try:
        yield
    finally:  # Left running, it would give a later run this one's environment and imports.
        forkserver._forkserver._stop()  # type: ignore[attr-defined]


def _preload(modules: Sequence[str]) -> None:
    """A child cannot use CUDA if its parent has, so start again without a module that does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends everything.
    os.environ[_ASK_NVML] = "1"
    for index, module in enumerate(modules):
        with suppress(Exception):  # The worker that needs it will say what is wrong.
            importlib.import_module(module)
        if _cuda_has_started():
            print(f"Importing {module} starts CUDA, so each worker imports it.", file=sys.stderr)
            os.environ[_IMPORTS] = " ".join(modules[:index])
            os.execv(sys.executable, sys.orig_argv)
    del os.environ[_ASK_NVML]
    gc.freeze()  # Collecting would copy every page.
    atexit.register(os._exit, 0)  # Taking torch apart takes a second.


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


if _IMPORTS in os.environ:  # Only in the server.
    _preload(os.environ.pop(_IMPORTS).split())
