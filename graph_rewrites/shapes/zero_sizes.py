"""What a Reshape makes of a computed size, which copies the input's dim in a run where it is 0.

Mostly that changes nothing: the copied dim is 0 as well, or the run fails. Where neither is
proven, the result gets a dim of its own.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from ..graph.dims import Dim, Dims, alternatives, dims_of, is_negative, symbol
from ..graph.values import attribute_of, input_of, is_op
from .arithmetic import Element, listed_elements, slices_of


def _names_in(*dims: Element) -> set[str]:
    """A product, or a broadcast, is 0 exactly when one of the names in it is."""
    parts = (part for dim in dims if isinstance(dim, str) for part in re.split(r"[*|]", dim))
    return {part for part in parts if not part.isdigit()}


class ZeroSizes:
    """The names that cannot be 0 in a run that succeeds, and those whose being 0 would matter."""

    def __init__(self) -> None:
        self._positive: set[str] = set()
        self._doubted: set[str] = set()
        self._causes: dict[str, set[str]] = {}
        """For the length of a Slice, the names that make it 0."""
        self._replaced: dict[Dim, Dim] = {}
        """For a dim that is more than 1 wherever a target's size is 0, that size."""

    @staticmethod
    def of(graph: ir.Graph) -> ZeroSizes:
        return graph.meta.setdefault("zero_sizes", ZeroSizes())

    @property
    def doubts_lifted(self) -> int:
        """When this grows, another sweep of inference will find simpler dims."""
        return len(self._doubted & self._positive)

    def rule_out(self, *dims: Element) -> None:
        """Take in that a run fails if one of these dims is 0."""
        self._positive |= self._zeroing(*dims)

    def learn_from(self, node: ir.Node) -> None:
        """Take in what a node, whose shapes are inferred, shows about sizes of 0."""
        source, result = dims_of(input_of(node, 0)), dims_of(node.outputs[0])
        if source is None or result is None:
            return
        if is_op(node, "Slice"):
            for axis, (_, end, step) in (slices_of(node) or {}).items():
                if isinstance(length := result[axis], str) and step == 1:
                    self._causes.setdefault(length, self._zeroing(source[axis], end))
        elif is_op(node, "Add"):
            # A residual connection cannot broadcast a size of 0 against what replaced it.
            for members in map(set, map(alternatives, result)):
                for name in members & self._replaced.keys():
                    if members.issuperset(alternatives(self._replaced[name])):
                        self.rule_out(self._replaced[name])
        elif is_op(node, "Reshape") and not attribute_of(node, "allowzero"):
            self._positive |= self._never_zero(source, listed_elements(input_of(node, 1)) or ())

    def resolve(self, source: Dims | None, target: Sequence[Element]) -> list[Element]:
        """The target of a Reshape without `allowzero`, with what its zeros stand for."""
        copied = dict(enumerate(source or ()))
        sizes = []
        for axis, size in enumerate(target):
            dim = copied.get(axis)
            if size == 0:
                size = dim
            elif source is None:
                self._doubted |= (doubts := self.zero_without(size, None))
                size = None if doubts else size
            elif doubts := self._misreads(source, target, axis):
                self._doubted |= doubts
                size = self._or_else(size, dim)
            sizes.append(size)
        return sizes

    def solves_alike(self, source: Dims, known: Sequence[Dim]) -> bool:
        """Whether a -1 under `allowzero` is the usual quotient in every run.

        Beside a size of 0, ONNX Runtime solves for it with the zeros left out on both sides.
        """
        ours, theirs = (
            Counter(dim for dim in dims if self.may_be_zero(dim)) for dims in (known, source)
        )
        if ours and ours != theirs:
            self._doubted |= _names_in(*ours, *theirs) - self._positive
        return not ours or ours == theirs

    def may_be_zero(self, *dims: Element) -> bool:
        return 0 in dims or None in dims or bool(_names_in(*dims) - self._positive)

    def _or_else(self, size: Element, dim: Element) -> str:
        name = symbol(size, "or else", dim)
        if isinstance(dim, int) and dim > 0:
            self._positive.add(name)
        if isinstance(dim, int) and dim > 1 and size is not None:
            self._replaced[name] = size
        return name

    def zero_without(self, size: Element, dim: Element) -> set[str]:
        """The names that could make a size 0 and leave a dim as it is."""
        return set() if dim == 0 else _names_in(size) - self._zeroing(dim) - self._positive

    def _zeroing(self, *dims: Element) -> set[str]:
        """The names that, by being 0, make one of the dims 0."""
        names = _names_in(*dims)
        return names.union(*(self._causes.get(name, ()) for name in names))

    def _emptying(self, source: Dims, target: Sequence[Element]) -> set[str]:
        """The names that leave a 0 in a Reshape's result, whatever it copies."""
        return {
            name
            for dim, size in zip(source, target, strict=False)
            for name in self._zeroing(dim)
            if size == 0 or name in self._zeroing(size)
        }

    def _never_zero(self, source: Dims, target: Sequence[Element]) -> set[str]:
        """A Reshape cannot copy an axis that is not there, nor solve for a -1 beside a 0."""
        names = self._zeroing(*target[len(source) :])
        return names | self._emptying(source, target) if -1 in target else names

    def _misreads(self, source: Dims, target: Sequence[Element], axis: int) -> set[str]:
        """The names that keep us from ruling out a run that succeeds with this axis copied."""
        if axis >= len(source):
            return set()
        names = self.zero_without(target[axis], source[axis]) - self._never_zero(source, target)
        if not names or names - self._zeroing(*source):
            return names
        if any(size is None or is_negative(size) for size in target):
            return names
        # The source is empty then, so it fits only if another axis copies a 0 for a 0.
        for dim, size in zip(source, target, strict=False):
            ours, theirs = (self.zero_without(each, source[axis]) for each in (size, dim))
            if (ours or size == 0) and (theirs or dim == 0):
                return names | ours | theirs
        return set()
