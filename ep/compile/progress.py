"""Shows that long work is going on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    """A bar that shows only on a terminal, only after a second, and is erased at the end."""
    layout = "{desc} {n}/{total} |{bar:20}| {remaining} left"
    return tqdm(items, label, total, leave=False, disable=None, delay=1, bar_format=layout)
