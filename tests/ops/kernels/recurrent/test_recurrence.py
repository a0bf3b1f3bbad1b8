from dataclasses import replace

import pytest
import torch

from support.graphs import assert_outputs_agree
from support.kernels import Trial, random, step, to_numpy


def reference(x, r, kind, linear):
    """Both directions, with the last hidden state after the others."""
    halves = []
    for way, (inputs, weights) in enumerate(zip(x.double().chunk(2, -1), r.double(), strict=True)):
        h = c = torch.zeros(x.shape[1], r.shape[2], dtype=torch.float64)
        states = []
        for now in inputs.flip(0) if way else inputs:
            if kind == "lstm":
                i, o, f, g = (now + h @ weights.T).chunk(4, -1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
            else:
                z, reset, _ = (now + h @ weights.T).sigmoid().chunk(3, -1)
                last = weights.chunk(3)[2].T
                news = now.chunk(3, -1)[2] + (reset * (h @ last) if linear else (reset * h) @ last)
                h = (1 - z) * news.tanh() + z * h
            states.append(h)
        halves.append(torch.stack([*(states[::-1] if way else states), h]))
    return torch.stack(halves, 1)


def trial(kind, size, steps=3, batch=3, dtype=torch.float32, linear=False, **attributes):
    width = size * (4 if kind == "lstm" else 3)
    x, r = random(steps, batch, 2 * width), random(2, width, size, dtype=dtype, scale=size**-0.5)
    attributes |= {"kind": kind, "direction": "bidirectional", "linear_before_reset": linear}
    expected = reference(x, r, kind, linear)
    return Trial(
        "FusedRecurrence", [x, r], {"results": "yh", **attributes}, expected, dtype, constants=(1,)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(("kind", "linear"), [("lstm", False), ("gru", False), ("gru", True)])
def test_a_hidden_size_that_is_no_power_of_2(kind, linear, dtype):
    trial(kind, 70, batch=9, dtype=dtype, linear=linear).check()


def test_every_candidate():
    trial("lstm", 128, steps=2).check_every_path()


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0)])
def test_empty_inputs(steps, batch):
    trial("lstm", 4, steps, batch).check()


def test_the_epilogue_runs_on_every_state():
    plain = trial("gru", 20, epilogue=[step("Relu", "anchor")])
    replace(plain, expected=plain.expected.relu()).check()


@pytest.mark.parametrize("fits_fp16", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-7])
def test_tf32_keeps_the_digits_of_small_states(fits_fp16, scale):
    rounded = replace(trial("lstm", 32, fits_fp16=fits_fp16), tf32=True)
    rounded.inputs[0] *= scale
    expected = to_numpy(reference(*rounded.inputs, "lstm", False).float())
    assert_outputs_agree([to_numpy(rounded.run())], [expected], computed_in="float16")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"kind": "gru"}, "do not suit 3 gates"),
        ({"initial_h": 2}, "must name an input"),
        ({"initial_h": 0}, "initial_h has shape"),
        ({"bias": 0}, "only a GRU takes a bias"),
    ],
)
def test_attributes_that_do_not_fit(attributes, message):
    valid = trial("lstm", 4)
    with pytest.raises(ValueError, match=message):
        replace(valid, attributes=valid.attributes | attributes).call().plan()
