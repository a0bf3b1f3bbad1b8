"""An `IOBinding` belongs to one session, and a program's must outlast a change of sessions."""

from __future__ import annotations

from typing import Any

import onnxruntime as ort

_Calls = dict[str, tuple[str, tuple[Any, ...]]]
"""For each name, the method that bound it and the place that it was given."""


class MovableBinding:
    """Stands in for the native part of an `IOBinding`, and can bind the same on another session."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session, self._binding = session, session.io_binding()
        self._inputs: _Calls = {}
        self._outputs: _Calls = {}

    def on(self, session: ort.InferenceSession) -> ort.IOBinding:
        if session is not self._session:
            binding = session.io_binding()
            for name, (method, place) in (*self._inputs.items(), *self._outputs.items()):
                getattr(binding._iobinding, method)(name, *place)
            self._session, self._binding = session, binding
        return self._binding

    def keeps_its_inputs(self) -> bool:
        """If not, a run that failed may already have overwritten one."""
        return _addresses(self._inputs).isdisjoint(_addresses(self._outputs))

    def bind_input(self, name: str, *place: Any) -> None:
        self._bind(self._inputs, "bind_input", name, place)

    def bind_ortvalue_input(self, name: str, *place: Any) -> None:
        self._bind(self._inputs, "bind_ortvalue_input", name, place)

    def bind_output(self, name: str, *place: Any) -> None:
        self._bind(self._outputs, "bind_output", name, place)

    def bind_ortvalue_output(self, name: str, *place: Any) -> None:
        self._bind(self._outputs, "bind_ortvalue_output", name, place)

    def clear_binding_inputs(self) -> None:
        self._binding._iobinding.clear_binding_inputs()
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._binding._iobinding.clear_binding_outputs()
        self._outputs.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._binding._iobinding, name)

    def _bind(self, calls: _Calls, method: str, name: str, place: tuple[Any, ...]) -> None:
        getattr(self._binding._iobinding, method)(name, *place)
        calls[name] = method, place


def _addresses(calls: _Calls) -> set[int]:
    return {_address(place[-1]) for _, place in calls.values()} - {0}


def _address(place: Any) -> int:
    """A place is an array or a value, or ends in an address. A device alone has none yet."""
    if hasattr(place, "data_ptr"):
        return place.data_ptr() if place.is_tensor() else 0
    if hasattr(place, "ctypes"):
        return place.ctypes.data
    return place if isinstance(place, int) else 0
