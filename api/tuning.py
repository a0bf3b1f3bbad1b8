"""Tuning a model's nodes, built-in and users' own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import ep
from .graph_rewrites.files.loading import ModelSource
from .session.inference_session import InferenceSession

if TYPE_CHECKING:
    from .ep.tuning.tuner import Tuned


def tune(
    model: ModelSource, feeds: Mapping[str, Any], *, compare_all: bool = False, **options: Any
) -> list[Tuned]:
    """Time each node's candidates at the shapes of `feeds`, and cache the fastest correct ones.

    Sessions made afterwards use the winners, in any process. `compare_all` checks every candidate's
    output, not only two. `options` are those of `InferenceSession`. Each result has a node's
    `name`, the winning `choice`, its `seconds` and the `default_seconds` of the first candidate.
    """
    return tune_sessions(open_for_tuning(model, **options), feeds, compare_all)


class _AsSaved(InferenceSession):
    _watches_for_overflow = False


def open_for_tuning(model: ModelSource, **options: Any) -> list[InferenceSession]:
    """In fp16 a saved file has other nodes than a session, which watches for overflow."""
    if ep.execution_mode() is not ep.Mode.CUDA:
        raise RuntimeError("tuning times kernels on an NVIDIA GPU, and this process has none")
    kinds = (InferenceSession, _AsSaved) if options.get("precision") else (InferenceSession,)
    return [kind(model, **options) for kind in kinds]


def tune_sessions(
    sessions: Sequence[InferenceSession], feeds: Mapping[str, Any], compare_all: bool = False
) -> list[Tuned]:
    """Only the nodes that have not yet run with these shapes are tuned."""
    with ep.record_nodes() as nodes:
        for session in sessions:
            session.run(None, dict(feeds))
    return ep.tune(nodes, compare_all)
