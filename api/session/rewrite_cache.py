"""Find a session's prepared model in the cache, without parsing the model.

That takes two steps, since only the model says what else its rewrite depends on. Its content is the
key of a *survey*, which names its data files, its custom ops and what options could change. All
that these lead to makes the key of the prepared model.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import linecache
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from .. import ep, graph_rewrites, ops
from ..ep.compile import cache
from ..ep.compile.digests import digest_of, digest_of_file, digest_of_package
from ..graph_rewrites.files.loading import ModelSource, data_file
from ..graph_rewrites.graph.values import graphs_in
from ..graph_rewrites.patterns.pattern import registered_patterns
from ..graph_rewrites.patterns.trials import Trial
from ..graph_rewrites.precision.conversion import Fp16Conversion
from ..ops.planning.registry import Op, users_op
from . import stored
from .overrides import Overridable
from .preparation import Prepared
from .session_options import config_entry

T = TypeVar("T")

_log = logging.getLogger(__name__)

_CODE = cache.key_of(
    [library.__version__ for library in (np, onnx, ir, ort)],
    [digest_of_package(x) for x in (__file__, ep.__file__, graph_rewrites.__file__, ops.__file__)],
)
"""Taken on import: an upgrade may replace the files under a process that goes on running."""


class _NoKey(Exception):
    """Why no key would tell this session's rewrite from another."""


@dataclass(frozen=True)
class _Survey:
    overridable: Overridable
    custom_ops: list[tuple[str, str]]

    @classmethod
    def of(cls, model: ir.Model) -> _Survey:
        nodes = (node for graph in graphs_in(model) for node in graph if node.domain)
        return cls(Overridable.of(model), sorted({(node.op_type, node.domain) for node in nodes}))

    @classmethod
    def from_bytes(cls, data: bytes) -> _Survey:
        parts = json.loads(data)
        return cls(Overridable(**parts["overridable"]), parts["custom_ops"])

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()


class RewriteCache:
    """For one session. Whatever fails here costs only time, and is logged."""

    def __init__(
        self,
        original: ModelSource,
        options: ort.SessionOptions | None,
        fp16: Fp16Conversion | None,
        settings: object,
    ) -> None:
        """The `repr` of `settings` must show all else that the prepared model depends on."""
        self._original, self._options, self._fp16 = original, options, fp16
        self._survey: _Survey | None = None
        self._key: str | None = None
        self._may_write = False
        if (policy := cache.model_policy()) == "none" or not cache.bound(cache.MODELS):
            return
        with _at_no_risk("not using the cache"):
            if options and _saves_the_model(options):
                raise _NoKey("the model that ONNX Runtime saves would refer to the cache's files")
            self._settings = settings, fp16 and _settings_of(fp16)
            self._content = _digest_of_model(original)
            self._may_write = policy == "all" or _is_on_disk(original)
            if data := cache.read(cache.MODELS, self._survey_key):
                self._take(_Survey.from_bytes(data))

    def reopen(self, open_prepared: Callable[[Prepared], T]) -> T | None:
        """None unless the model is there, and opens. Only then is the conversion restored."""
        with _at_no_risk("cannot open the model in the cache"):
            if self._survey and self._key and (entry := stored.fetch(self._key, self._original)):
                prepared, findings = entry
                data_files = frozenset(self._data_files(self._survey))
                opened = open_prepared(replace(prepared, data_files=data_files))
                if self._fp16 and findings:
                    self._fp16.restore(findings)
                _log.info("found the rewritten model (%.8s) in the cache", self._key)
                return opened
        return None

    def survey(self, model: ir.Model) -> None:
        """Of the model as it was parsed, before its data files are read."""
        if self._may_write and self._survey is None:
            with _at_no_risk("not using the cache"):
                self._take(_Survey.of(model))

    def keep(self, prepared: Prepared, trials: list[Trial]) -> None:
        if not (self._may_write and self._survey and self._key):
            return
        with _at_no_risk("cannot keep the rewritten model in the cache"):
            is_same = self._content == _digest_of_model(self._original)
            if not is_same or self._key != self._key_for(self._survey):
                raise _NoKey("its files or its options changed meanwhile")
            findings = self._fp16.findings() if self._fp16 else None
            stored.store(self._key, prepared, findings, trials)
            cache.write(cache.MODELS, self._survey_key, self._survey.to_bytes())
            _log.info("kept the rewritten model (%.8s) in the cache", self._key)

    @property
    def _survey_key(self) -> str:
        return cache.key_of(_CODE, self._content)

    def _take(self, survey: _Survey) -> None:
        self._survey = survey
        self._key = self._key_for(survey)

    def _key_for(self, survey: _Survey) -> str:
        if self._options and survey.overridable.takes_weights_from(self._options):
            raise _NoKey("the session's options give the model weights")
        sizes = survey.overridable.sizes_fixed_by(self._options) if self._options else {}
        data = [_digest_of_path(path) for path in self._data_files(survey)]
        own_ops = [(op := users_op(*name)) and _described_op(op) for name in survey.custom_ops]
        patterns = [(digest_of(it.saved), _described_op(it.op)) for it in registered_patterns()]
        return cache.key_of(self._survey_key, self._settings, sizes, data, own_ops, patterns)

    def _data_files(self, survey: _Survey) -> list[Path]:
        path = Path(self._original) if isinstance(self._original, str | os.PathLike) else None
        return [data_file(path, location) for location in survey.overridable.files]


@contextlib.contextmanager
def _at_no_risk(outcome: str) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # ONNX Runtime's errors share no base class.
        _log.info("%s: %s", outcome, cause)


def _is_on_disk(source: ModelSource) -> bool:
    """If not, it may have been decrypted so as never to be. A memfd has a path, but no link."""
    return isinstance(source, str | os.PathLike) and Path(source).stat().st_nlink > 0


def _saves_the_model(options: ort.SessionOptions) -> bool:
    saves_context = config_entry(options, "ep.context_enable") == "1"
    return saves_context or bool(options.optimized_model_filepath)


def _settings_of(fp16: Fp16Conversion) -> object:
    samples = [{name: _described(it) for name, it in feeds.items()} for feeds in fp16.samples]
    return list(fp16.keep_fp32), fp16.wants_alarm, samples


def _described(sample: Any) -> object:
    if not isinstance(sample, np.ndarray | np.generic) or sample.dtype.hasobject:
        raise _NoKey("sample_inputs holds something other than an array of numbers")
    return str(sample.dtype), sample.shape, digest_of(sample.tobytes())


def _described_op(op: Op) -> object:
    """Its signature decides which nodes are valid. What it answers is kept as trials."""
    code = inspect.unwrap(op.planner).__code__
    source = "".join(linecache.getlines(code.co_filename)).encode()
    return list(op.attributes), code.co_qualname, digest_of(code.co_code + source)


def _digest_of_model(source: ModelSource) -> str:
    if isinstance(source, onnx.ModelProto):
        return digest_of(source.SerializeToString())
    return digest_of(source) if isinstance(source, bytes) else _digest_of_path(Path(source))


def _digest_of_path(path: Path) -> str:
    if not path.is_file():  # A pipe can be read only once.
        raise _NoKey(f"{path} is not a regular file")
    with path.open("rb") as file:
        return digest_of_file(file)
