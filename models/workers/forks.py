"""Starts processes by forking one that has done the slow imports but has not touched CUDA.

`multiprocessing` has such a server too, but it runs the user's main script again.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, NoReturn

# Through PYTHONPATH, files beside the user's script could shadow what Python imports as it starts.
_START = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as f; f.serve(*sys.argv[1:3])"
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


class ForkServer:
    def __init__(self, modules: Sequence[str] = ()) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), " ".join(modules), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def fork(
        self,
        main: Callable[[Connection], Any],
        environment: Mapping[str, str],
        cores: Collection[int],
        log: IO[bytes],
    ) -> tuple[int, Connection]:
        """Call `main` in a process that leads its own group. Returns its id and a line to it."""
        ours, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as work:
            pickle.dump(main, work)
            work.seek(0)
            files = [theirs.fileno(), work.fileno(), log.fileno()]
            return self._ask((dict(environment), cores), files), ours

    def reap(self, pid: int) -> int:
        """Wait until the process has let go of everything, and return its exit code."""
        return self._ask(pid)

    def close(self) -> None:
        """The server ends whatever is left, as it does if this process is killed."""
        self._connection.close()
        self._process.wait()

    def _ask(self, request: Any, files: Sequence[int] = ()) -> int:
        try:
            self._connection.send(request)
            if files:
                with _socket_of(self._connection) as line:
                    socket.send_fds(line, [b"."], files)
            return self._connection.recv()
        except (EOFError, OSError):
            raise RuntimeError("the process that starts workers has died") from None


def serve(descriptor: str, modules: str) -> None:
    _import_ahead(modules.split())
    parent = Connection(int(descriptor))
    children: set[int] = set()
    with suppress(EOFError, OSError):
        while True:
            if isinstance(request := parent.recv(), int):
                children.remove(request)
                parent.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
                continue
            with _socket_of(parent) as line:
                _, files, _, _ = socket.recv_fds(line, 1, 3)
            if not (pid := os.fork()):
                parent.close()
                _become_child(files, *request)
            children.add(pid)
            os.setpgid(pid, pid)
            for file in files:
                os.close(file)
            parent.send(pid)
    for pid in children:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    for pid in children:
        os.waitpid(pid, 0)
    os._exit(0)


def _import_ahead(modules: Sequence[str]) -> None:
    """A child cannot use CUDA if its parent has, so start again without a module that does."""
    os.environ[_ASK_NVML] = "1"
    for index, module in enumerate(modules):
        with suppress(Exception):  # The worker that needs it will say what is wrong.
            importlib.import_module(module)
        if _cuda_has_started():
            print(f"Importing {module} starts CUDA, so each worker imports it.", file=sys.stderr)
            arguments = list(sys.orig_argv)
            arguments[4] = " ".join(modules[:index])
            os.execv(sys.executable, arguments)
    del os.environ[_ASK_NVML]
    gc.freeze()  # Collecting would copy every page.


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _become_child(
    files: Sequence[int], environment: Mapping[str, str], cores: Collection[int]
) -> NoReturn:
    connection, work, log = files
    try:
        os.setpgid(0, 0)
        os.dup2(log, sys.stdout.fileno())
        os.dup2(log, sys.stderr.fileno())
        os.environ.update(environment)
        os.sched_setaffinity(0, cores)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(min(len(cores), torch.get_num_threads()))
        with os.fdopen(work, "rb") as file:
            main = pickle.load(file)
        main(Connection(connection))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _socket_of(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
