"""`install`. Every Python that a program starts imports this, so it imports next to nothing."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_OPTIONS = "ORT_TRITON_INSTALLED"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")  # noqa: PTH118, PTH120


def install(
    *,
    precision: str | None = None,
    initializers_as_constants: bool = False,
    keep_fp32: str | Sequence[str] = (),
    cuda_graph: bool = True,
    imports: str | Sequence[str] = (),
) -> None:
    """From now on, serve every `onnxruntime.InferenceSession` that asks for the CUDA provider.

    That includes its subclasses, and the Python processes that this one starts. The options are
    those of `ort_triton.InferenceSession`, and a later call replaces them. Where we fail, the
    program gets a stock session. Each session says on stderr what was done.

    `imports` names files or modules that register your own ops and patterns. Each process runs
    them when it first makes such a session.
    """
    import json
    from pathlib import Path

    if precision not in (None, "fp16"):
        raise ValueError(f"precision must be None or 'fp16', not {precision!r}")
    if keep_fp32 and not precision:
        raise ValueError("keep_fp32 needs precision='fp16'")
    sources = [imports] if isinstance(imports, str) else list(imports)
    for source in sources:
        if source.endswith(".py") and not Path(source).is_file():
            raise ValueError(f"cannot import {source!r}: there is no such file")
    options = {
        "precision": precision,
        "initializers_as_constants": bool(initializers_as_constants),
        "keep_fp32": [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32),
        "cuda_graph": bool(cuda_graph),
        "imports": [(source, str(Path.cwd())) for source in sources],  # The program may move.
    }
    os.environ[_OPTIONS] = json.dumps(options)
    path = os.environ.get("PYTHONPATH")
    others = [folder for folder in path.split(os.pathsep) if folder != _STARTUP] if path else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
    patch_onnxruntime()


def installed_options() -> dict[str, Any]:
    import json

    return json.loads(os.environ.get(_OPTIONS, "{}"))


def patch_onnxruntime() -> None:
    """Now or, if it is not yet imported, as soon as it is."""
    if "onnxruntime" in sys.modules:
        _patch()
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _patch() -> None:
    importlib.import_module(".patches", __package__).apply()


class _Finder:
    """Finds what the other finders do, and has its loader patch it."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "onnxruntime":
            return None
        later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
        others = (each for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and hasattr(module, "InferenceSession"):
                    _patch()

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
