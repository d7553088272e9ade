"""The drill's run, which is made from the user's experiment and lies beside theirs."""

import os
import secrets
import shutil
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from trainflow import disk
from trainflow.config import Experiment, load_experiment
from trainflow.config.document import apply_override, dump_document, parse_document
from trainflow.config.paths import escape
from trainflow.config.validation import validate
from trainflow.drill import trainer
from trainflow.drill.shrinking import brief, shrunk
from trainflow.placeholders import PARAM
from trainflow.runs.run import Identity, Run

NAME = "trainflow-drill"
SETUP_BEGINS, SETUP_ENDED = "drill: resources.setup begins", "drill: resources.setup has ended"

_LONGEST_GRACE = 60


def default_experiment(overrides: Sequence[str]) -> Experiment:
    """Stands for a file in the current folder that has only a name and a trainer."""
    settings = {"name": NAME, "run_dir": f"runs/{NAME}", "config_dir": ".", "code": {"root": "."}}
    text = dump_document(settings | {"trainer": {"command": ["true"]}, "store": {"url": "store"}})
    document = reduce(apply_override, overrides, parse_document(text, "the drill's defaults"))
    return validate(Experiment, document, Path.cwd())


class DrillRun:
    """Its paths. Nothing is written before `write`."""

    def __init__(self, theirs: Experiment, scratch: Path) -> None:
        """`scratch` is a folder that only this host needs."""
        name = f"{NAME}-{secrets.token_hex(4)}"
        self.theirs, self.code = theirs, scratch / "code"
        self.folder = _beside(theirs.run_dir, name)
        self.config, self.flow_log = self.folder / "drill.yaml", self.folder / "flow.log"
        if theirs.checkpoint_dir.resolve().is_relative_to(theirs.run_dir.resolve()):
            self.checkpoint_dir = self.folder / "checkpoints"
        else:
            self.checkpoint_dir = _beside(theirs.checkpoint_dir, f"{name}-checkpoints")
        self._settings = dump_document(self._derived(name))
        (scratch / self.config.name).write_text(self._settings, encoding="utf-8")
        experiment = load_experiment(scratch / self.config.name)
        self.run = Run(experiment, Identity.of(experiment))

    def write(self) -> None:
        self.code.mkdir()
        shutil.copy(trainer.__file__, self.code / "drill_trainer.py")
        self._link_what_srun_names()
        self.folder.mkdir(parents=True)
        self.config.touch(0o600)  # It has the values of their secrets.
        self.config.write_text(self._settings, encoding="utf-8")

    def _derived(self, name: str) -> dict[str, Any]:
        theirs, recovery = self.theirs, self.theirs.recovery
        resources = shrunk(theirs.resources).model_dump(mode="json")
        if theirs.resources.setup:
            resources["setup"] = [f"echo {SETUP_BEGINS}", *theirs.resources.setup, f"echo {SETUP_ENDED}"]
        command = ["{python}", "-I", "drill_trainer.py", recovery.signal]
        trainer_settings: dict[str, Any] = {"command": command, "env": theirs.trainer.env}
        if any(map(PARAM.search, theirs.trainer.env.values())):
            trainer_settings |= theirs.trainer.model_dump(include={"params", "params_as_typed"})
        return {
            "name": name,
            "run_dir": escape(self.folder),
            "config_dir": escape(theirs.config_dir),
            "trainer": trainer_settings,
            "code": {"root": escape(self.code), "node_local": theirs.code.node_local},
            "resources": resources,
            "checkpoints": {
                "dir": escape(self.checkpoint_dir),
                "layout": {"pattern": trainer.PATTERN, "complete": trainer.MARKER},
                "convert": False,
            },
            "store": {
                "url": escape(theirs.store.url or "store"),
                **theirs.store.connection.model_dump(mode="json"),
                "retries": min(theirs.store.retries, 1),
                "resources": theirs.store.resources and brief(theirs.store.resources).model_dump(mode="json"),
            },
            "recovery": {
                "signal": recovery.signal,
                "grace": f"{min(recovery.grace, _LONGEST_GRACE):f}s",
                "max_requeues": recovery.max_requeues,
                "dependents": min(recovery.dependents, 1),
                "in_place": recovery.in_place,
                "spare_nodes": min(recovery.spare_nodes, 1),
                "max_failures": 1,
            },
        }

    def _link_what_srun_names(self) -> None:
        """`srun` starts in the copy of the code, where an image or a wrapper of the user's would be."""
        for argument in self.theirs.resources.srun_args:
            path = Path(os.path.normpath(argument.rpartition("=")[2].removeprefix("{work_dir}/")))
            if path.is_absolute() or not path.parts or path.parts[0] == "..":
                continue
            source, link = self.theirs.code.root / path.parts[0], self.code / path.parts[0]
            if os.path.lexists(source) and not os.path.lexists(link):
                link.symlink_to(source)


def _beside(path: Path, name: str) -> Path:
    """On the same file system, also where the path is a link to another."""
    return (path.resolve() if disk.is_symlink(path) else path).parent / name
