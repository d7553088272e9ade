"""A pair is one evaluation of one checkpoint. It is a job with a folder of its own, so it runs once like any other.

evaluations/NAME/KEY/definition.json       the evaluation's settings, whose hash is KEY, and its copy of the code
evaluations/NAME/KEY/CHECKPOINT/           the pair's jobs/ and logs/
evaluations/NAME/KEY/CHECKPOINT/output-N/  what it wrote, the Nth time that it was asked for
"""

import hashlib
import json
import logging
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from trainflow import disk
from trainflow.config.evaluation import Evaluation
from trainflow.config.markers import require_filled
from trainflow.config.resources import Resources
from trainflow.evaluations.metrics import MOST_METRICS
from trainflow.evaluations.scores import DEFINITION, CheckpointId, Score, output_dir, score_of
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Limits, Spec
from trainflow.jobs.watch import Status, observe
from trainflow.jobs.work import Work, command_and_files, plain_and_secret_params, plain_and_secret_variables
from trainflow.records import read_if_there, write_record
from trainflow.runs.code import Freezer
from trainflow.runs.run import Run, pair_folders_in
from trainflow.secret_values import hidden, holds_a_secret, nameless

log = logging.getLogger(__name__)

_HERE = Resources(executor="local", array_parallelism=1)


class Pair:
    """One evaluation of one checkpoint."""

    def __init__(self, run: Run, evaluation: Evaluation, checkpoint_id: CheckpointId) -> None:
        self.run, self.evaluation, self.checkpoint_id = run, evaluation, checkpoint_id
        self.folder = JobFolder(definition_folder(run, evaluation) / checkpoint_id.name)

    def __repr__(self) -> str:
        return f"{self.evaluation.name} of {self.run.name}/{self.checkpoint_id.name}"

    def score(self, state: Literal["running", "failed", "gone"], problem: str = "") -> Score:
        """Its score while it has no metrics."""
        return Score(self.run.name, self.evaluation.name, self.checkpoint_id, state, problem=problem)

    def work(self, status: Status, checkpoint: Path, model: Path) -> Work:
        """A pair that is asked for again gets a new output folder, so old metrics never pass for new ones."""
        require_filled(self.evaluation.model_dump(), f"{self.run.name}: {self.evaluation.name}")
        series = status.submission.series if status.submission else 0
        output = output_dir(self.folder, series if status.phase.is_live or status.phase.is_between_jobs else series + 1)
        checkpoint_id, evaluation, recovery = self.checkpoint_id, self.evaluation, self.run.experiment.recovery
        values = self.run.values | {"checkpoint": str(checkpoint), "model": str(model), "output_dir": str(output)}
        values |= {"step": str(checkpoint_id.step), "origin": checkpoint_id.origin, "most_metrics": str(MOST_METRICS)}
        values |= {"run_id": self.run.id}
        command, files = command_and_files(evaluation, values)
        limits = Limits(max_requeues=recovery.max_requeues, timeout=evaluation.timeout)
        code = self.run.folder / "code" / (read_if_there(self.folder.path.parent / DEFINITION) or {})["code"]
        env, secrets = plain_and_secret_variables(evaluation)
        params, secret_params = plain_and_secret_params(evaluation, values)
        values, secrets = values | params, secrets | secret_params
        spec = Spec(command, str(code), env, values, limits, node_local=self.run.experiment.code.node_local)
        name, resources = f"{self.run.name}-{evaluation.name}-{checkpoint_id.name}", evaluation.resources or _HERE
        return Work(
            self.folder,
            name,
            spec,
            resources,
            self.run.experiment.config_dir,
            files,
            [output],
            secrets,
            files_are_private=holds_a_secret(evaluation.params),
        )


def settings_of(run: Run, evaluation: Evaluation) -> dict[str, Any]:
    """What decides an evaluation's results. How often it runs, and on what machines, does not."""
    settings = evaluation.model_dump(include={"command", "entrypoint", "arguments", "params", "env"})
    folder = run.experiment.checkpoint_dir
    outside = {} if folder.is_relative_to(run.folder) else {"checkpoint_dir": str(folder)}
    return {key: value for key, value in settings.items() if value} | outside


def definition_folder(run: Run, evaluation: Evaluation) -> Path:
    """Holds the pairs of an evaluation with these very settings, whatever values its secrets have.

    A form keeps its key when a secret gets another value, or when the run moves and its paths with it.
    """
    settings, forms = settings_of(run, evaluation), run.folder / "evaluations" / evaluation.name
    hashed = forms / hashlib.sha256(json.dumps(_sorted(settings)).encode()).hexdigest()[:8]
    if disk.exists(hashed / DEFINITION):
        return hashed
    wanted, last_used = _comparable(settings), dict[Path, float]()
    for path in disk.glob(forms, f"*/{DEFINITION}"):
        with suppress(PermissionError):
            if (known := read_if_there(path)) and _comparable(known["settings"]) == wanted:
                last_used[path.parent] = known["used"]
    return max(last_used, key=last_used.__getitem__, default=hashed)


def define_all(run: Run, freezer: Freezer, checkpoints: Collection[str], *, force: bool = False) -> None:
    """Make the experiment's evaluations the run's current ones, before these checkpoints are evaluated.

    Each keeps one copy of the code, so that its scores compare. It takes the code as it is now when it is new, when
    it is forced, and when it has failed on one of these checkpoints, so that a fix gets in. A failure that is not
    about to be run again changes nothing.
    """
    for evaluation in run.experiment.evaluations:
        folder = definition_folder(run, evaluation)
        known = read_if_there(folder / DEFINITION)
        scores = filter(None, (score_of(run, status) for status in observe(pair_folders_in(folder, checkpoints))))
        failed = next((score.checkpoint.name for score in scores if score.state == "failed"), None)
        keeps_its_code = known and not force and not failed and disk.is_dir(run.folder / "code" / known["code"])
        code = known["code"] if known and keeps_its_code else freezer.freeze(run.experiment).name
        if known and failed and code != known["code"]:
            change = f"its scores so far are from code/{known['code']}, and later ones from code/{code}"
            log.warning("%s: %s failed on %s, so it takes the new code: %s", run.name, evaluation.name, failed, change)
        _define(run, evaluation, code)


def define_new(run: Run, freezer: Freezer) -> None:
    """As `define_all`, for those of the evaluations that the run has never had."""
    for evaluation in run.experiment.evaluations:
        if not read_if_there(definition_folder(run, evaluation) / DEFINITION):
            _define(run, evaluation, freezer.freeze(run.experiment).name)


def reads_only_the_model(evaluations: Sequence[Evaluation]) -> bool:
    """Whether it is plain that none of them needs the checkpoint itself."""
    texts = [(one.command, repr((one.command, one.params, one.env))) for one in evaluations]
    return all(command and "{model}" in text and "{checkpoint}" not in text for command, text in texts)


def _define(run: Run, evaluation: Evaluation, code: str) -> None:
    definition = {"settings": hidden(settings_of(run, evaluation)), "code": code, "used": time.time()}
    write_record(definition_folder(run, evaluation) / DEFINITION, definition)


def _comparable(settings: dict[str, Any]) -> str:
    return json.dumps(_sorted(nameless(settings)))


def _sorted(value: Any) -> Any:
    """`sort_keys` cannot compare a number with a text."""
    if isinstance(value, dict):
        return {str(key): _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(item) for item in value] if isinstance(value, list | tuple) else value
