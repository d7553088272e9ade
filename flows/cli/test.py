"""`trainflow test`."""

import contextlib
import glob
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import App, Parameter
from pydantic import BaseModel, ValidationError

from flows.cli.output import JsonFlag, emit, err
from trainflow.config.paths import existing_path, naming
from trainflow.config.resources import Resources
from trainflow.errors import FlowFailed, InputError
from trainflow.testrun.oneflow import split_arguments

Model = TypeVar("Model", bound=BaseModel)

# The command and its flags follow ours with or without `--`, so the words are divided before cyclopts reads them.
test = App(name="test", help_flags=[], version_flags=[], end_of_options_delimiter="")
_flags = App(
    name="trainflow test",
    usage="Usage: trainflow test --files GLOB... [OPTIONS] -- COMMAND...",
    help_format="plaintext",
    version_flags=[],
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
_SWITCHES = {"--share", "--fail-fast", "--last-failed", "--shuffle", "--verbose", "--json", "--help", "-h"}


@test.default
def _run(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> int:
    flags, command = split_arguments(arguments, _SWITCHES)
    if not (given := _flags(flags, exit_on_error=False)):
        return 0

    from trainflow.testrun.session import plan_session
    from trainflow.testrun.settings import Settings

    as_json = given.pop("json")
    with naming("--working-dir"):
        working_dir = existing_path(given.pop("working_dir"))
    files = [_as_text(pattern) for pattern in given.pop("files")]
    resources = _resources(given.pop("resources"))
    settings = _validated(Settings, given, "--")
    # Bad input is answered before the seconds that Prefect takes to start.
    plan_session(files, command, working_dir, settings, resources)

    from flows.test_parallel import test_parallel

    summary: Mapping[str, Any] | None
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        try:
            summary = test_parallel(files, command, working_dir, settings, resources)
        except FlowFailed as failure:
            if (summary := failure.summary) is None:
                raise
    if as_json:
        emit(summary)
    return 0 if summary and summary["ok"] else 1


@_flags.default
def _read_flags(
    *,
    files: tuple[str, ...],
    devices: int | None = None,
    group_size: int = 1,
    slots: int | None = None,
    share: bool = False,
    master_ports: Annotated[tuple[int, ...], Parameter(name="--master-port")] = (),
    batch_size: int | None = None,
    timeout: str | None = None,
    retries: int = 0,
    fail_fast: bool = False,
    last_failed: bool = False,
    shuffle: bool = False,
    seed: int | None = None,
    resources: tuple[str, ...] = (),
    junit: Path | None = None,
    working_dir: Path = Path(),
    state_dir: Path = Path(".trainflow/tests"),
    verbose: bool = False,
    json: JsonFlag = False,
    set_devices: Annotated[bool, Parameter(show=False)] = True,
) -> dict[str, Any]:
    """Run a test suite in parallel over GPUs.

    In COMMAND, {files}, {port} and {junit} are replaced. Without {files}, the files are appended.
    The flags of OneFlow's multi_launch.py work too.

    Parameters
    ----------
    files
        The test files, as globs. Quote them, so that ** reaches into folders.
    devices
        How many devices to use. The default is the visible GPUs, and 0 makes CPU-only slots.
    group_size
        Devices for each command.
    slots
        How many commands run at once. The default is one for each group.
    share
        Allow more slots than groups.
    master_ports
        The port of the next slot. The default is a free port for each command.
    batch_size
        The most files for one command.
    timeout
        Kill a command when one file has taken this long: 600, 90s or 10m.
    retries
        How often to run a failed file again.
    fail_fast
        Stop every slot at the first failure.
    last_failed
        Run only the files that did not pass last time.
    shuffle
        Queue the files in a random order, and print its seed.
    seed
        Replay a shuffled order.
    resources
        Run as a Slurm job array, a member for each node: nodes=4 gpus_per_node=8 time=1h.
    junit
        Where to write the merged JUnit file.
    working_dir
        The folder that the command runs in, and that globs and paths start at.
    state_dir
        The folder for durations and logs.
    verbose
        Print a hash of the set of files, and each command.
    """
    return dict(locals())


def _resources(pairs: Sequence[str]) -> Resources | None:
    """Read `KEY=VALUE` words. A list takes its key once for each item, and an sbatch flag is `sbatch.FLAG=VALUE`."""
    fields: dict[str, Any] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"--resources: {pair!r} has no value. Write KEY=VALUE, such as gpus_per_node=8.")
        if key.startswith("sbatch."):
            _set(fields.setdefault("sbatch", {}), key.removeprefix("sbatch."), value == "true" or value)
        elif (key := key.replace("-", "_")) in ("setup", "srun_args"):
            fields.setdefault(key, []).append(value)
        else:
            _set(fields, key, value)
    return _validated(Resources, fields, "--resources ") if fields else None


def _set(fields: dict[str, Any], key: str, value: object) -> None:
    if fields.get(key, value) != value:
        err.print(f"warning: --resources: {key}={value} replaces {key}={fields[key]}.", style="yellow")
    fields[key] = value


def _validated(model: type[Model], fields: Mapping[str, Any], prefix: str) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
    key = str(problem["loc"][0]) if problem["loc"] else ""
    place = key.replace("_", "-").replace("ports", "port") if prefix == "--" else key
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", f"{problem['input']!r} should")
    if problem["type"] == "extra_forbidden":
        message = f"there is no such key. Choose from {', '.join(model.model_fields)}."
    raise InputError(f"{(prefix + place).strip()}: {message.rstrip('.')}.")


def _as_text(pattern: str) -> str:
    """Prefect's parameters are UTF-8. A name that is not becomes a glob, with a set that matches only such bytes."""
    stray = "[\udc80-\udcff]"
    if not re.search(stray, pattern):
        return pattern
    return re.sub(stray, "[!\x01-\ud7ff\ue000-\U0010ffff]", glob.escape(pattern) if Path(pattern).exists() else pattern)
