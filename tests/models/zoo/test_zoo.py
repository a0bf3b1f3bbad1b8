from collections import Counter

import huggingface_hub
import onnx
import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision import models
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.inception import BasicConv2d, InceptionA, InceptionB, InceptionC, InceptionE
from torchvision.models.mobilenetv3 import InvertedResidualConfig

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.models.feeds import random_feeds
from ort_triton.models.sessions import open_reference
from ort_triton.models.validate.accuracy import relative_error
from ort_triton.models.zoo import networks
from ort_triton.models.zoo.architectures import ZOO
from ort_triton.models.zoo.catalog import ZooModel, find_model
from ort_triton.models.zoo.export import export_module, exported
from ort_triton.models.zoo.weights import build, seed

THIN = {"layers": (2, 1, 1, 1), "channels": (8, 16, 16, 32), "num_classes": 10}


def small_cspdarknet():
    from timm.models.cspnet import CspNet, CspStagesCfg, model_cfgs

    full = model_cfgs["cspdarknet53"]
    stages = vars(full.stages) | {"depth": (1, 1), "out_chs": (16, 32)}
    return CspNet(type(full)(**vars(full) | {"stages": CspStagesCfg(**stages)}), num_classes=10)


SMALL = {
    "resnet18": lambda: timm.create_model("resnet18", **THIN),
    "resnet50": lambda: timm.create_model("resnet50", **THIN),
    "resnext50": lambda: timm.create_model("resnext50_32x4d", **THIN, cardinality=4, base_width=32),
    "mobilenetv2": lambda: models.MobileNetV2(10, 0.5, [[1, 16, 1, 1], [6, 24, 2, 2]]),
    "mobilenetv3": lambda: models.MobileNetV3(
        [
            InvertedResidualConfig(16, 3, 16, 16, False, "RE", 1, 1, 1),
            InvertedResidualConfig(16, 5, 48, 24, True, "HS", 2, 1, 1),
            InvertedResidualConfig(24, 5, 72, 24, True, "HS", 1, 1, 1),
        ],
        last_channel=32,
    ),
    "efficientnet_b0": lambda: models.EfficientNet(
        [MBConvConfig(1, 3, 1, 32, 16, 1), MBConvConfig(6, 5, 2, 16, 24, 2)], dropout=0.2
    ),
    "convnext_tiny": lambda: models.ConvNeXt(
        [CNBlockConfig(16, 32, 2), CNBlockConfig(32, None, 1)]
    ),
    "densenet121": lambda: models.DenseNet(8, (2, 2), 16),
    "inception_v3": lambda: torch.nn.Sequential(
        BasicConv2d(3, 16, kernel_size=3, stride=4),
        InceptionA(16, 32),
        InceptionB(256),
        InceptionC(736, 16),
        BasicConv2d(768, 16, kernel_size=1),
        InceptionE(16),
    ),
    "cspdarknet53": small_cspdarknet,
    "yolo": lambda: networks.Detector(width=4, depth=1),
    "unet": lambda: networks.UNet(width=8, depth=2),
    "dcgan": lambda: networks.generator(width=8),
}

assert SMALL.keys() == {name for name in ZOO if not ZOO[name].is_transformer}

# The dynamo exporter is slow, so it gets the models whose graphs it spells most differently.
EXPORTS = [(name, "torchscript") for name in SMALL] + [
    ("convnext_tiny", "dynamo"),
    ("unet", "dynamo"),
]


def is_past_the_last_layer(graph, name):
    """Whether no custom node computes on this value, or on anything made from it."""
    readers = [node for node in graph.node if name in node.input]
    return all(
        not node.domain and is_past_the_last_layer(graph, node.output[0]) for node in readers
    )


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_small_versions_keep_their_answers_and_no_standard_convolution(name, exporter, tmp_path):
    architecture, path = ZOO[name], tmp_path / "model.onnx"
    shape = architecture.sample_shape if name == "dcgan" else (3, 64, 64)
    open_axes = {0: "batch", **architecture.open_axes}
    export_module(seed(SMALL[name](), shape), torch.zeros(2, *shape), path, open_axes, exporter)

    rewritten = tmp_path / "rewritten.onnx"
    graph = rewrite_model(path, rewritten).model.graph
    standard = Counter(node.op_type for node in graph.node if not node.domain)
    assert not standard.keys() & {"Conv", "ConvTranspose", "BatchNormalization"}, standard
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    for node in graph.node:
        holds_sizes = types.get(node.output[0]) == onnx.TensorProto.INT64
        if node.op_type in ("LayoutChange", "Transpose") and not holds_sizes:
            assert is_past_the_last_layer(graph, node.output[0]), node.name

    # Without the library the bodies run, which checks the rewriter alone.
    sessions = [open_reference(file) for file in (rewritten, path)]
    dims = dict(zip(architecture.open_axes.values(), (23, 18), strict=False))
    for batch in (1, 3):
        feeds = random_feeds(sessions[0], dims, batch)
        for ours, expected in zip(*(each.run(None, feeds) for each in sessions), strict=True):
            assert relative_error(ours, expected) < 1e-5


@pytest.mark.parametrize("name", ["resnet50", "convnext_tiny"])
def test_seeded_weights_repeat_and_silence_no_branch(name):
    first, second = (seed(SMALL[name](), (3, 32, 32)) for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    assert min(parameter.abs().max() for parameter in first.parameters()) > 0.05
    assert 0.1 < first(torch.randn(2, 3, 32, 32)).std() < 10


def test_exports_are_kept_and_follow_the_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_ZOO", str(tmp_path))
    seeded = ZooModel("dcgan")
    path = exported(seeded, "fp16", exporter="torchscript")
    written = path.stat().st_mtime_ns
    assert exported(seeded, "fp16", exporter="torchscript").stat().st_mtime_ns == written
    tensor = onnx.load(path).graph.input[0].type.tensor_type
    assert (tensor.elem_type, tensor.shape.dim[0].dim_param) == (onnx.TensorProto.FLOAT16, "batch")

    save_file(build(seeded).half().state_dict(), weights := tmp_path / "fp16.safetensors")
    assert exported(ZooModel("dcgan", weights), "fp16", exporter="torchscript") != path
    with pytest.raises(ValueError, match="holds no unet weights"):
        exported(ZooModel("unet", weights))
    assert len(list(tmp_path.rglob("*.onnx"))) == 2


def test_offline_the_weights_are_seeded_and_say_so(monkeypatch, capsys):
    def unreachable(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    assert find_model("resnet18") == ZooModel("resnet18", None, "seeded")
    assert "using seeded weights" in capsys.readouterr().err
