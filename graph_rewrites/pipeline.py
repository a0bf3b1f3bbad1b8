"""The whole rewrite, as one list of passes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from .attention.folded_heads import unfold_heads
from .attention.fuse import fused_guards
from .attention.op_spelling import split_heads
from .attention.rotary import spell_rotations
from .attention.siblings import merge_siblings
from .composites.collapse import collapse_composites
from .composites.decompositions import decompose_norms
from .composites.flag_reductions import reduce_flags_as_floats
from .composites.recurrences import split_recurrences
from .contrib.spell import spell_contrib_ops, spell_grouped_queries
from .files.loading import ModelSource, load_model
from .files.saving import check_destination, needs_external_data, save_model, to_proto
from .folding.channel_affines import fold_channel_affines
from .folding.pad_folding import fold_pads
from .fusion.fuse import fuse
from .fusion.leftovers import report_leftovers
from .graph.scopes import as_model, scopes_in, sees_whole_model, whole_model
from .graph.values import count_nodes
from .grouping.gated_units import merge_gates
from .opsets.upgrade import upgrade_opset
from .patterns.replacing import replace_patterns
from .precision.conversion import Fp16Conversion
from .precision.peaks import Feeds
from .quantized.axes import scale_last_axes
from .quantized.constants import dequantize_constants, quantize_constants
from .quantized.dequantize_linear import absorb_dequantized_weights
from .quantized.dynamic import settle_dynamic_products
from .quantized.float8_products import multiply_float8s
from .quantized.input_factors import fold_input_factors
from .quantized.integer_moves import move_integers
from .quantized.integer_products import multiply_integers
from .quantized.output_scales import fold_output_scales
from .quantized.signs import store_signed
from .quantized.tables import tabulate_functions
from .report import Report
from .runtime.capture import note_capture_obstacle
from .runtime.recurrent_biases import expose_computed_biases
from .runtime.replaced_weights import count_weight_readers, record_replaced_weights
from .runtime.uploads import upload_sizes
from .shapes.declared_shapes import restore_declared_shapes, set_declared_shapes_aside
from .shapes.size_checks import attach_checks
from .standard.broadcasts import narrow_broadcasts
from .standard.canonical_form import (
    freeze_initializers,
    inline_functions,
    remove_dead_code,
    settle_initializers,
)
from .standard.head_counts import count_heads
from .standard.names import separate_names, settle_names
from .standard.reshapes import merge_reshapes, unflatten_gemms
from .standard.shape_readers import move_shape_readers
from .standard.simplify import simplify
from .subgraphs.closures import close_subgraphs, reopen_subgraphs
from .tracing import Tracer

Pass = Callable[[ir.Model, Report], None]

PRECISIONS = (None, "fp16")


def conversion_for(
    precision: str | None,
    sample_inputs: Feeds | Sequence[Feeds] = (),
    keep_fp32: str | Sequence[str] = (),
) -> Fp16Conversion | None:
    """Check the arguments of `rewrite_model` that concern precision."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be None or 'fp16', not {precision!r}")
    samples = [sample_inputs] if isinstance(sample_inputs, Mapping) else list(sample_inputs)
    names = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
    if not all(isinstance(feeds, Mapping) for feeds in samples):
        raise TypeError("sample_inputs must map input names to arrays, or be a list of such maps")
    if precision is None and (samples or names):
        raise ValueError("sample_inputs and keep_fp32 need precision='fp16'")
    return Fp16Conversion(names, samples) if precision else None


def passes(
    fp16: Fp16Conversion | None = None, initializers_as_constants: bool = False
) -> list[Pass]:
    return [
        *_standard_passes(fp16, initializers_as_constants),
        *([fp16.run_samples] if fp16 else []),
        tabulate_functions,
        collapse_composites,
        *([fp16.convert] if fp16 else []),  # It takes a spelled-out norm or GELU as one op.
        *([partial(_add_alarm, fp16)] if fp16 and fp16.wants_alarm else []),
        decompose_norms,  # After the conversion, which takes each of them as one op.
        spell_rotations,
        reduce_flags_as_floats,
        split_heads,
        spell_grouped_queries,
        multiply_float8s,
        fold_output_scales,
        scale_last_axes,
        merge_siblings,
        merge_gates,
        split_recurrences,
        settle_dynamic_products,
        fuse,
        *_FINAL_PASSES,
        report_leftovers,
    ]


@whole_model
def _add_alarm(fp16: Fp16Conversion, model: ir.Model, report: Report) -> None:
    fp16.add_alarm(model, fused_guards)


def probing_passes(fp16: Fp16Conversion, initializers_as_constants: bool) -> list[Pass]:
    """The model stays in fp32, and measures the values that `fp16` has narrowed."""
    return [*_standard_passes(fp16, initializers_as_constants), fp16.add_probes, *_FINAL_PASSES]


def _standard_passes(fp16: Fp16Conversion | None, initializers_as_constants: bool) -> list[Pass]:
    """They leave standard nodes in the model's own precision, under names that do not vary."""
    return [
        *([freeze_initializers] if initializers_as_constants else []),
        settle_initializers,
        inline_functions,
        upgrade_opset,
        *([fp16.find_named_nodes] if fp16 else []),
        separate_names,
        count_weight_readers,
        close_subgraphs,  # Until they are reopened, each pass also runs on every subgraph.
        remove_dead_code,
        set_declared_shapes_aside,
        replace_patterns,  # While the nodes are those that the user knows.
        simplify,
        spell_contrib_ops,
        quantize_constants,
        fold_input_factors,
        move_integers,
        store_signed,
        multiply_integers,
        absorb_dequantized_weights,
        dequantize_constants,
        count_heads,
        unfold_heads,
        move_shape_readers,
        remove_dead_code,
        narrow_broadcasts,
        remove_dead_code,  # The passes below count readers.
        unflatten_gemms,  # Before its Reshapes are merged with their neighbours.
        merge_reshapes,
        fold_pads,
        fold_channel_affines,
        simplify,  # Gives the new values their types and shapes.
        remove_dead_code,
        upload_sizes,
    ]


_FINAL_PASSES: list[Pass] = [
    attach_checks,
    restore_declared_shapes,
    reopen_subgraphs,
    expose_computed_biases,
    settle_names,
    record_replaced_weights,
    note_capture_obstacle,
]


@dataclass(frozen=True)
class RewriteResult:
    model: onnx.ModelProto
    """The rewritten model. If it was saved with external data, it refers to that file."""
    report: Report


def rewrite_model(
    model: ModelSource,
    output_path: str | os.PathLike[str] | None = None,
    *,
    precision: str | None = None,
    initializers_as_constants: bool = False,
    sample_inputs: Feeds | Sequence[Feeds] = (),
    keep_fp32: str | Sequence[str] = (),
    dump_dir: str | os.PathLike[str] | None = None,
) -> RewriteResult:
    """Simplify a model and fuse what can be fused. The input is never changed.

    Args:
        model: A path, the bytes of a file, or a ModelProto.
        output_path: Where to save the result, atomically. It may be the input's path.
        precision: "fp16" computes an fp32 model in fp16, keeping its input and output types.
        initializers_as_constants: Treat initializers that are listed as inputs as constants.
            They can then be folded and repacked, but no longer fed.
        sample_inputs: Arrays by input name, or several such sets. The model runs on them in fp32,
            and the values that come near the limits of fp16 are not converted.
        keep_fp32: The names of nodes that are not converted. They may have wildcards.
        dump_dir: A folder for the graph after each pass, as numbered text files.

    Raises:
        ModelError: The model cannot be read, or the result cannot be written.
    """
    pipeline = passes(
        conversion_for(precision, sample_inputs, keep_fp32), initializers_as_constants
    )
    working = load_model(model)
    if output_path is not None:
        check_destination(working, Path(output_path))
    report = run_passes(working, pipeline, dump_dir)
    if output_path is not None:
        return RewriteResult(save_model(working, Path(output_path)), report)
    if needs_external_data(working):
        report.notes.append("The model is too large to serialize whole: give an output path.")
    return RewriteResult(to_proto(working), report)


def run_passes(
    model: ir.Model, pipeline: list[Pass], dump_dir: str | os.PathLike[str] | None = None
) -> Report:
    """Rewrite what `load_model` returned, in place."""
    report = Report(nodes_before=count_nodes(model.graph))
    tracer = Tracer(model, dump_dir)
    for run_pass in pipeline:
        with tracer.watching(run_pass):
            for graph in [model.graph] if sees_whole_model(run_pass) else scopes_in(model.graph):
                run_pass(as_model(model, graph), report)
    report.nodes_after = count_nodes(model.graph)
    return report
