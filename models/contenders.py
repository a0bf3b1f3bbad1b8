"""The table of what a benchmark times."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Contender:
    name: str
    runtime: str
    """"ours", "ort" or "torch"."""
    cuda_options: Mapping[str, str] = field(default_factory=dict)
    tuned: bool = False


_GRAPH = {"enable_cuda_graph": "1"}
_NHWC = _GRAPH | {"prefer_nhwc": "1"}

CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("ours-graph", "ours", _GRAPH, tuned=True),
        Contender("ours", "ours", tuned=True),
        Contender("untuned-graph", "ours", _GRAPH),
        Contender("untuned", "ours"),
        Contender("ort-default", "ort"),
        Contender("ort-graph", "ort", _GRAPH),
        Contender("ort-graph-nhwc", "ort", _NHWC),
        Contender("ort-graph-nhwc-fused", "ort", _NHWC | {"fuse_conv_bias": "1"}),
        Contender("torch-compile", "torch"),
    )
}

ORT_BEST = ("ort-graph", "ort-graph-nhwc", "ort-graph-nhwc-fused")
"""ORT best is the fastest of these."""


def choose(names: list[str]) -> list[Contender]:
    """The named contenders, in the table's order. "ort-best" names all of its variants."""
    wanted = {*names, *(ORT_BEST if "ort-best" in names else ())}
    return [contender for name, contender in CONTENDERS.items() if name in wanted]
