"""`init_from`: the checkpoint of another run whose weights this one begins with. `init.json` says which it is."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any, Self

from trainflow import disk
from trainflow.advice import launch_of, option
from trainflow.config import Experiment, load_experiments
from trainflow.config.paths import location
from trainflow.config.validation import texts_in
from trainflow.curves.standing import read_standing
from trainflow.errors import InputError, TrainflowError
from trainflow.jobs.watch import Phase, Status, observe
from trainflow.records import read_if_there, write_record
from trainflow.runs.lineage import current, current_folder
from trainflow.runs.moves import read_moves
from trainflow.runs.registry import all_runs, find_run
from trainflow.runs.run import Run, read_identity

INIT = "init.json"
ORIGINAL = "original.json"
"""Names the stored run that this one reproduces."""
_GIVEN_UP = {Phase.FAILED, Phase.CANCELLED, Phase.STOPPED_EARLY}


class Kind(StrEnum):
    RUN = "run"
    STORE = "store"
    PATH = "path"
    """Of no run, so it is read where it is."""


@dataclass(frozen=True)
class Init:
    """What `init_from` was found to mean. It keeps that meaning, whatever is launched under that name later."""

    text: str
    kind: Kind
    source: str
    """The run's folder, the URL or the path."""
    step: int | None = None
    """None is the last, until that is known."""
    path: str = ""
    """What `{init_from}` stands for, once the checkpoint is here."""
    url: str = ""
    """The other run's place in its store, which outlasts its folder."""

    @property
    def lacks_its_run(self) -> bool:
        """It has come from a store, and the other run has yet to be looked for at this site."""
        return self.kind is Kind.STORE and bool(self.url)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(
            fields["text"],
            Kind(fields["kind"]),
            fields["source"],
            fields["step"],
            fields["path"],
            fields.get("url", ""),
        )

    def __str__(self) -> str:
        return self.source if self.step is None else f"{self.source}@{self.step}"


def read_init(run: Run) -> Init | None:
    """None too where the run's settings have named another since."""
    if not run.experiment.init_from or not (fields := read_if_there(run.folder / INIT)):
        return None
    return Init.from_json(fields) if fields["text"] == run.experiment.init_from else None


def write_init(run: Run, init: Init) -> None:
    write_record(run.folder / INIT, asdict(init))


def find_inits(runs: Sequence[Run], beside: Sequence[Run] = ()) -> dict[Path, Init]:
    """For those of these runs that have an `init_from`, by folder. It may name one that is launched `beside` them."""
    found: dict[object, Init] = {}
    inits, runs_here = {}, cache(all_runs)
    for run in runs:
        if text := run.experiment.init_from:
            key = text, run.experiment.config_dir, run.folder.parent
            meant = found[key] = read_init(run) or found.get(key) or _find(run, text, beside)
            inits[run.folder] = _with_its_run(run, meant, runs_here()) if meant.lacks_its_run else meant
    for folder in inits:
        chain = [folder]
        while (init := inits.get(chain[-1])) and len(chain) <= len(inits):
            chain.append(Path(init.source))
            if chain[-1] == folder:
                raise InputError(f"init_from: {' waits for '.join(one.name for one in chain)}. Name an earlier run.")
    return inits


def unused_init_warning(experiment: Experiment) -> list[str]:
    """A trainer that is not given it trains from nothing, and says nothing."""
    trainer = experiment.trainer
    is_used = trainer.entrypoint or any("{init_from}" in text for text in texts_in(trainer.model_dump(mode="json")))
    if not experiment.init_from or is_used:
        return []
    return [
        f"init_from: nothing in the trainer of {experiment.name} names {{init_from}}. Unless that reads "
        "TRAINFLOW_INIT_FROM, it will train from nothing. Add it to trainer.start_args."
    ]


def why_wait(init: Init, status: Status) -> str | None:
    """Given how the other run stands. Raises InputError if that will not get there."""
    parent = Run.open(Path(init.source))
    goal = "finish" if init.step is None else f"reach step {init.step}"
    if status.phase is Phase.FINISHED or (init.step is not None and _newest_step(parent, status) >= init.step):
        return None
    if status.phase is Phase.DROPPED:
        raise InputError(
            f"init_from: {parent.name} is dropped. Take that back first (trainflow drop --undo "
            f"{shlex.quote(init.source)}), or name a step that it has, as in {parent.name}@STEP."
        )
    if status.phase in _GIVEN_UP:
        raise InputError(
            f"init_from: {parent.name} has {status.phase}, and did not {goal}. Go on with it first "
            f"({launch_of(Path(init.source), option('--retry'))}), "
            f"or name a step that it has, as in {parent.name}@STEP."
        )
    return f"for {parent.name} to {goal}" + ", and that is stopped" * (status.phase is Phase.STOPPED)


def ancestors(run: Run) -> Iterator[dict[str, object]]:
    """What it came from, and what that came from, as far as their folders are there."""
    seen = {run.folder}
    if original := read_if_there(run.folder / ORIGINAL):
        yield {"run": run.name, "how": "reproduce", "source": original["url"], "step": None}
    while True:
        init, origin = read_init(run), run.identity.origin
        if origin:
            source = origin.folder
            yield {"run": run.name, "how": "from", "source": source, "step": origin.step}
        elif init:
            source = init.source
            yield {"run": run.name, "how": "init_from", "source": source, "step": init.step}
        if not (origin or (init and init.kind is Kind.RUN)) or Path(source) in seen:
            return
        seen.add(Path(source))
        try:
            run = Run.open(Path(source))
        except (TrainflowError, OSError):
            return


def place_in(text: str, base: Path) -> tuple[str, str, int | None]:
    """The name that an `init_from` has, that name as a path or a URL, and its step."""
    name, step = text, None
    try:
        # A kept version of a rolling file has an @ in its own name.
        if (named := re.fullmatch(r"(.+?)\s*@\s*(\d[\d_,]*)", text)) and not disk.exists(Path(location(text, base))):
            name, step = named[1], int(re.sub(r"\D", "", named[2]))
        return name, location(name, base), step
    except ValueError as error:
        raise InputError(f"init_from: {error}") from None


def _with_its_run(run: Run, init: Init, runs_here: Sequence[Run]) -> Init:
    """By its URL, since its name may mean another run here. Of two folders of one run, the later owns it."""
    folders = [one.folder for one in runs_here if one.store_url == init.url]
    if folders and (init.step is None or not run.jobs.has_saved()):
        return replace(init, kind=Kind.RUN, source=str(max(folders, key=lambda folder: len(read_moves(folder)))))
    if init.step is None:
        raise InputError(
            f"init_from: {run.name} waits for {init.url} to finish, and that run is not here. Launch both with "
            "--take-over, or name one of its steps, as in URL@STEP."
        )
    return replace(init, url="")


def _find(run: Run, text: str, beside: Sequence[Run]) -> Init:
    name, place, step = place_in(text, run.experiment.config_dir)
    path = Path(place)
    if "://" in place or _is_in_a_store(path):
        return Init(text, Kind.STORE, place, step)
    if parent := _run_at(path, beside) or (None if disk.exists(path) else _run_named(run, name, beside)):
        return _of_run(text, parent, step, is_beside=parent in beside)
    if step is not None:
        raise InputError(f"init_from: {path} is no run's folder or store, so it has no step {step}. Leave that out.")
    return _of_path(text, path)


def _is_in_a_store(path: Path) -> bool:
    homes = path, *path.parents[:2]
    return any(disk.is_dir(home / "manifests") and disk.is_file(home / "owner.json") for home in homes)


def _run_at(path: Path, beside: Sequence[Run]) -> Run | None:
    """The run of this folder, or of this experiment file."""
    folder = path
    if path.suffix.lower() in {".yaml", ".yml"} and disk.is_file(path):
        first, *others = load_experiments([path])
        if others:
            raise InputError(f"init_from: {path} describes {1 + len(others)} runs. Name one by its folder.")
        # This very launch may be about to make the file mean a new run.
        if found := next((run for run in beside if Path(run.identity.base) == first.run_dir), None):
            return found
        folder = current(first).run_dir
    if found := next((run for run in beside if run.folder == folder), None):
        return found
    if folder != path and not read_identity(folder):
        raise InputError(f"init_from: {path} has not been launched. Launch it first, or together with this one.")
    return Run.open(folder) if read_identity(folder) else None


def _run_named(run: Run, name: str, beside: Sequence[Run]) -> Run:
    """One of the same launch, or beside this run's folder, before any other of the user's."""
    if len(same_launch := [other for other in beside if name in (other.name, other.experiment.name)]) == 1:
        return same_launch[0]
    if "/" not in name and (neighbour := _run_at(current_folder(run.folder.parent / name), beside)):
        return neighbour
    missing = f"init_from: there is no {run.experiment.config_dir / name}, and no run of that name."
    if "/" in name:
        raise InputError(f"{missing} Correct the path.")
    try:
        return find_run(name)
    except InputError as error:
        raise InputError(f"{missing} {error}" if "No run" in str(error) else f"init_from: {error}") from None


def _of_run(text: str, parent: Run, step: int | None, *, is_beside: bool) -> Init:
    init = Init(text, Kind.RUN, str(parent.folder), step, url=parent.store_url)
    if step is not None and parent.final_step and step > parent.final_step and not is_beside:
        raise InputError(f"init_from: the plan of {parent.name} ends at step {parent.final_step}, before step {step}.")
    if not is_beside:
        [status] = observe([parent.jobs])
        if step is None and status.phase is Phase.STOPPED:  # Its user has said that this is far enough.
            return replace(init, step=_newest_step(parent, status))
        why_wait(init, status)
    return init


def _of_path(text: str, path: Path) -> Init:
    """One of a run's checkpoints may be pruned, so it counts as that run at its step."""
    real = path.resolve()
    for run in all_runs():
        if real.is_relative_to(run.experiment.checkpoint_dir.resolve()):
            for checkpoint in reversed(run.scanner().complete(ended=True)):
                if real in (checkpoint.path.resolve(), checkpoint.trainers_path.resolve()):
                    return Init(text, Kind.RUN, str(run.folder), checkpoint.step, url=run.store_url)
    return Init(text, Kind.PATH, str(path), None, str(path))


def _newest_step(run: Run, status: Status) -> int:
    """Of a checkpoint that the run will not be rolled back from."""
    if not status.phase.is_over and run.experiment.recovery.on_divergence != "notify":
        standing = read_standing(run.jobs)
        if standing.step is not None and not standing.problem:
            return standing.proven or 0
    steps = [attempt.last_step or 0 for attempt in status.attempts[-1:]]
    with suppress(TrainflowError):
        steps += [one.step for one in run.scanner().complete(ended=status.phase.is_over)]
    return max(steps, default=0)
