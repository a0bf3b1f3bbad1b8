"""Keeps the plans of built-in ops in the cache, so that a later process plans nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ... import ops
from ...ops.planning.plan import Device
from ..compile import cache
from ..compile.digests import digest_of_package
from ..compile.variants import toolchain
from ..host import library, wire
from ..host.nodes import Node
from .choices import tuning_state

_MAX_PLANS = 512
"""For one layer. The first ones stay, since the general plan is among them."""


def read(node: Node, device: Device) -> list[bytes]:
    """They name their kernels, which the cache may have dropped since."""
    listing = cache.read(cache.PLANS, _key_of(node, device)) if _is_kept(node, device) else None
    return wire.Reader(listing).blobs() if listing else []


def add(node: Node, device: Device, plans: Sequence[bytes]) -> None:
    """It takes no lock: a race costs only time."""
    if _is_kept(node, device):
        every = [*dict.fromkeys([*read(node, device), *plans])][:_MAX_PLANS]
        with contextlib.suppress(OSError):
            cache.write(cache.PLANS, _key_of(node, device), wire.encode([*every]))


def _is_kept(node: Node, device: Device) -> bool:
    """Nothing tells when a user's planner has changed."""
    return node.op.is_built_in and device.capability > 0


def _key_of(node: Node, device: Device) -> str:
    gpu = device.name, device.capability, device.multiprocessors, device.shared_memory, device.tf32
    sources = [digest_of_package(file) for file in (ops.__file__, str(library.PATH))]
    code = sources, toolchain(device.capability), tuning_state()
    return cache.key_of(node.op.name, node.form, gpu, code)
