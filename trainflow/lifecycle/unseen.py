"""Saves of a run's trainer that are taken for no checkpoint, and so would be neither resumed from nor uploaded."""

import re
from pathlib import Path

from trainflow import disk
from trainflow.advice import option
from trainflow.checkpoints.layouts import is_weights
from trainflow.checkpoints.unknown import UnknownWeights, last_write, search, unknown_weights
from trainflow.jobs.watch import Status
from trainflow.lifecycle.inventory import Inventory

_SAVE = re.compile(r"ckpt|checkpoint|snapshot|model|weights|last|latest|best|epoch|step|iter", re.IGNORECASE)
_PAUSE_SECONDS = 180
"""A first save that has not been written to for this long is no longer taken to be in progress."""


def unseen_saves(inventory: Inventory, status: Status) -> dict[str, str]:
    """Of a run that is training: what is wrong, and the lines to write, by where the saves are."""
    folder = inventory.folder
    unknown = unknown_weights(folder.scanner(), folder.not_the_trainers(), patience=_PAUSE_SECONDS)
    if unknown and inventory.checkpoints:
        # A best model or an average beside each checkpoint is usual. Several with no checkpoint between them are not.
        newest = max(state.saved or 0 for state in inventory.all())
        later = UnknownWeights(unknown.directory, [file for file in unknown.files if last_write(file) > newest])
        unknown = later if len(later.names) > 2 else None
    if unknown:
        remedy = unknown.remedy("checkpoints.dir", "checkpoints.layout")
        cost = "They are not uploaded, and it cannot resume from them."
        return {"in place": f"{unknown} {cost} {remedy} Then launch with {option('--replace')}."}
    return {"astray": text} if not inventory.checkpoints and (text := saved_astray(inventory, status)) else {}


def saved_astray(inventory: Inventory, status: Status) -> str | None:
    """Of a run that has no checkpoint: whether its trainer saves elsewhere in the run, as by a relative path."""
    folder = inventory.folder
    if not status.submission or not status.attempts:
        return None
    began = status.attempts[0].started + disk.lead(folder.path)
    skip = {*folder.not_the_trainers(), folder.checkpoint_dir}
    for place in Path(status.submission.spec.work_dir), folder.path:
        # A link may lead to other runs, and a file of tensors may be a cache.
        files = search(place, skip, links=False) if place != folder.checkpoint_dir else ()
        saves = (file for file in files if is_weights(file.name) and _SAVE.search(str(file.relative_to(place))))
        if file := next((file for file in saves if last_write(file) >= began), None):
            return (
                f"Its trainer has written {file}, and {folder.checkpoint_dir} has no checkpoint. "
                "Have it save to {checkpoint_dir}, or it will not resume and nothing will be uploaded."
            )
    return None
