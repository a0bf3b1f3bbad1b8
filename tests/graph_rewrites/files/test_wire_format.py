"""Weights bypass protobuf in both directions, and the result is what protobuf would give."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from ort_triton.graph_rewrites import ModelError, load_model
from ort_triton.graph_rewrites.files.saving import to_bytes, to_proto

from support.graphs import parse_model


def with_weight(dtype=np.float32):
    weight = (np.arange(128 * 129) % 7).astype(dtype).reshape(128, 129)
    model = parse_model(
        "() => (y, z) { y = Identity(w)  z = Identity(b) }", opset=21, b=(3,), w=weight
    )
    model.graph.initializer[1].doc_string = "after the data"
    return model, weight


@pytest.mark.parametrize("dtype", [np.float32, bool, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_a_round_trip(dtype):
    model, weight = with_weight(dtype)
    content = model.SerializeToString()
    loaded = load_model(content).graph.initializers["w"].const_value.numpy()
    np.testing.assert_array_equal(loaded, weight)
    assert np.shares_memory(loaded, np.frombuffer(content, np.uint8)) == (dtype != ml_dtypes.int4)
    proto = to_proto(load_model(content))
    assert list(proto.graph.initializer) == list(model.graph.initializer)
    assert to_bytes(load_model(content)) == proto.SerializeToString()


@pytest.mark.parametrize("change", [-4, 4])
def test_a_weight_of_the_wrong_size(change):
    model, weight = with_weight()
    model.graph.initializer[1].raw_data = bytes(weight.nbytes + change)
    with pytest.raises(ModelError, match="the tensor 'w' is damaged"):
        load_model(model.SerializeToString())


def test_a_damaged_file_is_refused_or_read_as_protobuf_reads_it():
    def weights(source):
        return [v.const_value.tobytes() for v in load_model(source).graph.initializers.values()]

    content, random, read = with_weight()[0].SerializeToString(), np.random.default_rng(0), 0
    for place in [*range(130), *range(-100, 0)]:
        changed = bytearray(content)
        changed[place] = random.integers(256)
        for damaged in (bytes(changed), content[:place]):
            try:
                found = weights(damaged)
            except ModelError:
                continue
            assert found == weights(onnx.ModelProto.FromString(damaged))
            read += 1
    assert read
