import argparse

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from ort_triton.cli.size_options import add_shape_arguments
from ort_triton.models.feeds import describe_shapes, random_feeds, stored_feeds
from ort_triton.models.zoo.decoders import SHAPES, served_decoder

from support.genai_folders import masked_decoder

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 20]>
    g (float16[n, 3, length] x, int64[n, length] ids, bool[?, 2] mask, float scale, float[1] w)
        => (float16[n, 3, length] y) <float[1] w = {1}> { y = Identity (x) }""")


def shapes_of(feeds):
    return {name: array.shape for name, array in feeds.items()}


def test_a_model_and_its_session_get_the_same_feeds_and_run_on_them():
    session = ort.InferenceSession(MODEL.SerializeToString(), providers=["CPUExecutionProvider"])
    feeds = random_feeds(MODEL, {"length": 5}, 4)
    assert shapes_of(feeds) == {"x": (4, 3, 5), "ids": (4, 5), "mask": (4, 2), "scale": ()}
    np.testing.assert_equal(random_feeds(session, {"length": 5}, 4), feeds)
    assert session.run(None, feeds)[0].std() > 0.5


def test_one_whole_shape_sizes_the_axes_that_other_inputs_share():
    assert random_feeds(MODEL, shapes={"x": (2, 3, 7)})["ids"].shape == (2, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --dim length=SIZE"),
        ({"dims": {"lenght": 3}}, "no dimension named 'lenght'"),
        ({"shapes": {"z": (1,)}}, "no input named 'z'"),
        ({"shapes": {"x": (1, 4, 5)}}, "does not fit"),
        ({"shapes": {"x": (1, 3)}}, "does not fit"),
    ],
)
def test_missing_or_wrong_sizes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        random_feeds(MODEL, **options)


@pytest.mark.parametrize(("past", "last"), [(0, 2), (8, 10), (16, 15)])
def test_a_decoders_tokens_follow_its_past_as_far_as_there_is_room(past, last):
    model = ir.to_proto(served_decoder(SHAPES["tiny"], capacity=16))
    feeds = random_feeds(model, {"new": 3, "past": past}, batch=2)
    assert feeds["last"].tolist() == [last] * 2
    assert describe_shapes(feeds) == f"2x3, 2, 4 of 2x2x{past}x16"


def test_a_decoders_mask_and_head_size_follow_from_the_rest():
    feeds = random_feeds(masked_decoder(), {"new": 2, "past": 9})
    assert feeds["attention_mask"].tolist() == [[1] * 11]
    assert feeds["past_key_values.0.key"].shape == (1, 2, 9, 16)
    kept = random_feeds(masked_decoder(), {"new": 2, "past": 9}, in_place=True)
    assert kept["attention_mask"].shape == (1, 9)
    with pytest.raises(ValueError, match="give --dim past=SIZE"):
        random_feeds(masked_decoder(), {"new": 2})


def test_an_exported_decoders_inputs_are_known_by_their_names():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        g (int64[n, s] encoder_attention_mask, int64[n, q] input_ids, int64[n, q] position_ids,
           float[n, 2, p, 4] past_key, bool[1] use_cache_branch, int32 total_sequence_length)
            => (y) { y = Identity (past_key) }""")
    feeds = random_feeds(model, {"s": 9, "q": 2, "p": 5})
    assert feeds["position_ids"].tolist() == [[5, 6]] and feeds["total_sequence_length"] == 7
    assert feeds["encoder_attention_mask"].all() and feeds["use_cache_branch"].all()


def test_shape_options():
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_shape_arguments(parser)
    args = parser.parse_args(["--dim", "a=1", "--dim", "b=2", "--shape", "x=y=1x3", "--batch", "8"])
    assert vars(args) == {"batch": [8], "dim": {"a": 1, "b": 2}, "shape": {"x=y": (1, 3)}}
    assert vars(parser.parse_args([])) == {"batch": [1], "dim": {}, "shape": {}}
    for bad in ("--batch=0", "--dim=a", "--dim=a=1x2", "--shape=x=1xx3", "--shape=x=-1"):
        with pytest.raises(argparse.ArgumentError):
            parser.parse_args([bad])


def test_stored_feeds_are_checked_against_the_model(tmp_path):
    feeds, path = random_feeds(MODEL, {"length": 5}), tmp_path / "feeds.npz"
    np.savez(path, **feeds | {"x": feeds["x"].astype(np.float64)})
    assert stored_feeds(MODEL, path)["x"].dtype == np.float16
    np.testing.assert_equal(stored_feeds(MODEL, path), feeds)
    for arrays, message in [
        (feeds | {"z": 1}, "no input named 'z'"),
        (feeds | {"ids": np.ones((1, 5))}, "'ids' is int64"),
        (feeds | {"x": np.ones((1, 4, 5))}, "does not fit"),
        ({"x": feeds["x"]}, "no array for input 'ids'"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            stored_feeds(MODEL, path)
    path.write_text("text")
    with pytest.raises(ValueError, match=r"not an \.npz file"):
        stored_feeds(MODEL, path)
