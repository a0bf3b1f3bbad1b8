"""Jobs that need Triton's compiler, which a process that uses its interpreter lacks.

Their arguments and results cross to another process, so this module imports no torch.
"""

import os
import shutil
import subprocess
from unittest import mock

from ort_triton.ep.compile import compiler
from ort_triton.ep.compile.variants import Variant
from ort_triton.ep.host import executable
from ort_triton.ep.planning import fitting

from . import user_products
from .candidates import plan_with
from .machine_code import overwritten_factors, stack_bytes


def assemble(call, choice=None):
    """For each launch: its PTX, its shared memory, and the arguments that it is given."""
    plan, kernels = plan_with(call, choice), []
    for launch, variant in zip(plan.launches, executable.variants_of(plan), strict=True):
        kernel = variant.assemble()
        assert kernel.kernel.startswith(b"\x7fELF")
        cubin = variant.compile().cubin
        assert "wgmma" not in kernel.asm["ptx"] or not overwritten_factors(cubin)
        arguments, _ = executable.arguments_of(launch)
        kernels.append((kernel.asm["ptx"], kernel.metadata.shared, arguments))
    return kernels


def spilled_bytes(call, choice):
    [variant] = executable.variants_of(plan_with(call, choice))
    return stack_bytes(variant.compile().cubin)


def races_before_repair(call, choice):
    [variant] = executable.variants_of(plan_with(call, choice))
    return overwritten_factors(variant.assemble().kernel)


def races_in_users_kernel(name):
    signature = {"a": "*fp16", "b": "*fp16", "y": "*fp32", "depth": "i32"}
    aligned = {(index,): 16 for index in range(len(signature))}
    variant = Variant(getattr(user_products, name), 90, signature, {}, aligned, {})
    return overwritten_factors(variant.compile().cubin)


def needs_when_fitted(call):
    """The name, shared bytes and columns of tensor memory of each kernel that a session runs."""
    return _needs(fitting.fitted(call, call.plan()))


def needs_of_last_candidate(call):
    return _needs(call.plan(repr(call.plan().candidates[-1])))


def _needs(plan):
    binaries = map(compiler.compiled, executable.variants_of(plan))
    return [(each.name, each.shared_bytes, each.tensor_memory_columns) for each in binaries]


def variant_keys(call, choice=None):
    return [variant.key for variant in executable.variants_of(plan_with(call, choice))]


def compile_in_parallel(calls, cache):
    """Compile ahead, twice. Returns the keys, and the exit code of each worker that started."""
    variants = [variant for call in calls for variant in executable.variants_of(call.plan())]
    workers, start = [], subprocess.Popen

    def start_worker(*args, **kwargs):
        workers.append(start(*args, **kwargs))
        return workers[-1]

    keys = [variant.key for variant in variants]
    with (
        mock.patch.dict(os.environ, ORT_TRITON_CACHE=str(cache)),
        mock.patch.object(Variant, "compile", side_effect=AssertionError("not in a worker")),
        mock.patch.object(subprocess, "Popen", start_worker),
    ):
        compiler.compile_ahead(variants)
        compiler.compile_ahead(variants)
        assert all(compiler.compiled(variant).cubin for variant in variants)
    return keys, [worker.returncode for worker in workers]


def compile_around_damage(call, folder, damage):
    """The binary before and after Triton's cache is blocked, or its files of one kind are cut."""
    [variant] = executable.variants_of(call.plan())
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder)):
        before = variant.compile()
        if damage == "unwritable":
            shutil.rmtree(folder)
            folder.write_text("A file in the folder's place stops even root.")
        else:
            [path] = folder.glob(f"*/{before.name}{damage}")
            os.truncate(path, path.stat().st_size // 2)
        return before, variant.compile()
