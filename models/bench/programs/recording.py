"""What a program asked of ONNX Runtime: its sessions, and the calls of each of its requests.

A recording needs neither the program nor its data. Small inputs are kept whole, since they may be
tokens or settings. Of a large one, which is a picture or a sound, only the shape is kept.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import onnxruntime as ort

from ....ep.cuda.runtime import CUDA_PROVIDER
from ...feeds import Feeds

T = TypeVar("T")
Call = tuple[str, Feeds]
"""The name of a model's file, and its inputs."""

_MOST_VALUES = 1024
_BAND_ROWS = 16


@dataclass(frozen=True)
class Recording:
    name: str
    cuda_options: dict[str, dict[str, str]]
    """Those that the program gives each of its models."""
    requests: list[list[dict[str, Any]]]

    @classmethod
    def of(
        cls, name: str, start: Callable[[], Callable[[T], object]], requests: Iterable[T]
    ) -> Recording:
        """`start` makes the program's sessions, and returns what it does for one request."""
        recording = cls(name, {}, [])
        create, run = ort.InferenceSession.__init__, ort.InferenceSession.run

        def on_create(session: Any, path: str, *, providers: list[Any], **others: Any) -> None:
            [options] = (each[1] for each in providers if each[0] == CUDA_PROVIDER)
            recording.cuda_options[Path(path).name] = {k: str(v) for k, v in options.items()}
            create(session, path, **others)

        def on_run(session: Any, names: Any, feeds: Feeds) -> Any:
            inputs = {name: _described(array) for name, array in feeds.items()}
            recording.requests[-1].append(
                {"model": Path(session._model_path).name, "inputs": inputs}
            )
            return run(session, names, feeds)

        with mock.patch.multiple(ort.InferenceSession, __init__=on_create, run=on_run):
            serve = start()
            for request in requests:
                recording.requests.append([])
                serve(request)
        return recording

    @classmethod
    def load(cls, path: Path) -> Recording:
        try:
            recording = cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a recording of calls: {error}") from None
        if len(recording.requests) < 2:
            raise ValueError(f"{path} needs two requests or more, since half of them warm up")
        return recording

    def save(self, path: Path) -> None:
        text = json.dumps(asdict(self))
        path.write_text(text.replace('{"model"', '\n{"model"') + "\n")

    def calls(self) -> list[list[Call]]:
        """Those of each request, with the same values every time."""
        random = np.random.default_rng(0)

        def feeds(inputs: Mapping[str, Any]) -> Feeds:
            return {name: _made_up(random, **facts) for name, facts in inputs.items()}

        return [[(c["model"], feeds(c["inputs"])) for c in request] for request in self.requests]


def _described(array: np.ndarray) -> dict[str, Any]:
    values = {"values": array.ravel().tolist()} if array.size <= _MOST_VALUES else {}
    return {"dtype": array.dtype.name, "shape": array.shape, **values}


def _made_up(
    random: np.random.Generator, dtype: str, shape: list[int], values: list[Any] | None = None
) -> np.ndarray:
    if values is not None:
        return np.array(values, dtype).reshape(shape)
    noise = random.standard_normal(shape, np.float32).astype(dtype)
    if noise.ndim == 4:  # In plain noise a detector finds nothing, and zeros cannot be checked.
        noise[:, :, np.arange(shape[2]) // _BAND_ROWS % 2 == 1] = 0
    return noise
