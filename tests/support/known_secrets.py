"""For tests of secrets, which a process otherwise remembers for good."""

import pytest

from trainflow import secret_values


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(secret_values, "_remembered", {})


def readable_files_with(folder, *values):
    """The files that hold one of these, and whose own mode lets someone else read them."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o044]
    holders = [path for path in files if any(value.encode() in path.read_bytes() for value in values)]
    return sorted(str(path.relative_to(folder)) for path in holders)
