"""A benchmark's results as a picture."""

from __future__ import annotations

from pathlib import Path

from .contenders import ORT_BEST
from .files import replacing
from .results import Results
from .zoo import require_extra

_SERIES = (
    ("ONNX Runtime, best settings", ORT_BEST, "#a9b1ba"),
    ("torch.compile", ("torch-compile",), "#e69f00"),
    ("ort-triton, untuned", ("untuned-graph",), "#8fc7ea"),
    ("ort-triton", ("ours-graph",), "#0072b2"),
)


def draw_chart(results: Results, path: Path) -> None:
    """A panel of bars for each precision and batch size, of the contenders that replay a graph."""
    require_extra("matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    cases = results.cases()
    series = [each for each in _SERIES if any(results.fastest(case, each[1]) for case in cases)]
    if not series:
        raise ValueError("there is nothing to chart: no contender with a CUDA graph was timed")
    models = list(dict.fromkeys(case.model for case in cases))
    panels = list(dict.fromkeys((case.precision, case.batch) for case in cases))

    size = (max(8.0, 4.5 * len(panels)), 1.5 + 0.2 * len(models) * (len(series) + 1))
    figure = Figure(figsize=size, dpi=150, layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    height = 1 / (len(series) + 1)
    for axes, (precision, batch) in zip(all_axes, panels, strict=True):
        for index, (_, contenders, colour) in enumerate(series):
            offset = (index - (len(series) - 1) / 2) * height
            bars = {
                models.index(case.model) + offset: milliseconds
                for case in cases
                if (case.precision, case.batch) == (precision, batch)
                and (milliseconds := results.milliseconds(case, contenders))
            }
            drawn = axes.barh(list(bars), list(bars.values()), height, color=colour)
            axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8)
        axes.set_title(f"{precision}, batch {batch}", fontsize=10)
        axes.set_xlabel("milliseconds (lower is better)", fontsize=9)
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set_yticks(range(len(models)), models, parse_math=False)
    all_axes[0].invert_yaxis()
    figure.suptitle(f"Median latency with CUDA graphs on {results.card}", parse_math=False)
    handles = [Patch(color=colour, label=label) for label, _, colour in series]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(series), frameon=False)
    with replacing(path) as partial:
        figure.savefig(partial)
