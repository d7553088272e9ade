"""The experiment file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from trainflow.config.checkpoints import Checkpoints
from trainflow.config.data import Data
from trainflow.config.evaluation import Evaluation
from trainflow.config.fields import LocalPath, Name, Section, Trimmed
from trainflow.config.metrics import Metrics
from trainflow.config.paths import location
from trainflow.config.program import Code, Trainer
from trainflow.config.recovery import Recovery
from trainflow.config.resources import Resources
from trainflow.config.store import Store
from trainflow.secret_rules import Secret
from trainflow.secret_values import secrets_in, separated

# Any text is valid under these keys, so settings still read back while a marker stands there.
_MAY_HOLD_SECRETS = {"env", "params", "command", "start_args", "resume_args", "validate_command", "health_check"}
_MAY_HOLD_SECRETS |= {"setup", "srun_args", "sbatch"}

NO_TRAINER = "trainflow:no_trainer"
"""The entrypoint that stands in where a file has only evaluations."""


class Experiment(Section):
    """One training run, and what is to be done with its checkpoints."""

    name: Name
    """Names the run, its job and its folder."""
    run_dir: LocalPath
    """The run's folder, on a file system that the nodes share. The default is `runs/NAME`."""
    config_dir: LocalPath
    """What `{config_dir}` stands for. The default is this file's folder."""
    trainer: Trainer
    """What trains. A file that is only for `trainflow evaluate` needs none."""
    init_from: Annotated[str | None, Trimmed] = Field(default=None, min_length=1)
    """The checkpoint that `{init_from}` stands for: `RUN`, `RUN@STEP`, a path or a store's URL."""
    code: Code
    """The code that is frozen at launch."""
    resources: Resources = Field(default_factory=Resources)
    """What the training job needs."""
    data: Data | None = None
    """The shards to plan. Leave it out for a trainer that finds its own data."""
    checkpoints: Checkpoints = Field(default_factory=Checkpoints)
    """Where checkpoints appear, and how they are converted and kept."""
    store: Store = Field(default_factory=Store)
    """Where checkpoints and logs are uploaded. The default is the folder `store` beside this file."""
    evaluations: tuple[Evaluation, ...] = ()
    """What scores each checkpoint."""
    metrics: Metrics = Field(default_factory=Metrics)
    """Where the training loss is read, and what counts as its divergence."""
    recovery: Recovery = Field(default_factory=Recovery)
    """How the job gets over interruptions, crashes and hangs."""
    signature_exclude: tuple[str, ...] = ()
    """Keys that may change without making another run, as patterns such as `trainer.params.log_*`."""
    notify: tuple[str, ...] = ()
    """Prefect notification blocks, as `slack-webhook/NAME`, that are told what needs attention."""

    @field_validator("evaluations")
    @classmethod
    def _distinct(cls, evaluations: tuple[Evaluation, ...]) -> tuple[Evaluation, ...]:
        names = [evaluation.name for evaluation in evaluations]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two evaluations are named {twice}. Rename one.")
        return evaluations

    @field_validator("init_from")
    @classmethod
    def _holds_no_password(cls, text: str | None) -> str | None:
        if text and "://" in text:
            location(re.sub(r"@\d+$", "", text).replace("$", "$$"))
        return text

    @model_validator(mode="after")
    def _best_is_measured(self) -> Self:
        names = [evaluation.name for evaluation in self.evaluations]
        if (best := self.checkpoints.best) and (name := best.metric.partition("/")[0]) not in names:
            raise ValueError(f"checkpoints.best.metric: no evaluation is named {name}. Write EVALUATION/METRIC.")
        return self

    @model_validator(mode="after")
    def _spares_have_a_size(self) -> Self:
        if self.recovery.spare_nodes and not self.resources.node_count:
            raise ValueError(
                "recovery.spare_nodes needs the size of a node. Set resources.gpus_per_node or resources.nodes."
            )
        return self

    @property
    def has_trainer(self) -> bool:
        return self.trainer.entrypoint != NO_TRAINER

    @property
    def checkpoint_dir(self) -> Path:
        return self.checkpoints.dir or self.run_dir / "checkpoints"

    def resolved(self) -> dict[str, Any]:
        """Every setting as a plain value, with markers for secrets. Filled, it reads back as an equal experiment."""
        return self.separated()[0]

    def separated(self) -> tuple[dict[str, Any], dict[str, str]]:
        """What `resolved` gives, and the value of each marker that it has put in."""
        settings = self._plain()
        places = list(_places(settings))
        parts, values = separated([{key: section[key]} for section, key in places])
        for (section, _), part in zip(places, parts, strict=True):
            section.update(part)
        return settings, values

    def secrets(self) -> list[Secret]:
        """Each under its own name, which two may share."""
        found = secrets_of(self._plain())
        values = {secret.value for secret in found}
        return [*found, *(Secret(name, value) for name, value in self.separated()[1].items() if value not in values)]

    def _plain(self) -> dict[str, Any]:
        settings = self.model_dump(mode="json")
        # JSON would turn a numeric key into text, and infinity into null.
        settings["trainer"]["params"] = self.trainer.params
        for dumped, evaluation in zip(settings["evaluations"], self.evaluations, strict=True):
            dumped["params"] = evaluation.params
        return settings


def secrets_of(settings: Any) -> list[Secret]:
    """Those that an experiment's plain settings show."""
    return secrets_in([{key: section[key]} for section, key in _places(settings)])


def _places(settings: Any) -> Iterator[tuple[dict[str, Any], str]]:
    if isinstance(settings, list):
        for item in settings:
            yield from _places(item)
    elif isinstance(settings, dict):
        for key, value in settings.items():
            yield from [(settings, key)] if key in _MAY_HOLD_SECRETS else _places(value)
