import pytest

from ort_triton.ops import registry


@pytest.fixture
def register(monkeypatch):
    """`register(name)(planner)` adds an op to the domain `user`, until the test ends."""
    monkeypatch.setattr(registry, "_ops", dict(registry.registered_ops()))
    return lambda name: registry.register_op(name, domain="user")
