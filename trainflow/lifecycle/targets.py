"""Which runs and checkpoints `evaluate` is asked for."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainflow import disk
from trainflow.advice import is_for_a_form, option
from trainflow.checkpoints import Checkpoint, identify
from trainflow.config import Experiment, load_experiments, vjepa
from trainflow.config.paths import existing_location, existing_path, naming, trim
from trainflow.errors import InputError
from trainflow.evaluations.pairs import is_defined
from trainflow.evaluations.scores import CheckpointId
from trainflow.jobs.submit import check_resources
from trainflow.jobs.watch import observe
from trainflow.lifecycle.keys import made_with
from trainflow.lifecycle.later_evaluations import has_had, how_to_take_up
from trainflow.runs.code import Freezer
from trainflow.runs.command_checks import CommandChecks
from trainflow.runs.lineage import current
from trainflow.runs.ownership import require_original
from trainflow.runs.run import Identity, Run, read_identity
from trainflow.store.backend import Access
from trainflow.store.errors import NotFound
from trainflow.store.manifest import Manifest, escape, export_name
from trainflow.store.run_store import RunStore


@dataclass(frozen=True)
class Target:
    """A checkpoint that was asked for: on this disk, or at a URL."""

    id: CheckpointId
    checkpoint: Checkpoint | None = None
    url: str | None = None
    export_url: str | None = None


def runs_to_evaluate(config: Path, overrides: Sequence[str], use_fname_as_folder: bool = False) -> list[Run]:
    """The config's runs, launched or not."""
    with naming("config"):
        config = existing_path(config)
    if disk.is_dir(config):
        runs = [Run.open(config, overrides)]
    else:
        runs = [_run_of(current(one), overrides) for one in load_experiments([config], overrides, use_fname_as_folder)]
    for run in runs:
        require_original(run)
        if not run.experiment.evaluations:
            raise InputError(f"{config} has no `evaluations`. Add one, with a name and a command.")
        for evaluation in run.experiment.evaluations:
            if evaluation.resources:
                check_resources(evaluation.resources_beside(run.experiment.resources))
    return runs


def evaluation_warnings(runs: Sequence[Run], config: Path, overrides: Sequence[str], *, force: bool) -> list[str]:
    """Raises InputError for a command that is sure to fail. One that has run before keeps its copy of the code."""
    config = existing_path(config)
    checks, warnings = CommandChecks(Freezer([run.experiment for run in runs]), [config], overrides), []
    for run in runs:
        names = [one.name for one in run.experiment.evaluations if force or not is_defined(run, one)]
        checks.add_evaluations(run, names)
        if read_identity(run.folder) and (later := _left_to_pretrain(run)):
            what = f"{run.name} is still training, and its later checkpoints will not get {', '.join(later)}."
            warnings.append(f"{what} {how_to_take_up(config)}")
    return [*checks.warnings(), *warnings[:1]]


def _left_to_pretrain(run: Run) -> list[str]:
    """The evaluations that a live run was not launched with."""
    launched = Run.open(run.folder)
    names = [one.name for one in run.experiment.evaluations if not has_had(launched, one)]
    return names if names and not observe([run.jobs])[0].phase.is_over else []


def require_some(found: Mapping[Run, Sequence[Target]]) -> None:
    """Raises InputError if none of these runs has a checkpoint."""
    if not any(found.values()):
        run = next(iter(found))
        where = f"{run.experiment.checkpoint_dir} or {run.store_url}"
        raise InputError(
            f"There is no complete checkpoint in {where}. Name any other with {option('--checkpoint', 'PATH')}."
        )


def find_targets(run: Run, which: str | None, access: Access | None) -> list[Target]:
    """`which` is `latest`, `all`, a step, a checkpoint's name, a path or a URL. Newest first."""
    which = trim(which or "") or vjepa.named_checkpoint(run.experiment) or "latest"
    if which not in {"latest", "all"} and not which.isdecimal():
        if "/" not in which and (named := _named(run, which, access)):
            return named
        with naming(option("--checkpoint")):
            which = existing_location(which)
        is_stored = "://" in which or disk.is_dir(Path(which, "manifests"))
        return [_at_url(run, which, access) if is_stored else _at_path(run, Path(which))]
    own = _own(run, lambda: RunStore(run.store_url, access), int(which) if which.isdecimal() else None)
    if which.isdecimal():
        steps = ", ".join(map(str, sorted(target.id.step for target in own)[-10:])) or "none"
        if not (own := [target for target in own if target.id.step == int(which)]):
            raise InputError(
                f"{option('--checkpoint')}: {run.name} has no checkpoint of step {which}. Its last are: {steps}."
            )
    return own if which == "all" else own[:1]


def usable_export(run: Run, target: Target, access: Access | None) -> str | None:
    """The URL of a stored checkpoint's export, unless that is not what the run's settings would make of it."""
    if target.export_url == target.url:
        return target.url  # The export itself was asked for.
    if not (settings := run.experiment.checkpoints.convert) or not target.export_url:
        return None
    if target.id.origin:
        return target.export_url
    manifest = RunStore(run.store_url, access).manifest(export_name(target.id.name))
    return target.export_url if manifest and manifest.made_with in ("", made_with(settings)) else None


def _run_of(experiment: Experiment, overrides: Sequence[str]) -> Run:
    """A run that was launched keeps its own trainer, checkpoints and store, and takes the file's evaluations."""
    if not read_identity(experiment.run_dir) or vjepa.only_evaluates(experiment):
        return Run(experiment, read_identity(experiment.run_dir) or Identity.of(experiment))
    run = Run.open(experiment.run_dir, [one for one in overrides if one.startswith("store.")])
    # A file of evaluations alone does not describe the run, so its silence is no wish for the defaults.
    given = {"convert", "best"} if experiment.has_trainer else experiment.checkpoints.model_fields_set
    checkpoints: dict[str, object] = {
        name: getattr(experiment.checkpoints, name) for name in ("convert", "best") if name in given
    }
    changes = {name: getattr(experiment, name) for name in ("evaluations", "code", "config_dir")}
    changes["checkpoints"] = run.experiment.checkpoints.model_copy(update=checkpoints)
    return Run(run.experiment.model_copy(update=changes), run.identity)


def _own(run: Run, open_store: Callable[[], RunStore], step: int | None) -> list[Target]:
    local = {one.name: one for one in _local(run)}
    are_others = _names_another_folder(run)
    targets = [_others(one) if are_others else Target(CheckpointId(one.name, one.step), one) for one in local.values()]
    if all(one.step != step for one in local.values()):
        store, set_aside = open_store(), run.scanner().aside.set_aside()
        published = store.published()
        manifests = store.manifests(exports=False, among=published.keys() - set(map(escape, {*local, *set_aside})))
        targets += [_stored(store, manifest, published) for manifest in manifests]
    return sorted(targets, key=lambda target: (target.id.step, target.id.name), reverse=True)


def _named(run: Run, name: str, access: Access | None) -> list[Target]:
    """The run's own checkpoint of this name, as its tables show it. What the current folder has comes first."""
    if not is_for_a_form() and disk.exists(Path(name)):
        return []
    step = next((one.step for one in _local(run) if one.name == name), None)
    return [one for one in _own(run, lambda: RunStore(run.store_url, access), step) if one.id.name == name]


def _names_another_folder(run: Run) -> bool:
    """Whether an override has put other checkpoints in place of those of a run that was launched."""
    if not read_identity(run.folder):
        return False
    return Run.open(run.folder).experiment.checkpoint_dir.resolve() != run.experiment.checkpoint_dir.resolve()


def _local(run: Run) -> list[Checkpoint]:
    return run.scanner().complete(ended=not observe([run.jobs])[0].phase.is_live)


def _stored(store: RunStore, manifest: Manifest, published: Mapping[str, str]) -> Target:
    export = export_name(manifest.name)
    export_url = store.url_of(export) if escape(export) in published else None
    return Target(CheckpointId(manifest.name, manifest.step), None, store.url_of(manifest.name), export_url)


def _at_path(run: Run, path: Path) -> Target:
    checkpoint = identify(path)
    for own in [] if _names_another_folder(run) else _local(run):
        if own.path.resolve() == checkpoint.path.resolve():
            return Target(CheckpointId(own.name, own.step), own)
    return _others(checkpoint)


def _others(checkpoint: Checkpoint) -> Target:
    return Target(_other(checkpoint.name, checkpoint.step, str(checkpoint.path), checkpoint.fingerprint()), checkpoint)


def _at_url(run: Run, url: str, access: Access | None) -> Target:
    try:
        store, manifest = RunStore.find(url, access)
    except NotFound as error:
        raise InputError(f"{option('--checkpoint')}: {error}") from None
    stored, url = _stored(store, manifest, store.published()), store.url_of(manifest.name)
    if store.url == RunStore(run.store_url, access).url and not manifest.is_export:
        local = next((one for one in _local(run) if one.name == manifest.name), None)
        return Target(CheckpointId(local.name, local.step), local) if local else stored
    other = _other(Path(manifest.name).name, manifest.step, url, manifest.published)
    return Target(other, None, url, url if manifest.is_export else stored.export_url)


def _other(name: str, step: int, origin: str, version: str) -> CheckpointId:
    return CheckpointId(f"{name}-{hashlib.sha256(os.fsencode(origin + version)).hexdigest()[:8]}", step, origin)
