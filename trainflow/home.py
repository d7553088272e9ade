"""The user's own state: the local Prefect server, and the list of their runs."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("TRAINFLOW_HOME") or "~/.trainflow").expanduser().absolute()
