"""Each way to run a session, for a model whose last output is an alarm that stays hidden."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..ep.cuda.mapped_memory import MappedPage
from ..ep.graphs.replay import capturing
from .engine import Engine

T = TypeVar("T")
Request: TypeAlias = Callable[[Engine], tuple[T, np.ndarray]]
"""Runs on any engine of the session, and returns the caller's result and the alarm."""

_NO_WAITING = "disable_synchronize_execution_providers"
_QUIET, _RAISED = np.zeros((), np.float32), np.array(np.nan, np.float32)


def of_arrays(
    names: Sequence[str] | None, feeds: Mapping[str, Any], options: ort.RunOptions | None
) -> Request[list[Any]]:
    def request(engine: Engine) -> tuple[list[Any], np.ndarray]:
        witness, wanted = engine.prepared.small_witness, names or engine.output_names[:-1]
        if witness is not None and witness in wanted:  # Reading it costs less than another copy.
            results = engine.run(wanted, feeds, options)
            return results, _QUIET if np.isfinite(results[wanted.index(witness)]).all() else _RAISED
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
        alarm = ort.OrtValue.ortvalue_from_numpy(np.zeros(engine.alarm_shape, np.float32))
        ours = _vector([*fetches, alarm._get_c_value()] if len(fetches) else [])
        places = [*devices, ort.OrtDevice.make("cpu", 0)._get_c_device()]
        engine.run_with_ortvaluevector(
            options, feed_names, feeds, _with_alarm(names, engine), ours, places
        )
        *results, last = ours
        return results[len(fetches) :], last.numpy().copy()

    return request


class Slot:
    """Host memory to which an alarm is bound. A kernel writes it there with no copy."""

    def __init__(self, gpu: int | None) -> None:
        self._page = None if gpu is None else MappedPage(gpu)
        memory = self._page.array if self._page else np.zeros(4, np.uint8)
        self.alarm = memory[:4].view(np.float32).reshape(())
        place = ("cuda", gpu) if self._page else ("cpu", 0)
        address = self._page.address if self._page else memory.ctypes.data
        self.binding_arguments = *place, np.float32, [], address


class Binding(ort.IOBinding):
    """Its first output is the alarm. It serves every engine, since they have the same names."""

    def __init__(self, engine: Engine, slots: dict[int, Slot]) -> None:
        """A replay writes where its capture did, so each thread keeps one of `slots` for good."""
        super().__init__(engine)
        self._name, self._slots = engine.output_names[-1], slots
        self._bind_alarm(None)

    def request(self, options: ort.RunOptions | None) -> Request[None]:
        def request(engine: Engine) -> tuple[None, np.ndarray]:
            if engine.alarm_shape:  # The probes, which have no slot.
                self._bind_alarm(None)
                engine._sess.run_with_iobinding(self._iobinding, options)
                return None, super(Binding, self).get_outputs()[0].numpy()
            if (slot := self._slots.get(threading.get_ident())) is None:
                with capturing:
                    slot = self._slots[threading.get_ident()] = Slot(engine.placement.gpu)
            if slot is not self._slot:
                self._bind_alarm(slot)
            engine._sess.run_with_iobinding(self._iobinding, options)
            if options is not None and _is_set(options, _NO_WAITING):
                self.synchronize_outputs()
            return None, slot.alarm

        return request

    def _bind_alarm(self, slot: Slot | None) -> None:
        self.bind_output(self._name, *(slot.binding_arguments if slot else ()))
        self._slot = slot

    def get_outputs(self) -> list[ort.OrtValue]:
        return super().get_outputs()[1:]

    def get_outputs_as_ortvaluevector(self) -> Any:
        return _vector(list(super().get_outputs_as_ortvaluevector())[1:])

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return super().copy_outputs_to_cpu()[1:]

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self._bind_alarm(None)


def _with_alarm(names: Sequence[str] | None, engine: Engine) -> list[str] | None:
    return [*names, engine.output_names[-1]] if names else None


def _is_set(options: ort.RunOptions, key: str) -> bool:
    try:
        return options.get_run_config_entry(key) == "1"
    except RuntimeError:
        return False


def _vector(values: Sequence[Any]) -> Any:
    vector = native.OrtValueVector()
    for value in values:
        vector.push_back(value)
    return vector
