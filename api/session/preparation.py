"""The steps from a caller's model to what ONNX Runtime opens. Each can be taken again later."""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from ..graph_rewrites import Report, load_model
from ..graph_rewrites.files.loading import DATA_FILES, ModelSource
from ..graph_rewrites.files.saving import needs_external_data, save_model, to_bytes
from ..graph_rewrites.graph.values import is_op
from ..graph_rewrites.precision.op_kinds import is_grouped_attention
from ..graph_rewrites.precision.overflow import SMALL_WITNESS
from ..graph_rewrites.runtime.capture import capture_obstacle
from ..graph_rewrites.runtime.replaced_weights import replaced_weights
from ..ops.spec.node_format import DOMAIN
from .custom_nodes import is_rewritten
from .overrides import IS_OVERRIDDEN, declare_supplied, overridden_names
from .session_options import DATA_FOLDER, config_entry, copy_of

_ORT_VERSION = tuple(map(int, ort.__version__.split(".")[:2]))
_BUILT_IN_DOMAINS = {"", "ai.onnx.ml", "com.microsoft", DOMAIN}


@dataclass(frozen=True)
class Prepared:
    """A model for ORT to open, and what its session must know of it.

    The cache keeps each fact as JSON, so it must be plain data.
    """

    source: str | bytes
    report: Report | None = None
    is_original: bool = False
    """Whether the source is the caller's own."""
    is_known: bool = False
    """Whether we could read the model. If not, it may have obstacles that we have not seen."""
    capture_obstacle: str | None = None
    unread_inputs: frozenset[str | None] = frozenset()
    data_files: frozenset[Path] = frozenset()
    """Those that the original's weights were read from."""
    depends_on_options: bool = False
    """They may hold its weights or its ops, which a copy of them does not keep."""
    small_witness: str | None = None
    """An output that shows any overflow, and is small enough to be checked on the host."""
    caches_in_place: frozenset[str | None] = frozenset()
    """Inputs whose buffers a run may write, and still give the same when it is repeated."""
    folder: tempfile.TemporaryDirectory[str] | None = None
    """Holds a model that is too large for bytes, until nothing refers to it."""
    blobs: Mapping[Path, mmap.mmap] = field(default_factory=dict)
    """The files of a model in the cache, which may remove them at any time."""

    def within_reach(self) -> Prepared:
        """The same, unless its files must be written anew."""
        if all(path.exists() for path in self.blobs):
            return self
        folder = tempfile.TemporaryDirectory(prefix="ort-triton-")
        for path, content in self.blobs.items():
            Path(folder.name, path.name).write_bytes(content)
        source = Path(folder.name, Path(os.fsdecode(self.source)).name)
        return replace(self, source=str(source), folder=folder, blobs={})

    def suitable(self, options: ort.SessionOptions) -> ort.SessionOptions:
        """The same options, unless they would look for our external data in their own folder."""
        if self.folder and config_entry(options, DATA_FOLDER):
            options = copy_of(options)
            options.add_session_config_entry(DATA_FOLDER, self.folder.name)
        return options


def serialized(model: ir.Model, report: Report | None) -> Prepared:
    """What `Opener.load` returned, after any passes. This uses `model` up."""
    facts = replace(as_it_is(b"", model), report=report, is_original=False)
    ending = declare_supplied(model)
    if not needs_external_data(model):
        return replace(facts, source=to_bytes(model) + ending)
    folder = tempfile.TemporaryDirectory(prefix="ort-triton-")
    path = Path(folder.name, "model.onnx")
    save_model(model, path)
    with path.open("ab") as file:
        file.write(ending)
    return replace(facts, source=str(path), folder=folder)


def as_it_is(source: ModelSource, model: ir.Model | None) -> Prepared:
    """`model` is what was loaded from `source`, if that could be done."""
    if isinstance(source, onnx.ModelProto):
        source = source.SerializeToString()
    content = source if isinstance(source, bytes) else os.fspath(source)
    if model is None:
        return Prepared(content, is_original=True)
    domains = {node.domain for node in model.graph.all_nodes()}
    return Prepared(
        content,
        is_original=True,
        is_known=True,
        capture_obstacle=capture_obstacle(model, _ORT_VERSION),
        unread_inputs=frozenset(value.name for value in model.graph.inputs if not value.uses()),
        data_files=frozenset(model.meta.get(DATA_FILES, ())),
        depends_on_options=model.meta.get(IS_OVERRIDDEN) or not domains <= _BUILT_IN_DOMAINS,
        small_witness=model.graph.meta.get(SMALL_WITNESS),
        caches_in_place=frozenset(v.name for v in model.graph.inputs if _is_cache_in_place(v)),
    )


def _is_cache_in_place(past: ir.Value) -> bool:
    """GroupQueryAttention adds rows after those that it reads, unless it slides them.

    In fp32 it runs on the CPU, which refuses a full cache where the CUDA kernel may overrun it.
    """
    uses = [use for use in past.uses() if not is_op(use.node, "Shape")]
    return (len(uses), past.dtype) == (1, ir.DataType.FLOAT) and all(
        is_grouped_attention(node)
        and index in (3, 4)
        and not node.attributes.get_int("sliding_window_cache")
        for node, index in uses
    )


def check_overrides(model: ir.Model, source: ModelSource, options: ort.SessionOptions) -> None:
    """Refuse an override that is meant for a weight as it was before an earlier rewrite."""
    if (replaced := replaced_weights(model)) is not None:
        lost = overridden_names(options, replaced)
    else:
        lost = _changed_operands(model, source, options) if is_rewritten(model) else set()
    if lost:
        raise ValueError(
            f"the options override the weight {min(lost)!r}, which was folded or repacked when "
            "this model was rewritten: open the original model instead"
        )


def _changed_operands(
    model: ir.Model, source: ModelSource, options: ort.SessionOptions
) -> set[str]:
    """In a file with no record, any weight of a fused node may be repacked under its old name."""
    weights = model.graph.initializers
    operands = (n for n, v in weights.items() if any(u.node.domain == DOMAIN for u in v.uses()))
    if not (names := overridden_names(options, operands)):
        return names
    stored = load_model(source).graph.initializers
    return {name for name in names if not _are_equal(weights[name], stored[name])}


def _are_equal(left: ir.Value, right: ir.Value) -> bool:
    assert left.const_value is not None and right.const_value is not None
    return left.const_value.tobytes() == right.const_value.tobytes()
