"""Generate text with SmolLM2-135M-Instruct. With no GPU, the nodes' standard bodies run.

pip install onnxruntime-genai-cuda transformers
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
    -p fp16 -e cuda -o smollm2 --extra_options hf_token=false
python examples/generate.py smollm2 "Why is the sky blue?"
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

import ort_triton


def generate(folder, prompt, capacity=256):
    """Yields the most likely tokens after those of `prompt`, until the end or a full cache."""
    config = json.loads((folder / "genai_config.json").read_text())["model"]
    decoder = config["decoder"]
    session = ort_triton.InferenceSession(folder / decoder["filename"])
    device = "cuda" if "CUDAExecutionProvider" in session.get_providers() else "cpu"

    binding = session.io_binding()
    binding.bind_output("logits")
    shape = 1, decoder["num_key_value_heads"], capacity, decoder["head_size"]
    caches = {
        f"{layer}.{kind}": ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float16), device)
        for layer in range(decoder["num_hidden_layers"])
        for kind in ("key", "value")
    }
    for name, cache in caches.items():  # With one buffer for both, a step writes only its own row.
        binding.bind_ortvalue_input(f"past_key_values.{name}", cache)
        binding.bind_ortvalue_output(f"present.{name}", cache)

    tokens, length = prompt, len(prompt)
    while length <= capacity:
        # The mask is always as long as the cache. So all steps have the same shapes, and one graph.
        mask = np.arange(capacity) < length
        binding.bind_cpu_input("attention_mask", np.array([mask], np.int64))
        binding.bind_cpu_input("input_ids", np.array([tokens], np.int64))
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        token = int(binding.get_outputs()[0].numpy()[0, -1].argmax())
        if token in np.ravel(config["eos_token_id"]):
            return
        yield token
        tokens, length = [token], length + 1


if __name__ == "__main__":
    from transformers import AutoTokenizer, TextStreamer

    folder, question = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    streamer = TextStreamer(tokenizer)
    for token in generate(Path(folder), tokenizer.encode(text)):
        streamer.put(np.array([token]))
    streamer.end()
