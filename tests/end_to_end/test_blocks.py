"""Blocks of real architectures run wholly on our kernels, in few nodes, at any size."""

import numpy as np
import pytest

from ort_triton import rewrite_model

from support.fused import op_types
from support.graphs import assert_equivalent, ints, parse_model
from support.sessions import assert_kernels_agree


def assert_becomes(expected, text, sizes, **constants):
    model, rng = parse_model(text, **constants), np.random.default_rng(0)
    names = [value.name for value in model.graph.input]

    def drawn(name, shape):
        return (
            rng.integers(-9, 9, shape)
            if name.endswith("ids")
            else rng.normal(size=shape).astype("f")
        )

    feeds = [{n: drawn(n, shape) for n, shape in zip(names, each, strict=True)} for each in sizes]
    rewritten = rewrite_model(model).model
    assert op_types(rewritten) == [f"Fused{name}" for name in expected.split()]
    assert_equivalent(rewritten, model, feeds)
    assert_kernels_agree(rewritten, model, feeds)


def test_a_shuffle_of_channels():
    text = """(float[N,4,3,5] x) => (y) {
        both = Conv(x, w)  idle, busy = Split<axis=1, num_outputs=2>(both)
        done = Conv(busy, u)  joined = Concat<axis=1>(idle, done)  pairs = Reshape(joined, apart)
        swapped = Transpose<perm=[0,2,1,3,4]>(pairs)  mixed = Reshape(swapped, together)
        y = Conv<pads=[1,1,1,1]>(mixed, v)
    }"""
    weights = {"w": (12, 4, 1, 1), "u": (6, 6, 1, 1), "v": (4, 12, 3, 3)}
    shapes = {"apart": ints(0, 2, 6, 3, 5), "together": ints(0, 12, 3, 5)}
    sizes = [[(1, 4, 3, 5)], [(3, 4, 3, 5)]]
    assert_becomes("Conv Conv Elementwise Conv", text, sizes, **weights, **shapes)


def test_shifted_windows():
    text = """(float[N,6,4,8] x) => (y) {
        normal = LayerNormalization(x, scale)
        low = Slice(normal, one, end, one)  high = Slice(normal, zero, one, one)
        shifted = Concat<axis=1>(low, high)  tiles = Reshape(shifted, cut)
        ordered = Transpose<perm=[0,1,3,2,4,5]>(tiles)  windows = Reshape(ordered, listed)
        mixed = MatMul(windows, w)
        loose = Reshape(mixed, uncut)  rows = Transpose<perm=[0,1,3,2,4,5]>(loose)
        image = Reshape(rows, whole)
        last = Slice(image, back, end, one)  rest = Slice(image, zero, back, one)
        restored = Concat<axis=1>(last, rest)  y = Add(restored, x)
    }"""
    bounds = {"zero": ints(0), "one": ints(1), "back": ints(-1), "end": ints(2**62)}
    shapes = {"cut": ints(-1, 2, 3, 2, 2, 8), "listed": ints(-1, 6, 8)}
    shapes |= {"uncut": ints(-1, 2, 2, 3, 2, 8), "whole": ints(-1, 6, 4, 8)}
    sizes = [[(1, 6, 4, 8)], [(3, 6, 4, 8)]]
    assert_becomes("LayerNorm MatMul", text, sizes, scale=(8,), w=(8, 8), **bounds, **shapes)


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
def test_a_shuffle_of_pixels(mode):
    text = f"""(float[1,8,H,W] x) => (y) {{
        deep = Conv<pads=[1,1,1,1]>(x, w)  wide = DepthToSpace<blocksize=3, mode="{mode}">(deep)
        y = Sigmoid(wide)
    }}"""
    assert_becomes("Conv", text, [[(1, 8, 2, 5)], [(1, 8, 4, 1)]], w=(27, 8, 3, 3))


def test_a_stylizers_layer():
    text = """(float[1,4,H,W] x) => (y) {
        raw = Conv(x, w)  normal = InstanceNormalization(raw, scale, bias)  active = Relu(normal)
        large = Resize(active, , twice)  framed = Pad<mode="reflect">(large, border)
        y = Conv(framed, u)
    }"""
    weights = {"w": (8, 4, 1, 1), "scale": (8,), "bias": (8,), "u": (8, 8, 3, 3)}
    amounts = {"twice": np.float32([1, 1, 2, 2]), "border": ints(0, 0, 1, 1, 0, 0, 1, 1)}
    sizes = [[(1, 4, 3, 5)], [(1, 4, 4, 2)]]
    assert_becomes("Conv LayerNorm Elementwise Conv", text, sizes, **weights, **amounts)


def test_a_decoder_that_resizes_to_its_skip_connection():
    text = """(float[1,8,H,W] x) => (y) {
        skip = Conv(x, w)  deep = Conv<strides=[2,2]>(skip, w)  size = Shape(skip)
        large = Resize<mode="linear">(deep, , , size)  joined = Concat<axis=1>(skip, large)
        y = Conv<pads=[1,1,1,1]>(joined, u)
    }"""
    sizes = [[(1, 8, 5, 4)], [(1, 8, 2, 7)]]
    assert_becomes("Conv Conv Elementwise Conv", text, sizes, w=(8, 8, 1, 1), u=(8, 16, 3, 3))


def test_embeddings():
    text = """(int64[B,S] word_ids, int64[B,S] place_ids) => (y) {
        word = Gather(words, word_ids)  place = Gather(places, place_ids)  both = Add(word, place)
        y = LayerNormalization(both, scale)
    }"""
    sizes = [[(2, 5), (2, 5)], [(3, 1), (3, 1)]]
    assert_becomes("LayerNorm", text, sizes, words=(30, 24), places=(9, 24), scale=(24,))


def test_a_vocoders_styled_norm_and_periodic_activation():
    text = """(float[1,8,T] x, float[1,16,1] style) => (y) {
        gain, shift = Split<axis=1, num_outputs=2>(style)
        mean = ReduceMean(x, time)  off = Sub(x, mean)  square = Mul(off, off)
        variance = ReduceMean(square, time)  safe = Add(variance, epsilon)  spread = Sqrt(safe)
        normal = Div(off, spread)  scaled = Mul(normal, gain)  styled = Add(scaled, shift)
        phase = Mul(styled, rate)  wave = Sin(phase)  power = Mul(wave, wave)
        y = Add(styled, power)
    }"""
    sizes = [[(1, 8, 41), (1, 16, 1)], [(1, 8, 3), (1, 16, 1)]]
    assert_becomes("LayerNorm", text, sizes, time=ints(2), epsilon=1e-5, rate=(8, 1))


def test_deformable_attention():
    text = """(float[N,12,8] values, float[N,5,3,2] spots, float[N,1,5,3] weights) => (y) {
        turned = Transpose<perm=[0,2,1]>(values)  image = Reshape(turned, grid)
        sampled = GridSample(image, spots)  weighed = Mul(sampled, weights)
        summed = ReduceSum<keepdims=0>(weighed, last)  y = Transpose<perm=[0,2,1]>(summed)
    }"""
    sizes = [[(n, 12, 8), (n, 5, 3, 2), (n, 1, 5, 3)] for n in (1, 2)]
    assert_becomes("Elementwise Reduce", text, sizes, grid=ints(0, 8, 3, 4), last=ints(-1))
