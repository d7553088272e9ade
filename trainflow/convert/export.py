"""Make a checkpoint's export: find the weights, write them, pass the gates, rename."""

import logging
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainflow import disk
from trainflow.checkpoints import Checkpoint
from trainflow.config.checkpoints import Convert
from trainflow.convert.assets import WEIGHTS_NAME, assets_in, copy_assets, find_assets, is_trainers_own, lacking_code
from trainflow.convert.casting import cast_weights
from trainflow.convert.commands import run_command
from trainflow.convert.dtypes import TARGETS
from trainflow.convert.model_check import Checker, Fit, check_model, known_to_be_plain
from trainflow.convert.own_converter import written_weights
from trainflow.convert.renaming import renamed
from trainflow.convert.sources import (
    HUGGING_FACE_KIND,
    Weights,
    as_recorded,
    find_source,
    hugging_face_source,
    left_behind,
)
from trainflow.convert.staging import staged
from trainflow.convert.state_dict import select_part
from trainflow.convert.weights import Progress, WeightStream
from trainflow.errors import InputError, TrainflowError, TransientError
from trainflow.export_check import Check

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """A model folder that was written, and where its weights came from."""

    path: Path
    source: Path
    """The file or folder that the weights came from."""
    kind: str
    """What that was, in words."""
    check: Check = field(default_factory=Check)


def existing_export(checkpoint: Checkpoint) -> Path | None:
    """The folder of a checkpoint that already holds a whole Hugging Face model: M4's `unwrapped_model`, or itself.

    The checkpoint's own folder holds optimizer state too. `export_checkpoint` gives a folder that is fit to upload.
    """
    with _reading(checkpoint):
        source = hugging_face_source(checkpoint.path / "unwrapped_model") or hugging_face_source(checkpoint.path)
    return source.path if source else None


def export_checkpoint(
    checkpoint: Checkpoint,
    dest: Path,
    settings: Convert,
    *,
    cwd: Path | None = None,
    placeholders: Mapping[str, object] | None = None,
) -> Path:
    """The folder of `make_export`."""
    return make_export(checkpoint, dest, settings, cwd=cwd, placeholders=placeholders).path


def make_export(
    checkpoint: Checkpoint,
    dest: Path,
    settings: Convert,
    *,
    cwd: Path | None = None,
    placeholders: Mapping[str, object] | None = None,
    checker: Checker | None = None,
) -> Export:
    """A checkpoint's export: its own `unwrapped_model` if that will do, or else `dest`.

    The user's commands run in `cwd`, with any further `placeholders`. Raises CheckpointGone if the trainer deleted
    the checkpoint meanwhile, and TransientError where another try may succeed.
    """
    with _reading(checkpoint):
        own = checkpoint.path / "unwrapped_model"
        source = None if settings.command or settings.assets or settings.rename else hugging_face_source(own)
        if source and _fits(source := source.selected(select_part(source.tensors, None, own)), settings):
            fit = _check(source, assets_in(own), settings, checker)
            if not fit.prefix:
                WeightStream(source.tensors, settings.check_finite).check()
                _validate(own, settings, _values(checkpoint, placeholders), cwd)
                return Export(own, own, _kind(source, fit.check), fit.check)
    export = write_export(checkpoint, dest, settings, cwd=cwd, placeholders=placeholders, checker=checker)
    return replace(export, path=dest)


def write_export(
    checkpoint: Checkpoint,
    dest: Path,
    settings: Convert,
    *,
    cwd: Path | None = None,
    placeholders: Mapping[str, object] | None = None,
    progress: Progress | None = None,
    checker: Checker | None = None,
) -> Export:
    """Like `make_export`, but always fill `dest`. What was there is replaced once the new export is whole."""
    dest, values = dest.resolve(), _values(checkpoint, placeholders)
    if settings.assets and not disk.is_dir(settings.assets):
        raise InputError(f"convert.assets: {settings.assets} is not a folder.")
    with _reading(checkpoint):
        checkpoint.require_present()
        source = None if settings.command else find_source(checkpoint.path, settings.key, settings.skip_classes)
        weights = source.path if source else checkpoint.path
        if checkpoint.path.resolve().is_relative_to(dest) or weights.resolve().is_relative_to(dest):
            raise InputError(f"{dest} holds the checkpoint itself. Choose another folder for the export.")
        assets, before = find_assets(checkpoint, weights, settings.assets), _versions(weights)
        with staged(dest) as folder:
            if source:
                if others := [os.path.relpath(file, weights) for file in left_behind(source)]:
                    log.warning("%s: other weights, which are not in the export: %s", weights, ", ".join(others[:10]))
                if any(name.startswith("adapter_model.") for name in others):
                    assets.pop("adapter_config.json", None)  # With it, `from_pretrained` would look for them.
                source = renamed(source, settings.rename)
                fit = _check(source, assets, settings, checker)
                _write_weights(source.without(fit.prefix), folder, settings, progress)
                carried = assets if source.kind == HUGGING_FACE_KIND else _to_carry(assets, fit.check, settings)
                copy_assets(carried, folder, TARGETS.get(settings.dtype or ""))
            else:
                run_command("converter", settings.command or (), {**values, "output_dir": folder}, cwd)
                fit = _check_converted(folder, assets, settings, checker)
            # Offsets that were read from one version of a file would cut another into plausible, wrong weights.
            if source and _versions(weights) != before:
                raise TransientError(f"{weights} changed while it was being converted.")
            checkpoint.require_present()
            _validate(folder, settings, values, cwd)
    return Export(dest, weights, _kind(source, fit.check) if source else "your command", fit.check)


def _kind(source: Weights, check: Check) -> str:
    """A file's name alone does not make it Hugging Face's."""
    return "state dict" if check.plain and source.kind == HUGGING_FACE_KIND else source.kind


def _to_carry(assets: dict[str, Path], check: Check, settings: Convert) -> dict[str, Path]:
    """Beside plain weights, the trainer's config.json would pass for a model's. One that the user gave is wanted."""
    config = assets.get("config.json")
    if not (check.plain and config and config.parent != settings.assets and is_trainers_own(config)):
        return assets
    log.warning("%s is the trainer's own, so the export has it as trainer_config.json.", config)
    return {"trainer_config.json" if file == config else name: file for name, file in assets.items()}


def _check(weights: Weights, assets: dict[str, Path], settings: Convert, checker: Checker | None) -> Fit:
    if lacking := lacking_code(assets):
        log.warning(
            "%s: its config names %s, which is not there. Set convert.assets (--assets).", weights.path, lacking[0]
        )
    if weights.is_adapter and "adapter_config.json" not in assets:
        log.warning("%s has no adapter_config.json, which PEFT needs. Set convert.assets (--assets).", weights.path)
    if not settings.check_model:
        plain = None if weights.is_adapter else known_to_be_plain(assets)
        return Fit(plain or Check(reason="convert.check_model is false"))
    return check_model(weights, assets, checker or Checker(), can_rename=not settings.command)


def _check_converted(folder: Path, assets: dict[str, Path], settings: Convert, checker: Checker | None) -> Fit:
    written = written_weights(folder)
    assets = assets | assets_in(folder)
    if written:
        fit = _check(written, assets, settings, checker)
        WeightStream(written.tensors, settings.check_finite).check()
    else:
        reason = "the converter wrote no Hugging Face weights that trainflow reads, not even for NaN"
        fit = Fit(Check(reason=reason, plain=not any(WEIGHTS_NAME.fullmatch(file.name) for file in folder.iterdir())))
    has_config = disk.exists(folder / "config.json")
    copy_assets(assets if has_config else _to_carry(assets, fit.check, settings), folder, None)
    return fit


def _write_weights(source: Weights, folder: Path, settings: Convert, progress: Progress | None) -> None:
    tensors = cast_weights(source.tensors, TARGETS.get(settings.dtype or ""))
    stream = WeightStream(tensors, settings.check_finite, progress)
    if _fits(source, settings):
        stream.check()
        for file in source.ready:
            shutil.copyfile(file, folder / file.name)  # A hard link would change if the trainer saved over it.
        return
    with as_recorded(source.path):
        stream.write(folder, source.file_name(settings.format), settings.max_shard_size)


def _fits(source: Weights, settings: Convert) -> bool:
    """Whether a source is Hugging Face weights that no setting asks to change."""
    cast = cast_weights(source.tensors, TARGETS.get(settings.dtype or ""))
    return (
        bool(source.ready)
        and not settings.key
        and all(cast[name].dtype == tensor.dtype for name, tensor in source.tensors.items())
        and (settings.format != "bin" or source.ready[0].suffix == ".bin")
        and settings.max_shard_size == Convert().max_shard_size
    )


def _validate(folder: Path, settings: Convert, values: Mapping[str, object], cwd: Path | None) -> None:
    if settings.validate_command:
        run_command("validation command", settings.validate_command, {**values, "model": folder}, cwd)


def _values(checkpoint: Checkpoint, placeholders: Mapping[str, object] | None) -> dict[str, object]:
    return {"python": sys.executable, **(placeholders or {}), "checkpoint": checkpoint.path, "step": checkpoint.step}


def _versions(weights: Path) -> dict[Path, tuple[int, int]]:
    files = [path for path in weights.iterdir() if disk.is_file(path)] if disk.is_dir(weights) else [weights]
    return {file: ((stat := file.stat()).st_size, stat.st_mtime_ns) for file in files}


@contextmanager
def _reading(checkpoint: Checkpoint) -> Iterator[None]:
    """A checkpoint that is being deleted fails in any number of ways. Report them all as what they are."""
    try:
        yield
    except (OSError, TrainflowError) as error:
        checkpoint.require_present()
        if isinstance(error, PermissionError | NotADirectoryError | FileExistsError):
            raise InputError(f"Cannot convert {checkpoint.name}: {error.filename}: {error.strerror}.") from None
        if isinstance(error, OSError):
            raise TransientError(f"Cannot convert {checkpoint.name}: {error}") from error
        raise
