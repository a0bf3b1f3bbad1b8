"""Run the rewriter without fusion, so that a test sees the standard nodes that its pass made."""

from ort_triton.graph_rewrites import RewriteResult, load_model
from ort_triton.graph_rewrites.composites.collapse import collapse_composites
from ort_triton.graph_rewrites.files.saving import to_proto
from ort_triton.graph_rewrites.fusion.fuse import fuse
from ort_triton.graph_rewrites.pipeline import conversion_for, passes, run_passes

from .graphs import assert_equivalent


def normalise(source, initializers_as_constants=False, precision=None, **options):
    model = load_model(source)
    pipeline = passes(conversion_for(precision, **options), initializers_as_constants)
    report = run_passes(model, [p for p in pipeline if p not in (collapse_composites, fuse)])
    return RewriteResult(to_proto(model), report)


def check_normalised(model, op_types, feeds=None, *, computed_in=None, **options):
    """Normalise a model; exactly these nodes must be left, and its outputs must not change."""
    result = normalise(model, **options)
    assert [node.op_type for node in result.model.graph.node] == op_types.split()
    assert_equivalent(result.model, model, feeds, computed_in=computed_in)
    return result
