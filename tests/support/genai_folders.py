"""A tiny decoder with the inputs and the config that onnxruntime-genai's model builder writes."""

import json
from dataclasses import replace

import onnx
import onnx_ir as ir

from ort_triton.models.zoo.decoders import SHAPES, served_decoder

SHAPE = replace(SHAPES["tiny"], layers=1)
CONTEXT = 32

_LENGTHS = """(int64[batch, total] attention_mask) => (last, total) {
    one = Constant<value_ints=[1]>()  second = Constant<value_int=1>()
    ones = ReduceSum<keepdims=0>(attention_mask, one)  index = Sub(ones, one)
    last = Cast<to=6>(index)
    sizes = Shape(attention_mask)  size = Gather(sizes, second)  total = Cast<to=6>(size)
}"""


def masked_decoder():
    model = served_decoder(SHAPE, CONTEXT)
    for value in model.graph.inputs:
        value.name = value.name.replace("ids", "input_ids").replace("past", "past_key_values")
    model, lengths = ir.to_proto(model), onnx.parser.parse_graph(f"lengths {_LENGTHS}")
    graph = model.graph
    graph.input[1].CopyFrom(lengths.input[0])
    graph.initializer.remove(next(each for each in graph.initializer if each.name == "total"))
    for index, node in enumerate(lengths.node):
        graph.node.insert(index, node)
    for cache in (*graph.input[2:], *graph.output[1:]):
        cache.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    width = ["batch", "new", SHAPE.heads * SHAPE.head_size]
    mixed = next(node for node in graph.node if node.op_type == "GroupQueryAttention").output[0]
    graph.value_info.append(onnx.helper.make_tensor_value_info(mixed, 10, width))
    return model


def genai_folder(folder, **session_options):
    folder.mkdir()
    onnx.save(masked_decoder(), folder / "model.onnx", save_as_external_data=True, location="data")
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []} | session_options,
        "head_size": SHAPE.head_size,
        "hidden_size": SHAPE.width,
        "num_attention_heads": SHAPE.heads,
        "num_hidden_layers": SHAPE.layers,
        "num_key_value_heads": SHAPE.kv_heads,
    }
    model = {"type": "llama", "context_length": CONTEXT, "vocab_size": SHAPE.words}
    model |= {"eos_token_id": 2, "pad_token_id": 0, "decoder": decoder}
    search = {"max_length": CONTEXT, "past_present_share_buffer": True}
    (folder / "genai_config.json").write_text(json.dumps({"model": model, "search": search}))
    (folder / "tokenizer.json").write_text("{}")
    return folder
