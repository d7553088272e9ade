"""Advice names a choice as its reader gives it: by its flag in a terminal, and by its field in a form."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

FIELDS = {
    "--accept-changes": "accept_changes: true",
    "--credentials": "credentials",
    "--checkpoint": "checkpoint",
    "--ended": "ended: true",
    "--force": "force: true",
    "--fresh": "mode: fresh",
    "--from": "from_step",
    "--layout": "layout",
    "--name": "name",
    "--replace": "mode: replace",
    "--replace-done": "mode: replace-done",
    "--reproduce": "reproduce: true",
    "--retry": "mode: retry",
    "--set": "overrides",
    "--take-over": "take_over: true",
    "--to": "to",
    "--use_fname_as_folder": "use_fname_as_folder: true",
    "--work-dir": "work_dir",
    "--auto_cuda_visible_devices": "settings.set_devices: true",
    "--devices": "settings.devices",
    "--files": "files",
    "--group-size": "settings.group_size",
    "--junit": "settings.junit",
    "--master-port": "settings.master_ports",
    "--resources": "resources",
    "--seed": "settings.seed",
    "--share": "settings.share: true",
    "--slots": "settings.slots",
    "--state-dir": "settings.state_dir",
    "--working-dir": "working_dir",
}
"""What a flow's form has in place of each flag."""

_is_for_a_form = ContextVar("is_for_a_form", default=False)


@contextmanager
def for_a_form() -> Iterator[None]:
    """Word all advice for someone who has the Prefect UI, and no terminal."""
    token = _is_for_a_form.set(True)
    try:
        yield
    finally:
        _is_for_a_form.reset(token)


def is_for_a_form() -> bool:
    return _is_for_a_form.get()


def option(flag: str, value: object = "") -> str:
    """`--from 40` in a terminal, and `` `from_step: 40` `` in a form."""
    field = FIELDS[flag]
    if is_for_a_form():
        return f"`{field}: {value}`" if value != "" else f"`{field}`"
    return f"{flag} {value}".strip()


def launch_of(config: Path, *options: str) -> str:
    """How to launch a run with these `option`s, to follow a colon."""
    return _starting("pretrain", "config", config, options)


def retry_of(config: Path) -> str:
    """How to resubmit a run, to follow a colon."""
    return "press Retry, once this flow run has ended" if is_for_a_form() else launch_of(config, "--retry")


def publish_of(folder: Path) -> str:
    return _starting("publish", "directory", folder, ())


def evaluation_of(folder: Path) -> str:
    return _starting("evaluate", "config", folder, ())


def command(name: str, argument: object, *flags: str) -> str:
    """One of our commands, ready to paste."""
    return " ".join(["trainflow", name, shlex.quote(str(argument)), *flags])


def _starting(flow: str, field: str, path: Path, options: Sequence[str]) -> str:
    if is_for_a_form():
        return " and ".join([f"start {flow} with `{field}: {path}`", *options])
    return command(flow, path, *options)
