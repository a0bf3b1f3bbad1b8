"""Attention with a cache or with lengths, on torch tensors, beside a reference in float64."""

from dataclasses import dataclass, replace

import torch

from ort_triton import ep
from ort_triton.ep.eager.direct import LoadedPlan
from ort_triton.ops.planning.plan import Output

from .candidates import plan_with
from .kernels import DEVICE, Trial, assert_close, numpy_dtype, random, step

SCALE = 0.25
_MARGIN, _POISON = 256, 113


@dataclass
class Step:
    """One run. The rows of the past that do not count are NaN."""

    new: int = 1
    past: int = 40
    lengths: tuple[int, ...] | None = None
    capacity: int = 0
    heads: tuple[int, int] = (4, 2)
    head_size: int = 16
    dtype: torch.dtype = torch.float16
    window: int = 0
    causal: bool = True
    biased: bool = False
    rotated: bool = False

    def __post_init__(self):
        batch, (heads, shared) = len(self.lengths or [0]), self.heads
        shapes = [(heads, self.new), *[(shared, self.new)] * 2, *[(shared, self.past)] * 2]
        self.tensors = [
            random(batch, *shape, self.head_size, dtype=self.dtype, seed=seed)
            + 2 * (seed in (2, 4))
            for seed, shape in enumerate(shapes)
        ]
        self.rows = max(self.past, self.capacity) if self.lengths else self.past + self.new
        self.ends = self.lengths or [self.rows]
        for item, end in enumerate(self.ends):
            for x in self.tensors[3:]:
                x[item, :, max(end - self.new, 0) :] = torch.nan
        self.bias = random(batch, heads, self.new, self.rows, dtype=self.dtype) * self.biased

    def trial(self):
        inputs, scores = [*self.tensors], [step("Mul", "anchor", SCALE)]
        attributes = {"cache": [3, 4], "causal": self.causal, "window": self.window}
        if self.lengths:
            inputs += [torch.tensor(self.lengths, dtype=torch.int32), torch.empty(self.capacity, 0)]
            attributes |= {"lengths": 5, "capacity": 6}
        if self.biased:
            scores.append(step("Add", "step0", f"input{len(inputs)}"))
            inputs.append(self.bias)
        if self.rotated:
            attributes["prologues"] = [_rotation(f"input{i}", self.head_size) for i in range(2)]
        return Trial("FusedAttention", inputs, {**attributes, "scores": scores})

    def call(self, device=None):
        outputs = [Output(numpy_dtype(self.dtype))] * 3
        return replace(self.trial().call(device), outputs=outputs)

    def expected(self, in_place):
        q, k, v, *pasts = self.tensors
        if self.rotated:
            q, k = ((x.float() - 0.5 * x.roll(x.shape[3] // 2, 3)).to(x.dtype) for x in (q, k))
        blank = torch.zeros(*k.shape[:2], self.rows, self.head_size, dtype=self.dtype)
        y, presents = q.double() * torch.nan, [(x if in_place else blank).clone() for x in pasts]
        for item, end in enumerate(self.ends):
            held = max(end - self.new, 0)
            if not 0 <= end <= self.rows or held > self.past or held + self.new > self.rows:
                continue
            for present, past, fresh in zip(presents, pasts, (k, v), strict=True):
                present[item, :, : held + self.new] = torch.cat(
                    [past[item, :, :held], fresh[item]], 1
                )
            keys, values = (x[item, :, :end] for x in presents)
            bias = self.bias[item, ..., :end]
            y[item] = attended(q[item], keys, values, held, self.causal, self.window, bias)
        return y, *presents

    def check(self, choice=None, in_place=False):
        """Returns the names of the kernels. Each present lies in poison that must stay."""
        plan, expected = plan_with(self.call(), choice), self.expected(in_place)
        memories = [
            torch.full((x.numel() + 2 * _MARGIN,), _POISON).to(DEVICE, self.dtype) for x in expected
        ]
        outputs = [
            m[_MARGIN:-_MARGIN].view(x.shape) for m, x in zip(memories, expected, strict=True)
        ]
        inputs = [x.to(DEVICE) for x in self.trial().inputs]
        if in_place:
            assert plan.in_place == [(1, 3), (2, 4)]
            inputs[3:5] = (y.copy_(x) for y, x in zip(outputs[1:], inputs[3:5], strict=True))
        before = ep.launch_count()
        LoadedPlan(plan).run(inputs, outputs)
        assert ep.launch_count() - before == len(plan.launches)
        assert all(
            (m[:_MARGIN] == _POISON).all() and (m[-_MARGIN:] == _POISON).all() for m in memories
        )
        assert_close(outputs[0], expected[0])
        for actual, present in zip(outputs[1:], expected[1:], strict=True):
            torch.testing.assert_close(actual.cpu(), present, rtol=0, atol=0, equal_nan=True)
        return [launch.kernel.__name__ for launch in plan.launches]


def attended(q, k, v, held, causal=True, window=0, bias=0.0):
    """One item of the batch, with its valid keys. `held` of them come before the queries' own."""
    k, v = (x.double().repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    keys = torch.arange(k.shape[1])
    horizon = (held + torch.arange(q.shape[1])[:, None]).clamp(max=k.shape[1] - 1)
    hidden = (keys > horizon) & causal | (keys <= horizon - window) & (window > 0)
    return (q.double() @ k.mT * SCALE + bias).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def _rotation(name, size):
    """Like a rotary embedding, it mixes each element with its partner in the other half."""
    return [
        step("Roll", name, axis=3, start=size // 2),
        step("Mul", "step0", 0.5),
        step("Sub", name, "step1"),
    ]
