"""What a planner is given, and the plan that it fills in."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from ..spec.node_format import View, stored_through
from .attributes import signature_of
from .guards import Guards
from .sizes import round_up
from .tensor import Buffer, Role, Shape, Tensor, TensorMap

T = TypeVar("T")

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class Device:
    """The limits that planners fit their launches to."""

    name: str
    capability: int
    """Compute capability times ten, or 0 for Triton's interpreter."""
    multiprocessors: int
    shared_memory: int
    """The most that one block may use, in bytes."""
    tf32: bool
    """Whether fp32 products may use tensor cores."""
    ordinal: int = 0


@dataclass(frozen=True)
class Output:
    """What the caller expects of one output."""

    dtype: np.dtype | None = None
    view: View | None = None
    aligned: bool = True
    given: Tensor | None = None
    """An existing tensor to write to."""


@dataclass(frozen=True)
class Launch:
    kernel: Any
    """A `@triton.jit` function."""
    grid: tuple[int, int, int]
    arguments: Mapping[str, Any]
    options: Mapping[str, Any]
    """Triton's compile options, such as `num_warps`."""
    spread: bool = False
    """Its programs are long, so no multiprocessor may take more than its share of them."""


@dataclass
class Plan:
    """A planner declares its outputs and launches here. Nothing runs until it has returned."""

    device: Device
    inputs: Sequence[Tensor]
    expected: Sequence[Output] = ()
    choice: str | None = None
    """The `repr` of the candidate to use. Planning replaces it by the one that was used."""
    last_resort: bool = False
    """None of the usual candidates fitted the GPU, so the planner should offer what needs less."""
    guards: Guards = field(default_factory=Guards)

    candidates: Sequence[Any] = ()
    outputs: list[Tensor] = field(default_factory=list)
    """As they are stored."""
    in_place: list[tuple[int, int]] = field(default_factory=list)
    """Outputs, each with an input whose buffer it may share if their sizes are equal."""
    typical: dict[int, int] = field(default_factory=dict)
    """For tuning: a usual value of each integer input that decides how much work there is."""
    scratch_bytes: int = 0
    launches: list[Launch] = field(default_factory=list)
    flops: int = 0
    """Arithmetic on tensor cores in this run, for the roofline."""

    def output(self, shape: Sequence[int], dtype: npt.DTypeLike | None = None) -> Tensor:
        """Declare the next output. Its type defaults to the model's, else the first input's."""
        index, shape = len(self.outputs), _checked_shape(shape)
        expected = self.expected[index] if index < len(self.expected) else Output()
        declared = expected.dtype
        if dtype is None:
            dtype = self.inputs[0].dtype if declared is None else declared
        if declared is not None and declared != np.dtype(dtype):
            raise ValueError(
                f"output {index} is planned as {np.dtype(dtype)}, but is {declared}: "
                "change its declared type, or the one given to plan.output"
            )
        if expected.given:
            if expected.given.shape != shape:
                raise ValueError(f"out has shape {list(expected.given.shape)}, not {list(shape)}")
            self.outputs.append(expected.given)
            return expected.given
        view = tuple(range(len(shape))) if expected.view is None else expected.view
        buffer = Buffer(Role.OUTPUT, index, expected.aligned)
        self.outputs.append(Tensor.contiguous(buffer, np.dtype(dtype), stored_through(view, shape)))
        seen = self.outputs[-1].view(*view)
        if seen.shape != shape:
            raise ValueError(f"the view {list(view)} drops a non-unit axis of {list(shape)}")
        return seen

    def scratch(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Tensor:
        """Uninitialised memory that lasts from this plan's first launch to its last."""
        offset = round_up(self.scratch_bytes, _SCRATCH_ALIGNMENT)
        shape = _checked_shape(shape)
        tensor = Tensor.contiguous(Buffer(Role.SCRATCH), np.dtype(dtype), shape, offset)
        self.scratch_bytes = offset + tensor.size * tensor.dtype.itemsize
        return tensor

    def choose(self, candidates: Sequence[T]) -> T:
        """The candidate that tuning found fastest, or else the first that fits the GPU."""
        if self.candidates or not candidates:
            raise ValueError("call plan.choose at most once, with at least one candidate")
        self.candidates = candidates
        chosen = next((c for c in candidates if repr(c) == self.choice), candidates[0])
        self.choice = repr(chosen)
        if " at 0x" in self.choice:
            raise ValueError(
                f"the cache knows a candidate by its repr, and that of {type(chosen).__name__} "
                "differs in each process: give plan.choose numbers, strings or tuples"
            )
        return chosen

    def launch(self, kernel: Any, grid: Sequence[int] | int, /, *args: Any, **kwargs: Any) -> None:
        """Add the launch `kernel[grid](*args, **kwargs)`. An empty grid launches nothing."""
        if not hasattr(kernel, "arg_names") or hasattr(kernel.fn, "arg_names"):
            raise TypeError(
                "plan.launch takes a plain @triton.jit function; "
                "use plan.choose in place of triton.autotune and triton.heuristics"
            )
        if callable(grid):
            raise TypeError("the grid must be one to three integers, not a function")
        sizes = [
            n if isinstance(n, int) else int(n)
            for n in (grid if isinstance(grid, Iterable) else [grid])
        ]
        x, y, z, *extra = sizes + [1] * (3 - len(sizes))
        if extra or not all(
            0 <= n <= most for n, most in zip((x, y, z), _GRID_LIMITS, strict=True)
        ):
            raise ValueError(f"the grid {sizes} is outside CUDA's limits of {list(_GRID_LIMITS)}")
        options = {name: kwargs.pop(name) for name in [*kwargs] if name not in kernel.arg_names}
        try:
            bound = signature_of(kernel.fn).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"wrong arguments for kernel {kernel.__name__}: {error}") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if any(getattr(v, "ndim", 0) and not isinstance(v, Tensor) for v in leaves(value)):
                raise TypeError(
                    f"argument {name!r} of kernel {kernel.__name__} is an array with data, but a "
                    "plan has only its inputs, outputs and scratch: make it an input of the node"
                )
        if x and y and z:
            spread = options.pop("spread", False)
            self.launches.append(Launch(kernel, (x, y, z), bound.arguments, options, spread))


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested tuples, in the order in which a kernel receives them."""
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), tuple):
            waiting += reversed(item)
        else:
            yield item


def tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for leaf in leaves(tuple(arguments)):
        if isinstance(leaf, Tensor | TensorMap):
            yield leaf.tensor if isinstance(leaf, TensorMap) else leaf


def _checked_shape(shape: Sequence[int]) -> Shape:
    sizes = tuple(size if isinstance(size, int) else operator.index(size) for size in shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {list(sizes)} has a negative size")
    return sizes
