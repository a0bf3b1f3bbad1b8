"""Each way to run a session, for a model whose last output is an alarm that stays hidden."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from .engine import Engine

T = TypeVar("T")
Request: TypeAlias = Callable[[Engine], tuple[T, np.ndarray]]
"""Runs on any engine of the session, and returns the caller's result and the alarm."""


def of_arrays(
    names: Sequence[str] | None, feeds: Mapping[str, Any], options: ort.RunOptions | None
) -> Request[list[Any]]:
    def request(engine: Engine) -> tuple[list[Any], np.ndarray]:
        *results, alarm = engine.run(_with_alarm(names, engine), feeds, options)
        return results, alarm

    return request


def of_values(
    names: Sequence[str] | None, feeds: Mapping[str, Any], options: ort.RunOptions | None
) -> Request[list[ort.OrtValue]]:
    def request(engine: Engine) -> tuple[list[ort.OrtValue], np.ndarray]:
        *results, alarm = engine.run_with_ort_values(_with_alarm(names, engine), feeds, options)
        return results, alarm.numpy()

    return request


def of_vectors(
    options: ort.RunOptions,
    feed_names: Sequence[str],
    feeds: Any,
    names: Sequence[str],
    fetches: Any,
    devices: Sequence[Any],
) -> Request[list[Any]]:
    """The result is what `fetches` must gain. It may hold the caller's buffers, or be empty."""

    def request(engine: Engine) -> tuple[list[Any], np.ndarray]:
        alarm = _buffer_for(engine)._get_c_value()
        ours = _vector([*fetches, alarm] if len(fetches) else [])
        places = [*devices, ort.OrtDevice.make("cpu", 0)._get_c_device()]
        engine.run_with_ortvaluevector(
            options, feed_names, feeds, _with_alarm(names, engine), ours, places
        )
        *results, alarm = ours
        return results[len(fetches) :], alarm.numpy()

    return request


class Binding(ort.IOBinding):
    """Its first output is the alarm. It serves every engine, since they have the same names."""

    def __init__(self, engine: Engine, buffers: dict[int, ort.OrtValue]) -> None:
        """A replay writes where its capture did, so each thread keeps one of `buffers` for good."""
        super().__init__(engine)
        self._alarm, self._buffers = engine.get_outputs()[-1].name, buffers
        self.bind_output(self._alarm)

    def request(self, options: ort.RunOptions | None) -> Request[None]:
        def request(engine: Engine) -> tuple[None, np.ndarray]:
            if not engine.placement.ort_captures:
                alarm = _buffer_for(engine)
            elif (alarm := self._buffers.get(threading.get_ident())) is None:
                alarm = _buffer_for(engine, "cuda", engine.placement.gpu or 0)
                self._buffers[threading.get_ident()] = alarm
            self.bind_ortvalue_output(self._alarm, alarm)
            engine._sess.run_with_iobinding(self._iobinding, options)
            if options is not None and engine.placement.ort_captures:
                self.synchronize_outputs()  # The options may have told the run not to wait.
            return None, alarm.numpy()

        return request

    def get_outputs(self) -> list[ort.OrtValue]:
        return super().get_outputs()[1:]

    def get_outputs_as_ortvaluevector(self) -> Any:
        return _vector(list(super().get_outputs_as_ortvaluevector())[1:])

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return super().copy_outputs_to_cpu()[1:]

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self.bind_output(self._alarm)


def _with_alarm(names: Sequence[str] | None, engine: Engine) -> list[str] | None:
    return [*names, engine.get_outputs()[-1].name] if names else None


def _buffer_for(engine: Engine, device: str = "cpu", ordinal: int = 0) -> ort.OrtValue:
    shape = engine.get_outputs()[-1].shape
    return ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, device, ordinal)


def _vector(values: Sequence[Any]) -> Any:
    vector = native.OrtValueVector()
    for value in values:
        vector.push_back(value)
    return vector
