"""The user's commands in an experiment, and what can be wrong with one."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from trainflow.config.experiment import Experiment
from trainflow.config.program import Program
from trainflow.config.resources import Resources


class Role(Enum):
    """What a command is for, which decides its placeholders."""

    TRAINER = auto()
    EVALUATION = auto()
    CONVERTER = auto()
    VALIDATION = auto()


@dataclass(frozen=True)
class UsersCommand:
    """One of them, with what it runs in."""

    role: Role
    key: str
    """The dotted key of its section."""
    program: Program
    resources: Resources

    def key_of(self, own_key: str) -> str:
        """For a key of its `program`, such as `command.1`."""
        return f"{self.key}.{'validate_' if self.role is Role.VALIDATION else ''}{own_key}"


@dataclass(frozen=True)
class Fault:
    """Something wrong with one word of a command."""

    key: str
    word: str
    """As the config has it."""
    problem: str
    """With the way out."""
    is_sure: bool = False
    """Otherwise it may be what the user meant."""


def commands_of(experiment: Experiment) -> Iterator[UsersCommand]:
    if experiment.has_trainer:
        yield UsersCommand(Role.TRAINER, "trainer", experiment.trainer, experiment.resources)
    for number, evaluation in enumerate(experiment.evaluations):
        resources = evaluation.resources_beside(experiment.resources)
        yield UsersCommand(Role.EVALUATION, f"evaluations.{number}", evaluation, resources)
    if convert := experiment.checkpoints.convert:
        for role, command in (Role.CONVERTER, convert.command), (Role.VALIDATION, convert.validate_command):
            if command:
                program, resources = Program(command=command), convert.resources or Resources()
                yield UsersCommand(role, "checkpoints.convert", program, resources)
