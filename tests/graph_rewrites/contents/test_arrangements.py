"""What tracing says of a random chain of rearrangements is what the chain does."""

import itertools
import math

import numpy as np
import onnx_ir as ir
import pytest

from ort_triton.graph_rewrites.contents.origins import origins
from ort_triton.graph_rewrites.shapes.inference import infer_node

from support.graphs import ints, parse_model

SHAPE = (2, 6, 4)


def random_step(rng, x):
    """An op with its attributes, the constants that it takes, and its result."""
    axis = int(rng.integers(x.ndim))
    match rng.choice(["Reshape", "Transpose", "Slice", "Gather", "Expand"]):
        case "Transpose":
            perm = rng.permutation(x.ndim).tolist()
            return f"Transpose<perm={perm}>", [], x.transpose(perm)
        case "Slice":
            start = int(rng.integers(x.shape[axis]))
            taken = x.take(range(start, x.shape[axis]), axis)
            return "Slice", [ints(start - x.shape[axis]), ints(99999), ints(axis)], taken
        case "Gather" if x.ndim > 1:
            return f"Gather<axis={axis}>", [np.int64(-1)], x.take(-1, axis)
        case "Expand":
            shape = [2 if size == 1 else size for size in (1, *x.shape)]
            return "Expand", [ints(*shape)], np.broadcast_to(x, shape)
    first = math.gcd(x.size, int(rng.integers(1, 7)))
    result = x.reshape(first, math.gcd(x.size // first, int(rng.integers(1, 7))), -1)
    return "Reshape", [ints(*result.shape)], result


def elements(arrangement, source):
    runs = [run for axis in arrangement.axes for run in axis]
    for steps in itertools.product(*(range(run.size) for run in runs)):
        index = list(arrangement.starts)
        for step, run in zip(steps, runs, strict=True):
            if run.axis is not None:
                index[run.axis] += step * run.stride
        yield source[tuple(index)]


@pytest.mark.parametrize("seed", range(4))
def test_random_chains(seed):
    rng, traced = np.random.default_rng(seed), 0
    for _ in range(40):
        arrays, lines, constants = [np.arange(math.prod(SHAPE)).reshape(SHAPE)], [], {}
        for index in range(4):
            op, given, result = random_step(rng, arrays[-1])
            named = {f"c{index}_{position}": array for position, array in enumerate(given)}
            lines.append(f"v{index + 1} = {op}({', '.join([f'v{index}', *named])})")
            arrays.append(result)
            constants |= named
        text = f"(float{list(SHAPE)} v0) => (v4) {{ {'  '.join(lines)} }}"
        graph = ir.from_proto(parse_model(text, **constants)).graph
        for node in graph:
            infer_node(node)
        for value, arrangement, _ in origins(graph.outputs[0]):
            source = arrays[int(value.name[1:])]
            assert arrangement.dims == arrays[-1].shape
            assert list(elements(arrangement, source)) == arrays[-1].ravel().tolist()
            if (view := arrangement.as_view()) is not None:
                seen = source.transpose([axis for axis in view if axis is not None])
                np.testing.assert_array_equal(seen.ravel(), arrays[-1].ravel())
            traced += value.name == "v0"
    assert traced >= 10
