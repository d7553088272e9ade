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
from trainflow.config.program import Trainer
from trainflow.evaluations.metrics import MOST_METRICS
from trainflow.evaluations.scores import DEFINITION, CheckpointId, Score, output_dir, score_of
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Limits, Spec
from trainflow.jobs.watch import Status, observe
from trainflow.jobs.work import Work, command_and_files, plain_and_secret_params, plain_and_secret_variables
from trainflow.placeholders import PARAM
from trainflow.records import read_if_there, write_record
from trainflow.runs.code import Freezer
from trainflow.runs.run import Run, pair_folders_in
from trainflow.secret_values import hidden, holds_a_secret, nameless

log = logging.getLogger(__name__)

_TRAINERS = "@trainer"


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

    def work(self, status: Status, checkpoint: Path, model: Path, code: Path | None = None) -> Work:
        """A pair that is asked for again gets a new output folder, so old metrics never pass for new ones."""
        shared = _with_trainers_env(self.evaluation, self.run.experiment.trainer)
        require_filled(shared.model_dump(), f"{self.run.name}: {self.evaluation.name}")
        series = status.submission.series if status.submission else 0
        output = output_dir(self.folder, series if status.phase.is_live or status.phase.is_between_jobs else series + 1)
        checkpoint_id, evaluation, recovery = self.checkpoint_id, self.evaluation, self.run.experiment.recovery
        values = self.run.values | {"checkpoint": str(checkpoint), "model": str(model), "output_dir": str(output)}
        values |= {"step": str(checkpoint_id.step), "origin": checkpoint_id.origin, "most_metrics": str(MOST_METRICS)}
        values |= {"run_id": self.run.id}
        command, files = command_and_files(evaluation, values)
        limits = Limits(max_requeues=recovery.max_requeues, timeout=evaluation.timeout)
        code = code or self.run.folder / "code" / (read_if_there(self.folder.path.parent / DEFINITION) or {})["code"]
        env, secrets = plain_and_secret_variables(shared)
        params, secret_params = plain_and_secret_params(shared, values)
        values, secrets = values | params, secrets | secret_params
        spec = Spec(command, str(code), env, values, limits, node_local=self.run.experiment.code.node_local)
        name = f"{self.run.name}-{evaluation.name}-{checkpoint_id.name}"
        return Work(
            self.folder,
            name,
            spec,
            evaluation.resources_beside(self.run.experiment.resources),
            self.run.experiment.config_dir,
            files,
            [output],
            secrets,
            files_are_private=holds_a_secret(evaluation.params),
        )


def settings_of(run: Run, evaluation: Evaluation) -> dict[str, Any]:
    """What decides an evaluation's results. How often it runs, and on what machines, does not."""
    settings = evaluation.model_dump(include={"command", "entrypoint", "arguments", "params", "env", "like_trainer"})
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


def define_all(
    run: Run, freezer: Freezer, checkpoints: Collection[str], *, force: bool = False, are_its_own: bool = True
) -> None:
    """Make the experiment's evaluations the run's current ones, before these checkpoints are evaluated.

    Each keeps one copy of the code, so that its scores compare. It takes the code as it is now when it is new, when
    it is forced, and when it has failed on one of these checkpoints, so that a fix gets in. A failure that is not
    about to be run again changes nothing. Nor do checkpoints that are not its own change which form is current.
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
        _define(run, evaluation, code, used=time.time() if are_its_own else (known or {}).get("used", 0))


def define_new(run: Run, freezer: Freezer) -> None:
    """As `define_all`, for those of the evaluations that the run has never had."""
    for evaluation in run.experiment.evaluations:
        if not is_defined(run, evaluation):
            _define(run, evaluation, freezer.freeze(run.experiment).name, used=time.time())


def is_defined(run: Run, evaluation: Evaluation) -> bool:
    """Whether the run has had it, and with it a copy of the code."""
    return bool(read_if_there(definition_folder(run, evaluation) / DEFINITION))


def scores_of(run: Run, evaluations: Sequence[Evaluation], only: Collection[str] | None = None) -> list[Score]:
    """Those of these very forms, current or not: of the run's own checkpoints, or `only` of these, also another's."""
    folders = [folder for one in evaluations for folder in pair_folders_in(definition_folder(run, one), only)]
    scores = filter(None, (score_of(run, status) for status in observe(folders)))
    return [score for score in scores if only or not score.checkpoint.origin]


def reads_only_the_model(evaluations: Sequence[Evaluation]) -> bool:
    """Whether it is plain that none of them needs the checkpoint itself."""
    texts = [(one.command, repr((one.command, one.params, one.env))) for one in evaluations]
    return all(command and "{model}" in text and "{checkpoint}" not in text for command, text in texts)


def _with_trainers_env(evaluation: Evaluation, trainer: Trainer) -> Evaluation:
    """For `like_trainer`. In the trainer's variables, `{params.NAME}` goes on meaning the trainer's."""
    if not evaluation.like_trainer:
        return evaluation

    def renamed(name: str) -> str:
        return name.replace("params.", f"params.{_TRAINERS}.", 1)

    env = {name: PARAM.sub(lambda match: renamed(match[0]), value) for name, value in trainer.env.items()}
    changes: dict[str, Any] = {"env": env | evaluation.env}
    if env != trainer.env:
        as_typed = {renamed(name): text for name, text in trainer.params_as_typed.items()}
        changes["params"] = evaluation.params | {_TRAINERS: trainer.params}
        changes["params_as_typed"] = evaluation.params_as_typed | as_typed
    return evaluation.model_copy(update=changes)


def _define(run: Run, evaluation: Evaluation, code: str, used: float) -> None:
    definition = {"settings": hidden(settings_of(run, evaluation)), "code": code, "used": used}
    write_record(definition_folder(run, evaluation) / DEFINITION, definition)


def _comparable(settings: dict[str, Any]) -> str:
    return json.dumps(_sorted(nameless(settings)))


def _sorted(value: Any) -> Any:
    """`sort_keys` cannot compare a number with a text."""
    if isinstance(value, dict):
        return {str(key): _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(item) for item in value] if isinstance(value, list | tuple) else value
