"""What a launch, `evaluate` and `doctor` find wrong with a run's commands, before any job is queued."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainflow.config.evaluation import Evaluation
from trainflow.config.experiment import Experiment
from trainflow.config.loading import place_of
from trainflow.config.params import words_of
from trainflow.errors import InputError
from trainflow.jobs.work import executor_of, plain_and_secret_params
from trainflow.placeholders import PARAM
from trainflow.runs.code import Freezer
from trainflow.runs.commands import Fault, Role, UsersCommand, commands_of
from trainflow.runs.named_paths import script_faults
from trainflow.runs.named_values import placeholder_faults
from trainflow.runs.run import Run
from trainflow.secret_values import masked_text

_MOST_FAULTS = 20


class CommandChecks:
    """Gathers the faults of several runs, so that those which a sweep shares are told once."""

    def __init__(self, freezer: Freezer, files: Sequence[Path], overrides: Sequence[str] = ()) -> None:
        self._freezer, self._files, self._overrides = freezer, files, overrides
        self._faults: dict[Fault, None] = {}

    def add(self, run: Run, roles: Collection[Role] = tuple(Role), *, only_new: bool = False) -> None:
        """Check its commands against the code as it is now. With `only_new`, those that its last launch lacked."""
        experiment = run.experiment
        commands = [one for one in commands_of(experiment) if one.role in roles]
        earlier = _of_last_launch(run) if commands else []
        for command in commands:
            is_new = not any(_is_same(command, other) for other in earlier)
            if is_new or not only_new:
                self._faults |= dict.fromkeys(self._faults_of(command, experiment, earlier, is_new))

    def add_evaluations(self, run: Run, names: Collection[str]) -> None:
        """Check these, which are about to take the code as it is now."""
        earlier = _of_last_launch(run) if names else []
        for command in commands_of(run.experiment):
            if isinstance(command.program, Evaluation) and command.program.name in names:
                self._faults |= dict.fromkeys(self._faults_of(command, run.experiment, earlier, is_new=True))

    def add_newly_filled(self, run: Run) -> None:
        """For a run that is about to get a job."""
        self._faults |= dict.fromkeys(_newly_filled(run))

    def warnings(self) -> list[str]:
        """Raises InputError for the faults that are sure."""
        if sure := [fault for fault in self._faults if fault.is_sure]:
            raise InputError("\n".join(map(self._told, sure[:_MOST_FAULTS])))
        return list(map(self._told, list(self._faults)[:_MOST_FAULTS]))

    def _faults_of(
        self, command: UsersCommand, experiment: Experiment, earlier: Sequence[UsersCommand], is_new: bool
    ) -> Iterator[Fault]:
        # Before `{params.NAME}` meant anything, a run may have had it as text of its own.
        had = {fault.word for other in earlier for fault in placeholder_faults(other) if fault.is_sure}
        for fault in placeholder_faults(command):
            yield replace(fault, is_sure=False) if fault.word in had else fault
        # An evaluation that the run has had keeps its own copy of the code.
        takes_the_code = is_new or command.role is not Role.EVALUATION
        for fault in script_faults(command, experiment, self._freezer.sources(experiment)):
            yield fault if takes_the_code else replace(fault, is_sure=False)
        yield from _outside_its_container(command, experiment)

    def _told(self, fault: Fault) -> str:
        place = place_of(self._files, self._overrides, fault.key, fault.word)
        return masked_text(": ".join(filter(None, [place, fault.key, fault.problem])))


def _of_last_launch(run: Run) -> list[UsersCommand]:
    with suppress(InputError):  # It is new, or this launch is to mend its settings.
        return list(commands_of(Run.open(run.folder).experiment))
    return []


def _is_same(one: UsersCommand, other: UsersCommand) -> bool:
    return (one.role, one.program) == (other.role, other.program)


def _outside_its_container(command: UsersCommand, experiment: Experiment) -> Iterator[Fault]:
    is_here = executor_of(command.resources) == "local" and executor_of(experiment.resources) == "slurm"
    is_like_trainer = isinstance(command.program, Evaluation) and command.program.like_trainer
    if is_like_trainer and is_here and experiment.resources.has_container:
        problem = "only a job gets the trainer's container, and this runs on the flow's machine. Give it `resources`."
        yield Fault(command.key_of("like_trainer"), "true", problem)


def _newly_filled(run: Run) -> Iterator[Fault]:
    """For a run whose last job is from a release that left `{params.NAME}` as it was."""
    trainer = run.experiment.trainer
    plain, _ = plain_and_secret_params(trainer, {})
    if not plain or not (submission := run.jobs.current_submission()):
        return
    spec = submission.spec
    had = {*spec.command, *spec.env.values()}
    had |= {*spec.training.start_args, *spec.training.resume_args} if spec.training else set()
    unfilled = plain.keys() - spec.values.keys()
    for key, word in words_of(trainer).items():
        if word in had and (name := next((one for one in PARAM.findall(word) if one in unfilled), None)):
            yield Fault(f"trainer.{key}", word, f"the last job got {{{name}}} as text, and the next gets its value.")
