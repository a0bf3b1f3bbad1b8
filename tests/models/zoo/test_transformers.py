from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.models.feeds import random_feeds
from ort_triton.models.sessions import open_reference
from ort_triton.models.validate.accuracy import embedding_cosine, relative_error
from ort_triton.models.zoo.catalog import ATTENTIONS, ZooModel, find_model, name_and_weights
from ort_triton.models.zoo.export import exported
from ort_triton.models.zoo.text import SENTENCES, Text, text_feeds
from ort_triton.models.zoo.weights import build

from support.models.small_zoo import shrink_transformers

# The dynamo exporter is slow, so it gets only the usual attention.
EXPORTS = [("torchscript", attention) for attention in ATTENTIONS] + [("dynamo", "sdpa")]


@pytest.fixture(autouse=True)
def _small(monkeypatch, tmp_path):
    shrink_transformers(monkeypatch, tmp_path)


@pytest.fixture(scope="module")
def minilm():
    if not (model := find_model("minilm")).published:
        pytest.skip("needs Xenova/all-MiniLM-L6-v2, and huggingface.co cannot be reached")
    return model


def assert_fused(model, layers, norms_in_products=False):
    ops = Counter(node.op_type for node in model.graph.node)
    norms, nodes = (0, 5) if norms_in_products else (2 * layers + 1, 7)
    assert (ops["FusedAttention"], ops["FusedLayerNorm"]) == (layers, norms), ops
    assert not ops.keys() & {"Erf", "Gelu", "Softmax", "Tanh"}, ops
    starts = [i for i, node in enumerate(model.graph.node) if node.op_type == "FusedAttention"]
    assert set(np.diff(starts)) == {nodes}


@pytest.mark.parametrize(("exporter", "attention"), EXPORTS)
@pytest.mark.parametrize("name", ["bert", "vit", "gpt2"])
def test_small_versions_keep_pytorchs_answers(name, exporter, attention, tmp_path):
    model = ZooModel(name, attention=attention)
    rewritten = tmp_path / "rewritten.onnx"
    result = rewrite_model(exported(model, exporter=exporter), rewritten)
    assert_fused(result.model, layers=2, norms_in_products=name != "bert")
    session, module, text = open_reference(rewritten), build(model), model.architecture.text
    for batch, length in ((1, 16), (3, None)):
        feeds = text_feeds(text, batch, length) if text else random_feeds(session, batch=batch)
        expected = module(*map(torch.from_numpy, feeds.values())).detach().numpy()
        assert relative_error(session.run(None, feeds)[0], expected) < 1e-5


@pytest.mark.parametrize(("precision", "least"), [(None, 0.9999), ("fp16", 0.999)])
def test_the_published_minilm_keeps_its_embeddings(minilm, precision, least, tmp_path):
    rewritten = tmp_path / "rewritten.onnx"
    assert_fused(rewrite_model(minilm.published, rewritten, precision=precision).model, layers=6)
    feeds = text_feeds(minilm.architecture.text, 4, None, minilm.tokenizer)
    ours, expected = (open_reference(f).run(None, feeds)[0] for f in (rewritten, minilm.published))
    assert embedding_cosine(ours, expected, feeds["attention_mask"]) > least
    assert embedding_cosine(ours[::-1], expected, feeds["attention_mask"]) < 0.9


def test_real_sentences_are_tokenised_and_padded(minilm):
    from tokenizers import Tokenizer

    ids = text_feeds(Text(), 3, None, minilm.tokenizer)["input_ids"]
    assert Tokenizer.from_file(str(minilm.tokenizer)).decode(ids[1]) == SENTENCES[1].lower()
    assert (ids[1, -1], ids[2, -1]) == (0, 102)
    mask = text_feeds(Text(), 4, 128, minilm.tokenizer)["attention_mask"]
    np.testing.assert_equal(mask, text_feeds(Text(), 4, 128)["attention_mask"])


@pytest.mark.parametrize("length", [None, 1, 128])
def test_seeded_rows_are_padded_on_the_right(length):
    feeds = text_feeds(Text(vocabulary=50, padding=77), 8, length)
    mask = feeds["attention_mask"]
    assert (np.diff(mask) <= 0).all() and mask[:, 0].all() and mask[:, -1].any()
    assert mask.all() == (length == 1)
    np.testing.assert_equal(feeds["input_ids"] == 77, mask == 0)


def test_the_cosine_ignores_padding_and_reports_the_worst_sentence():
    reference, mask = np.ones((2, 3, 2)), np.array([[1, 1, 0], [1, 1, 1]])
    result = reference.copy()
    result[0, 2] = np.nan
    assert embedding_cosine(result, reference, mask) == pytest.approx(1)
    result[1, :, 0] = 0
    assert embedding_cosine(result, reference, mask) == pytest.approx(0.5**0.5)
    result[1, 0, 0] = np.nan
    assert embedding_cosine(result, reference, mask) == 0
    assert embedding_cosine(result[0], reference[0], mask) is None


def test_a_length_is_part_of_the_name():
    model = find_model("bert@512", seeded=True)
    assert name_and_weights(replace(model, attention="eager")) == ("bert@512 eager", "seeded")
    for name, cause in {"bert@513": "1 to 512", "bert@x": "1 to 512", "vit@8": "no text"}.items():
        with pytest.raises(ValueError, match=cause):
            find_model(name, seeded=True)
