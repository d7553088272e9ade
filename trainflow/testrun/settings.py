"""The choices of a test run. The command line and the Prefect form both come from here."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from trainflow.config.fields import Section, parse_duration


def _seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) and not re.fullmatch(r"-?[\d.]+", value) else value


class Settings(Section):
    """How to run a test suite."""

    devices: NonNegativeInt | None = None
    """How many devices to use. The default is the visible GPUs, and 0 makes CPU-only slots."""
    group_size: PositiveInt = 1
    """Devices for each command."""
    slots: PositiveInt | None = None
    """How many commands run at once. The default is one for each group of devices, or of CPU cores."""
    share: bool = False
    """Allow more slots than groups, so that several commands use one device."""
    set_devices: bool = True
    """Give each slot its own CUDA_VISIBLE_DEVICES."""
    master_ports: tuple[Annotated[int, Field(ge=1, le=65535)], ...] = ()
    """The port of each slot in turn. The default is a free port for each command."""
    batch_size: PositiveInt | None = None
    """The most files for one command. Write 1 to give every file a process of its own."""
    timeout: Annotated[PositiveFloat, BeforeValidator(_seconds)] | None = None
    """Kill a command, with its children, when one file has taken this many seconds."""
    retries: NonNegativeInt = 0
    """How often to run a failed file again. One that then passes is called flaky."""
    fail_fast: bool = False
    """Stop every slot at the first failure."""
    last_failed: bool = False
    """Run only the files that did not pass last time."""
    shuffle: bool = False
    """Queue the files in a random order, and print its seed."""
    seed: int | None = None
    """Replay the order that was shuffled with this seed."""
    junit: Path | None = None
    """Where to write the merged JUnit file. The default is beside the logs."""
    state_dir: Path = Path(".trainflow/tests")
    """The folder for durations and logs. Keep it between CI runs."""
    verbose: bool = False
    """Print a hash of the set of files, and each command."""
