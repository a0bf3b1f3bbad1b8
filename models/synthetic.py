"""Small models that are written as ONNX text, with seeded weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ..ops.spec.node_format import DOMAIN


def synthetic_model(
    graph: str, weights: Mapping[str, Sequence[int]], dtype: str = "float32", opset: int = 18
) -> onnx.ModelProto:
    """`graph` is "(inputs) => (outputs) { nodes }", and `weights` gives their shapes."""
    imports = f'"": {opset}' + f', "{DOMAIN}": 1' * (DOMAIN in graph)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> model {graph}")
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        if "int" in dtype:
            values = random.integers(0, 256, shape).astype(dtype)
        else:
            values = random.normal(0, math.prod(shape[1:]) ** -0.5, shape).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model
