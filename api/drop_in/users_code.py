"""The code that `--import` names, which registers a user's ops and patterns."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path


def import_source(source: str, folder: Path) -> None:
    """Import a file beside its siblings, or a module from the path or from `folder`."""
    path = folder / source
    is_file = path.suffix == ".py"
    if (home := str(path.resolve().parent if is_file else folder)) not in sys.path:
        sys.path.append(home)
    try:
        if is_file:
            name = f"_imported_{path.stem}"  # The file's own name may be another module's.
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            importlib.import_module(source.lstrip("."))
    except (ImportError, OSError, SyntaxError) as error:
        raise ValueError(f"cannot import {source!r}: {error}") from None
