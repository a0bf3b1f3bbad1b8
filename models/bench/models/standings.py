"""Who counts as "ours" and "ORT best" in each case, and what counts as a failure."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....graph_rewrites.report import printable
from ...validate.accuracy import ROUNDOFF, cosine_problem, error_limit
from .contenders import CONTENDERS, ORT_BEST, TORCH_BEST
from .results import NOT_REACHED, CaseName, Results, Timing

_TITLES = {
    "bert": "BERT-base",
    "convnext_tiny": "ConvNeXt-T",
    "cspdarknet53": "CSPDarknet-53",
    "dcgan": "DCGAN generator",
    "densenet121": "DenseNet-121",
    "efficientnet_b0": "EfficientNet-B0",
    "gpt2": "GPT-2",
    "inception_v3": "Inception-v3",
    "minilm": "MiniLM-L6",
    "mobilenetv2": "MobileNetV2",
    "mobilenetv3": "MobileNetV3-L",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "resnext50": "ResNeXt-50",
    "unet": "U-Net",
    "vit": "ViT-B/16",
    "yolo": "YOLO-style",
}


@dataclass(frozen=True)
class Standing:
    case: CaseName
    tuned: Timing | None
    untuned: Timing | None
    without_graph: Timing | None
    ort_best: Timing | None
    ort_default: Timing | None
    torch: Timing | None

    @property
    def ours(self) -> Timing | None:
        return self.tuned or self.untuned

    @property
    def before_tuning(self) -> Timing | None:
        return self.tuned and self.untuned

    @property
    def stock(self) -> Timing | None:
        return self.ort_default or self.ort_best

    @property
    def is_untuned(self) -> bool:
        return self.tuned is None and self.untuned is not None

    @property
    def title(self) -> str:
        name, at, length = self.case.model.partition("@")
        if name not in _TITLES:
            return self.case.model
        return f"{_TITLES[name]}, length {length}" if at else _TITLES[name]


def standings(results: Results) -> list[Standing]:
    def standing(case: CaseName) -> Standing:
        def of(*contenders: str) -> Timing | None:
            return results.fastest(case, contenders)

        ours = of("ours-graph"), of("untuned-graph"), of("ours") or of("untuned")
        return Standing(case, *ours, of(*ORT_BEST), of("ort-default"), of(*TORCH_BEST))

    return [standing(case) for case in results.cases()]


def ratio(above: Timing | None, below: Timing | None) -> float | None:
    if above and below and above.median_ms and below.median_ms:
        return above.median_ms / below.median_ms
    return None


def problems(results: Results) -> list[str]:
    """Every failure, and every time that our error was too far above stock ONNX Runtime's."""
    found = [f"{each.case}, nodes: {each.failure}" for each in results.profiles if each.failure]
    for timing in results.timings:
        if timing.failure == NOT_REACHED:
            found.append(f"{timing.case}: the run ended before all its contenders were timed")
        elif problem := timing.failure or _inaccuracy(results, timing):
            found.append(f"{timing.case}, {timing.contender}: {problem}")
    return [printable(problem) for problem in dict.fromkeys(found)]


def has_failed(results: Results) -> bool:
    """Not every variant of ORT best runs every model, so one of them is enough."""
    needed = [
        timing
        for timing in results.timings
        if not (timing.failure and timing.contender in ORT_BEST)
        or not results.fastest(timing.case, ORT_BEST)
    ]
    return bool(problems(replace(results, timings=needed)))


def _inaccuracy(results: Results, timing: Timing) -> str | None:
    ours = [name for name, contender in CONTENDERS.items() if contender.runtime == "ours"]
    stock = results.fastest(timing.case, ["ort-default"]) or results.fastest(timing.case, ORT_BEST)
    precision = timing.case.precision
    if timing.contender not in ours or timing.error is None:
        return None
    if problem := cosine_problem(timing.cosine, precision):
        return problem
    if not stock or stock.error is None:
        return None
    limit = error_limit(stock.error, ROUNDOFF["tf32" if precision == "fp32" else precision])
    if timing.error <= limit:
        return None
    return f"its error of {timing.error:.2e} is above the limit of {limit:.2e}"
