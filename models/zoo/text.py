"""Padded batches of tokens: real sentences given a tokenizer, and seeded ids without one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..feeds import MASK, Feeds

SENTENCES = (
    "The ferry left ten minutes late because a delivery van had stalled on the ramp.",
    "Is it raining?",
    "After three failed attempts, she replaced the yeast, warmed the bowl, left the dough by the "
    "stove overnight, and finally got a loaf that her grandmother would have recognised.",
    "Our train to Lisbon costs 42 euros and takes about three hours.",
    "A cat is asleep on the warm bonnet of a parked car.",
    "The compiler rejected the program, although every test had passed the day before.",
    "No.",
    "Glaciers carve wide valleys as they creep downhill, and leave ridges of gravel behind when "
    "they melt.",
    "Please send the signed contract back by Friday, or tell us what should change.",
    "He tuned the old piano slowly, one string at a time, while the children waited outside.",
    "Why do onions make people cry?",
    "The referee stopped the match in the 78th minute, when fog hid one goal from the other.",
    "Interest rates rose again, so fewer families could afford to move house this spring.",
    "Bees tell each other where the flowers are by dancing.",
    "I didn't enjoy the film, but the music stayed in my head for a week!",
    "Turn left at the bakery, cross the bridge, and look for a green door beside the library.",
)


@dataclass(frozen=True)
class Text:
    """What a language model reads."""

    inputs: Sequence[str] = ("input_ids", MASK, "token_type_ids")
    vocabulary: int = 30522
    padding: int = 0
    longest: int = 512


def text_feeds(text: Text, batch: int, length: int | None, tokenizer: Path | None = None) -> Feeds:
    """With a `length`, rows fill from half to all of it. Without one, each is a single sentence."""
    random = np.random.default_rng(0)
    if length is None:
        sizes = [len(SENTENCES[row % len(SENTENCES)].split()) + 2 for row in range(batch)]
    elif MASK not in text.inputs:  # Nothing could hide the padding.
        sizes = [length] * batch
    else:
        sizes = random.integers((length + 1) // 2, length + 1, batch).tolist()
        sizes[1:2] = [length] * (batch > 1)
    if tokenizer is None:
        rows = [random.integers(0, text.vocabulary, size).tolist() for size in sizes]
    else:
        rows = [_encode(tokenizer, row, size if length else None) for row, size in enumerate(sizes)]

    ends = np.array([len(row) for row in rows])[:, None]
    positions = np.arange(length or ends.max())
    mask = positions < ends
    ids = np.full(mask.shape, text.padding)
    ids[mask] = np.concatenate(rows)
    second_segment = mask & (positions >= ends // 2) & (length is not None)
    arrays = (array.astype(np.int64) for array in (ids, mask, second_segment))
    return dict(zip(text.inputs, arrays, strict=False))


def _encode(file: Path, first: int, size: int | None) -> list[int]:
    """One sentence, or as many from that one onwards as make `size` tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_padding()
    if size:
        tokenizer.enable_truncation(size)
    sentences = itertools.islice(itertools.cycle(SENTENCES), first, first + (size or 0) // 4 + 1)
    return tokenizer.encode(" ".join(sentences)).ids[:size]
