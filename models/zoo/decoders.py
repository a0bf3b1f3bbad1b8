"""Llama-shaped decoders with seeded weights, in the spelling of served language models.

The inputs are `ids`, `last` (each row's last position) and a key and a value cache for each layer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

BLOCK = 32
"""So many quantised weights share a scale."""
EPSILON = 1e-5

_CONTRIB = "com.microsoft"
_PERIOD = 1_000_003
"""Larger tensors repeat their values, since drawing a billion takes many seconds. It is prime."""


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    words: int
    head_size: int = 64

    @property
    def caches(self) -> list[str]:
        """The input of each is `past.NAME`, and its output `present.NAME`."""
        return [f"{layer}.{kind}" for layer in range(self.layers) for kind in ("key", "value")]


SHAPES = {
    "135m": Shape(30, 576, 1536, 9, 3, 49152),
    "500m": Shape(24, 896, 4864, 14, 2, 151936),
    "1b": Shape(16, 2048, 8192, 32, 8, 128256),
    "tiny": Shape(2, 64, 96, 4, 2, 80, head_size=16),
}
"""The first three are those of SmolLM2-135M, Qwen2.5-0.5B and Llama-3.2-1B."""


def noise(
    random: np.random.Generator, shape: Sequence[int], scale: float, dtype: npt.DTypeLike
) -> np.ndarray:
    values = random.standard_normal(min(math.prod(shape), _PERIOD), np.float32)
    return np.resize((scale * values).astype(dtype), shape)


def served_decoder(
    shape: Shape, capacity: int, bits: int | None = None, dtype: npt.DTypeLike = np.float16
) -> ir.Model:
    """For caches of `capacity` positions and any batch. With `bits`, its products are quantised."""
    net = _Builder(bits, np.dtype(dtype))
    width, heads, kv_heads, head_size = shape.width, shape.heads, shape.kv_heads, shape.head_size
    ids = ir.val("ids", ir.DataType.INT64, ["batch", "new"])
    last = ir.val("last", ir.DataType.INT32, ["batch"])
    element = ir.DataType.from_numpy(net.dtype)
    pasts, presents = (
        [
            ir.val(f"{era}.{name}", element, ["batch", kv_heads, era, head_size])
            for name in shape.caches
        ]
        for era in ("past", "present")
    )
    total = net.constant("total", np.array(capacity, np.int32))
    angles = np.outer(np.arange(capacity), 1e4 ** (-np.arange(0, head_size, 2) / head_size))
    tables = [net.constant(f.__name__, f(angles).astype(dtype)) for f in (np.cos, np.sin)]

    stream = net.op("Gather", net.weight("embedding", (shape.words, width), 1), ids)
    gain = net.gain("0.attention_norm", width)
    x = net.op("SimplifiedLayerNormalization", stream, gain, epsilon=EPSILON, axis=-1)
    for layer in range(shape.layers):
        own = slice(2 * layer, 2 * layer + 2)
        qkv = net.project(f"{layer}.qkv", x, width, (heads + 2 * kv_heads) * head_size)
        x = net.op(
            "GroupQueryAttention",
            *(qkv, None, None, *pasts[own], last, total, *tables),
            domain=_CONTRIB,
            more_outputs=presents[own],
            num_heads=heads,
            kv_num_heads=kv_heads,
            do_rotary=1,
        )
        x = net.project(f"{layer}.out", x, heads * head_size, width)
        x, stream = net.add_and_norm(f"{layer}.mlp_norm", x, stream, width)
        gate, up = (
            net.project(f"{layer}.{name}", x, width, shape.inner) for name in ("gate", "up")
        )
        x = net.op("Mul", net.op("Mul", gate, net.op("Sigmoid", gate)), up)
        x = net.project(f"{layer}.down", x, shape.inner, width)
        norm = "norm" if layer + 1 == shape.layers else f"{layer + 1}.attention_norm"
        x, stream = net.add_and_norm(norm, x, stream, width)
    logits = net.project("head", x, width, shape.words)
    logits.name, logits.dtype = "logits", element
    logits.shape = ir.Shape(["batch", "new", shape.words])

    graph = ir.Graph(
        [ids, last, *pasts],
        [logits, *presents],
        nodes=net.nodes,
        initializers=net.constants,
        opset_imports={"": 21, _CONTRIB: 1},
        name="decoder",
    )
    return ir.Model(graph, ir_version=10)


class _Builder:
    def __init__(self, bits: int | None, dtype: np.dtype) -> None:
        self.bits, self.dtype = bits, dtype
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self._random = np.random.default_rng(0)

    def op(
        self,
        kind: str,
        *inputs: ir.Value | None,
        domain: str = "",
        more_outputs: Sequence[ir.Value] = (),
        **attributes: Any,
    ) -> ir.Value:
        name = f"{kind}_{len(self.nodes)}"
        outputs = [ir.Value(name=f"{name}.result"), *more_outputs]
        self.nodes.append(
            ir.node(kind, inputs, attributes, domain=domain, outputs=outputs, name=name)
        )
        return outputs[0]

    def constant(self, name: str, array: np.ndarray) -> ir.Value:
        self.constants.append(ir.Value(name=name, const_value=ir.Tensor(array, name=name)))
        return self.constants[-1]

    def weight(self, name: str, shape: Sequence[int], scale: float) -> ir.Value:
        return self.constant(name, noise(self._random, shape, scale, self.dtype))

    def gain(self, name: str, width: int) -> ir.Value:
        return self.constant(name, 1 + noise(self._random, [width], 0.1, self.dtype))

    def project(self, name: str, x: ir.Value, k: int, n: int) -> ir.Value:
        if not (bits := self.bits):
            return self.op("MatMul", x, self.weight(name, (k, n), k**-0.5))
        blocks = n, k // BLOCK, BLOCK * bits // 8
        packed = self.constant(name, self._random.integers(0, 256, blocks, np.uint8))
        scales = self.weight(f"{name}.scales", [n * k // BLOCK], (12 / k) ** 0.5 / 2**bits)
        sizes: dict[str, Any] = {"K": k, "N": n, "bits": bits, "block_size": BLOCK}
        return self.op("MatMulNBits", x, packed, scales, domain=_CONTRIB, **sizes)

    def add_and_norm(
        self, name: str, x: ir.Value, stream: ir.Value, width: int
    ) -> tuple[ir.Value, ir.Value]:
        """The normalised sum, and the sum."""
        more = [ir.Value(name=""), ir.Value(name=""), ir.Value(name=f"{name}.sum")]
        kind, gain = "SkipSimplifiedLayerNormalization", self.gain(name, width)
        x = self.op(kind, x, stream, gain, domain=_CONTRIB, more_outputs=more, epsilon=EPSILON)
        return x, more[-1]
