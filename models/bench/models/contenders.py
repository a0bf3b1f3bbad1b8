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
    torch_mode: str = "default"
    is_lean: bool = False
    """It runs a transformer with the smallest mask or none, and without channels-last."""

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

TORCH_USUAL, TORCH_AUTOTUNED = "torch-compile", "torch-max-autotune"

_TORCH_VARIANTS = {
    name: [
        Contender(name, "torch", torch_mode=mode),
        Contender(f"{name}-lean", "torch", torch_mode=mode, is_lean=True),
    ]
    # We capture the graph ourselves.
    for name, mode in ((TORCH_USUAL, "default"), (TORCH_AUTOTUNED, "max-autotune-no-cudagraphs"))
}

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
        *_TORCH_VARIANTS[TORCH_USUAL],
        *_TORCH_VARIANTS[TORCH_AUTOTUNED],
    )
}

ORT_BEST = tuple(contender.name for contender in _ORT_VARIANTS)
"""ORT best is the fastest of these."""

TORCH_BEST = tuple(contender.name for contender in _TORCH_VARIANTS[TORCH_USUAL])
AUTOTUNED_BEST = tuple(contender.name for contender in _TORCH_VARIANTS[TORCH_AUTOTUNED])
"""In each mode, torch.compile's time is the lower of two."""

_VARIANTS = {
    "ort-best": (*ORT_BEST, ORT_CPU),
    TORCH_USUAL: TORCH_BEST,
    TORCH_AUTOTUNED: AUTOTUNED_BEST,
}

FOR_THE_ZOO = tuple(name for name in CONTENDERS if name not in AUTOTUNED_BEST)
"""Who runs a zoo model or a file, unless others are named. Autotuning takes minutes."""
FOR_THE_FIELD = ("untuned-graph", "ort-default", "ort-best", TORCH_USUAL)
"""Who runs a field or held-out model, unless others are named."""


def choose(names: Collection[str], nodes: bool = False) -> list[Contender]:
    """The named contenders, in the table's order. Some names stand for all their variants."""
    wanted = {variant for name in names for variant in _VARIANTS.get(name, [name])}
    chosen = [contender for name, contender in CONTENDERS.items() if name in wanted]
    if nodes:
        tuned = any(contender.tuned for contender in chosen)
        chosen.insert(0, Contender(NODES, "ours", tuned=tuned, form=REWRITTEN))
    return chosen
