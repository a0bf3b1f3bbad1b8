"""Each way to run a session, for a model whose last output is an alarm that stays hidden."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..ep.cuda.context import Context
from .engine import Engine
from .session_options import config_entry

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
        places = [*devices, _device("cpu")]
        engine.run_with_ortvaluevector(
            options, feed_names, feeds, _with_alarm(names, engine), ours, places
        )
        *results, last = ours
        return results[len(fetches) :], last.numpy().copy()

    return request


class Slot:
    """Host memory to which an alarm is bound. A kernel writes it there with no copy."""

    def __init__(self, gpu: int | None) -> None:
        self.alarm = np.zeros((), np.float32)
        device, address = _device("cpu"), self.alarm.ctypes.data
        if gpu is not None:
            self._context, device = Context(gpu), _device("cuda", gpu)
            page, address = self._context.map_page()
            self.alarm = np.ndarray((), np.float32, page)
        self.binding_arguments: tuple[Any, ...] = (device, np.float32, [], address)


class HidingBinding:
    """Stands in for the native part of an `IOBinding`, to which it adds the alarm unseen.

    It serves every engine of the session, since they have the same inputs and outputs.
    """

    def __init__(self, native: Any) -> None:
        self._native = native
        self._position: int | None = None
        """Of the alarm among the outputs."""
        self._slot: Slot | None = None
        self._inputs: dict[str, Any] = {}
        """An address or a native value, for each that could be an output too."""
        # A decoder may bind a hundred of these for each step, and `__getattr__` is slow.
        self.bind_output, self.bind_ortvalue_output = (
            native.bind_output,
            native.bind_ortvalue_output,
        )

    @staticmethod
    def of(binding: ort.IOBinding) -> HidingBinding:
        if not isinstance(binding._iobinding, HidingBinding):
            binding._iobinding = HidingBinding(binding._iobinding)
        return binding._iobinding

    def request(self, options: ort.RunOptions | None, slots: dict[int, Slot]) -> Request[None]:
        """A replay writes where its capture did, so each thread keeps one of `slots` for good."""

        def request(engine: Engine) -> tuple[None, np.ndarray]:
            if engine.alarm_shape:
                return None, self._run_probes(engine, options)
            if (slot := slots.get(threading.get_ident())) is None:
                slot = slots[threading.get_ident()] = Slot(engine.placement.gpu)
            if slot is not self._slot:
                self._bind_alarm(engine, slot)
            engine._sess.run_with_iobinding(self._native, options)
            if options is not None and config_entry(options, _NO_WAITING) == "1":
                self._native.synchronize_outputs()
            return None, slot.alarm

        return request

    def _run_probes(self, engine: Engine, options: ort.RunOptions | None) -> np.ndarray:
        written = set(map(_address, self.get_outputs())) - {0}
        overwritten = {name for name, place in self._inputs.items() if _address(place) in written}
        for name in sorted(overwritten - engine.prepared.caches_in_place):
            raise RuntimeError(
                "a value is not finite in fp16, and the run cannot be repeated in fp32, because it "
                f"has overwritten the input {name!r}. Give the session sample_inputs"
            )
        self._bind_alarm(engine, None)
        engine._sess.run_with_iobinding(self._native, options)
        return self._native.get_outputs()[self._position].numpy()

    def _bind_alarm(self, engine: Engine, slot: Slot | None) -> None:
        if self._position is None:
            self._position = len(self._native.get_outputs())
        place = slot.binding_arguments if slot else (_device("cpu"),)
        self._native.bind_output(engine.output_names[-1], *place)
        self._slot = slot

    def _without_alarm(self, outputs: Any) -> list[Any]:
        return [outputs[index] for index in range(len(outputs)) if index != self._position]

    def bind_input(self, name: str, *place: Any) -> None:
        """`place` is an array, or ends in an address."""
        self._native.bind_input(name, *place)
        self._inputs[name] = place[-1] if len(place) > 1 else 0

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        self._native.bind_ortvalue_input(name, value)
        self._inputs[name] = value

    def clear_binding_inputs(self) -> None:
        self._native.clear_binding_inputs()
        self._inputs.clear()

    def get_outputs(self) -> Any:
        return _vector(self._without_alarm(self._native.get_outputs()))

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return self._without_alarm(self._native.copy_outputs_to_cpu())

    def clear_binding_outputs(self) -> None:
        self._native.clear_binding_outputs()
        self._position = self._slot = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)


def _address(place: Any) -> int:
    if isinstance(place, native.OrtValue):
        return place.data_ptr() if place.is_tensor() else 0
    return place


def _device(kind: str, ordinal: int = 0) -> Any:
    return ort.OrtDevice.make(kind, ordinal)._get_c_device()


def _with_alarm(names: Sequence[str] | None, engine: Engine) -> list[str] | None:
    return [*names, engine.output_names[-1]] if names else None


def _vector(values: Sequence[Any]) -> Any:
    vector = native.OrtValueVector()
    for value in values:
        vector.push_back(value)
    return vector
