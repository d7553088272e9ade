"""Advice names a choice as its reader gives it: by its flag in a terminal, and by its field in a form."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

FIELDS = {
    "--accept-changes": "accept_changes: true",
    "--checkpoint": "checkpoint",
    "--ended": "ended: true",
    "--force": "force: true",
    "--fresh": "mode: fresh",
    "--from": "from_step",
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
    "--master-port": "settings.master_ports",
    "--seed": "settings.seed",
    "--share": "settings.share: true",
    "--slots": "settings.slots",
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
