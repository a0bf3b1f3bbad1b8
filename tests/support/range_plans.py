"""See which plans serve a session on the stand-in for CUDA, and who was asked for them."""

import contextlib
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np

from ort_triton.ep.bridge import answers
from ort_triton.ops.planning.sizes import rounded

from .graphs import parse_model
from .stand_ins.fake_cuda import recorded_launches
from .user_ops import launch_scale

SMALL, LARGE = 3, 300_000
"""Sizes for which `rectifier` and `sized` have different best plans."""


def rectifier():
    return parse_model("(float[N] x) => (y) { y = Relu(x) }")


def sized(plan, x):
    """A user's planner. It has a best plan for each power of 2, which shows in its factor."""
    launch_scale(plan, x, plan.output(x.shape), rounded(x.size, 1))


def run(session, size):
    assert session.run(None, {"x": np.zeros(size, np.float32)})[0].shape == (size,)


def work_of(session, size):
    """The code of each of our launches in one run, and those arguments that are no addresses."""
    with recorded_launches() as launches:
        run(session, size)
    return [(x.code, *(n for n in x.arguments if n < 2**32)) for x in launches if x.is_ours]


@contextlib.contextmanager
def questions():
    """Collects the name of each thread in which the library enters Python."""
    threads, answer = [], answers.answer

    def noting(*question):
        threads.append(threading.current_thread().name)
        return answer(*question)

    with mock.patch.object(answers, "answer", noting):
        yield threads


def wait_until(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.02)


def processes_with(text):
    """Those that have it in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [path.parent.name] * (text.encode() in path.read_bytes())
    return found
