"""A pair is one evaluation of one checkpoint. It is a job with a folder of its own, so it runs once like any other.

evaluations/NAME/KEY/definition.json       the evaluation's settings, whose hash is KEY, and its copy of the code
evaluations/NAME/KEY/CHECKPOINT/           the pair's jobs/ and logs/
evaluations/NAME/KEY/CHECKPOINT/output-N/  what it wrote, the Nth time that it was asked for
"""

import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainflow.config.evaluation import Evaluation
from trainflow.config.resources import Resources
from trainflow.evaluations.scores import DEFINITION, Subject, output_dir, score_of
from trainflow.jobs.folder import JobFolder, read_if_there
from trainflow.jobs.spec import Limits, Spec
from trainflow.jobs.watch import Phase, Status, observe
from trainflow.jobs.work import Work, command_and_files
from trainflow.records import write_record
from trainflow.runs.code import Freezer
from trainflow.runs.run import Run

_HERE = Resources(executor="local", array_parallelism=1)


class Pair:
    def __init__(self, run: Run, evaluation: Evaluation, subject: Subject) -> None:
        self.run, self.evaluation, self.subject = run, evaluation, subject
        self.folder = JobFolder(definition_folder(run, evaluation) / subject.name)

    def __repr__(self) -> str:
        return f"{self.evaluation.name} of {self.run.name}/{self.subject.name}"

    def work(self, status: Status, checkpoint: Path, model: Path) -> Work:
        """A pair that is asked for again gets a new output folder, so old metrics never pass for new ones."""
        series = status.submission.series if status.submission else 0
        output = output_dir(
            self.folder, series if status.phase.is_live or status.phase is Phase.RETRYING else series + 1
        )
        subject, evaluation, recovery = self.subject, self.evaluation, self.run.experiment.recovery
        values = self.run.values | {"checkpoint": str(checkpoint), "model": str(model), "output_dir": str(output)}
        values |= {"step": str(subject.step), "origin": subject.origin}
        command, files = command_and_files(evaluation, values)
        limits = Limits(max_requeues=recovery.max_requeues, timeout=evaluation.timeout)
        code = self.run.folder / "code" / (read_if_there(self.folder.path.parent / DEFINITION) or {})["code"]
        spec = Spec(command, str(code), evaluation.env, values, limits, node_local=self.run.experiment.code.node_local)
        name, resources = f"{self.run.name}-{evaluation.name}-{subject.name}", evaluation.resources or _HERE
        return Work(self.folder, name, spec, resources, self.run.experiment.config_dir, files, [output])


def settings_of(run: Run, evaluation: Evaluation) -> dict[str, Any]:
    """What decides an evaluation's results. How often it runs, and on what machines, does not."""
    settings = evaluation.model_dump(include={"command", "entrypoint", "arguments", "params", "env"})
    folder = run.experiment.checkpoint_dir
    outside = {} if folder.is_relative_to(run.folder) else {"checkpoint_dir": str(folder)}
    return {key: value for key, value in settings.items() if value} | outside


def definition_folder(run: Run, evaluation: Evaluation) -> Path:
    key = hashlib.sha256(json.dumps(_sorted(settings_of(run, evaluation))).encode()).hexdigest()[:8]
    return run.folder / "evaluations" / evaluation.name / key


def define_all(run: Run, freezer: Freezer, *, force: bool = False, only_new: bool = False) -> None:
    """Make the experiment's evaluations the run's current ones.

    Each keeps one copy of the code, so that its scores compare. It takes the code as it is now when it is new, when
    it is forced, and when one of its pairs has failed, so that a fix gets in.
    """
    for evaluation in run.experiment.evaluations:
        folder = definition_folder(run, evaluation)
        if (known := read_if_there(folder / DEFINITION)) and only_new:
            continue
        statuses = observe([JobFolder(path) for path in folder.glob("*/")])
        failed = any((score := score_of(run, status)) and score.state == "failed" for status in statuses)
        code = known["code"] if known and not force and not failed else freezer.freeze(run.experiment).name
        write_record(folder / DEFINITION, {"settings": settings_of(run, evaluation), "code": code, "used": time.time()})


def is_due(evaluation: Evaluation, place: int, *, last: bool) -> bool:
    """`place` counts the run's checkpoints from 1."""
    return last or place % evaluation.every == 0


def reads_only_the_model(evaluations: Sequence[Evaluation]) -> bool:
    """Whether it is plain that none of them needs the checkpoint itself."""
    texts = [(one.command, repr((one.command, one.params, one.env))) for one in evaluations]
    return all(command and "{model}" in text and "{checkpoint}" not in text for command, text in texts)


def _sorted(value: Any) -> Any:
    """`sort_keys` cannot compare a number with a text."""
    if isinstance(value, dict):
        return {str(key): _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(item) for item in value] if isinstance(value, list | tuple) else value
