"""Going on with a stored run in a folder here. All that can be refused is, before its ownership passes."""

import logging
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainflow import disk
from trainflow.advice import option
from trainflow.config.document import dump_document
from trainflow.config.experiment import Experiment
from trainflow.config.signature import signature
from trainflow.errors import InputError, TrainflowError
from trainflow.evaluations.pairs import settings_of
from trainflow.evaluations.scores import DEFINITION
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.submit import check_resources
from trainflow.jobs.watch import Phase, observe
from trainflow.processes import Process
from trainflow.records import read_record, write_record
from trainflow.runs.changing import needs_consent
from trainflow.runs.launch import require_usable
from trainflow.runs.lineage import Successor, add_successor, last_successor
from trainflow.runs.moves import RunMove, add_move, forget_taken_over, read_moves
from trainflow.runs.ownership import inheritable_claims
from trainflow.runs.registry import register
from trainflow.runs.run import CONFIG, RECORD, Run, is_folder_of, read_identity
from trainflow.runs.training import require_training_secrets
from trainflow.secret_values import hidden
from trainflow.store.errors import NotFound
from trainflow.store.owner import Owner
from trainflow.stored.closing import close, fill_gaps
from trainflow.stored.code import fetch_code
from trainflow.stored.files import fetch, fetch_log
from trainflow.stored.life import SILENT_SECONDS, last_word
from trainflow.stored.saving import save_run
from trainflow.stored.settings import Comparison, compare, last_code, plan_path
from trainflow.stored.sites import Sites
from trainflow.stored.starting_points import init_here
from trainflow.stored.stored_run import StoredRun

log = logging.getLogger(__name__)

_ON_A_MOUNT = ".trainflow-moves"


@dataclass(frozen=True)
class TakeOver:
    """A stored run, and the folder and the settings that it is to go on with."""

    stored: StoredRun
    experiment: Experiment
    base: Path
    """The folder that its config names."""
    was_asked_for: bool = True
    """Otherwise a plain launch has found that its folder is gone."""
    is_of_a_config: bool = False
    """Otherwise it was named by its URL or its folder, which says nothing of what a config here is to mean."""

    @property
    def folder(self) -> Path:
        return self.experiment.run_dir

    @property
    def is_done(self) -> bool:
        return is_folder_of(self.stored.owner.owner, self.folder)

    @property
    def step(self) -> int:
        """Of the store's newest checkpoint, or 0."""
        return self.stored.checkpoints[-1].step if self.stored.checkpoints else 0

    @property
    def is_finished(self) -> bool:
        """And the store has its last checkpoint."""
        records = self.stored.require_records()
        last = [records.files[f"jobs/attempt-{number}.json"] for number in records.numbers("jobs/attempt-")[-1:]]
        return self.stored.summary.state is Phase.FINISHED and all((one["last_step"] or 0) <= self.step for one in last)

    def compare(self) -> Comparison:
        comparing = partial(compare, self.stored, self.experiment, has_moved=self.was_asked_for)
        if self.is_finished and not (found := comparing(needs_data=False)).changes:
            return found
        return comparing(needs_data=True)


def check(take_over: TakeOver, *, accept_changes: bool = False, force: bool = False) -> Comparison:
    """Raises InputError, and changes nothing."""
    stored, experiment = take_over.stored, take_over.experiment
    if not force:
        _require_silent(take_over)
        _require_its_checkpoints(take_over)
    _require_room(take_over)
    inheritable_claims(experiment, stored.owner, stored.present_owners)
    check_resources(experiment.resources)
    comparison = take_over.compare()
    if comparison.changes or not take_over.is_finished:
        require_training_secrets(Run(experiment, stored.identity))
    if not accept_changes and needs_consent(comparison.accepted, experiment, comparison.changes):
        lines = "".join(f"\n  {line}" for line in comparison.changes)
        raise InputError(
            f"{stored.url} holds a run with other settings:{lines}\n"
            f"To go on with these, add {option('--accept-changes')}. "
            f"For another run, give it another name, or start anew with {option('--fresh')}."
        )
    return comparison


def carry_out(take_over: TakeOver) -> Run:
    """Make the folder, whose run.json appears last. If this is killed, the same launch does it again."""
    stored, folder, old = take_over.stored, take_over.folder, take_over.stored.owner
    mark = f"{signature(take_over.experiment)}-{secrets.token_hex(4)}"
    new = Owner(f"{folder}@{mark}", old.number + 1, [*old.earlier, old.owner], time.time(), Process.of(os.getpid()))
    with staging(folder) as staged:
        move = _stage(take_over, new, staged)
        stored.store.pass_on(old, new)
        for claim in inheritable_claims(take_over.experiment, old, stored.present_owners):
            claim.unlink(missing_ok=True)
        identity = read_identity(staged)
        assert identity
        _install(take_over, staged, Run(take_over.experiment, identity))
    run = Run(take_over.experiment, identity)
    run.write_config()
    register(run)
    with suppress(TrainflowError):  # Its flow does so again.
        save_run(stored.store, new, run, is_attended=True)
    log.info("%s: %s. The store's newest checkpoint is of step %d.", run.name, move, move.step)
    for line in move.paths:
        log.info("%s: taken for the same, at this site: %s", run.name, line)
    if (word := last_word(stored, folder)) and take_over.was_asked_for:
        log.warning(
            "%s: when %s was last heard of, %s. A job there can no longer publish, and trains on until a flow there "
            "or `trainflow cancel` ends it.",
            *(run.name, move.source, word.what),
        )
    return run


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder on the same disk, which is removed with whatever is left in it."""
    disk.make_folder(staged := _beside(folder.resolve()) / ".trainflow" / f".{secrets.token_hex(4)}")
    try:
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _require_silent(take_over: TakeOver) -> None:
    stored = take_over.stored
    if not (word := last_word(stored, take_over.folder)):
        return
    age = max(0, time.time() - word.time)
    place = stored.last_folder if stored.summary.number == stored.owner.number else stored.owner.folders[-1]
    seen = f"{age / 60:.0f} min ago, {word.what}"
    if age < SILENT_SECONDS:
        quoted = shlex.quote(str(place))
        raise InputError(
            f"{stored.url} shows signs of life in {stored.owner}: {seen}. End it there with `trainflow stop {quoted}`, "
            f"and let its flow end or run `trainflow publish {quoted}`. "
            f"If that site is lost, launch with {option('--take-over')} "
            f"once it has been silent for {SILENT_SECONDS // 60} min, "
            f"or at once with {option('--take-over')} {option('--force')}."
        )
    if not take_over.was_asked_for:
        raise InputError(
            f"{stored.url} has this run, which may still be training on another machine: {seen}. "
            f"To go on with it here, add {option('--take-over')}."
        )


def _require_its_checkpoints(take_over: TakeOver) -> None:
    stored = take_over.stored
    has_saved = stored.require_records().files.get("jobs/saved.json", {}).get("saved")
    if has_saved and not stored.identity.origin and not _has_a_start(take_over):
        raise InputError(
            f"{stored.name} has had checkpoints, and none has reached {stored.url}. Publish them from {stored.owner} "
            f"first. To train from the start, launch with {option('--fresh')}, "
            f"or under its own name with {option('--take-over')} {option('--force')}."
        )


def _has_a_start(take_over: TakeOver) -> bool:
    stored = take_over.stored
    return bool(stored.checkpoints or Run(take_over.experiment, stored.identity).scanner().complete(ended=True))


def _require_room(take_over: TakeOver) -> None:
    folder, jobs = take_over.folder, JobFolder(take_over.folder)
    if (identity := read_identity(folder)) and identity.owner not in take_over.stored.owner.earlier:
        raise InputError(
            f"run_dir: {folder} holds another run. Choose another folder, with {option('--set', 'run_dir=FOLDER')}."
        )
    if not jobs.last("submission") and not identity:
        require_usable(folder)
    elif (status := observe([jobs])[0]).phase.is_live:
        raise InputError(f"{folder} is still {status}. End that first: trainflow cancel {shlex.quote(str(folder))}")


def _stage(take_over: TakeOver, owner: Owner, staged: Path) -> RunMove:
    stored, experiment, jobs = take_over.stored, take_over.experiment, JobFolder(staged)
    records, comparison = stored.require_records(), take_over.compare()
    stored.lay_out(staged)
    fill_gaps(jobs, stored)
    close(jobs, stored)
    if jobs.has_saved() and not _has_a_start(take_over):
        log.warning("%s: none of its checkpoints reached the store, so it trains from its start.", stored.name)
        jobs.note_saved(False)
    for path, key in records.plans.items():
        fetch(stored.store, key, staged / path)
    if comparison.plan:
        write_record(staged / plan_path(stored), comparison.plan)
    for number, code in records.code.items():
        fetch_code(stored.store, code, staged / "code" / number, experiment.code.root)
    disk.make_folder(staged / "code")
    with suppress(NotFound):
        fetch_log(stored.store, "logs/job.log", jobs.job_log)  # The next job adds to it.
    stored.lay_out_curve(staged)
    _update(staged / records.accepted_in, settings=dump_document(comparison.accepted.resolved()))
    identity = {"owner": owner.owner, "name": stored.name, "base": str(take_over.base)}
    _update(staged / RECORD, **identity)
    _move_evaluations(take_over, staged)
    init_here(stored, staged, experiment)
    if not last_code(stored):
        log.warning("%s: the store lacks its last code, so it goes on with %s.", stored.name, experiment.code.root)
    source = str(stored.last_folder)
    move = RunMove(
        number=max((one.number for one in read_moves(staged)), default=0) + 1,
        time=time.time(),
        step=take_over.step,
        source=source,
        folder=str(take_over.folder),
        paths=comparison.paths,
        submissions=jobs.last("submission"),
        attempts=jobs.last("attempt"),
        identity=identity,
    )
    add_move(staged, move)
    return move


def _move_evaluations(take_over: TakeOver, staged: Path) -> None:
    """One whose paths have only moved keeps its scores."""
    if not take_over.was_asked_for:
        return
    run = Run(take_over.experiment, take_over.stored.identity)
    sites = Sites(take_over.stored.last_experiment(), run.experiment)
    for evaluation in run.experiment.evaluations:
        wanted = hidden(settings_of(run, evaluation))
        place = {key: value for key, value in wanted.items() if key == "checkpoint_dir"}
        for path in disk.glob(staged / "evaluations" / evaluation.name, f"*/{DEFINITION}"):
            settings = {key: value for key, value in read_record(path)["settings"].items() if key != "checkpoint_dir"}
            _update(path, settings=sites.moved(settings, wanted) | place)


def confirm(take_over: TakeOver) -> None:
    """For one that is done."""
    forget_taken_over(take_over.folder)
    _point_at(take_over)


def _point_at(take_over: TakeOver) -> None:
    """Have its config refer to it, if it is a successor."""
    base, suffix = take_over.base, take_over.stored.suffix
    last = last_successor(base)
    if not take_over.is_of_a_config and (last or read_identity(base)):
        return
    if take_over.folder == Path(f"{base}-{suffix}") and (not last or last.suffix != suffix):
        add_successor(base, Successor(last.number + 1 if last else 1, suffix, take_over.stored.identity.origin))


def _install(take_over: TakeOver, staged: Path, run: Run) -> None:
    folder, stored = take_over.folder.resolve(), take_over.stored
    before = _beside(folder) / f"{folder.name}.before-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    has_had_it = take_over.folder in stored.owner.folders or run.jobs.last("submission")
    disk.make_folder(folder)
    # It may have trained on after it had lost the run. Two sites may have the same path.
    has_lost_it = (old := read_identity(folder)) is not None and old.owner not in stored.present_owners
    if has_lost_it or (has_had_it and stored.last_folder != take_over.folder):
        in_the_way = {entry.name for entry in disk.entries(folder)} - {_ON_A_MOUNT}
    else:
        in_the_way = {entry.name for entry in disk.entries(staged)} - {"logs"} | {CONFIG}
    for name in sorted(in_the_way, key=lambda name: name != RECORD):
        _make_way(folder / name, before)
    if disk.exists(before):
        log.warning("%s: what was left of its earlier time here is now in %s", stored.name, before)
    for log_file in filter(disk.is_file, disk.glob(staged, "logs/**/*")):
        if not disk.exists(dest := folder / log_file.relative_to(staged)):
            disk.make_folder(dest.parent)
            shutil.move(log_file, dest)  # `logs` is often a link to another disk.
    for name in {entry.name for entry in disk.entries(staged)} - {RECORD, "logs"}:
        (staged / name).rename(folder / name)
    stored.set_aside_in(run.scanner())
    _point_at(take_over)
    (staged / RECORD).rename(folder / RECORD)
    disk.sync_folder(folder)


def _beside(real: Path) -> Path:
    """A folder on the same disk."""
    return real / _ON_A_MOUNT if real.is_mount() else real.parent


def _make_way(path: Path, before: Path) -> None:
    """A purge leaves its folders behind, and may have spared some files."""
    if disk.is_dir(path) and not disk.is_symlink(path) and all(map(disk.is_dir, disk.glob(path, "**/*"))):
        shutil.rmtree(path)
    elif disk.exists(path, follow_links=False):
        disk.make_folder(before)
        path.rename(before / path.name)


def _update(path: Path, **fields: object) -> None:
    write_record(path, read_record(path) | fields)
