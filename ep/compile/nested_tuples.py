"""Keeps Triton 3.6 from losing the constants of a nested tuple that has run-time items too.

It fills a function's arguments in item by item, and a tuple keeps the types that its inner ones had
halfway. A loop then rebuilds the tuple from those types, with None for each constant.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction

_deserialize = ASTFunction.deserialize


def _retyped(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_retyped(item).type for item in value], value.type.fields)
    return value


def keep_constants() -> None:
    if triton.__version__.startswith("3.6."):
        ASTFunction.deserialize = lambda self, function: _retyped(_deserialize(self, function))
