"""Work for test workers, which must be able to import it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from ort_triton.models.workers.turns import Need, clock, holding, wait_for


def note(journal, *needs):
    """Log the start and the end of each need. Returns the seconds that its clock left out."""
    start = time.perf_counter() - clock()
    with journal.open("a", buffering=1) as file:
        for need in (Need.CPU, *needs):
            wait_for(need)
            print(os.getpid(), need.name, file=file)
            time.sleep(0.03)
            print(os.getpid(), "-", file=file)
    return time.perf_counter() - clock() - start


def take_memory(folder, size):
    wait_for(Need.SHARED_GPU)
    (folder / str(os.getpid())).write_text(str(size))
    wait_for(Need.WHOLE_MACHINE)


class FileGauge:
    """Sees what `take_memory` took, for as long as its process exists."""

    def __init__(self, folder, knows_processes):
        self._folder, self._knows_processes = folder, knows_processes

    def by_process(self):
        return Counter(self._uses() if self._knows_processes else {})

    def in_all(self):
        return 1000 + sum(self._uses().values())

    def _uses(self):
        files = [file for file in self._folder.iterdir() if Path("/proc", file.name).exists()]
        return {int(file.name): int(file.read_text() or 0) for file in files}


def is_imported(module):
    return module in sys.modules


def die(need):
    with holding(need):
        print("last words", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def complain():
    raise ValueError("a cause\non two lines")


def hang(note, need=Need.WHOLE_MACHINE, signal_number=0):
    """Write down its own, its child's and the server's process ids, and signal the run's."""
    wait_for(need)
    child = subprocess.Popen(["sleep", "600"])
    note.write_text(f"{os.getpid()} {child.pid} {os.getppid()}")
    os.kill(multiprocessing.parent_process().pid, signal_number)
    time.sleep(600)
