"""A command that is to run as a job."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from trainflow.config.document import dump_document
from trainflow.config.params import filled_params, param_values
from trainflow.config.program import Program
from trainflow.config.resources import Resources
from trainflow.jobs.folder import Executor, JobFolder
from trainflow.jobs.spec import Spec
from trainflow.placeholders import SECRET_PARAMS, has_placeholder
from trainflow.secret_values import hidden, holds_a_secret, secrets_in

# What a job must not inherit: an enclosing job's place and size, and the way in to Prefect.
_DROPPED_PREFIXES = (
    "SLURM",
    "SBATCH_",
    "SRUN_",
    "SALLOC_",
    "PMI",
    "SUBMITIT_",
    "PREFECT_",
    "TRAINFLOW_",
    "TORCHELASTIC_",
)
_DROPPED = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "TRAINFLOW_HOME"}


@dataclass(frozen=True)
class Work:
    """What is to be submitted, and where its records go."""

    folder: JobFolder
    """Holds its records and logs. It is the work's identity: one folder never has two commands running."""
    name: str
    """Starts the job's name."""
    spec: Spec
    resources: Resources
    launch_dir: Path | None = None
    """Where the `setup` lines run."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Texts that are frozen with each submission. `params.yaml` becomes the value `{params}`."""
    outputs: Sequence[Path] = ()
    """Folders that are made before it starts."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Variables that reach the job through its environment alone, and no record."""
    spares: int = 0
    """How many of its spec's spare nodes the partition has room for just now."""
    files_are_private: bool = False
    """Its `files` hold a secret."""

    @property
    def allocation(self) -> Resources:
        """What Slurm is asked for."""
        return self.resources.with_spares(self.spares) if self.spec.nodes.spares else self.resources


def executor_of(resources: Resources) -> Executor:
    """`auto` means Slurm wherever there is an `sbatch`."""
    if resources.executor == "auto":
        return "slurm" if shutil.which("sbatch") else "local"
    return resources.executor


def is_inherited(variable: str) -> bool:
    """Whether a job gets this variable of its submitter's."""
    return variable in _KEPT or not (variable in _DROPPED or variable.startswith(_DROPPED_PREFIXES))


def inherited_environment() -> dict[str, str]:
    """This process's environment, as a job is to have it."""
    return {name: value for name, value in os.environ.items() if is_inherited(name)}


def plain_and_secret_variables(program: Program) -> tuple[dict[str, str], dict[str, str]]:
    """Its `env` as that of a `Spec`, and as the `secrets` of a `Work`."""
    secret = {name: value for name, value in program.env.items() if _can_go_unrecorded(name, value)}
    plain = {name: value for name, value in program.env.items() if name not in secret}
    # The runner masks the secrets of its environment in the errors that it reports, so it is told of the others too.
    others = secrets_in(program.model_dump(exclude={"resources"}) | {"env": plain})
    values = [one.value for one in others if "\0" not in one.value]
    return plain, secret | {f"TRAINFLOW_SECRET_{number}": value for number, value in enumerate(values, 1)}


def plain_and_secret_params(program: Program, values: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Its `{params.NAME}` as more `values` of a `Spec`, and as more `secrets` of a `Work`."""
    if not (texts := param_values(program, values)):
        return {}, {}
    shown = param_values(program.model_copy(update=hidden({"params": program.params})), values)
    secret = {name: text for name, text in texts.items() if text != shown[name]}
    plain = {name: text for name, text in texts.items() if name not in secret}
    return plain, {SECRET_PARAMS: json.dumps(secret)} if secret else {}


def _can_go_unrecorded(name: str, value: str) -> bool:
    """Placeholders are filled in from the record. And Slurm's own variables would act on `sbatch`."""
    is_passed_on = is_inherited(name) and not name.startswith("SLURM")
    return is_passed_on and not has_placeholder(value) and holds_a_secret({"env": {name: value}})


def command_and_files(program: Program, values: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """How a trainer or an evaluation is started. `values` are filled into the texts among its params."""
    params = filled_params(program.params, values)
    inputs = {"params.yaml": dump_document(params)}
    if program.command:
        return list(program.command), inputs
    call = {"entrypoint": program.entrypoint, "arguments": program.arguments, "params": repr(params)}
    inputs["trainflow_call.py"] = files("trainflow.node").joinpath("call.py").read_text()
    inputs["trainflow_arguments.json"] = json.dumps({"format": 1, **call})
    return ["{python}", "{trainflow_call}"], inputs
