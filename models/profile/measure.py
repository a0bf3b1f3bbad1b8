"""Time each node of a rewritten model, and find the least time that the card allows it."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from ... import ep
from ...ep.tuning.profiles import NodeProfile
from ...graph_rewrites import rewrite_model
from ..bench.host import measure_ceilings
from ..feeds import Feeds
from ..sessions import default_device, planned_nodes
from ..synthetic import synthetic_model
from .leftovers import profile_leftovers


class Floor(NamedTuple):
    seconds: float
    bound: str


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float
    """In fp16. Tensor cores take twice as many bytes, and half as many TF32."""
    launch_seconds: float

    def floor_of(self, node: NodeProfile) -> Floor:
        return max(
            Floor(node.flops * node.factor_bytes / (2 * self.flops_per_second), "math"),
            Floor(node.bytes / self.bytes_per_second, "memory"),
            Floor(self.launch_seconds, "launch"),
        )


@dataclass(frozen=True)
class Profile:
    nodes: Sequence[NodeProfile]
    """Those of the main graph, in its order."""
    inner: Sequence[NodeProfile]
    """Ours in subgraphs, for one run of each. An If, Loop or Scan has their time in its own."""
    leftovers: frozenset[str]
    ceilings: Ceilings
    untimed: Sequence[str] = ()


def profile_model(model: Path, feeds: Feeds, **rewrite_options: Any) -> Profile:
    device = default_device()
    with tempfile.TemporaryDirectory(prefix="ort-triton-") as folder:
        path = Path(folder, "model.onnx")
        rewritten = rewrite_model(model, path, **rewrite_options)
        graph, left = rewritten.model.graph, {each.node for each in rewritten.report.left_alone}
        for node in graph.node:
            node.name = node.name or next(filter(None, node.output))  # As in the report.
        ours = ep.profile(planned_nodes(path, device, feeds))
        theirs = [node for node in graph.node if node.name in left or _has_subgraph(node)]
        leftovers = list(profile_leftovers(path, theirs, feeds, device))
    order = {node.name: index for index, node in enumerate(graph.node)}
    outer = [node for node in (*ours, *leftovers) if node.name in order]
    timed = frozenset(node.name for node in leftovers)
    return Profile(
        sorted(outer, key=lambda node: order[node.name]),
        [node for node in ours if node.name not in order],
        timed,
        Ceilings(**measure_ceilings(device, "fp16"), launch_seconds=_launch_seconds(device)),
        [node.name for node in theirs if node.name not in timed],
    )


def _has_subgraph(node: onnx.NodeProto) -> bool:
    return any(attribute.HasField("g") for attribute in node.attribute)


def _launch_seconds(device: str) -> float:
    model = rewrite_model(synthetic_model("(float[1] x) => (float[1] y) { y = Tanh(x) }", {})).model
    [node] = ep.profile(planned_nodes(model.SerializeToString(), device, {"x": np.ones(1, "f4")}))
    return node.seconds
