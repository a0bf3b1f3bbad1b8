"""A launch of few, long programs asks for the shared memory that keeps them apart."""

from dataclasses import replace

import pytest

from ort_triton.ep.compile.variants import Binary
from ort_triton.ep.host.executable import _shared_bytes
from ort_triton.ops.planning.plan import Device, Launch

HOPPER = Device("H100", 90, 132, 227 * 1024, tf32=False)
SMALL = Binary("kernel", 4, 8192, 0, b"")


def room(programs, binary=SMALL, spread=True, overlaps=True):
    launch = Launch(None, (programs, 1, 1), {}, {"launch_pdl": overlaps}, spread)
    return 228 * 1024 // (_shared_bytes(launch, binary, HOPPER) + 1024)


@pytest.mark.parametrize(("programs", "share"), [(1, 1), (132, 1), (133, 2), (264, 2), (396, 3)])
def test_a_multiprocessor_has_room_for_just_its_share(programs, share):
    assert room(programs) == share


def test_other_launches_ask_for_what_they_need():
    assert room(397) == room(132, spread=False) == room(132, overlaps=False) == 25
    assert room(396, replace(SMALL, shared_bytes=200_000)) == 1
