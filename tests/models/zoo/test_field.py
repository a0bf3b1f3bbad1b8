from dataclasses import replace
from functools import partial

import pytest
import torch

from ort_triton.cli.commands import _parser
from ort_triton.cli.model_commands import _entries
from ort_triton.models.bench.models.cases import prepare_case
from ort_triton.models.bench.models.contenders import AUTOTUNED_BEST, ORT_BEST, TORCH_BEST
from ort_triton.models.validate.accuracy import relative_error
from ort_triton.models.validate.requests import Request
from ort_triton.models.validate.suite import validate
from ort_triton.models.zoo import field_networks, held_out_networks, hugging_face
from ort_triton.models.zoo.architectures import FIELD, HELD_OUT, ZOO
from ort_triton.models.zoo.catalog import ZooModel
from ort_triton.models.zoo.weights import build

T5 = {"d_model": 64, "d_ff": 64, "num_layers": 4, "num_heads": 2}


@pytest.fixture
def shrunk(monkeypatch, tmp_path):
    def shrink(name, shape, create):
        table = FIELD if name in FIELD else HELD_OUT
        monkeypatch.setitem(table, name, replace(table[name], create=create, sample_shape=shape))
        return ZooModel(name)

    monkeypatch.setenv("ORT_TRITON_ZOO", str(tmp_path))
    return shrink


def entries(*words):
    return _entries(_parser().parse_args(["bench", *words]))


@pytest.mark.parametrize(("group", "table"), [("field", FIELD), ("held-out", HELD_OUT)])
def test_a_group_has_its_own_batches_and_contenders(group, table):
    *field, (zoo, all_contenders) = entries(group, next(iter(table)), "unet")
    assert not table.keys() & ZOO.keys() and not FIELD.keys() & HELD_OUT.keys()
    assert [(request.model.name, *request.batches) for request, _ in field] == [
        (name, architecture.batch) for name, architecture in table.items()
    ]
    names = [contender.name for contender in field[0][1]]
    assert names == ["untuned-graph", "ort-default", "ort-cpu", *ORT_BEST, *TORCH_BEST]
    assert zoo.batches == (1, 32) and len(all_contenders) > len(names)

    chosen = entries("swin_t", "--batch", "2", "3", "--contenders", "ours")
    assert [(request.fixed_batch, who.name) for request, (who,) in chosen] == [
        (2, "ours"),
        (3, "ours"),
    ]


def test_max_autotune_runs_only_when_named():
    ((_, usual),) = entries("unet")
    assert not {who.name for who in usual} & {*AUTOTUNED_BEST}
    ((_, named),) = entries("unet", "--contenders", "torch-max-autotune")
    assert [(who.name, who.is_lean) for who in named] == [
        ("torch-max-autotune", False),
        ("torch-max-autotune-lean", True),
    ]


@pytest.mark.parametrize(
    ("name", "shape", "sizes", "result"),
    [
        ("SplitDetector", (3, 64, 64), {"width": 4}, (2, 84, 84)),
        ("latent_decoder", (4, 2, 2), {"width": 32}, (2, 3, 16, 16)),
        ("stylizer", (3, 16, 16), {"width": 4, "depth": 1}, (2, 3, 16, 16)),
        ("upscaler", (3, 4, 6), {"width": 4, "depth": 1}, (2, 3, 16, 24)),
    ],
)
def test_our_networks_give_what_their_kind_does(name, shape, sizes, result):
    assert getattr(field_networks, name)(**sizes)(torch.randn(2, *shape)).shape == result


@pytest.mark.parametrize(
    ("name", "shape", "sizes", "result"),
    [
        ("VolumeUNet", (1, 8, 8, 8), {"widths": (2, 4, 6)}, (2, 14, 8, 8, 8)),
        ("dense_upscaler", (3, 4, 6), {"width": 4, "growth": 2, "depth": 1}, (2, 3, 16, 24)),
        ("Denoiser", (4, 4, 4), {"widths": (32, 64), "words": 5, "text_width": 8}, (2, 4, 4, 4)),
    ],
)
@torch.no_grad()
def test_our_held_out_networks_are_traced_whole(name, shape, sizes, result):
    module = getattr(held_out_networks, name)(**sizes).eval()
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert compiled(torch.randn(2, *shape)).shape == result


@torch.no_grad()
def test_a_seeded_model_without_norms_stays_in_range_and_follows_its_input(shrunk):
    sizes = {"hidden_size": 32, "embedding_size": 16, "intra_bottleneck_size": 16}
    sizes |= {"intermediate_size": 16, "vocab_size": 9999}
    create = partial(hugging_face.create, "MobileBertModel", sizes)
    module, ids = build(shrunk("mobilebert", (16,), create)), torch.arange(16)[None]
    result = module(ids)
    assert result.abs().max() < 1000
    assert relative_error(module(ids + 16).numpy(), result.numpy()) > 0.2


def test_a_result_whose_batch_is_not_first_is_checked_whole(shrunk, tmp_path):
    model = shrunk("line_reader", (1, 32, 16), partial(field_networks.LineReader, 2, 10))
    case = prepare_case(Request(model, exporter="torchscript"), 6, tmp_path)
    assert case.output_shapes == [(4, 6, 10)]
    assert case.error_of(case.reference) == 0 < case.error_of([case.reference[0][:, ::-1]])


@torch.no_grad()
def test_what_is_around_an_lstm_is_compiled():
    graphs, reader = [], field_networks.LineReader(2, 10).eval()
    compiled = torch.compile(reader, backend=lambda graph, _: graphs.append(graph.code) or graph)
    compiled(torch.randn(2, 1, 32, 16))
    before, after = graphs
    assert "conv2d" in before and "softmax" in after


def test_a_field_model_is_validated_with_static_shapes(shrunk, tmp_path):
    model = shrunk("upscaler", (3, 4, 6), partial(field_networks.upscaler, 4, 1))
    (row,) = validate(Request(model, batches=[2], exporter="torchscript"))
    assert (row.inputs, row.problem) == ("2x3x4x6", None)
    assert [path.name.split("-")[2] for path in tmp_path.glob("*.onnx")] == ["2"]


def test_seeded_scores_are_scaled_where_the_model_leaves_that_to_its_weights(shrunk):
    create = partial(hugging_face.create, "T5EncoderModel", T5 | {"vocab_size": 99})
    module, ids = build(shrunk("t5_encoder", (64,), create)), torch.arange(64)[None]
    with torch.no_grad():
        exact, rounded = module(ids), module.half().float()(ids)
    assert relative_error(rounded.numpy(), exact.numpy()) < 2e-3
