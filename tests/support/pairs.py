"""Small statically quantised models, whose text writes a pair of quantisers as `Pair`."""

import re

import numpy as np
from onnx import helper

from ort_triton.graph_rewrites import rewrite_model

from .contrib import contrib_model, spelled
from .fused import configs
from .graphs import random_feed

_PAIR = re.compile(r"(\w+) = Pair(<.*?>)?\((\w+), (\w+)\)")


def paired(text, /, *, domain="", opset=19, **constants):
    """In `y = Pair(x, g)`, the constant `g` is a scale and a zero point, named `g_s` and `g_z`."""
    both = (
        r"\1_q = {0}QuantizeLinear\2(\3, \4_s, \4_z)  \1 = {0}DequantizeLinear\2(\1_q, \4_s, \4_z)"
    )
    text = _PAIR.sub(both.format(domain), text)
    for name, grid in list(constants.items()):
        if isinstance(grid, Grid):
            constants |= {f"{name}_s": grid.scale, f"{name}_z": grid.zero}
            del constants[name]
    return contrib_model(text, opset=opset, **constants)


class Grid:
    """With powers of two for scales, results are exact."""

    def __init__(self, exponent, zero=0, dtype=np.int8):
        self.scale = (2.0 ** np.asarray(exponent)).tolist()
        self.zero = np.broadcast_to(zero, np.shape(exponent)).astype(dtype)


def integers(*shape, dtype=np.int8, low=0, high=256):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def fused(model, kernels=False):
    """The rewritten model, once it is wholly fused and agrees with the CPU provider."""
    return spelled(model, [random_feed(model, B=3)], kernels=kernels)


def steps_of(model):
    """The ops of each custom node's epilogue, as one line."""
    epilogues = (config.attributes.get("epilogue", ()) for config in configs(model))
    return [" ".join(step["op"].removesuffix("Linear") for step in each) for each in epilogues]


def stored_types(model):
    """Those of the nodes' results, in order."""
    infos = {info.name: info for info in (*model.graph.value_info, *model.graph.output)}
    codes = (infos[name].type.tensor_type.elem_type for n in model.graph.node for name in n.output)
    return [helper.tensor_dtype_to_np_dtype(code).name for code in codes]


def labels_of(model):
    return " | ".join(rewrite_model(model).report.fused)
