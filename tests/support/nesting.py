"""Look into subgraphs, and put a whole model into one."""

import itertools
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WRAPPERS = ("If", "Loop", "Scan")
ITERATIONS = 2


def graphs_in(graph):
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs_in(attribute.g)


def all_op_counts(model):
    return Counter(node.op_type for graph in graphs_in(model.graph) for node in graph.node)


def weights_of(model):
    """Those of all graphs that have two axes or more."""
    tensors = (tensor for graph in graphs_in(model.graph) for tensor in graph.initializer)
    return [numpy_helper.to_array(tensor) for tensor in tensors if len(tensor.dims) > 1]


def wrapped(model, op_type, cut=0):
    """A model with the same results, whose nodes from `cut` on are in a subgraph that captures.

    An If has them in both branches, and a new input `flag`. A Loop or a Scan repeats them.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, tag = result.graph, f"_{op_type}{len(list(graphs_in(model.graph)))}"
    inner = list(model.graph.node[cut:])
    del graph.node[cut:]
    made = {name for node in inner for name in node.output}
    outputs = [output for output in graph.output if output.name in made]
    names = [output.name for output in outputs]
    numbers = itertools.count()

    def subgraph(inputs=(), first=()):
        body, suffix = helper.make_graph(inner, "body", inputs, outputs), f"{tag}_{next(numbers)}"
        _rename(body, {name: name + suffix for name in made if name})
        for source in first:
            body.node.add(op_type="Identity", input=[source.name], output=[f"{source.name}_out"])
            body.output.insert(0, _like(source, f"{source.name}_out"))
        return body

    def constant(name, array):
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), name + tag))
        return name + tag

    if op_type == "If":
        if "flag" not in [each.name for each in graph.input]:
            graph.input.append(_scalar("flag", TensorProto.BOOL))
        branches = {"then_branch": subgraph(), "else_branch": subgraph()}
        graph.node.append(helper.make_node("If", ["flag"], names, **branches))
        return result

    stacked, counter = [f"{name}{tag}_all" for name in names], _scalar("i" + tag, TensorProto.INT64)
    if op_type == "Loop":
        more = _scalar("more" + tag, TensorProto.BOOL)
        state = _scalar("state" + tag, TensorProto.INT64)  # Old opsets need one.
        count, body = constant("count", ITERATIONS), subgraph([counter, more, state], [state, more])
        inputs = [count, constant("true", True), count]
        node = helper.make_node("Loop", inputs, ["final" + tag, *stacked], body=body)
    else:
        inputs, body = [constant("steps", np.arange(ITERATIONS))], subgraph([counter])
        node = helper.make_node("Scan", inputs, stacked, body=body, num_scan_inputs=1)
    graph.node.append(node)
    last = constant("last", np.int64(ITERATIONS - 1))
    for source, name in zip(stacked, names, strict=True):
        graph.node.add(op_type="Gather", input=[source, last], output=[name])
    return result


def _scalar(name, element_type):
    return helper.make_tensor_value_info(name, element_type, [])


def _like(info, name):
    return onnx.ValueInfoProto(name=name, type=info.type)


def _rename(top, names):
    for graph in graphs_in(top):
        for output in graph.output:
            output.name = names.get(output.name, output.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
