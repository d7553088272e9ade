"""A shell's own folder, which stands in for its run's: a copy of the code, and the newest checkpoint to resume from."""

import getpass
import logging
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints import Checkpoint, CheckpointGone
from trainflow.config.experiment import Experiment
from trainflow.config.params import filled_params
from trainflow.config.program import Trainer
from trainflow.config.resources import Resources
from trainflow.errors import InputError
from trainflow.jobs.batch import RUNNER, node_runner
from trainflow.jobs.folder import JobFolder, Submission
from trainflow.jobs.spec import Nodes
from trainflow.jobs.watch import observe
from trainflow.jobs.work import Work, executor_of
from trainflow.node.shell import RECORD
from trainflow.placeholders import fill, has_placeholder
from trainflow.processes import Process
from trainflow.records import write_record
from trainflow.runs.code import Freezer
from trainflow.runs.preparing import code_in_use
from trainflow.runs.run import Run
from trainflow.runs.seeding import copy_in
from trainflow.runs.training import require_training_secrets, trainer_work, training_values
from trainflow.stored.sites import rebased

log = logging.getLogger(__name__)

LARGEST_COPY = 2**30
"""A larger checkpoint is linked to, unless its trainer overwrites it."""


@contextmanager
def scratch_folder(run: Run, *, keep: bool) -> Iterator[Path]:
    """Inside the run's, which alone is sure to be on the nodes and in their container. No scan or sync looks there."""
    folder = run.folder / ".trainflow" / "shells" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    try:
        disk.make_folder(folder.parent)
        folder.mkdir(mode=0o700)
    except OSError as error:
        raise InputError(
            f"{folder.parent}: {error.strerror}. A shell needs a run whose folder you can write to."
        ) from None
    try:
        yield folder
    finally:
        if keep:
            log.info("What the shell wrote is in %s. Delete it when you are done.", folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)


def prepare_scratch(
    run: Run, scratch: Path, resources: Resources, command: Sequence[str], *, train: bool, new_code: bool
) -> Work:
    """Write all that the node runner needs there."""
    require_training_secrets(run)
    places = _stand_ins(run, scratch)
    own = Run(_moved(run.experiment, places), run.identity)
    for place in own.experiment.checkpoint_dir, *(place.parent for place in places.values()):
        disk.make_folder(place)
    code = run.experiment.code if new_code else run.experiment.code.model_copy(update={"root": code_in_use(run)})
    copy = Freezer([run.experiment] if new_code else []).freeze(own.experiment.model_copy(update={"code": code}))
    resumed = _give_newest_checkpoint(run, own)
    # With the run's own id, W&B or MLflow would take this for the run.
    values = training_values(run) | {"run_id": f"{run.id}-shell-{scratch.name}"}
    values |= {"run_dir": str(scratch), "checkpoint_dir": str(own.experiment.checkpoint_dir)}
    work = replace(trainer_work(own, copy, values), name=f"{run.name}-shell", resources=resources)
    _write_submission(work)
    record = {
        "command": list(command),
        "train": train,
        "read_only": list(map(str, _read_only(run, places))),
        "attempt": run.jobs.last("attempt") + 1 if resumed else 1,
        "resume_from": str(resumed.trainers_path) if resumed else "",
        "step": resumed.step if resumed else 0,
    }
    write_record(scratch / RECORD, record)
    (scratch / RUNNER).write_bytes(node_runner())
    start = f"a copy of {resumed.name}, to resume from" if resumed else "no checkpoint, since the run has none here"
    source = code.root if new_code else f"code/{code.root.name}"
    log.info("%s: one rank, with a copy of %s, and %s. It writes to %s", run.name, source, start, scratch)
    return work


def _stand_ins(run: Run, scratch: Path) -> dict[Path, Path]:
    """Where a shell writes in place of each place that the run's trainer writes to. The longest comes first."""
    experiment, places = run.experiment, {run.folder: scratch}
    if not experiment.checkpoint_dir.is_relative_to(run.folder):
        places[experiment.checkpoint_dir] = scratch / "checkpoints"
    for text in filter(None, [experiment.metrics.tensorboard, experiment.metrics.jsonl]):
        path = Path(fill(text, {"config_dir": experiment.config_dir}))
        is_its_own = not any(one.is_relative_to(path) for one in (run.folder, experiment.config_dir))
        is_outside = path.is_absolute() and not any(map(path.is_relative_to, places))
        if is_its_own and is_outside and not has_placeholder(str(path)):
            places[path] = scratch / "metrics" / path.name
    places |= {path.resolve(): stand_in for path, stand_in in places.items()}
    return dict(sorted(places.items(), key=lambda pair: -len(pair[0].parts)))


def _moved(experiment: Experiment, places: dict[Path, Path]) -> Experiment:
    """Also the paths that its trainer's settings have written out."""
    roots, trainer = list(places.items()), experiment.trainer
    settings = trainer.model_dump()
    settings = rebased(filled_params(settings, {"config_dir": str(experiment.config_dir)}), roots)
    checkpoints = experiment.checkpoints.model_copy(
        update={"dir": Path(rebased(str(experiment.checkpoint_dir), roots))}
    )
    changes = {"run_dir": places[experiment.run_dir], "checkpoints": checkpoints}
    return experiment.model_copy(update=changes | {"trainer": Trainer.model_validate(settings)})


def _read_only(run: Run, places: dict[Path, Path]) -> list[Path]:
    linked = [Path(entry.path) for entry in disk.entries(run.folder) if entry.is_symlink()]
    store = [Path(url)] if (url := run.store_url.removeprefix("file://")).startswith("/") else []
    return list(dict.fromkeys(path.resolve() for path in (*places, run.experiment.checkpoint_dir, *linked, *store)))


def _give_newest_checkpoint(run: Run, own: Run) -> Checkpoint | None:
    """In the shell's checkpoint folder, since many trainers resume only from where they save."""
    is_live = observe([run.jobs])[0].phase.is_live
    try:
        return _give(run.scanner().complete(ended=not is_live), own)
    except (CheckpointGone, FileNotFoundError):  # The live job has saved another, and deleted this.
        return _give(run.scanner().complete(ended=not is_live), own)


def _give(checkpoints: Sequence[Checkpoint], own: Run) -> Checkpoint | None:
    if not checkpoints:
        return None
    newest = checkpoints[-1]
    is_large = sum(path.stat().st_size for path in newest.files().values()) > LARGEST_COPY
    if is_large and newest.is_rolling:
        log.info("Copying %s, since its trainer overwrites it", newest.name)
    given = copy_in(newest, own, os.symlink if is_large and not newest.is_rolling else shutil.copy2)
    own.scanner().make_newest(given)
    return given


def _write_submission(work: Work) -> None:
    """Among the shell's own records. It is what the node runner makes an environment of."""
    values = {"python": work.resources.python or sys.executable, **work.spec.values}
    for name, text in work.files.items():
        (path := work.folder.path / name).write_text(text, encoding="utf-8")
        values[path.stem] = str(path)
    submission = Submission(
        number=1,
        series=1,
        token="",
        job_name=work.name,
        index=0,
        executor=executor_of(work.resources),
        user=getpass.getuser(),
        submitter=Process.of(os.getpid()),
        created=time.time(),
        tasks=1,
        gpus=work.resources.total_gpus,
        time_limit=None,
        spec=replace(work.spec, values=values, nodes=Nodes()),
    )
    JobFolder(work.folder.path).add_submission(submission)
