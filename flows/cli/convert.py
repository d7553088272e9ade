"""`trainflow convert`."""

import logging
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from flows.cli.output import JsonFlag, emit, out, progress
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.checkpoints import Checkpoint
    from trainflow.config.checkpoints import Convert


def convert(
    source: Path,
    dest: Path,
    /,
    *,
    dtype: Annotated[str | None, Parameter(help="Cast the floating tensors: fp32, bf16 or fp16.")] = None,
    format: Literal["safetensors", "bin"] = "safetensors",
    max_shard_size: str = "5G",
    key: str | None = None,
    rename: list[str] | None = None,
    assets: Path | None = None,
    skip_class: list[str] | None = None,
    command: str | None = None,
    validate_command: str | None = None,
    no_check_finite: bool = False,
    no_check_model: bool = False,
    force: bool = False,
    json: JsonFlag = False,
) -> None:
    """Turn a checkpoint into a Hugging Face model folder.

    Parameters
    ----------
    source
        A checkpoint's folder, a torch or safetensors file, or a folder of checkpoints for its newest.
    dest
        The folder to make.
    format
        `bin` writes pytorch_model.bin.
    max_shard_size
        Split the weights into files of at most this size.
    key
        Where the weights are in the checkpoint, such as `ema` or `state_dict.model`.
    rename
        A rule for the tensors' names, 'OLD -> NEW' or 'drop OLD', where `*` stands for any text. Repeat it for more.
    assets
        A folder with the config and tokenizer files, if the checkpoint has none.
    skip_class
        The dotted name of a class in the checkpoint to pass over. It is never imported.
    command
        Your own converter, quoted as one argument. It reads {checkpoint} and fills {output_dir}.
    validate_command
        A command that must succeed on {model} before DEST appears, quoted as one argument.
    no_check_finite
        Accept weights that hold NaN or infinity.
    no_check_model
        Accept names and shapes that do not fit the model which config.json describes.
    force
        Replace an earlier export in DEST.
    """
    from trainflow.config.paths import existing_path, local_path, naming
    from trainflow.convert import write_export

    settings = _settings(
        dtype=dtype,
        format=format,
        max_shard_size=max_shard_size,
        key=key,
        rename=rename or (),
        assets=assets,
        skip_classes=skip_class or (),
        command=_split("--command", command),
        validate_command=_split("--validate-command", validate_command),
        check_finite=not no_check_finite,
        check_model=not no_check_model,
    )
    if re.match(r"\w+:/", str(source)) or re.match(r"\w+:/", str(dest)):
        raise InputError("convert works on local paths. Fetch a checkpoint with `trainflow restore URL DEST` first.")
    with naming("SOURCE"):
        source = existing_path(source)
    with naming("DEST"):
        dest = local_path(dest)
    checkpoint = _identify(source)
    _require_free(dest, force)
    with progress() as bars:
        bar = bars.add_task(f"Converting {checkpoint.name}", total=None)
        export = write_export(
            checkpoint, dest, settings, progress=lambda done, total: bars.update(bar, completed=done, total=total)
        )
    files = {
        str(file.relative_to(export.path)): file.stat().st_size for file in export.path.rglob("*") if file.is_file()
    }
    if not export.check.model:
        logging.getLogger("trainflow").warning("The export is %s.", export.check)
    if json:
        about = {"source": export.source, "kind": export.kind, "dest": export.path, "check": export.check.to_json()}
        emit({**about, "files": dict(sorted(files.items()))})
    else:
        size = f"{len(files)} file{'s' * (len(files) > 1)}, {sum(files.values()) / 2**20:,.1f} MiB"
        made = f"{export.path} ({size}), {export.check.verdict}"
        out.print(f"Converted {export.source} ({export.kind}) to {made}.", soft_wrap=True)


def _identify(source: Path) -> "Checkpoint":
    from trainflow.checkpoints import identify
    from trainflow.convert.sources import find_source

    try:
        return identify(source)
    except InputError:
        if source.is_dir():
            find_source(source)  # Its refusal, if it has one, names the file at fault.
        raise


def _settings(**fields: Any) -> "Convert":
    from pydantic import ValidationError

    from trainflow.config.checkpoints import Convert

    try:
        return Convert(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = "".join(f"--{str(name).replace('_', '-')}: " for name in problem["loc"][:1])
        raise InputError(flag + problem["msg"].removeprefix("Value error, ")) from None


def _split(flag: str, command: str | None) -> list[str] | None:
    try:
        return None if command is None else shlex.split(command)
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from None


def _require_free(dest: Path, force: bool) -> None:
    """A slip of the keyboard with --force must not cost a folder that was never an export."""
    from trainflow.convert.assets import WEIGHTS_NAME, assets_in

    if dest.exists() and not dest.is_dir():
        raise InputError(f"{dest} is a file. Name the folder to make.")
    names = sorted(path.name for path in dest.iterdir()) if dest.exists() else []
    assets = assets_in(dest)
    known = {*assets, *(str(folder) for name in assets for folder in Path(name).parents)}
    found = (path for path in dest.rglob("*") if not (path.is_file() and WEIGHTS_NAME.fullmatch(path.name)))
    if foreign := next((name for path in found if (name := str(path.relative_to(dest))) not in known), None):
        raise InputError(f"{dest} holds {foreign}, which is no part of an export. Name a new or empty folder.")
    if names and not force:
        raise InputError(f"{dest} already holds an export. Pass --force to replace it.")
    if dest.resolve() == Path.cwd():
        raise InputError("The export appears by rename, which would replace the current folder. Name one inside it.")
