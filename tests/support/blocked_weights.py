"""Random weights that are quantised in blocks, and what a rewritten model makes of them."""

import numpy as np
from onnx import numpy_helper

from .fused import configs


def blocked(name, k, n, *, bits=4, block=16, zero=None, scale=1.0, dtype=np.float32):
    """The text of a MatMulNBits whose input is `{}`, and its constants.

    `zero` is None, "packed" or "float".
    """
    rng, blocks = np.random.default_rng(list(name.encode())), -(-k // block)
    constants = {
        name: rng.integers(0, 256, (n, blocks, block * bits // 8), np.uint8),
        f"{name}_s": (rng.normal(size=(n, blocks)) * scale / 2**bits).astype(dtype),
    }
    if zero == "packed":
        constants[f"{name}_z"] = rng.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)
    elif zero:
        constants[f"{name}_z"] = rng.uniform(0, 2**bits, (n, blocks)).astype(dtype)
    attributes = f"K={k}, N={n}, bits={bits}, block_size={block}"
    return f"ms.MatMulNBits<{attributes}>({{}}, {', '.join(constants)})", constants


def stored(model):
    """The type and the shape of each constant that has several axes."""
    arrays = map(numpy_helper.to_array, model.graph.initializer)
    return sorted((array.dtype.name, *array.shape) for array in arrays if array.ndim > 1)


def assert_products_read_blocks(model, count):
    """In the one form from which a kernel loads whole words."""
    weights = [c for c in configs(model) if c.attributes.get("prologues", [[]])[1:2]]
    weights = [
        c for c in weights if c.attributes["prologues"][1][:1] and "scores" not in c.attributes
    ]
    assert len(weights) == count
    for config in weights:
        first, second = config.attributes["prologues"][1]
        assert (first["op"], second["op"], second["perm"]) == (
            "DequantizeBlocks",
            "Transpose",
            [1, 0],
        )
        assert config.input_views.keys().isdisjoint(int(x[len("input") :]) for x in first["args"])
