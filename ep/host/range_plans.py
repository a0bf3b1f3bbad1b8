"""A plan for all sizes that pass its guards, for the library (native/plans/range_plan.cc)."""

from __future__ import annotations

import contextlib
import ctypes
import enum
from collections.abc import Mapping, Sequence

from ...ops.planning.dynamic import Dynamic
from ...ops.planning.guards import Guards
from ...ops.planning.polynomials import Atom
from ...ops.planning.registry import Call
from . import wire
from .formulas import Formulas
from .library import native_library
from .nodes import CONTEXT_WORD, FIRST_INPUT_WORD, TF32_WORD, Signature


class Fit(enum.IntEnum):
    NONE = 0
    VALID = 1
    BEST = 2


def encode(
    call: Call, guards: Guards, body: wire.Item, signature: Signature, any_tf32: bool = False
) -> bytes:
    """`body` is the plan that `call` made under `guards`, as `executable.described` gives it."""
    patches: list[tuple[int, Dynamic]] = []
    message = wire.encode(body, patches)
    sample = [0] * (CONTEXT_WORD + 1) + [*signature[TF32_WORD:]]

    def serving(words: Mapping[Atom, int]) -> bytes:
        formulas = Formulas(guards, words)
        varying = ((at, n.polynomial) for at, n in patches if formulas.varies(n.polynomial))
        results: list[wire.Item] = [(at, formulas.result(size)) for at, size in varying]
        open_words = [TF32_WORD] * any_tf32 + sorted(words.values())
        return wire.encode(
            (guards.general, [*sample], [*open_words], [*formulas.instructions], results, message)
        )

    with contextlib.suppress(OverflowError):
        return serving({x: at for x, at in _words_of(call).items() if guards.value_of(x) is None})
    return serving({})


def fit(plans: Sequence[bytes], signature: Signature) -> Fit:
    """The best that any of the plans has."""
    listing, words = wire.encode([*plans]), (ctypes.c_int64 * len(signature))(*signature)
    return Fit(native_library().ort_triton_fit(listing, len(listing), words, len(words)))


def _words_of(call: Call) -> dict[Atom, int]:
    """Where the signature has each open size."""
    words, position = dict[Atom, int](), FIRST_INPUT_WORD
    for tensor in call.inputs:
        for at, size in enumerate(tensor.shape, start=position + 2):
            if isinstance(size, Dynamic):
                words |= dict.fromkeys(size.polynomial.atoms, at)
        position += tensor.ndim + 3
    return words
