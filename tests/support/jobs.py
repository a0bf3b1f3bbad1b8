"""Work for test workers, which must be able to import it."""

import os
import signal
import time

from ort_triton.models.workers import ask_for_quiet, wait_for_turn


def note_phases(journal, name):
    def note(phase):
        with journal.open("a") as file:
            file.write(f"{name} {phase}\n")

    note("prepares")
    wait_for_turn()
    note("warms up")
    ask_for_quiet()
    note("times")
    return os.getpid()


def die(in_turn):
    if in_turn:
        wait_for_turn()
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def complain():
    raise ValueError("a cause\non two lines")


def hang():
    time.sleep(600)
