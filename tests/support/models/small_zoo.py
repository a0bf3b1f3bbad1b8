"""Two narrow layers in place of each of the zoo's transformers."""

from dataclasses import replace
from functools import partial

from ort_triton.models.zoo import hugging_face
from ort_triton.models.zoo.architectures import ZOO

_ENCODER = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 128,
}
_WORDS = 100

_SMALL = {
    "bert": ("BertModel", _ENCODER | {"vocab_size": _WORDS}),
    "vit": ("ViTForImageClassification", _ENCODER | {"image_size": 48, "num_labels": 10}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": _WORDS}),
}


def shrink_transformers(monkeypatch, folder):
    monkeypatch.setenv("ORT_TRITON_ZOO", str(folder))
    for name, arguments in _SMALL.items():
        small = replace(ZOO[name], create=partial(hugging_face.create, *arguments))
        if small.text:
            small = replace(small, text=replace(small.text, vocabulary=_WORDS, padding=0))
        else:
            small = replace(small, sample_shape=(3, 48, 48))
        monkeypatch.setitem(ZOO, name, small)
