"""A fixture for tests of secrets, which a process otherwise remembers for good."""

import pytest

from trainflow import secret_values


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(secret_values, "_remembered", {})
