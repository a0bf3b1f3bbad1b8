"""Times a bundle, in a process without ort-triton, against the library that asks Python.

python -m ort_triton.models.bundle_bench FOLDER [--batch SIZE...] [--dim ...] [--shape ...]
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .feeds import Feeds, add_shape_arguments, describe_shapes, random_feeds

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


def compare(bundle: Host, usual: Host, feeds: Feeds, scratch: Path) -> Iterator[dict[str, Any]]:
    """A row without a CUDA graph and one with. The hosts take short turns, so drift hits both."""
    inputs, ours, theirs = (scratch / f"{name}.npz" for name in ("feeds", "bundle", "usual"))
    arrays: Any = feeds
    np.savez(inputs, **arrays)
    facts = bundle("run", inputs, ours, {})
    if facts["imported"] or not facts["launches"]:
        raise RuntimeError(f"the bundle's kernels did not run on their own: {facts}")
    usual("run", inputs, theirs, {})
    pairs = zip(np.load(ours).values(), np.load(theirs).values(), strict=True)
    identical = all(left.tobytes() == right.tobytes() for left, right in pairs)

    for graph in (False, True):
        options = {"enable_cuda_graph": int(graph)}
        sessions = [(host, host("bind", inputs, ours, options)) for host in (bundle, usual)]
        rounds = [
            [host("time", number, _ROUND_SECONDS) * 1e3 for host, number in sessions]
            for _ in range(3 + _ROUNDS)
        ][-_ROUNDS:]
        bundle_ms, usual_ms = map(statistics.median, zip(*rounds, strict=True))
        yield {
            "shapes": describe_shapes(feeds),
            "cuda_graph": graph,
            "bundle_ms": round(bundle_ms, 4),
            "usual_ms": round(usual_ms, 4),
            "ratio": round(bundle_ms / usual_ms, 3),
            "identical": identical,
        }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="what `ort-triton compile` wrote")
    add_shape_arguments(parser)
    args = parser.parse_args(argv)
    model = args.folder.absolute() / "model.onnx"
    declared = onnx.load(model, load_external_data=False)
    for batch in args.batch:
        feeds = random_feeds(declared, args.dim, batch, args.shape)
        with (
            tempfile.TemporaryDirectory() as scratch,
            plain_host(model, model.with_name("libort_triton.so")) as bundle,
            plain_host(model, None) as usual,
        ):
            for row in compare(bundle, usual, feeds, Path(scratch)):
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
