"""What ONNX Runtime's own tools make of a model ends in no more nodes than the model itself."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ort_triton.graph_rewrites import rewrite_model

from support.fused import op_types
from support.graphs import assert_equivalent, op_counts
from support.sessions import assert_kernels_agree, small_cnn

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")

pytestmark = pytest.mark.filterwarnings("ignore")

MASK = np.array([[1, 1, 1, 1, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0]])
FEED = {"input_ids": np.arange(15).reshape(3, 5), "attention_mask": MASK}


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        tables = {"vocab_size": 20, "max_position_embeddings": 8, "intermediate_size": 48}
        config = transformers.BertConfig(initializer_range=0.2, **sizes, **tables)
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")
        for parameter in self.parameters():
            parameter.data += torch.randn_like(parameter) / 50

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask)[0]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    path, example = tmp_path_factory.mktemp("bert") / "model.onnx", map(torch.tensor, FEED.values())
    axes = {name: {0: "batch", 1: "sequence"} for name in FEED}
    options = {"input_names": list(FEED), "dynamic_axes": axes, "opset_version": 14}
    torch.onnx.export(Encoder().eval(), tuple(example), path, dynamo=False, **options)
    return path


def optimised(path, half=False, raw_mask=False, **switches):
    options = optimizer.FusionOptions("bert")
    options.use_raw_attention_mask(raw_mask)
    vars(options).update(switches)
    model = optimizer.optimize_model(str(path), "bert", 2, 32, options, opt_level=0)
    if half:
        model.convert_float_to_float16(keep_io_types=True)
    model.topological_sort()
    return model.model


O2 = {"enable_embed_layer_norm": False}
O3 = O2 | {"enable_gelu_approximation": True}


@pytest.mark.parametrize(
    "options, op",
    [
        ({}, "EmbedLayerNormalization"),
        (O2, "BiasGelu"),
        (O3, "FastGelu"),
        (O3 | {"half": True}, "Attention"),
        ({"raw_mask": True}, "Attention"),
        ({"use_multi_head_attention": True}, "MultiHeadAttention"),
    ],
)
def test_the_transformer_optimiser(bert, options, op):
    model = optimised(bert, **options)
    assert op_counts(model)[op]
    result = rewrite_model(model).model
    assert all(name.startswith("Fused") for name in op_types(result))
    assert len(op_types(result)) <= len(op_types(rewrite_model(bert).model))
    computed_in = np.float16 if "half" in options else None
    smaller = {name: x[:1, :3] for name, x in FEED.items()}
    assert_equivalent(result, model, [FEED, smaller], computed_in=computed_in)
    if computed_in or not options:
        assert_kernels_agree(result, model, [FEED], computed_in)


def test_the_parts_of_a_contrib_op_go_to_fp16_unless_it_is_named(bert):
    model = optimised(bert)
    result = rewrite_model(model, precision="fp16")
    assert not result.report.kept_in_fp32
    assert_equivalent(result.model, model, [FEED], computed_in=np.float16)
    name = next(node.name for node in model.graph.node if node.op_type == "Attention")
    kept = rewrite_model(model, precision="fp16", keep_fp32=name).report.kept_in_fp32
    assert [entry.node for entry in kept if entry.op_type == "MatMul"] == [name] * 3


@pytest.mark.parametrize("op", ["FusedMatMul", "FusedConv"])
def test_what_a_session_saves(bert, tmp_path, op):
    plain = onnx.load(bert) if op == "FusedMatMul" else small_cnn()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort.InferenceSession(plain.SerializeToString(), options, ["CPUExecutionProvider"])
    saved = onnx.load(options.optimized_model_filepath)
    assert op_counts(saved)[op]
    result = rewrite_model(saved).model
    assert len(op_types(result)) <= len(op_types(rewrite_model(plain).model))
    assert_equivalent(result, saved, [FEED] if op == "FusedMatMul" else None)
