"""Runs a session on enough of the shapes in some ranges for its plans to serve them all."""

from __future__ import annotations

import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from ..ep.compile.progress import progress
from ..ep.host.library import warming_up
from ..graph_rewrites.report import printable
from ..models.feeds import random_feeds
from .input_shapes import Axes, Point, Shapes, summary

MAX_SHAPES = 10_000
"""Up to so many are each run. Of more, a selection is."""

_MOST_THAT_MUST_RUN = 64
"""More come from ranges, in which a model may take only some sizes."""
_MOST_SWEPT, _MOST_IN_GRID = 2048, 1024

Feeds = Mapping[str, np.ndarray]


def warm_up(
    session: ort.InferenceSession,
    *,
    batches: Sequence[int] | None = None,
    dims: Mapping[str, Sequence[int]] | None = None,
    shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
    feeds: Sequence[Feeds] = (),
) -> None:
    """Compile the kernels for these shapes now, and fix the session's choice of them for good.

    From then on equal inputs give equal bits, whatever their shapes. The session may be ours, or a
    stock one with the library. The other arguments are those of `compile_model`.
    """
    # Made-up inputs must not teach a session what overflows.
    Coverage(getattr(session, "_engine", session)).cover(
        Axes.of(batches, dims, shapes, feeds), feeds
    )


class Coverage:
    def __init__(self, session: ort.InferenceSession) -> None:
        self.runs: list[Shapes] = []
        """Those that succeeded."""
        self.is_selection = False
        """Whether they stand for every combination of their sizes."""
        self._session = session
        self._failures: list[str] = []
        self._options = ort.RunOptions()
        self._options.log_severity_level = 4
        self._options.add_run_config_entry("gpu_graph_id", "-1")  # Or ORT would capture the run.

    def cover(self, axes: Axes | None, feeds: Sequence[Feeds]) -> None:
        count = math.prod(map(len, axes.sizes)) if axes else 0
        if axes and count > MAX_SHAPES:
            self.is_selection = True
            self._select(axes.sizes, lambda point: self._try(self._made_up(axes, point)))
        elif axes:
            with warming_up():
                for point in progress(itertools.product(*axes.sizes), "Planning shapes", count):
                    if not self._try(self._made_up(axes, point)) and count <= _MOST_THAT_MUST_RUN:
                        raise ValueError(self._failures[0])
        if self._failures and not self.runs:
            raise ValueError(self._failures[0])
        if self._failures:
            message = f"{len(self._failures)} shape(s) are left out, since {self._failures[0]}"
            warnings.warn(message, stacklevel=3)
        with warming_up():
            for feed in feeds:
                if not self._try(feed):
                    raise ValueError(self._failures[-1])

    def _select(self, sizes: Sequence[Sequence[int]], runs: Callable[[Point], bool]) -> None:
        """Guards look at one axis, or grow with all of them. So a sweep along each axis finds where
        a plan stops being valid, and a coarse grid gives the rest their best plans.
        """
        swept = [*map(_thinned, sizes)]
        steps = range(max(map(len, swept)))
        diagonal = (tuple(each[min(step, len(each) - 1)] for each in swept) for step in steps)
        with warming_up():
            if (origin := next(filter(runs, diagonal), None)) is None:
                return
        marks = []
        for axis, each in enumerate(swept):
            line = progress(each, "Sweeping sizes", len(each))
            taken = [n for n in line if runs((*origin[:axis], n, *origin[axis + 1 :]))]
            marks.append(taken if axis == Axes.ROW else sorted({*_landmarks(taken)}))
        grid = [*itertools.product(*marks)]
        if len(grid) > _MOST_IN_GRID:
            grid = [*random.Random(0).sample(grid, _MOST_IN_GRID), grid[-1]]
        with warming_up():
            for point in progress(grid, "Planning shapes", len(grid)):
                runs(point)

    def _made_up(self, axes: Axes, point: Point) -> Feeds:
        return random_feeds(self._session, **axes.sizing(point), zero_floats=True)

    def _try(self, feed: Feeds) -> bool:
        shapes = {name: np.shape(array) for name, array in feed.items()}
        try:
            ort.InferenceSession.run(self._session, None, feed, self._options)
        except Exception as error:  # ORT's exceptions share no base class.
            self._failures.append(
                printable(f"the model does not run on {summary([shapes])}: {error}")
            )
            return False
        self.runs.append(shapes)
        return True


def _thinned(sizes: Sequence[int]) -> Sequence[int]:
    """The small ones, at which most changes, and then an odd stride, which meets every residue."""
    dense = _MOST_SWEPT // 2
    stride = len(sizes) // dense | 1
    return (
        sizes if len(sizes) <= _MOST_SWEPT else [*sizes[:dense], *sizes[dense::stride], sizes[-1]]
    )


def _landmarks(sizes: Sequence[int]) -> Iterator[int]:
    """The ends, and up to each power of 2 the best aligned size and the worst."""
    yield from (*sizes[:1], *sizes[-1:])
    for _, octave in itertools.groupby(sizes, lambda size: (size - 1).bit_length()):
        by_alignment = sorted(octave, key=lambda size: math.gcd(size, 16))
        yield from (by_alignment[0], by_alignment[-1])
