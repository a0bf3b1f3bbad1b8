"""Rewrite a model given as text, and look at the custom nodes that come out."""

from ort_triton.graph_rewrites import rewrite_model
from ort_triton.ops.spec.node_format import DOMAIN, Config

from .graphs import assert_equivalent, parse_model


def rewritten(text, /, *, feeds=None, **options):
    """The result of rewriting, once it is shown to be valid and to agree with the original."""
    model = parse_model(text, **options)
    result = rewrite_model(model)
    assert_equivalent(result.model, model, feeds)
    return result


def op_types(model):
    return [node.op_type for node in model.graph.node]


def configs(model):
    """The config of each custom node, in order. Programs are lists of dicts."""
    nodes = (node for node in model.graph.node if node.domain == DOMAIN)
    return [Config.from_json(node.attribute[0].s.decode()) for node in nodes]
