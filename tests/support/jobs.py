"""Work for test workers, which must be able to import it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ort_triton.models.workers.turns import Need, clock, holding


def tick(folder, name, need):
    """Keep a file growing, and have a child process grow another, until told to stop."""
    script = "import os, time\nwhile True: os.write(1, b'.'); time.sleep(0.002)"
    with holding(need), (folder / name).open("wb", 0) as own:
        with (folder / f"{name} child").open("wb") as theirs:
            subprocess.Popen([sys.executable, "-S", "-c", script], stdout=theirs)
        start = time.perf_counter(), clock()
        while not (folder / "stop").exists():
            own.write(b".")
            time.sleep(0.002)
        return time.perf_counter() - start[0] - (clock() - start[1])


def watch(folder, names):
    """The files that grow while this worker has each kind of turn."""

    def sizes():
        return {name: (folder / name).stat().st_size for name in names if (folder / name).exists()}

    def growing(expected):
        time.sleep(0.1)
        before, deadline = sizes(), time.monotonic() + 20
        time.sleep(0.2)
        while True:
            grown = {name for name, size in sizes().items() if size > before.get(name, 0)}
            if len(grown) >= expected or time.monotonic() > deadline:
                return grown
            time.sleep(0.01)

    seen = [growing(len(names))]
    for need, expected in ((Need.WHOLE_GPU, len(names) - 1), (Need.WHOLE_MACHINE, 0)):
        with holding(need):
            seen.append(growing(expected))
    seen.append(growing(len(names)))
    (folder / "stop").touch()
    return seen


def note_turn(journal):
    with holding(Need.WHOLE_MACHINE), journal.open("ab", 0) as file:
        file.write(b"(")
        time.sleep(0.02)
        file.write(b")")
    return os.getpid()


def take_memory(folder, size):
    with holding(Need.SHARED_GPU):
        (folder / str(os.getpid())).write_text(str(size))


class FileGauge:
    """Sees what `take_memory` took, for as long as its process exists."""

    def __init__(self, folder, knows_processes):
        self._folder, self._knows_processes = folder, knows_processes

    def by_process(self):
        return self._uses() if self._knows_processes else {}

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


def hang():
    with holding(Need.WHOLE_MACHINE):
        time.sleep(600)
