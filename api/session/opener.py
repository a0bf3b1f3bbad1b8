"""From a session's arguments to an engine: on the rewritten model, or else on the original."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from ..ep import Mode
from ..graph_rewrites import ModelError, load_model
from ..graph_rewrites.files.loading import ModelSource
from ..graph_rewrites.pipeline import Pass, run_passes
from ..graph_rewrites.precision.conversion import PrecisionError
from ..graph_rewrites.report import printable
from .custom_nodes import check_custom_nodes, inline_bodies, is_rewritten
from .engine import Engine
from .overrides import IS_OVERRIDDEN, apply_overrides, fix_free_dimensions
from .preparation import Prepared, as_it_is, check_overrides, serialized
from .providers import Placement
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

    def serve(self, pipeline: list[Pass], even_if_rewritten: bool) -> tuple[Engine, str | None]:
        """An engine and, if the model should have been rewritten and was not, the reason."""
        try:
            model = self.load()
        except Exception as failure:
            return self._open_unread(failure), _reason(failure)
        check_custom_nodes(model, self.placement.mode)
        if self.may_override:
            check_overrides(model, self.original, self.options)
        if self.placement.too_old or (is_rewritten(model) and not even_if_rewritten):
            prepared = self.prepare(model)
            del model  # ORT is about to hold the weights too.
            return self.open(prepared), self.placement.too_old

        try:
            prepared = self.prepare(model, pipeline)
            del model
            return self.open(prepared), None
        except PrecisionError:
            raise
        except Exception as failure:
            reason = f"rewriting it failed: {_reason(failure)}"
        return self.open(self.prepare(self.load())), reason

    def load(self) -> ir.Model:
        """With the weights and sizes that the options give it."""
        if not self.may_override:
            return load_model(self.original)
        override = partial(apply_overrides, options=self.options, gpu=self.placement.gpu_provider)
        model = load_model(self.original, override)
        fix_free_dimensions(model, self.options)
        return model

    def prepare(self, model: ir.Model, pipeline: list[Pass] | None = None) -> Prepared:
        """This uses `model` up."""
        report = run_passes(model, pipeline) if pipeline else None
        # A library cannot be taken out of the options again, and it would claim the nodes.
        is_in_the_way = self.placement.mode is Mode.BODIES and has_library(self.options)
        # ORT itself ignores an override that is not on the device where it is read.
        if (is_in_the_way and inline_bodies(model)) or report or model.meta.get(IS_OVERRIDDEN):
            return serialized(model, report)
        return as_it_is(self.original, model)

    def open(self, prepared: Prepared) -> Engine:
        return Engine(prepared, self.placement, self.options, self.keywords, self.wants_graphs)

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
