"""Answer a request that overflowed fp16, and see to it that the next one does not.

The request is run again on the model in fp32, which also measures the values that were narrowed.
Those that do not fit stay in fp32 from then on. Nothing is loaded before it is needed.
"""

from __future__ import annotations

from dataclasses import replace

import onnxruntime as ort

from ..graph_rewrites.pipeline import passes, probing_passes
from ..graph_rewrites.precision.conversion import Fp16Conversion
from .alarms import Request, T
from .engine import Engine
from .opener import Opener
from .original import ModelChanged, Original
from .preparation import Prepared
from .session_options import copy_of, temporarily


class Recovery:
    def __init__(
        self, opener: Opener, first: Prepared, fp16: Fp16Conversion, as_constants: bool
    ) -> None:
        self._original = Original(opener.original, first.data_files)
        self._fp16, self._as_constants = fp16, as_constants
        self._options = opener.options
        self._can_reload = not (opener.may_override and first.depends_on_options)
        self._probe = None if self._can_reload else self._open_probe(opener)
        if opener.may_override:
            self._options = copy_of(opener.options)  # The caller may go on to change them.

    def answer(self, request: Request[T], opener: Opener) -> tuple[T, Engine | None]:
        """The result in fp32, and a better engine if the request has shown how to make one."""
        opener = replace(opener, placement=replace(opener.placement, is_in_options=False))
        self._probe = self._probe or self._open_probe(opener)
        result, peaks = request(self._probe)
        if not (self._can_reload and self._fp16.learn(peaks)):
            return result, None
        self._probe, opener = None, self._as_at_first(opener)
        prepared = opener.prepare(opener.load(), passes(self._fp16, self._as_constants))
        return result, opener.open(prepared)

    def _as_at_first(self, opener: Opener) -> Opener:
        try:
            return replace(opener, original=self._original.source(), options=self._options)
        except ModelChanged as cause:
            raise RuntimeError(
                f"a value overflowed fp16, and the run cannot be repeated in fp32, because {cause}"
            ) from None

    def _open_probe(self, opener: Opener) -> Engine:
        placement = opener.placement.without_capture()
        opener = replace(self._as_at_first(opener), placement=placement, wants_graphs=False)
        prepared = opener.prepare(opener.load(), probing_passes(self._fp16, self._as_constants))
        in_order = ort.ExecutionOrder.PRIORITY_BASED  # Frees each value once it is measured.
        with temporarily(opener.options, execution_order=in_order):
            return opener.open(prepared)
