"""The table of zoo models. Reading it imports no framework."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Architecture:
    create: Callable[[], Any]
    """Makes the torch module, with arbitrary weights."""
    sample_shape: tuple[int, ...] = (3, 224, 224)
    open_axes: Mapping[int, str] = field(default_factory=dict)
    """Input axes, besides the batch, that a dynamic export leaves open."""
    hub_repository: str | None = None
    """Where on huggingface.co its pretrained weights are."""


def _from(module: str, function: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    return lambda: getattr(importlib.import_module(module, __package__), function)(*args, **kwargs)


def _timm(name: str) -> Callable[[], Any]:
    return _from("timm", "create_model", name)


def _torchvision(name: str, **kwargs: Any) -> Callable[[], Any]:
    return _from("torchvision.models", name, **kwargs)


ZOO = {
    "resnet18": Architecture(_timm("resnet18"), hub_repository="timm/resnet18.a1_in1k"),
    "resnet50": Architecture(_timm("resnet50"), hub_repository="timm/resnet50.a1_in1k"),
    "resnext50": Architecture(_torchvision("resnext50_32x4d", zero_init_residual=True)),
    "mobilenetv2": Architecture(_torchvision("mobilenet_v2")),
    "mobilenetv3": Architecture(_torchvision("mobilenet_v3_large")),
    "efficientnet_b0": Architecture(_torchvision("efficientnet_b0")),
    "convnext_tiny": Architecture(_torchvision("convnext_tiny")),
    "densenet121": Architecture(_torchvision("densenet121")),
    "inception_v3": Architecture(
        _torchvision("inception_v3", aux_logits=False, init_weights=False), (3, 299, 299)
    ),
    "cspdarknet53": Architecture(_timm("cspdarknet53"), (3, 256, 256)),
    "yolo": Architecture(_from(".networks", "Detector"), (3, 320, 320)),
    "unet": Architecture(_from(".networks", "UNet"), (3, 256, 256), {2: "height", 3: "width"}),
    "dcgan": Architecture(_from(".networks", "generator"), (100, 1, 1)),
}


@dataclass(frozen=True)
class ZooModel:
    """An architecture with a definite set of weights."""

    name: str
    weights_file: Path | None = None
    """A safetensors state dict. Without one the weights are seeded."""
    weights: str = "seeded"
    """What reports call these weights."""

    @property
    def architecture(self) -> Architecture:
        return ZOO[self.name]


def find_model(name: str, *, seeded: bool = False) -> ZooModel | Path:
    """The zoo model of this name, pretrained where that is possible, or else a user's file."""
    if name not in ZOO:
        if not Path(name).is_file():
            raise ValueError(f"{name!r} is neither a file nor a zoo model ({', '.join(ZOO)})")
        return Path(name)
    repository = ZOO[name].hub_repository
    if repository and not seeded and (file := _download(repository)):
        return ZooModel(name, file, "pretrained")
    return ZooModel(name)


def name_and_weights(model: ZooModel | Path) -> tuple[str, str]:
    return (str(model), "its own") if isinstance(model, Path) else (model.name, model.weights)


def require_extra(*modules: str) -> None:
    """Fail early, and in one line, when the `zoo` extra is not installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise RuntimeError(
            f"this needs {', '.join(missing)}: run `pip install '.[zoo]'` in ort-triton's folder"
        )


def _download(repository: str) -> Path | None:
    require_extra("huggingface_hub")
    import huggingface_hub as hub

    file = "model.safetensors"
    if isinstance(cached := hub.try_to_load_from_cache(repository, file), str):
        return Path(cached)
    try:
        # A download retries for a long time when offline. This question is asked once.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=10)
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # Its type depends on which HTTP client the hub library uses.
        cause = type(error).__name__
        print(f"Cannot fetch {repository} ({cause}): using seeded weights.", file=sys.stderr)
        return None
