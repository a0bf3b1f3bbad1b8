"""The table of what a benchmark times."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

ORT_CPU = "ort-cpu"
USUAL, REWRITTEN = "usual", "rewritten"
NODES = "nodes"
"""Not a rival: it times our nodes one by one."""


@dataclass(frozen=True)
class Contender:
    name: str
    runtime: str
    """"ours", "ort" or "torch"."""
    cuda_options: Mapping[str, str] = field(default_factory=dict)
    tuned: bool = False
    form: str = USUAL
    """Its file, as `forms.make_form` calls it."""

    @property
    def is_for_convolutions(self) -> bool:
        return "prefer_nhwc" in self.cuda_options


_GRAPH = {"enable_cuda_graph": "1"}
_NHWC = _GRAPH | {"prefer_nhwc": "1"}
_SETTINGS = {"": _GRAPH, "-nhwc": _NHWC, "-nhwc-fused": _NHWC | {"fuse_conv_bias": "1"}}

_ORT_VARIANTS = [
    *(
        Contender(f"ort-graph{form_suffix}{suffix}", "ort", options, form=form)
        for form, form_suffix in {USUAL: "", "optimized": "-optimized", "plain": "-plain"}.items()
        for suffix, options in _SETTINGS.items()
    ),
    Contender("ort-graph-transformers", "ort", _GRAPH, form="transformers"),
]

TORCH_BEST = TORCH_USUAL, TORCH_LEAN = "torch-compile", "torch-compile-lean"
"""torch.compile's time is the lower of these."""

CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("ours-graph", "ours", _GRAPH, tuned=True, form=REWRITTEN),
        Contender("ours", "ours", tuned=True, form=REWRITTEN),
        Contender("untuned-graph", "ours", _GRAPH, form=REWRITTEN),
        Contender("untuned", "ours", form=REWRITTEN),
        Contender("ort-default", "ort"),
        Contender(ORT_CPU, "ort"),
        *_ORT_VARIANTS,
        *(Contender(name, "torch") for name in TORCH_BEST),
    )
}

ORT_BEST = tuple(contender.name for contender in _ORT_VARIANTS)
"""ORT best is the fastest of these."""

FOR_THE_FIELD = ("untuned-graph", "ort-default", "ort-best", TORCH_USUAL)
"""Who runs a field model, unless others are named."""


def choose(names: Collection[str], nodes: bool = False) -> list[Contender]:
    """The named contenders, in the table's order. Two names stand for all their variants."""
    wanted = {*names, *((*ORT_BEST, ORT_CPU) if "ort-best" in names else ())}
    wanted.update(TORCH_BEST if TORCH_USUAL in names else ())
    chosen = [contender for name, contender in CONTENDERS.items() if name in wanted]
    if nodes:
        tuned = any(contender.tuned for contender in chosen)
        chosen.insert(0, Contender(NODES, "ours", tuned=tuned, form=REWRITTEN))
    return chosen
