"""From a session's arguments to its providers, and to what will run its custom nodes."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from ..ep import Mode, execution_mode, preload_cuda_libraries
from ..ep.cuda.devices import gpu_count, why_too_old
from ..ep.cuda.runtime import CPU_PROVIDER, CUDA_PROVIDER
from .session_options import providers_in

_TENSORRT_PROVIDER = "TensorrtExecutionProvider"

Provider = str | tuple[str, Mapping[str, Any]]
Settings = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Placement:
    mode: Mode
    settings: Settings
    """The providers in order, each with its options."""
    is_in_options: bool = False
    """The session's options name the providers, so ORT must be given none."""
    gpu: int | None = None
    """The GPU that runs the model, with our kernels or without."""
    too_old: str | None = None
    """Why our kernels cannot run on that GPU."""
    left_out: tuple[str, ...] = ()
    """The providers that were asked for, and that this machine does not have."""

    @property
    def gpu_provider(self) -> Provider | None:
        return None if self.gpu is None else (CUDA_PROVIDER, {"device_id": self.gpu})

    @property
    def ort_captures(self) -> bool:
        cuda = {} if self.gpu is None else self.settings[CUDA_PROVIDER]
        return str(cuda.get("enable_cuda_graph")).lower() in ("1", "true")

    def warn_of_what_is_left_out(self) -> None:
        for name in self.left_out:
            if name == CUDA_PROVIDER:
                _say_once(f"ort-triton is not using a GPU. It runs {self.mode.value}.")
            else:
                _say_once(f"ort-triton leaves out {name}, which this machine does not have.")

    def without_capture(self) -> Placement:
        if not self.ort_captures:
            return self
        cuda = self.settings[CUDA_PROVIDER] | {"enable_cuda_graph": "0"}
        return replace(self, settings=self.settings | {CUDA_PROVIDER: cuda}, is_in_options=False)


def place(
    options: ort.SessionOptions,
    providers: Sequence[Provider] | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
) -> Placement:
    is_in_options = not providers and options.has_providers()
    if is_in_options:
        settings = providers_in(options)
    else:
        settings = _settings_of(providers or [CUDA_PROVIDER], provider_options)

    mode = execution_mode()
    if CUDA_PROVIDER in settings:
        if mode is not Mode.CUDA:
            return Placement(mode, {CPU_PROVIDER: {}}, left_out=(CUDA_PROVIDER,))
        preload_cuda_libraries()
    missing = () if is_in_options else tuple(filter(_is_missing, settings))
    settings = {name: settings[name] for name in settings if name not in missing}
    placement = Placement(mode, settings, is_in_options, left_out=missing)
    if mode is not Mode.CUDA:
        return placement

    # The CPU provider takes all that is left when its turn comes.
    if CUDA_PROVIDER not in itertools.takewhile(lambda name: name != CPU_PROVIDER, settings):
        return replace(placement, mode=Mode.BODIES)
    gpu = int(settings[CUDA_PROVIDER].get("device_id", 0))
    if gpu not in range(gpu_count()):
        raise ValueError(f"device_id is {gpu}, but the last GPU here is {gpu_count() - 1}")
    too_old = why_too_old(gpu)
    return replace(placement, mode=Mode.BODIES if too_old else mode, gpu=gpu, too_old=too_old)


def _settings_of(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> Settings:
    """Each provider's options, in whichever of ORT's two ways they were given."""
    names = [p[0] if isinstance(p, tuple) and len(p) == 2 else p for p in providers]
    if isinstance(providers, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"providers must be a list of names or (name, options) tuples, not {providers!r}"
        )
    if options and len(options) != len(providers):
        raise ValueError("providers and provider_options must have the same length")
    settings: Settings = {}
    for provider, listed in zip(providers, options or [{}] * len(providers), strict=True):
        name, own = provider if isinstance(provider, tuple) else (provider, {})
        settings.setdefault(name, {**own, **listed})
    return settings


def _is_missing(name: str) -> bool:
    """ORT would meet such a provider by starting again without the options, or without the GPU."""
    if name not in ort.get_available_providers():
        return all(device.ep_name != name for device in ort.get_ep_devices())  # Those of plugins.
    if name != _TENSORRT_PROVIDER:
        return False
    try:  # It is listed wherever it was built in, with its libraries or without.
        native.register_tensorrt_plugins_as_custom_ops(ort.SessionOptions(), {})
    except RuntimeError:
        return True
    return False


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)
