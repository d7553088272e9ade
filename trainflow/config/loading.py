"""From files and overrides to experiments: one file, a file that lists files, or a sweep of values."""

import glob
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainflow import disk
from trainflow.advice import option
from trainflow.config import vjepa
from trainflow.config.document import Value, apply_override, read_document
from trainflow.config.experiment import NO_TRAINER, Experiment
from trainflow.config.extends import extended
from trainflow.config.markers import filled
from trainflow.config.paths import absolute, existing_path, naming, trim
from trainflow.config.secret_file import SECRETS, SecretFile, read_secret_file
from trainflow.config.signature import signature
from trainflow.config.sweep_folders import SweepFolders
from trainflow.config.validation import texts_in, validate
from trainflow.errors import InputError
from trainflow.secret_values import markers_in, secrets_in

log = logging.getLogger(__name__)

_LARGEST_SWEEP = 10_000


@dataclass(frozen=True)
class Member:
    """An experiment, and where in its file it comes from."""

    experiment: Experiment
    file: Path
    swept: dict[str, Value | None]
    """What it has under each key of that file's `sweep`, after any override."""


def load_experiment(path: Path | str, overrides: Sequence[str] = ()) -> Experiment:
    """The one experiment of a file. Each override is `KEY=VALUE`."""
    experiments = load_experiments([path], overrides)
    if len(experiments) > 1:
        raise InputError(
            f"{path} describes {len(experiments)} runs, and this takes one. Pick it with {option('--set')}."
        )
    return experiments[0]


def load_experiments(
    paths: Sequence[Path | str], overrides: Sequence[str] = (), use_fname_as_folder: bool = False
) -> list[Experiment]:
    return [member.experiment for member in load_members(paths, overrides, use_fname_as_folder)]


def load_members(
    paths: Sequence[Path | str], overrides: Sequence[str] = (), use_fname_as_folder: bool = False
) -> list[Member]:
    by_folder: dict[Path, Member] = {}
    with naming("config"):
        files = list(map(_expanded, paths))
    for path, document in _documents(files, ()):
        if vjepa.is_launcher_file(document):
            document = vjepa.translate(document, path, use_fname_as_folder)
        elif use_fname_as_folder:
            raise InputError(f"{path}: {option('--use_fname_as_folder')} is for V-JEPA 2's files. Set run_dir instead.")
        if _only_evaluates(document) and not document.get("name"):
            document = document.set(["name"], Value(path.stem, document.place, path.stem))
        for experiment, swept in _members(document, overrides, absolute(path).parent):
            other = by_folder.setdefault(experiment.run_dir, Member(experiment, path, swept))
            if other.experiment != experiment:
                raise InputError(
                    f"{path}: two runs would share the folder {experiment.run_dir} (the other is from {other.file}). "
                    "Give each file its own name, and let a sweep vary a trainer or data setting."
                )
    return list(by_folder.values())


def place_of(paths: Sequence[Path], overrides: Sequence[str], key: str, text: str) -> str:
    """The file and line that give this dotted key this text, or nothing. An experiment does not know its places."""
    keys = key.split(".")
    if any(f"{key}.".startswith(f"{override.partition('=')[0].strip()}.") for override in overrides):
        return option("--set")
    with suppress(InputError):
        for _, document in _documents([path for path in paths if not disk.is_dir(path)], ()):
            for found in document.at(keys), *_sweep(document).get(key, []):
                if found and found.text == text:
                    return found.place
    return ""


def evaluation_names(path: Path) -> list[str]:
    """Those that a file has now, without judging the rest of it."""
    document = read_document(path)
    listed = extended(document, path).get("evaluations") if isinstance(document.content, dict) else None
    entries: list[Value] = listed.content if listed and isinstance(listed.content, list) else []
    return [trim(name.text) for entry in entries if (name := entry.get("name")) and name.text]


def relocated(experiment: Experiment, suffix: str) -> Experiment:
    """The experiment as another run, with folders of its own."""
    return _renamed(experiment, lambda path: Path(f"{path}-{suffix}"))


def before_relocation(experiment: Experiment, suffix: str) -> Experiment:
    return _renamed(experiment, lambda path: Path(str(path).removesuffix(f"-{suffix}")))


def moved_to(experiment: Experiment, run_dir: Path) -> Experiment:
    """The experiment of a run whose folder was moved."""
    return _renamed(experiment, lambda path: run_dir if path == experiment.run_dir else path)


def _renamed(experiment: Experiment, rename: Callable[[Path], Path]) -> Experiment:
    run_dir = rename(experiment.run_dir)
    if (folder := experiment.checkpoints.dir) is not None:
        inside = folder.is_relative_to(experiment.run_dir)
        folder = run_dir / folder.relative_to(experiment.run_dir) if inside else rename(folder)
    checkpoints = experiment.checkpoints.model_copy(update={"dir": folder})
    return experiment.model_copy(update={"run_dir": run_dir, "checkpoints": checkpoints})


def _expanded(path: Path | str) -> Path:
    """Errors show a file's path as it was typed, unless that had something to expand."""
    found = existing_path(path)
    return Path(path) if found == absolute(path) else found


def _documents(paths: Sequence[Path], listed_by: tuple[Path, ...]) -> Iterator[tuple[Path, Value]]:
    for path in paths:
        if path.resolve() in listed_by:
            raise InputError(f"{path} lists itself. Remove it from the list.")
        document = read_document(path)
        if isinstance(document.content, dict):
            yield path, extended(document, path)
        elif isinstance(document.content, list) and document.content:
            yield from _documents([_listed(entry, path) for entry in document.content], (*listed_by, path.resolve()))
        else:
            raise InputError(f"{path}: expected an experiment, with a name and a trainer, or a list of such files.")


def _listed(entry: Value, path: Path) -> Path:
    # V-JEPA 2's lists name their files from the current folder.
    with naming(entry.place):
        for candidate in _candidates(entry.text, path) if entry.text else ():
            if candidate.is_file():
                return candidate
    raise InputError(f"{entry.place}: {entry.plain()!r} is not a file. A list names experiment files.")


def _candidates(text: str, listed_by: Path) -> Iterator[Path]:
    yield listed_by.parent / text
    yield Path(text)
    yield existing_path(text, absolute(listed_by).parent)


def _members(
    document: Value, overrides: Sequence[str], base: Path
) -> Iterator[tuple[Experiment, dict[str, Value | None]]]:
    sweep = _sweep(document)
    # Keys that start with x- only hold anchors.
    own = {key: value for key, value in document.content.items() if key != "sweep" and not str(key).startswith("x-")}
    varied = [Value({}, "").set(key.split("."), value).plain() for key, values in sweep.items() for value in values]
    folders = SweepFolders(varies_a_secret=bool(secrets_in(varied))) if sweep else None
    for values in itertools.product(*sweep.values()):
        member = Value(own, document.place)
        for key, value in zip(sweep, values, strict=True):
            member = member.set(key.split("."), value)
        for override in overrides:
            member = apply_override(member, override)
        yield _member(_with_defaults(member), base, folders), {key: member.at(key.split(".")) for key in sweep}


def _member(document: Value, base: Path, folders: SweepFolders | None) -> Experiment:
    """`folders` is None outside a sweep."""

    def read(document: Value) -> Experiment:
        return validate(Experiment, document, base, _stored_unexpanded(document, base, bool(folders)).__contains__)

    has_markers = bool(markers_in(document.plain()))
    experiment = read(filled(document, SecretFile()) if has_markers else document)
    suffix = folders.suffix_of(experiment) if folders else None
    if has_markers:  # Only now is it known which folder has their values.
        run_dir = relocated(experiment, suffix).run_dir if suffix else experiment.run_dir
        experiment = read(filled(document, _last_secret_file(run_dir)))
    return relocated(experiment, suffix) if suffix else experiment


def _last_secret_file(run_dir: Path) -> SecretFile:
    """A run that --fresh or --from made stands in for the one that the config names."""
    later = disk.glob(run_dir.parent, f"{glob.escape(run_dir.name)}-{'[0-9]' * 8}-{'[0-9]' * 6}*/{SECRETS}")
    return read_secret_file(later[-1].parent if later else run_dir)


def _stored_unexpanded(document: Value, base: Path, is_sweep: bool) -> set[str]:
    """Format 1 took `$SCRATCH` for a folder's name. A run that it launched keeps its paths, or it would start anew."""
    if not any(map(_is_unexpanded, texts_in(document.plain()))):
        return set()
    paths: set[str] = set()

    def take_as_written(path: str) -> bool:
        paths.add(path)
        return True

    with suppress(InputError):
        written = validate(Experiment, document, base, take_as_written)
        folder = relocated(written, signature(written)).run_dir if is_sweep else written.run_dir
        stored = set(texts_in(read_document(folder / "config.yaml").plain()))
        places = written.model_dump(mode="json", exclude={"trainer", "evaluations", "resources"})
        unexpanded = {text for text in texts_in(places) if text in paths and _is_unexpanded(text)}
        # The folders of a sweep's runs, and of those that --fresh makes, have a suffix.
        kept = {path for path in unexpanded if any(text == path or text.startswith(f"{path}-") for text in stored)}
        if str(written.run_dir) in kept:  # So a path inside it was stored with that suffix in the middle.
            kept |= {path for path in unexpanded if Path(path).is_relative_to(written.run_dir)}
        for path in sorted(kept):
            log.warning("%s was launched with the path %s as it stands, and keeps it.", folder.name, path)
        return kept
    return set()


def _is_unexpanded(text: str) -> bool:
    return "$" in text or text != trim(text)


def _sweep(document: Value) -> dict[str, list[Value]]:
    sweep = document.get("sweep")
    if not sweep or sweep.content is None:
        return {}
    given = sweep.content if isinstance(sweep.content, dict) else {"": Value(None, sweep.place)}
    # `null` takes back a key of a shared file's sweep. Nothing at all after the colon is a mistake.
    given = {key: values for key, values in given.items() if values.content is not None or not values.text}
    for values in given.values():
        if not isinstance(values.content, list) or not values.content:
            raise InputError(f"{values.place}: sweep: give each key a list, as in trainer.params.lr: [1e-3, 3e-4].")
    axes = {str(key): values.content for key, values in given.items()}
    if (size := math.prod(map(len, axes.values()))) > _LARGEST_SWEEP:
        raise InputError(f"{sweep.place}: sweep: {size:,} runs are more than {_LARGEST_SWEEP:,}. Split it.")
    return axes


def _only_evaluates(document: Value) -> bool:
    return bool(document.get("evaluations")) and not document.get("trainer")


def _with_defaults(document: Value) -> Value:
    """Add the defaults that depend on the name or on the file's folder."""
    name = document.get("name")
    defaults = {
        "run_dir": f"runs/{trim((name and name.text) or '')}",
        "config_dir": ".",
        "code.root": ".",
        "store.url": "store",
    }
    if _only_evaluates(document):
        defaults["trainer.entrypoint"] = NO_TRAINER
    for key, default in defaults.items():
        *sections, last = keys = key.split(".")
        section = (document.get(sections[0]) if sections else document) or Value(None, document.place)
        if isinstance(section.content, dict | None) and (section.get(last) or Value(None, "")).content is None:
            document = document.set(keys, Value(default, section.place, default))
    if (folder := (document.get("checkpoints") or document).get("dir")) and "{run_dir}" in (folder.text or ""):
        text = str(folder.text).replace("{run_dir}", str(document.content["run_dir"].text))
        document = document.set(["checkpoints", "dir"], Value(text, folder.place, text))
    return document
