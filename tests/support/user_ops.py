"""The parts of a user's op: a kernel, and a model with one node in the domain `user`."""

import numpy as np
import triton
import triton.language as tl

from .graphs import parse_model

FEED = {"x": np.arange(100, dtype=np.float32)}


@triton.jit
def scale_kernel(x, y, count, factor, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.load(x + index, index < count) * factor, index < count)


def launch_scale(plan, x, y, factor, block=128):
    plan.launch(scale_kernel, triton.cdiv(x.size, block), x, y, x.size, float(factor), BLOCK=block)


def one_node(op):
    """`op` may carry attributes, as in `Scale<factor=2.0>`. The node's name is "mine"."""
    text = f'(float[N] x) => (float[N] y) {{ ["mine"] y = user.{op}(x) }}'
    return parse_model(text, domains=["user"])
