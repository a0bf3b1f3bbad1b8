"""The one line that a session writes to stderr. It needs nothing that could fail to import."""

from __future__ import annotations

import contextlib
import os
import sys

_LONGEST_REASON = 400


class Declined(Exception):
    """The reason that a session is left to ONNX Runtime, when nothing has gone wrong here."""


def announce(model: str | bytes | os.PathLike, news: str) -> None:
    name = f"a model of {len(model)} bytes" if isinstance(model, bytes) else os.fsdecode(model)
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"ort-triton: {name}: {news}")
    with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()


def reason_for(failure: Exception) -> str:
    text = " ".join(str(failure).split())
    text = text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."
    return text if isinstance(failure, Declined) else f"{type(failure).__name__}: {text}"
