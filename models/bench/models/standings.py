"""Who counts as "ours" and "ORT best" in each case, for the published tables and the chart."""

from __future__ import annotations

from dataclasses import dataclass

from .contenders import ORT_BEST, TORCH_BEST
from .results import CaseName, Results, Timing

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
