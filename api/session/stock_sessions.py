"""Tell the user of a stock session, once, that its model gives the library nothing to run.

The library cannot do that: ONNX Runtime shows it only its own nodes. So whoever asks for its path
has the creation of sessions watched. No model is parsed, and nothing about a session changes.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ..ep.bridge import callback
from ..ops.planning.registry import users_ops
from ..ops.spec.node_format import DOMAIN

LIBRARY_MARK = "ort_triton.registration"  # Set by ep/native/register.cc.

_OUR_PACKAGE = __name__.partition(".")[0]
_ORT_FORMAT = b"ORTM"
_NODE_DOMAIN_TAG = 7 << 3 | 2
_was_said = False


def get_library_path() -> str:
    """The custom-op library, for `SessionOptions.register_custom_ops_library`.

    With no CUDA driver the library registers nothing, so the nodes' standard ONNX bodies run.
    """
    _watch_sessions()
    return callback.get_library_path()


@functools.cache
def _watch_sessions() -> None:
    create = ort.InferenceSession._create_inference_session

    @functools.wraps(create)
    def create_and_check(session: ort.InferenceSession, *args: Any, **kwargs: Any) -> None:
        global _was_said
        create(session, *args, **kwargs)
        package, level = _creator()
        if not _was_said and package != _OUR_PACKAGE and _is_library_idle(session):
            _was_said = True
            message = (
                "ort-triton's library is registered, but this model has none of its nodes, so it "
                "does nothing. If the model was never rewritten, open it with "
                "ort_triton.InferenceSession, or rewrite it first with ort_triton.rewrite_model"
            )
            warnings.warn(message, UserWarning, stacklevel=level)

    ort.InferenceSession._create_inference_session = create_and_check


def _creator() -> tuple[str, int]:
    """The package that called ONNX Runtime, and the stack level of that call."""
    frame, level = sys._getframe(2), 2
    while (package := frame.f_globals.get("__name__", "").partition(".")[0]) == ort.__name__:
        if frame.f_back is None:
            break
        frame, level = frame.f_back, level + 1
    return package, level


def _is_library_idle(session: ort.InferenceSession) -> bool:
    with contextlib.suppress(RuntimeError, OSError):  # There is no mark, or the file is gone.
        if not session.get_session_options().get_session_config_entry(LIBRARY_MARK):
            return False
        if session._model_bytes:
            return _is_plain(session._model_bytes)
        if (path := Path(session._model_path)).is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                return _is_plain(data)
    return False


def _is_plain(content: bytes | mmap.mmap) -> bool:
    """Nodes come before weights in a file, so the search for one of ours ends early."""
    domains = {DOMAIN.encode(), *(op.domain.encode() for op in users_ops())}
    fields = (bytes([_NODE_DOMAIN_TAG, len(domain)]) + domain for domain in domains)
    return content[4:8] != _ORT_FORMAT and not re.search(b"|".join(map(re.escape, fields)), content)
