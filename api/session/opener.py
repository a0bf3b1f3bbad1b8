"""From a session's arguments to an engine: on the rewritten model, or else on the original."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from ..ep import Mode
from ..graph_rewrites import ModelError, load_model
from ..graph_rewrites.files.loading import ModelSource
from ..graph_rewrites.patterns.trials import recorded_trials
from ..graph_rewrites.pipeline import Pass, passes, run_passes
from ..graph_rewrites.precision.conversion import Fp16Conversion, PrecisionError
from ..graph_rewrites.report import printable
from ..graph_rewrites.runtime.regions import form_regions
from .custom_nodes import check_custom_nodes, has_kernel, inline_bodies, is_rewritten
from .engine import Engine
from .overrides import IS_OVERRIDDEN, apply_overrides, fix_free_dimensions
from .preparation import Prepared, as_it_is, check_overrides, serialized
from .providers import Placement
from .rewrite_cache import RewriteCache
from .session_options import has_library


@dataclass(frozen=True)
class Opener:
    original: ModelSource
    options: ort.SessionOptions
    may_override: bool
    """Whether the options are the caller's, and so may change the model."""
    placement: Placement
    keywords: Mapping[str, Any]
    wants_graphs: bool

    def serve(self, fp16: Fp16Conversion | None, as_constants: bool) -> tuple[Engine, str | None]:
        """An engine and, if the model should have been rewritten and was not, the reason."""
        options = self.options if self.may_override else None
        cache = RewriteCache(self.original, options, fp16, (as_constants, self._circumstances()))
        if engine := cache.reopen(self.open):
            return engine, self.placement.too_old

        try:
            model = self.load(cache.survey)
        except Exception as failure:
            return self._open_unread(failure), _reason(failure)
        check_custom_nodes(model, self.placement.mode)
        if self.may_override:
            check_overrides(model, self.original, self.options)
        is_final = self.placement.too_old or (is_rewritten(model) and not (fp16 or as_constants))
        try:
            with recorded_trials() as trials:
                prepared = self.prepare(model, None if is_final else passes(fp16, as_constants))
            del model  # ORT is about to hold the weights too.
            engine = self.open(prepared)
        except Exception as failure:
            if is_final or isinstance(failure, PrecisionError):
                raise
            reason = f"rewriting it failed: {_reason(failure)}"
        else:
            cache.keep(prepared, trials)
            return engine, self.placement.too_old
        return self.open(self.prepare(self.load())), reason

    def load(self, look_at: Callable[[ir.Model], None] = lambda model: None) -> ir.Model:
        """With the weights and sizes that the options give it. `look_at` sees it without them."""
        if not self.may_override:
            return load_model(self.original, look_at)

        def override(model: ir.Model) -> None:
            look_at(model)
            apply_overrides(model, self.options, self.placement.gpu_provider)

        model = load_model(self.original, override)
        fix_free_dimensions(model, self.options)
        return model

    def prepare(self, model: ir.Model, pipeline: list[Pass] | None = None) -> Prepared:
        """This uses `model` up."""
        report = run_passes(model, pipeline) if pipeline else None
        is_changed = self._is_library_in_the_way() and inline_bodies(model)
        is_changed |= self._wants_regions() and form_regions(model, has_kernel)
        # ORT itself ignores an override that is not on the device where it is read.
        if is_changed or report or model.meta.get(IS_OVERRIDDEN):
            return serialized(model, report)
        return as_it_is(self.original, model)

    def open(self, prepared: Prepared) -> Engine:
        prepared = prepared.within_reach()
        return Engine(prepared, self.placement, self.options, self.keywords, self.wants_graphs)

    def _circumstances(self) -> object:
        """All that `prepare` and `serve` read of this opener. It is part of the cache's key."""
        changes = self._is_library_in_the_way(), self._wants_regions()
        return self.placement.mode.name, bool(self.placement.too_old), changes

    def _is_library_in_the_way(self) -> bool:
        """It cannot be taken out of the options again, and it would claim the nodes."""
        return self.placement.mode is Mode.BODIES and has_library(self.options)

    def _wants_regions(self) -> bool:
        """Whoever asks ORT for a profile, or for the model that it runs, expects single nodes."""
        shows_nodes = self.options.enable_profiling or self.options.optimized_model_filepath
        return self.placement.mode is not Mode.BODIES and not shows_nodes

    def _open_unread(self, failure: Exception) -> Engine:
        """ORT may open what we could not read. If not, our account of why is the plainer one."""
        try:
            return self.open(as_it_is(self.original, None))
        except Exception as refusal:
            if not isinstance(failure, ModelError):
                raise
            message = f"{failure}. ONNX Runtime cannot open it either: {_reason(refusal)}"
            raise ModelError(printable(message)) from None


def _reason(failure: Exception) -> str:
    text = " ".join(str(failure).split())
    return text if isinstance(failure, ModelError) else f"{type(failure).__name__}: {text}"
