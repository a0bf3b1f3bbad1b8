"""The table of ops. Built-in ops and users' own enter it by the same decorator."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..spec.migration import migrated
from ..spec.node_format import CONFIG_ATTRIBUTE, DOMAIN, Config
from .attributes import attributes_of, converted, signature_of
from .dynamic import polynomial_of
from .guards import Guards
from .plan import Device, Output, Plan, tensors_in
from .polynomials import Atom
from .sizes import is_open, noting_alignment
from .tensor import Tensor

Planner = TypeVar("Planner", bound=Callable[..., Any])

_OUR_MODULES = f"{__name__.partition('.')[0]}."
_ops: dict[tuple[str, str], Op] = {}


@dataclass(frozen=True)
class Op:
    domain: str
    name: str
    planner: Callable[..., Any]

    @property
    def is_built_in(self) -> bool:
        return self.planner.__module__.startswith(_OUR_MODULES)

    @property
    def signature(self) -> inspect.Signature:
        return signature_of(self.planner)

    @property
    def attributes(self) -> dict[str, inspect.Parameter]:
        return attributes_of(self.planner)

    def check_attribute_names(self, names: Iterable[str]) -> None:
        for name in sorted(set(names) - self.attributes.keys()):
            known = ", ".join(self.attributes) or "none"
            raise ValueError(f"{self.name} has no attribute {name!r}; its attributes: {known}")

    def check_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The planner's keyword arguments, converted to the types that it declares."""
        given = migrated(self.name, given) if self.is_built_in else given
        self.check_attribute_names(given)
        for name, parameter in self.attributes.items():
            if name not in given and parameter.default is parameter.empty:
                advice = f", or give it a default in {self.planner.__name__}()"
                advice = "" if self.is_built_in else advice
                raise ValueError(f"attribute {name!r} is missing: set it on the node{advice}")
        return converted(self.planner, given)

    def check_input_count(self, count: int) -> None:
        positional = [p for p in self.signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        try:
            inspect.Signature(positional).bind(*range(1 + count))
        except TypeError:
            names = ", ".join(parameter.name for parameter in positional[1:])
            raise ValueError(f"{self.name} takes the inputs ({names}), but got {count}") from None


@dataclass(frozen=True)
class Call:
    """Everything that a plan depends on."""

    op: Op
    config: Config
    inputs: Sequence[Tensor]
    """As they are stored."""
    outputs: Sequence[Output]
    """Empty to accept however many outputs the planner declares."""
    device: Device
    last_resort: bool = False
    """As in `Plan`."""
    general: bool = False
    """As in `Guards`."""

    @property
    def open_sizes(self) -> list[Atom]:
        return sorted(
            {atom for x in self.inputs for n in x.shape for atom in polynomial_of(n).atoms}
        )

    def plan(self, choice: str | None = None) -> Plan:
        guards = Guards(self.open_sizes, self.general)
        with guards.recording():
            try:
                return self._plan([*map(_noting_alignment, self.inputs)], choice, guards)
            except Exception:
                if self.op.is_built_in or not self.open_sizes:
                    raise
            # A user's planner may need real ints, and then its plan serves just these.
            inputs = [
                Tensor.contiguous(x.buffer, x.dtype, [*map(int, x.shape)]) for x in self.inputs
            ]
            return self._plan(inputs, choice, guards)

    def _plan(self, stored: Sequence[Tensor], choice: str | None, guards: Guards) -> Plan:
        input_views, output_views = self.config.input_views, self.config.output_views
        inputs = [
            tensor.view(*input_views[index]) if index in input_views else tensor
            for index, tensor in enumerate(stored)
        ]
        expected = [replace(o, view=output_views.get(i)) for i, o in enumerate(self.outputs)]
        plan = Plan(self.device, inputs, expected, choice, self.last_resort, guards)
        self.op.check_input_count(len(inputs))
        self.op.planner(plan, *inputs, **self.op.check_attributes(self.config.attributes))
        if len(plan.outputs) != (len(expected) or len(plan.outputs) or 1):
            raise ValueError(
                f"{self.op.planner.__name__}() declared {len(plan.outputs)} output(s) but "
                f"{len(expected) or 1} are expected: call plan.output once for each output"
            )
        if not self.op.is_built_in:
            _check_outputs_are_used(plan)
        return plan

    def plans(self) -> Iterator[Plan]:
        """A plan for each candidate, in the planner's order."""
        yield (first := self.plan())
        for candidate in first.candidates[1:]:
            yield self.plan(repr(candidate))


def _noting_alignment(x: Tensor) -> Tensor:
    if not (x.shape and is_open(x.shape[-1])):
        return x
    return Tensor.contiguous(x.buffer, x.dtype, (*x.shape[:-1], noting_alignment(x.shape[-1])))


def _check_outputs_are_used(plan: Plan) -> None:
    """Otherwise the run would succeed, and return whatever was in the memory."""
    used = {t.buffer for launch in plan.launches for t in tensors_in(launch.arguments.values())}
    for index, output in enumerate(plan.outputs):
        if output.size and output.buffer not in used:
            raise ValueError(
                f"nothing writes output {index}: pass it to plan.launch, with a grid that is "
                "not empty"
            )


@typing.overload
def register_op(name: Planner, /) -> Planner: ...
@typing.overload
def register_op(name: str | None = None, *, domain: str = ...) -> Callable[[Planner], Planner]: ...
def register_op(name: Any = None, *, domain: str = DOMAIN) -> Any:
    """Make `planner(plan, *inputs, **attributes)` the ONNX op `domain::name`.

    Positional parameters are the op's inputs and keyword-only ones its attributes. The name
    defaults to the function's. Register before `register_custom_ops_library` is called.
    """
    if callable(name):
        return register_op()(name)

    def register(planner: Planner) -> Planner:
        if hasattr(planner, "arg_names"):
            raise TypeError(
                "register_op decorates a planner that launches a kernel, not the kernel"
            )
        op = Op(domain, name or planner.__name__, planner)
        if domain in ("", "ai.onnx"):
            raise ValueError("the standard ONNX domain is closed: choose another for your op")
        if CONFIG_ATTRIBUTE in op.attributes:
            raise ValueError(f"the attribute name {CONFIG_ATTRIBUTE!r} is reserved: rename it")
        for attribute in op.attributes.values():
            if _is_list_of_strings(attribute.annotation):
                raise TypeError(
                    f"attribute {attribute.name!r} is a list of strings, which the library cannot "
                    "read from a node: take one string and split it"
                )
        if not op.is_built_in:
            existing = registered_ops().get((domain, op.name))
            if existing and existing.is_built_in:
                raise ValueError(f"{op.name} is a built-in op: choose another name or domain")
        _ops[domain, op.name] = op
        return planner

    return register


def registered_ops() -> Mapping[tuple[str, str], Op]:
    _import_built_ins()
    return _ops


def users_op(name: str, domain: str) -> Op | None:
    """Unlike `find_op`, this does not import Triton."""
    op = _ops.get((domain, name))
    return None if op is None or op.is_built_in else op


def users_ops() -> list[Op]:
    return [op for op in _ops.values() if not op.is_built_in]


def find_op(name: str, domain: str = DOMAIN) -> Op:
    try:
        return registered_ops()[domain, name]
    except KeyError:
        raise ValueError(
            f"the op {name!r} of domain {domain!r} is not registered: import the module that "
            "defines it with @ort_triton.register_op before you create the session"
        ) from None


@functools.cache
def _import_built_ins() -> None:
    """Importing a module registers its ops, so a new op needs no line in any list.

    They are found as plug-ins would be: nothing here depends on any of them.
    """
    kernels = importlib.import_module("..kernels", __package__)
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)


def _is_list_of_strings(kind: Any) -> bool:
    options = typing.get_args(kind)
    if typing.get_origin(kind) in (list, tuple, Sequence):
        return str in options
    return any(map(_is_list_of_strings, options))
