"""Looks bytes up in a table that is part of a kernel's code."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _word_at(index: tl.tensor, words: "tuple[tl.tensor, ...]") -> tl.tensor:
    if len(words) == 1:
        word = words[0]
    else:
        halved: "tuple[tl.tensor, ...]" = ()
        for i in tl.static_range(0, len(words), 2):
            halved = halved + (tl.where(index % 2 == 0, words[i], words[i + 1]),)
        word = _word_at(index // 2, halved)
    return word


@triton.jit
def entries_at(indices: tl.tensor, words: "tuple[tl.tensor, ...]") -> tl.tensor:
    """Each word has four entries. Triton puts them in shared memory, and loads each by itself."""
    places = tl.arange(0, 4 * len(words))[None, :]
    table = tl.ravel((_word_at(places // 4, words) >> places % 4 * 8).to(tl.uint8))
    return tl.reshape(tl.gather(table, tl.reshape(indices, (indices.numel,)), 0), indices.shape)
