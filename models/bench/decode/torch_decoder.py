"""A served decoder in PyTorch, with a static cache: the reference in fp32, and the peer in fp16."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from ....graph_rewrites import load_model
from ...zoo.decoders import BLOCK, EPSILON
from .workloads import Workload


class TorchDecoder(torch.nn.Module):
    """It is written for Inductor, which then makes each product of one token a fused reduction."""

    def __init__(self, workload: Workload, model: Path, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.shape, self.is_prefill = workload.shape, not workload.past
        self.weights = dict(_weights(model, workload.bits, dtype, device))
        caches = map(workload.cache, range(len(self.shape.caches)))
        self.caches = [torch.from_numpy(cache).to(device, dtype) for cache in caches]

    def forward(self, ids: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        """All rows of the batch have the same length."""
        new = ids.shape[1]
        positions = last[:1] + torch.arange(1 - new, 1, device=ids.device)
        stream = functional.embedding(ids, self.weights["embedding"])
        for layer in range(self.shape.layers):
            qkv = self._project(f"{layer}.qkv", self._norm(f"{layer}.attention_norm", stream))
            stream = stream + self._project(f"{layer}.out", self._attend(layer, qkv, positions))
            x = self._norm(f"{layer}.mlp_norm", stream)
            x = functional.silu(self._project(f"{layer}.gate", x)) * self._project(f"{layer}.up", x)
            stream = stream + self._project(f"{layer}.down", x)
        return self._project("head", self._norm("norm", stream))

    def _project(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weights[name])

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON)
        return wide.to(x.dtype) * self.weights[name]

    def _rotate(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        cos, sin = (self.weights[name][positions].repeat(1, 2) for name in ("cos", "sin"))
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def _attend(self, layer: int, qkv: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        q, k, v = (
            qkv.unflatten(-1, (-1, size)).transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
        )
        q, k = self._rotate(q, positions), self._rotate(k, positions)
        keys, values = self.caches[2 * layer : 2 * layer + 2]
        keys[:, :, positions], values[:, :, positions] = k, v
        if self.is_prefill:
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )
            return mixed.transpose(1, 2).flatten(2)
        # With a mask, PyTorch's own kernels would give all the keys of a head to one block.
        scores = (q.unflatten(1, (kv_heads, -1)).float() * keys[:, :, None]).sum(-1) * size**-0.5
        is_future = torch.arange(keys.shape[2], device=q.device) > positions
        weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
        return (weights[..., None] * values[:, :, None]).sum(-2).to(q.dtype).flatten(1)[:, None]


def _weights(
    model: Path, bits: int | None, dtype: torch.dtype, device: str
) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of products are dequantised, and have a row for each output."""
    stored = load_model(model).graph.initializers

    def read(name: str) -> torch.Tensor:
        tensor = stored[name].const_value
        assert tensor is not None
        return torch.from_numpy(np.array(tensor.numpy())).to(device)

    for name, value in stored.items():
        [(reader, index), *_] = value.uses()
        weight = read(name)
        if reader.op_type == "MatMul":
            weight = weight.T
        elif reader.op_type == "MatMulNBits" and index == 1:
            assert bits
            parts = [weight >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
            blocks = torch.stack(parts, -1).reshape(-1, BLOCK).float() - 2 ** (bits - 1)
            weight = (blocks * read(f"{name}.scales")[:, None]).reshape(len(weight), -1)
        yield name, weight.to(dtype).contiguous()
