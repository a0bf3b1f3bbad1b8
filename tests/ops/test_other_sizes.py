"""A plan that is made at one shape is right at every other that passes its guards.

EVERY_PLAN=1 takes every path through each planner from every shape, and not just a few.
"""

import itertools
import os
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

from ort_triton.ep.cuda.devices import device_at
from ort_triton.ep.host.range_plans import Fit
from ort_triton.ops.planning.plan import Device
from ort_triton.ops.planning.product import Tile

from support import trials
from support.candidates import TMA_TILES, detours
from support.kernels import ORDINAL, Trial, channels_last, needs_tma, path_of, random, step
from support.other_sizes import Layer, fit_of, launches_at

IS_THOROUGH = bool(os.environ.get("EVERY_PLAN"))
HERE, HOPPER = device_at(ORDINAL, False), Device("H100", 90, 132, 227 * 1024, tf32=True)
HALF, SAME, BYTES = {"dtype": torch.float16}, {"pads": [1] * 4}, (torch.uint8, torch.int8)
END = 2**63 - 1

IMAGES = [(2, 7, 6), (1, 1, 1), (3, 2, 9), (1, 8, 16)]
WIDE_IMAGES = [(1, 9, 16), (2, 1, 32), (1, 5, 7)]
MATRICES = [(2, 19), (1, 1), (3, 32), (1, 70)]


def convolutions(channels, w, sizes=IMAGES, make=trials.conv, **options):
    return [make((n, channels, *sides), w, **options) for n, *sides in sizes]


def same_padding(n, height, width):
    pads = [side % 2 for side in (height, width)] + [1, 1]
    options = {"strides": [2, 2], "auto_pad": "SAME_UPPER", "means": {"pads": pads}}
    return trials.conv((n, 8, height, width), (8, 8, 3, 3), **options)


def pools(kind, sizes=IMAGES, **options):
    return [trials.pool((n, 3, *sides), kind, **options) for n, *sides in sizes]


def norm(*shape, axes=(-1,)):
    x = random(*shape)
    deviations = x.double() - x.double().mean(axes, True)
    expected = deviations * (deviations.square().mean(axes, True) + 1e-5).rsqrt()
    return Trial("FusedLayerNorm", [x], {"axes": axes}, expected)


def group_norm(n, *sides):
    x = channels_last(random(n, 12, *sides))
    attributes = {"axis": 1, "groups": 2}
    return Trial("FusedLayerNorm", [x], attributes, F.group_norm(x.double(), 2), None, True)


def softmax(*shape, axis=-1):
    x = random(*shape)
    return Trial("FusedSoftmax", [x], {"axes": [axis]}, x.double().softmax(axis))


def attention(n, queries, keys, causal=False):
    shapes = [(n, 2, queries, 8), (n, 1, keys, 8), (n, 1, keys, 8), (n, 1, 1, keys)]
    q, k, v, mask = (random(*shape, seed=seed) for seed, shape in enumerate(shapes))
    scores = q.double() @ k.double().mT + mask
    if causal:
        scores = scores.masked_fill(torch.ones(queries, keys).triu(1).bool(), -torch.inf)
    attributes = {"scores": [step("Add", "anchor", "input3")], "causal": causal}
    return Trial("FusedAttention", [q, k, v, mask], attributes, scores.softmax(-1) @ v.double())


def program(steps, reference, *shapes):
    inputs = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    return Trial("FusedElementwise", inputs, {"epilogue": steps}, reference(*inputs))


def head_of_many_pieces(length):
    """Which pieces the slice reaches depends on their length."""
    steps = [
        step("Concat", *["input0", "input1"] * 4, axis=1),
        step("Slice", "step0", starts=[0], ends=[16], axes=[1]),
    ]
    return program(steps, lambda x, y: torch.cat([x, y] * 4, 1)[:, :16], *[(2, length)] * 2)


def product_of_a_head(length):
    a, b, w = random(3, length), random(3, 64, seed=1), random(64, 8)
    steps = [
        step("Concat", "input0", "input2", axis=1),
        step("Slice", "step0", starts=[0], ends=[64], axes=[1]),
    ]
    expected = torch.cat([a, b], 1)[:, :64].double() @ w.double()
    return Trial("FusedMatMul", [a, w, b], {"prologues": [steps]}, expected, constants=(1,))


def shuffled(n, length):
    steps = [
        step("Transpose", "input0", perm=[1, 0, 2]),
        step("Reshape", "step0", shape=[-1, 3]),
        step("Slice", "step1", starts=[1], ends=[END], axes=[0], steps=[2]),
    ]
    return program(steps, lambda x: x.transpose(0, 1).reshape(-1, 3)[1::2], (n, length, 6))


def reflected_samples(n, *sides):
    rules = {"padding_mode": "reflection", "align_corners": True}
    steps = [step("GridSample", "input0", "input1", **rules)]
    return program(steps, partial(F.grid_sample, **rules), (n, 2, *sides), (n, 2, 3, 2))


def side_by_side(rows, width):
    steps = [step("Concat", "input0", "input1", "input0", axis=1)]
    return program(steps, lambda x, y: torch.cat([x, y, x], 1), (rows, width), (rows, 32))


def recurrence(batch, steps):
    """It is compared with the plan for its own sizes, which has tests of its own."""
    inputs = [random(steps, batch, 32), random(2, 16, 4)]
    attributes = {"kind": "lstm", "direction": "bidirectional", "results": "yh"}
    trial = Trial("FusedRecurrence", inputs, attributes, constants=(1,))
    return replace(trial, expected=trial.run())


def gated_by_image(n, *sides):
    trial = trials.conv((n, 8, *sides), (8, 8, 1, 1))
    x, w = trial.inputs
    gate = random(n, 8, 1, 1, seed=2)
    attributes = {"prologues": [[step("Mul", "input0", "input2")]]}
    expected = trials.convolve((x * gate).double(), w.double())
    return replace(trial, inputs=[x, w, gate], attributes=attributes, expected=expected)


LAYERS = {
    "matmul": lambda: [trials.matmul((*s, 40), (40, 9), epilogue=True) for s in MATRICES],
    "open depth": lambda: [
        trials.matmul((n, 5, k), (n, k, k + 1), **HALF) for n, k in [*MATRICES, (2, 7), (2, 8)]
    ],
    "integer matmul": lambda: [
        trials.integer_product((m, k), (k, 5), BYTES, ((m, 1), (5,))) for m, k in MATRICES
    ],
    "gate": lambda: [trials.gated_matmul((*s, 64), (64, 32)) for s in MATRICES],
    "pieces": lambda: [
        trials.in_pieces(trials.matmul((*s, 96), (96, 16), **HALF), [32, 64]) for s in MATRICES
    ],
    "open pieces": lambda: list(map(product_of_a_head, [32, 80, 16, 64])),
    "few rows": lambda: [
        trials.normed(trials.quantized_projection, (*s, 64), 9)
        for s in [(1, 3), (1, 1), (2, 2), (3, 7)]
    ],
    "prologue": lambda: [gated_by_image(*sizes) for sizes in IMAGES],
    "skipping pixels": lambda: convolutions(8, (8, 8, 1, 1), strides=[2, 3]),
    "conv": lambda: convolutions(6, (10, 3, 3, 3), group=2, epilogue=True, **SAME),
    "same padding": lambda: [same_padding(*sizes) for sizes in IMAGES],
    "audio": lambda: convolutions(1, (4, 1, 10), [(2, 43), (1, 10), (1, 160)], strides=[5]),
    "stem": lambda: convolutions(
        3, (9, 3, 3, 3), WIDE_IMAGES, nhwc=False, strides=[2, 2], **SAME, **HALF
    ),
    "patches": lambda: convolutions(
        3, (7, 3, 2, 2), [(2, 7, 6), (1, 2, 2), (1, 4, 16)], nhwc=False, strides=[2, 2]
    ),
    "depthwise": lambda: convolutions(5, (5, 1, 3, 3), group=5, **SAME),
    "narrow groups": lambda: convolutions(32, (32, 4, 3, 3), group=8, **SAME, **HALF),
    "transposed": lambda: convolutions(
        4, (4, 3, 3, 2), make=trials.conv_transpose, strides=[2, 1], output_padding=[1, 0]
    ),
    "weight gradient": lambda: convolutions(3, (4, 3, 3, 3), make=trials.conv_grad_weight, **SAME),
    "max pool": lambda: pools("max", kernel_shape=[3, 3], strides=[2, 2], **SAME),
    "ceil mode": lambda: pools(
        "average", kernel_shape=[2, 2], strides=[2, 3], ceil_mode=True, **SAME
    ),
    "global pool": lambda: pools("average", [(2, 3, 3), (1, 3, 3), (1, 5, 4)], kernel_shape=[3, 3]),
    "pool gradient": lambda: [
        trials.average_pool_grad((n, 2, *sides), kernel_shape=[3, 3], strides=[2, 1], **SAME)
        for n, *sides in IMAGES
    ],
    "sum of rows": lambda: [
        trials.reduction(s, "sum", [1]) for s in [(4, 49), (1, 1), (3, 16), (8, 3), (2, 70)]
    ],
    "split mean": lambda: [
        trials.reduction(s, "mean", [1]) for s in [(2, 40_001), (3, 2), (1, 50_000), (1, 1)]
    ],
    "maximum across": lambda: [trials.reduction((n, k, n), "max", [1]) for n, k in MATRICES],
    "norm": lambda: [norm(*sizes) for sizes in MATRICES],
    "shared norm": lambda: [norm(*sizes) for sizes in [(2, 40_001), (3, 17_000), (1, 1), (2, 9)]],
    "norm across": lambda: [norm(n, k, n, axes=[1]) for n, k in [(2, 9001), *MATRICES]],
    "group norm": lambda: [group_norm(*sizes) for sizes in [(2, 50, 41), *IMAGES]],
    "softmax": lambda: [softmax(*sizes) for sizes in [*MATRICES, (2, 24), (2, 20_001)]],
    "attention": lambda: [attention(*s) for s in [(2, 5, 37), (1, 1, 1), (1, 40, 32), (2, 1, 9)]],
    "few queries": lambda: [
        attention(*s) for s in [(2, 2, 300), (1, 1, 129), (1, 3, 530), (1, 17, 9)]
    ],
    "causal": lambda: [attention(n, k, k, causal=True) for n, k in MATRICES],
    "loss": lambda: [trials.smooth_l1(sizes, sizes) for sizes in MATRICES],
    "loss gradient": lambda: [trials.smooth_l1((1, k), (n, k), gradient=True) for n, k in MATRICES],
    "layout": lambda: [trials.layout_change((n, n + 1, *sides)) for n, *sides in IMAGES],
    "shuffle": lambda: [shuffled(*sizes) for sizes in MATRICES],
    "reflection": lambda: [reflected_samples(*sizes) for sizes in IMAGES],
    "side by side": lambda: [side_by_side(*s) for s in [(3, 64), (1, 16), (20, 48), (2, 5)]],
    "recurrence": lambda: [recurrence(*sizes) for sizes in [(2, 3), (1, 1), (9, 2)]],
    "many pieces": lambda: list(map(head_of_many_pieces, [2, 3, 9, 20])),
}

TMA_LAYERS = {
    "matmul": lambda: [
        trials.matmul((*s, 136), (136, 40), transposed="b", epilogue=True, **HALF) for s in MATRICES
    ],
    "open weight": lambda: [
        trials.matmul((m, k), (k, n), transposed="b", **HALF)
        for m, k, n in [(19, 144, 40), (1, 16, 8), (70, 272, 3)]
    ],
    "gate": lambda: [trials.gated_matmul((*s, 128), (128, 64)) for s in MATRICES],
    "conv": lambda: convolutions(128, (24, 128, 3, 2), strides=[2, 1], **SAME, **HALF),
    "skipping pixels": lambda: convolutions(128, (24, 128, 1, 1), strides=[2, 2], **HALF),
    "pieces": lambda: [
        trials.in_pieces(trials.matmul((*s, 256), (256, 16), transposed="b", **HALF), [128, 128])
        for s in MATRICES
    ],
}


@cache
def layer_named(name):
    return Layer(TMA_LAYERS[name[4:]]() if name.startswith("tma ") else LAYERS[name]())


def choices_for(call):
    candidates = call.plan().candidates
    has_tiles = bool(candidates) and isinstance(candidates[0], Tile)
    is_exact = call.outputs[0].dtype.kind == "i"
    forced = detours(call)[1 : 3 - is_exact] if has_tiles and not candidates[0].tma else []
    if IS_THOROUGH:
        paths = {path_of(each): repr(each) for each in reversed(candidates)}
        return [*paths.values(), *forced] or [None]
    return [None] if call.general else [None, *forced[-1:]]


@pytest.mark.parametrize("general", [False, True], ids=["best", "general"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_plan_is_right_wherever_it_is_valid(name, general):
    layer = layer_named(name)
    for first in layer.trials[: None if IS_THOROUGH else 1]:
        for choice in choices_for(layer.call(first, HERE, general)):
            layer.served_by(first, choice, general)


@needs_tma
@pytest.mark.parametrize("name", TMA_LAYERS)
def test_so_is_one_with_tma(name):
    layer = layer_named(f"tma {name}")
    tiles = [TMA_TILES["small"], TMA_TILES["resident"]]
    if name == "conv":
        tiles = [TMA_TILES["panels"], Tile(64, 32, 64, 4, 3, splits=2, tma=True)]
    general = name != "open weight"  # Only a plan for whole vectors may use TMA.
    served = [
        layer.served_by(layer.trials[0], tile, general and tile.splits == 1)
        for tile in ([*tiles, *TMA_TILES.values()] if IS_THOROUGH else tiles)
    ]
    assert len(served[0]) == len(layer.trials)


@pytest.mark.parametrize("name", LAYERS)
def test_a_general_plan_serves_every_size_whichever_came_first(name):
    layer = layer_named(name)
    for first in layer.trials:
        call = layer.call(first, HOPPER, general=True)
        fit = partial(fit_of, call, call.plan())
        assert all(fit(layer.call(trial, HOPPER)) for trial in layer.trials)


@pytest.mark.parametrize("name", [*LAYERS, *(f"tma {name}" for name in TMA_LAYERS)])
def test_launches_suit_their_kernels_at_far_sizes_and_the_best_are_a_new_plans(name):
    """Nothing runs, so sizes may be large. The interpreter would ignore a false alignment."""
    layer = layer_named(name)
    factors = [1, 15, 16, 250, 256, 2**14 + 1]
    calls = [layer.call(layer.trials[0], HOPPER, factor=factor) for factor in factors]
    plans = []
    for call in [*calls, replace(calls[0], general=True)]:
        with suppress(ValueError):  # Its sizes no longer fit together, or its grid is too large.
            plans.append((call, call.plan()))
    assert len(plans) >= 2
    for (call, plan), (other, fresh) in itertools.product(plans, repeat=2):
        if fit := fit_of(call, plan, other):
            launches = launches_at(call, plan, other)
            assert fit is Fit.VALID or other.general or launches == launches_at(other, fresh, other)


@pytest.mark.parametrize("channels", [96, 160, 192, 240])
def test_no_block_runs_into_the_next_tap_where_channels_are_open(channels):
    node = Layer([trials.conv((1, channels, 3, 3), (128, channels, 3, 3), **HALF)], [0]).node
    call = node.call([(32, 28, 28, channels), (128, 3, 3, channels)], HOPPER)
    tiles = call.plan().candidates
    assert not any(tile.tma and channels % tile.k for tile in tiles)
    assert channels % 32 or any(tile.tma for tile in tiles)


def test_scratch_for_a_few_long_rows_is_not_taken_for_each_of_many_short_ones():
    node = layer_named("shared norm").node
    few, many = (node.call([shape], HOPPER) for shape in [(2, 100_001), (2**20, 3)])
    assert few.plan().scratch_bytes and not fit_of(few, few.plan(), many)
