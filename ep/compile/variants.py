"""One specialisation of a kernel for one GPU architecture, and its compiled form."""

from __future__ import annotations

import functools
import importlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, get_ptxas_version
from triton.experimental.gluon._runtime import GluonASTSource

from ...ops.planning.plan import Launch
from . import cache
from .binding import Constant, Parameter, Path, bind
from .nested_tuples import keep_constants
from .ptx_repairs import REVISION, UnrepairableError, repaired
from .triton_cache import compile_kernel

keep_constants()


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Binary:
    name: str
    warps: int
    shared_bytes: int
    global_bytes: int
    """Scratch memory that Triton itself needs for each program."""
    cubin: bytes
    map_layouts: list[dict[str, Any]] = field(default_factory=list)
    """How the kernel wants each `TensorMap`'s blocks cut and swizzled."""
    tensor_memory_columns: int = 0

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self) | {"cubin": None}).encode() + b"\n" + self.cubin

    @classmethod
    def from_bytes(cls, data: bytes) -> Binary:
        header, cubin = data.split(b"\n", 1)
        return cls(**json.loads(header) | {"cubin": cubin})


@dataclass
class Variant:
    kernel: Any
    capability: int
    signature: dict[str, Any]
    constants: dict[Path, Any]
    divisors: dict[Path, int]
    options: dict[str, Any]

    @classmethod
    def of(cls, launch: Launch, capability: int) -> Variant:
        constants, divisors = {}, {}

        def type_of(path: Path, argument: Parameter | Constant) -> str:
            if isinstance(argument, Constant):
                constants[path] = argument.value
                return "constexpr"
            if argument.divisor > 1:
                divisors[path] = argument.divisor
            return argument.type

        signature = bind(launch, type_of)
        return cls(launch.kernel, capability, signature, constants, divisors, dict(launch.options))

    @functools.cached_property
    def key(self) -> str:
        # A kernel's cache_key covers its source and that of every function that it calls.
        constants = {path: getattr(v, "cache_key", v) for path, v in self.constants.items()}
        specialisation = (self.signature, constants, self.divisors, self.options)
        return cache.key_of(
            self.kernel.cache_key, toolchain(self.capability), self.capability, *specialisation
        )

    def assemble(self) -> Any:
        """Triton's compiled kernel. This needs no GPU."""
        hints = {path: [["tt.divisibility", divisor]] for path, divisor in self.divisors.items()}
        kind = GluonASTSource if self.kernel.is_gluon() else triton.compiler.ASTSource
        source = kind(self.kernel, self.signature, self.constants, hints)
        target = GPUTarget("cuda", self.capability, 32)
        known = vars(triton.compiler.make_backend(target).parse_options({}))
        for name in self.options.keys() - known.keys():
            raise CompileError(f"kernel {self.kernel.__name__} has no parameter {name!r}")
        try:
            return compile_kernel(source, target, {"sanitize_overflow": False, **self.options})
        except Exception as error:
            raise CompileError(
                f"kernel {self.kernel.__name__} does not compile: {_innermost(error)}"
            ) from error

    def compile(self) -> Binary:
        compiled = self.assemble()
        facts = compiled.metadata
        if facts.num_ctas != 1 or facts.launch_cooperative_grid:
            raise CompileError("clusters (num_ctas) and cooperative grids are not supported")
        try:
            cubin = self._repaired_cubin(compiled)
        except (triton.TritonError, UnrepairableError) as error:
            raise CompileError(f"kernel {facts.name} does not assemble: {error}") from error
        needs = facts.shared, facts.global_scratch_size
        layouts, columns = facts.tensordesc_meta or [], facts.tmem_size or 0
        return Binary(facts.name, facts.num_warps, *needs, cubin, layouts, columns)

    def _repaired_cubin(self, compiled: Any) -> bytes:
        ptxas = tuple(map(int, get_ptxas(self.capability).version.split(".")))
        ptx = repaired(compiled.asm["ptx"], ptxas)
        if ptx == compiled.asm["ptx"]:
            return compiled.kernel
        backend = triton.compiler.make_backend(compiled.metadata.target)
        return backend.make_cubin(ptx, {}, backend.parse_options(self.options), self.capability)

    def __getstate__(self) -> dict[str, Any]:
        """Kernels cannot be pickled, so a worker process is sent the name of one."""
        return vars(self) | {"kernel": (self.kernel.fn.__module__, self.kernel.__name__)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, name = state["kernel"]
        vars(self).update(state, kernel=getattr(importlib.import_module(module), name))


def toolchain(capability: int) -> tuple[str, str, int]:
    """The versions of all that turns a kernel's source into machine code."""
    return triton.__version__, get_ptxas_version(capability), REVISION


def _innermost(error: BaseException) -> str:
    """Triton wraps an error once for each function on the way to it, quoting that one's source."""
    while isinstance(error.__cause__, triton.CompilationError):
        error = error.__cause__
    return str(error)
