"""Tuning a model's nodes, built-in and users' own."""

from __future__ import annotations

from collections.abc import Mapping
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
    return tune_session(open_for_tuning(model, **options), feeds, compare_all)


def open_for_tuning(model: ModelSource, **options: Any) -> InferenceSession:
    if ep.execution_mode() is not ep.Mode.CUDA:
        raise RuntimeError("tuning times kernels on an NVIDIA GPU, and this process has none")
    return InferenceSession(model, **options)


def tune_session(
    session: InferenceSession, feeds: Mapping[str, Any], compare_all: bool = False
) -> list[Tuned]:
    """Only the nodes that have not yet run with these shapes are tuned."""
    with ep.record_nodes() as nodes:
        session.run(None, dict(feeds))
    return ep.tune(nodes, compare_all)
