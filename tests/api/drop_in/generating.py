"""A program that exports tiny models with Optimum, and prints what each provider generates."""

import json

import torch
import transformers
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSpeechSeq2Seq

torch.manual_seed(0)
WORDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
llama = transformers.LlamaConfig(
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    initializer_range=0.3,
    **WORDS,
)
sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
whisper = transformers.WhisperConfig(
    d_model=32,
    num_mel_bins=8,
    max_source_positions=1500,
    decoder_start_token_id=1,
    begin_suppress_tokens=None,
    init_std=0.3,
    **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    **WORDS,
)
transformers.LlamaForCausalLM(llama).save_pretrained("llama")
transformers.WhisperForConditionalGeneration(whisper).save_pretrained("whisper")

ids = torch.tensor([[5, 6, 7], [0, 8, 9]])
CASES = {
    "llama": (ORTModelForCausalLM, {"input_ids": ids, "attention_mask": (ids > 0).long()}),
    "whisper": (ORTModelForSpeechSeq2Seq, {"input_features": torch.randn(2, 8, 3000)}),
}
WAYS = [("CPUExecutionProvider", False), *(("CUDAExecutionProvider", b) for b in (False, True))]
said = {}
for name, (kind, inputs) in CASES.items():
    kind.from_pretrained(name, export=True).save_pretrained(f"{name}.onnx")
    for provider, binds in WAYS:
        model = kind.from_pretrained(f"{name}.onnx", provider=provider, use_io_binding=binds)
        assert model.use_io_binding == binds
        placed = {key: value.to(model.device) for key, value in inputs.items()}
        tokens = model.generate(**placed, min_new_tokens=6, max_new_tokens=6, do_sample=False)
        said.setdefault(name, []).append(tokens.tolist())
print(json.dumps(said))
