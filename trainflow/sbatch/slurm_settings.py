"""A script's flags, as the sections `resources` and `recovery`."""

import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from trainflow.config.gpus import Gpus
from trainflow.config.recovery import Recovery
from trainflow.config.resources import Resources
from trainflow.config.slurm_flags import exports_all
from trainflow.errors import InputError
from trainflow.jobs.conflicts import check_consistent, check_flags
from trainflow.sbatch.flags import ScriptFlag
from trainflow.sbatch.notes import Fate, ScriptNotes
from trainflow.sbatch.shape import COUNTS, GPU_FLAGS, JobShape

_KEYS = {name: name for name in ("time", "account", "partition", "qos", "constraint", "comment", "exclude", "nodelist")}
_KEYS |= {"clusters": "cluster", "mem": "mem", "mem-per-gpu": "mem_per_gpu", "cpus-per-gpu": "cpus_per_gpu"}
OF_THE_JOB = {*_KEYS, *COUNTS, *GPU_FLAGS, "job-name", "reservation", "mem-per-cpu", "exclusive"}
"""What `srun` asks for itself, in a script with no directives."""
_IN_THE_LOGS = "the output goes to the run's folder. See `trainflow logs`."
_DONE_FOR_THE_JOB = {
    **dict.fromkeys(("output", "error", "open-mode"), _IN_THE_LOGS),
    **dict.fromkeys(("parsable", "wait"), "`trainflow pretrain` submits the job and waits for it."),
    "requeue": "trainflow requeues the job itself.",
}
_DONE_FOR_THE_TASKS = {
    **dict.fromkeys(("output", "error", "open-mode", "label", "pty"), _IN_THE_LOGS),
    **dict.fromkeys(("unbuffered", "kill-on-bad-exit", "wait", "jobid", "job-name"), "trainflow sets this itself."),
}


@dataclass
class SlurmSettings:
    notes: ScriptNotes
    resources: dict[str, Any] = field(default_factory=dict)
    recovery: dict[str, Any] = field(default_factory=dict)

    def take_shape(self, shape: JobShape) -> None:
        gpus = str(shape.gpus_per_node) if shape.gpus_per_node.types else shape.gpus_per_node.count
        keys: dict[str, Any] = {"gpus": gpus}
        if shape.nodes:
            keys = {"nodes": shape.nodes, "tasks_per_node": shape.tasks_per_node, "gpus_per_node": gpus}
        keys["cpus_per_task"] = shape.cpus_per_task
        self.resources |= {key: value for key, value in keys.items() if value}

    def take_directives(self, flags: Mapping[str, ScriptFlag], shape: JobShape) -> None:
        for name, flag in flags.items():
            value = flag.value or ""
            if name in _DONE_FOR_THE_JOB:
                self._note(flag, Fate.REPLACED, _DONE_FOR_THE_JOB[name])
            elif name == "signal":
                self._take_signal(flag)
            elif name == "no-requeue":
                self.recovery["max_requeues"] = 0
                self._note(flag, Fate.CHECK, "the run ends at its time limit. To go on, use recovery.dependents.")
            elif name == "array":
                self._note(flag, Fate.LEFT_OUT, "the file is the array's first member. Write a `sweep` for the others.")
            elif name == "dependency" and value == "singleton":
                self._note(flag, Fate.REPLACED, "a run has one job at a time.")
            elif name == "export":
                self._take_export(flag)
            elif name == "gres":
                if others := [one for one in value.split(",") if not re.match(r"(gres[/:])?gpu([:=]|$)", one)]:
                    self._take_further(flag, ",".join(others))
            elif name == "gpus-per-task":
                self._take_binding(flag, shape)
            elif name == "cpus-per-gpu" and "cpus-per-task" in flags:
                self._note(flag, Fate.LEFT_OUT, "Slurm takes this or --cpus-per-task, not both.")
            elif name in _KEYS:
                self._take_key(flag)
            elif name not in {*COUNTS, *GPU_FLAGS, "job-name", "chdir"}:
                self._take_further(flag, True if flag.value is None else value)

    def take_srun(self, flags: Mapping[str, ScriptFlag]) -> None:
        for name, flag in flags.items():
            if name in _DONE_FOR_THE_TASKS or (name == "export" and (flag.value or "").upper() == "ALL"):
                self._note(flag, Fate.REPLACED, _DONE_FOR_THE_TASKS.get(name, "trainflow sets this itself."))
            elif name == "export":
                self._take_export(flag)
            elif name == "multi-prog" or re.search(r"\$\{?\w|\{\w+\}", flag.value or ""):
                self._note(flag, Fate.LEFT_OUT, "its value is not known yet. Write it out in resources.srun_args.")
            elif name not in {*COUNTS, "chdir"}:
                self._try(flag, {"srun_args": [*self.resources.get("srun_args", []), str(flag)]})
            if name == "container-image":
                remedy = "mount the run's folder, set resources.python, and add --container-workdir={work_dir}."
                self._note(flag, Fate.CHECK, remedy)

    def _take_key(self, flag: ScriptFlag) -> None:
        value = flag.value or ""
        if flag.name.startswith("mem") and value.isdecimal() and value.strip("0"):
            value += "M"
        if (
            flag.name == "cpus-per-gpu"
            and re.fullmatch("[1-9][0-9]?[0-9]?", value)
            and self.resources.keys() & {"gpus", "gpus_per_node"}
        ):
            self.resources.pop("cpus_per_task", None)  # That was only the tasks' count, where they became fewer.
            self._try(flag, {"cpus_per_gpu": int(value)})
        else:
            self._try(flag, {_KEYS[flag.name]: value})

    def _take_binding(self, flag: ScriptFlag, shape: JobShape) -> None:
        """With this flag each task sees only its own GPUs, and a trainer may count on that."""
        if shape.nodes is None:
            self._note(flag, Fate.CHECK, "each task now sees all of the job's GPUs on its node. Use LOCAL_RANK.")
        elif shape.tasks_per_node > 1 and re.fullmatch(r"([\w.+-]+:)?[0-9]{1,9}", flag.value or ""):
            if Gpus.parse(flag.value).count * shape.tasks_per_node == shape.gpus_per_node.count:
                self._take_further(flag, flag.value or "")
            else:
                self._note(flag, Fate.CHECK, "each task now sees all of the GPUs on its node. Use LOCAL_RANK.")

    def _take_signal(self, flag: ScriptFlag) -> None:
        match = re.fullmatch(r"(?:([RB]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", flag.value or "", re.IGNORECASE)
        if not match:
            return self._note(flag, Fate.LEFT_OUT, "set recovery.signal and recovery.grace.")
        self.recovery["grace"] = f"{match[3] or 60}s"
        if "B" in (match[1] or "").upper():
            problem = "only the script got this. The trainer gets SIGTERM at that time: see recovery.signal."
            return self._note(flag, Fate.CHECK, problem)
        names = {str(int(number)): number.name for number in signal.Signals}
        name = "SIG" + names.get(match[2], match[2]).upper().removeprefix("SIG")
        if refusal := _refusal(Recovery, {"signal": name}):
            return self._note(flag, Fate.LEFT_OUT, refusal)
        self.recovery["signal"] = name
        return None

    def _take_export(self, flag: ScriptFlag) -> None:
        # The job inherits a secret, and sbatch would not expand the variable that stands in its place.
        settings = [one for one in (flag.value or "").split(",") if "=" in one and "${" not in one]
        if not exports_all(flag.value):
            self._note(flag, Fate.CHECK, "the job gets the whole environment of the launch.")
        if settings:
            known = self.resources.get("sbatch", {}).get("export", "ALL")
            self._take_further(flag, ",".join([known, *settings]))

    def _take_further(self, flag: ScriptFlag, value: str | bool) -> None:
        if flag.name in {"dependency", "begin", "deadline", "hold"}:
            self._note(flag, Fate.CHECK, "this holds for every job of the run, the later ones too.")
        self._try(flag, {"sbatch": {**self.resources.get("sbatch", {}), flag.name: value}})

    def _try(self, flag: ScriptFlag, change: dict[str, Any]) -> None:
        """Make the change, unless a launch would refuse it."""
        if refusal := _refusal(Resources, self.resources | change):
            return self._note(flag, Fate.LEFT_OUT, refusal)
        if "$" in str(change.get("sbatch", {}).get(flag.name, flag.value)):
            self._note(flag, Fate.CHECK, "Slurm expands no variable here. Write its value out.")
        self.resources |= change
        return None

    def _note(self, flag: ScriptFlag, fate: Fate, text: str) -> None:
        self.notes.add(flag.line, fate, str(flag), text)


def _refusal(model: type[BaseModel], settings: Mapping[str, Any]) -> str | None:
    try:
        if isinstance(section := model.model_validate(settings), Resources):
            check_consistent(section)
            check_flags(section)
    except ValidationError as invalid:
        return invalid.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".") + "."
    except InputError as error:
        return str(error)
    return None
