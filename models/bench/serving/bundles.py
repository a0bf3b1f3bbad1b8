"""Times a bundle, in a process without ort-triton, against the library that asks Python."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...feeds import Feeds, describe_shapes
from ...sessions import default_device
from ...workers.turns import Need, wait_for
from ..results import Figures
from .served import Served

_WARM_UP_ROUNDS = 3
_ROUNDS = 15
_ROUND_SECONDS = 0.04

Host = Callable[..., Any]
"""Calls a method of `plain_host.Host`, given its name and arguments."""


def environment_for_cuda() -> dict[str, str]:
    """ORT's CUDA provider needs libraries that pip may have installed where only torch looks."""
    folders = [str(lib) for entry in sys.path for lib in Path(entry).glob("nvidia/*/lib")]
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))
    return os.environ | {"LD_LIBRARY_PATH": path}


@contextmanager
def plain_host(model: Path, library: Path | None) -> Iterator[Host]:
    """A new process. With no `library` it imports ort-triton, and uses that one's."""
    script = Path(__file__).with_name("plain_host.py")
    with subprocess.Popen(
        [sys.executable, "-P", str(script), str(model), str(library or "")],
        env=environment_for_cuda(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def call(*request: Any) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline() or '{"error": "the host has died"}')
            if "error" in reply:
                raise RuntimeError(reply["error"])
            return reply["result"]

        yield call


def time_bundle(served: Served, scratch: Path, compile_model: Callable[..., Any]) -> Figures:
    """Compile a bundle for the usual shape on this GPU. Both hosts open its model."""
    if default_device() != "cuda":
        raise RuntimeError("timing a bundle needs an NVIDIA GPU, with TRITON_INTERPRET unset")
    feeds, folder = served.feeds(served.usual), scratch / "bundle"
    compile_model(served.path, folder, feeds=[feeds])
    wait_for(Need.WHOLE_MACHINE)
    model = folder / "model.onnx"
    with plain_host(model, folder / "libort_triton.so") as bundle, plain_host(model, None) as usual:
        return compare(bundle, usual, feeds, scratch)


def compare(bundle: Host, usual: Host, feeds: Feeds, scratch: Path) -> Figures:
    """Without a CUDA graph and with one. The hosts take short turns, so drift hits both."""
    inputs, ours, theirs = (scratch / f"{name}.npz" for name in ("feeds", "bundle", "usual"))
    arrays: Any = feeds
    np.savez(inputs, **arrays)
    facts = bundle("run", inputs, ours, {})
    if facts["imported"] or not facts["launches"]:
        raise RuntimeError(f"the bundle's kernels did not run on their own: {facts}")
    usual("run", inputs, theirs, {})
    pairs = zip(np.load(ours).values(), np.load(theirs).values(), strict=True)
    identical = all(left.tobytes() == right.tobytes() for left, right in pairs)

    def times(prefix: str, options: dict[str, int]) -> Figures:
        sessions = [(host, host("bind", inputs, ours, options)) for host in (bundle, usual)]
        rounds = [
            [host("time", number, _ROUND_SECONDS) * 1e3 for host, number in sessions]
            for _ in range(_WARM_UP_ROUNDS + _ROUNDS)
        ][_WARM_UP_ROUNDS:]
        bundle_ms, usual_ms = map(statistics.median, zip(*rounds, strict=True))
        named = {"bundle_ms": bundle_ms, "usual_ms": usual_ms, "ratio": bundle_ms / usual_ms}
        return {prefix + name: value for name, value in named.items()}

    figures = {"shapes": describe_shapes(feeds), "identical": identical, **times("", {})}
    try:
        return figures | times("graph_", {"enable_cuda_graph": 1})
    except RuntimeError as error:  # ONNX Runtime cannot capture every model.
        return figures | {"graph_failure": " ".join(str(error).split())}
