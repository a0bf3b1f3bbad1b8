"""Runs a session on enough of the shapes in some ranges for its plans to serve them all."""

from __future__ import annotations

import functools
import itertools
import math
import random
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnxruntime as ort

from ..ep.bridge.callback import refusals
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
_LONGEST_CAUSE = 160
_NOT_THE_MODELS_FAULT = re.compile(
    r"Status Message: \S+ node '|bad_alloc|Failed to allocate|out of memory|CU\w+ failure"
)
"""Our nodes' errors, unless a planner has turned the shapes down, and the machine's."""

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
    if not isinstance(session, ort.InferenceSession):
        raise TypeError(f"expected an InferenceSession, not {type(session).__name__}")
    # Made-up inputs must not teach a session what overflows.
    coverage = Coverage(getattr(session, "_engine", session), Axes.of(batches, dims, shapes, feeds))
    coverage.cover(feeds)
    coverage.warn_of_refusals()


class Coverage:
    def __init__(self, session: ort.InferenceSession, axes: Axes | None) -> None:
        self.runs: list[Shapes] = []
        """Those that succeeded, but for the ones that only stand for others."""
        self.selected: Axes | None = None
        """If there are too many shapes to run: the sizes that the model takes."""
        self._session, self._axes = session, axes
        self._refusals: list[tuple[Shapes, str]] = []
        self._tries = 0
        self._takes_every_combination = True
        self._random = random.Random(0)
        self._options = ort.RunOptions()
        self._options.log_severity_level = 4
        self._options.add_run_config_entry("gpu_graph_id", "-1")  # Or ORT would capture the run.

    def cover(self, feeds: Sequence[Feeds]) -> None:
        if self._axes and self._axes.count > MAX_SHAPES:
            self._select(self._axes)
        elif axes := self._axes:
            points = progress(itertools.product(*axes.sizes), "Planning shapes", axes.count)
            feeds_made_up = (self._made_up(axes, point) for point in points)
            self._run_each(feeds_made_up, must_run=axes.count <= _MOST_THAT_MUST_RUN)
        if self._refusals and not self.runs and not self.selected:
            raise _error_of(*self._refusals[0])
        self._run_each(feeds, must_run=True)

    def sample(self, count: int) -> None:
        """Runs random ones of the selected shapes. They are planned only if no plan is valid."""
        if axes := self.selected:
            for point in progress(self._drawn(axes, count), "Checking shapes", count):
                self._takes_every_combination &= self._takes(axes, point)

    def summary(self) -> str:
        """The shapes that are covered, in words."""
        parts = [summary(self.runs)] if self.runs else []
        if self.selected:
            proviso = "" if self._takes_every_combination else ", as far as the model runs on them"
            parts.insert(0, f"{self.selected}{proviso}")
        return ", and ".join(parts)

    def warn_of_refusals(self) -> None:
        if self._refusals:
            shapes, error = self._refusals[0]
            cause = textwrap.shorten(
                re.split("Status Message: |was false. ", error)[-1], _LONGEST_CAUSE
            )
            message = (
                f"the model does not run on {len(self._refusals)} of the {self._tries} shapes that "
                f"were tried, such as {summary([shapes])} ({cause}). That leaves {self.summary()}"
            )
            warnings.warn(printable(message), stacklevel=3)

    def _run_each(self, feeds: Iterable[Feeds], must_run: bool) -> None:
        with warming_up():
            for feed in feeds:
                if self._try(feed):
                    self.runs.append(_shapes_of(feed))
                elif must_run:
                    raise _error_of(*self._refusals[-1])

    def _select(self, axes: Axes) -> None:
        """Guards look at one axis, or grow with all of them. So a sweep along each axis finds where
        a plan stops being valid, and a coarse grid gives the rest their best plans.
        """
        takes, swept = functools.partial(self._takes, axes), [*map(_thinned, axes.sizes)]
        steps = range(max(map(len, swept)))
        diagonal = (tuple(each[min(step, len(each) - 1)] for each in swept) for step in steps)
        with warming_up():
            points = itertools.chain(diagonal, self._drawn(axes, MAX_SHAPES))
            if (origin := next(filter(takes, points), None)) is None:
                return
        sizes, marks = [], []
        for axis, each in enumerate(swept):
            line = progress(sorted({*each, origin[axis]}), "Sweeping sizes", len(each))
            taken = [n for n in line if takes((*origin[:axis], n, *origin[axis + 1 :]))]
            sizes.append(axes.sizes[axis] if {*taken} >= {*each} else taken)
            marks.append(taken if axis == Axes.ROW else sorted({*_landmarks(taken)}))
        self.selected = replace(axes, sizes=sizes)

        if math.prod(map(len, marks)) <= _MOST_IN_GRID:
            grid = [*itertools.product(*marks)]
        else:
            grid = [tuple(map(self._random.choice, marks)) for _ in range(_MOST_IN_GRID)]
            grid.append(tuple(each[-1] for each in marks))
        with warming_up():
            for point in progress(grid, "Planning shapes", len(grid)):
                self._takes_every_combination &= takes(point)

    def _drawn(self, axes: Axes, count: int) -> Iterator[Point]:
        def draw(sizes: Sequence[int]) -> int:
            """Half of them fall evenly on the octaves, since plans change most at small sizes."""
            if self._random.getrandbits(1):
                return self._random.choice(sizes)
            return sizes[int((len(sizes) + 1) ** self._random.random()) - 1]

        return (tuple(map(draw, axes.sizes)) for _ in range(count))

    def _takes(self, axes: Axes, point: Point) -> bool:
        return self._try(self._made_up(axes, point))

    def _made_up(self, axes: Axes, point: Point) -> Feeds:
        return random_feeds(self._session, **axes.sizing(point), zero_floats=True)

    def _try(self, feed: Feeds) -> bool:
        """False if the model refuses it. Any other failure is raised."""
        self._tries += 1
        try:
            with refusals() as by_planners:
                ort.InferenceSession.run(self._session, None, feed, self._options)
        except Exception as error:  # ORT's exceptions share no base class.
            is_fault = isinstance(error, MemoryError) or _NOT_THE_MODELS_FAULT.search(str(error))
            if is_fault and not by_planners:
                message = f"the run on {summary([_shapes_of(feed)])} failed: {error}"
                raise RuntimeError(printable(message)) from None
            self._refusals.append((_shapes_of(feed), str(error)))
            return False
        return True


def _shapes_of(feed: Feeds) -> Shapes:
    return {name: np.shape(array) for name, array in feed.items()}


def _error_of(shapes: Shapes, cause: str) -> ValueError:
    return ValueError(printable(f"the model does not run on {summary([shapes])}: {cause}"))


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
