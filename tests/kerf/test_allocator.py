"""Only the command line changes the allocator, and only for a large model."""

import pytest

from kerf.utils import allocator


@pytest.mark.parametrize(
    ("owns_process", "model_bytes", "changes"),
    [(True, 500_000_000, True), (True, 250_000_000, False), (False, 500_000_000, False)],
)
def test_the_allocator_follows_the_size(monkeypatch, owns_process, model_bytes, changes):
    calls = []
    monkeypatch.setattr(allocator, "owns_process", owns_process)
    monkeypatch.setattr(allocator, "free_promptly", lambda: calls.append(1))
    allocator.prepare_for(model_bytes)
    assert bool(calls) == changes
