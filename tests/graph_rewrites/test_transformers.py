"""A layer of a real transformer is five or seven nodes, whichever exporter wrote it."""

import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import op_types
from support.graphs import assert_equivalent

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
MASK = np.array([[1, 1, 1, 1, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0]])
TEXT = {"input_ids": np.arange(15).reshape(3, 5), "attention_mask": MASK}
IMAGES = {"pixel_values": np.random.default_rng(0).standard_normal((3, 3, 8, 8), np.float32)}
MODELS = {
    "bert": (TEXT, {"vocab_size": 20, "intermediate_size": 48}),
    "gpt2": (TEXT, {"vocab_size": 20, "use_cache": False}),
    "vit": (IMAGES, {"image_size": 8, "patch_size": 4, "intermediate_size": 48}),
}
LAYER = ["Attention", "MatMul", "LayerNorm", "MatMul", "MatMul", "LayerNorm", "MatMul"]


class HiddenStates(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "family, attention, dynamo",
    [
        ("bert", "eager", False),
        ("bert", "sdpa", True),
        ("gpt2", "sdpa", False),
        ("gpt2", "eager", True),
        ("vit", "sdpa", False),
    ],
)
def test_a_layer_is_five_or_seven_nodes(tmp_path, family, attention, dynamo):
    if dynamo:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    feed, options = MODELS[family]
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **SIZES, **options)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    axes = {0: "batch", 1: "sequence"} if feed is TEXT else {0: "batch"}
    if dynamo:
        dynamic = {"dynamic_shapes": ((axes,) * len(feed),)}
    else:
        dynamic = {"dynamic_axes": dict.fromkeys(feed, axes)}
    module, path = HiddenStates(model, list(feed)).eval(), tmp_path / "model.onnx"
    example = tuple(map(torch.from_numpy, feed.values()))
    torch.onnx.export(module, example, path, input_names=list(feed), dynamo=dynamo, **dynamic)

    rewritten = rewrite_model(path).model
    ops = op_types(rewritten)
    start = ops.index("FusedAttention")
    # BERT's residuals read its norms too. The others' may have few rows, and join their products.
    layer = [f"Fused{op}" for op in (*LAYER, "Attention") if family == "bert" or op != "LayerNorm"]
    assert ops[start : start + len(layer)] == layer
    smaller = {name: x[:1, :3] if feed is TEXT else x[:1] for name, x in feed.items()}
    assert_equivalent(rewritten, onnx.load(path), [feed, smaller])
