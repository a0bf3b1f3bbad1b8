"""A random graph as a test case: its model, its feeds, and how it shrinks and prints."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from .builder import FEEDS, Node, Value, declare, model_of


@dataclass(frozen=True)
class Case:
    """Every value knows its arrays, so any subset of the nodes is a case too."""

    opset: int
    nodes: tuple[Node, ...]
    exposed: frozenset[Value]
    """Values that are outputs even though a node reads them."""
    runs: tuple[int, ...] = tuple(range(FEEDS))

    @cached_property
    def _read(self):
        return dict.fromkeys(x for node in self.nodes for x in node.inputs if x)

    @cached_property
    def _inputs(self):
        written = {y for node in self.nodes for y in node.outputs}
        return [x for x in self._read if x not in written and not x.is_constant]

    @cached_property
    def _outputs(self):
        written = (y for node in self.nodes for y in node.outputs)
        return [y for y in written if y not in self._read or y in self.exposed]

    @cached_property
    def model(self):
        inputs = [declare(x, x.declared_dims) for x in self._inputs]
        outputs = [declare(y, [None] * y.rank) for y in self._outputs]
        return model_of(self.opset, self.nodes, inputs, outputs)

    @property
    def feeds(self):
        return [{x.name: x.arrays[run] for x in self._inputs} for run in self.runs]

    @property
    def is_dynamic(self):
        return not all(isinstance(dim, int) for x in self._inputs for dim in x.dims)

    @property
    def expected(self):
        """The outputs for each feed."""
        return [[y.arrays[run] for y in self._outputs] for run in self.runs]

    def check(self, test):
        """Call `test(self)`. If it fails, raise the error of the smallest case that fails alike."""
        if (error := _error_of(test, self)) is None:
            return
        case, error = self._shrunk(test, error)
        error.add_note(f"The smallest graph that fails:\n{case}")
        raise error

    def _shrunk(self, test, error):
        for smaller in self._smaller():
            if type(again := _error_of(test, smaller)) is type(error):
                return smaller._shrunk(test, again)
        return self, error

    def _smaller(self):
        for dropped in reversed(self.nodes if len(self.nodes) > 1 else ()):
            yield replace(self, nodes=tuple(node for node in self.nodes if node is not dropped))
        if self.exposed:
            yield replace(self, exposed=frozenset())
        for run in self.runs if len(self.runs) > 1 else ():
            yield replace(self, runs=(run,))

    def __str__(self):
        """Python for a test of its own. Large weights and the feeds appear as shapes."""
        graph = onnx.GraphProto()
        graph.CopyFrom(self.model.graph)
        del graph.initializer[:]
        text = onnx.printer.to_text(graph).removeprefix(graph.name).strip()
        constants = [f"{x.name}={_literal(x.arrays[0])}" for x in self._read if x.is_constant]
        arguments = ", ".join([f'"""{text}"""', f"opset={self.opset}", *constants])
        shapes = [{name: array.shape for name, array in feed.items()} for feed in self.feeds]
        return f"model = parse_model({arguments})\n# fed {shapes}"


def _error_of(test, case):
    try:
        test(case)
    except Exception as error:
        return error


def _literal(array):
    if array.dtype == np.float32 and array.size > 5:
        return array.shape
    if array.size == 0:
        return f"np.zeros({array.shape}, np.{array.dtype})"
    return f"np.array({array.tolist()}, np.{array.dtype})"
