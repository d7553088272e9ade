"""`trainflow publish`."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from flows.cli.output import JsonFlag, run_flow
from flows.cli.transfers import StoreOverrides
from trainflow.errors import InputError

if TYPE_CHECKING:
    from trainflow.config.checkpoints import CustomLayout, RollingLayout


def publish(
    directory: Annotated[Path, Parameter(name="DIR")],
    /,
    *,
    to: str | None = None,
    name: str | None = None,
    layout: str | None = None,
    no_convert: Annotated[bool, Parameter(name=["--no-convert", "--skip-conversion-check"])] = False,
    dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    require_converted: bool = False,
    force: Annotated[bool, Parameter(name=["--force", "-f"])] = False,
    ended: bool = False,
    credentials: str | None = None,
    include: list[str] | None = None,
    exclude: list[str] | None = None,
    work_dir: Path | None = None,
    overrides: StoreOverrides = (),
    json: JsonFlag = False,
) -> None:
    """Convert and upload each complete checkpoint that the store lacks, newest first, and sync the logs.

    Parameters
    ----------
    directory
        The folder of the checkpoints, or of a run, whose settings are then the defaults.
    to
        The store: s3://bucket/prefix, a folder, or any fsspec URL.
    name
        The run's name in the store. The default is the folder's.
    layout
        A value of checkpoints.layout: a trainer's name, such as hf or accelerate, or one of your own, as in
        '{pattern: "ckpt_{step}", complete: DONE}' or '{rolling: net.pt}'. The default is to recognise it.
    no_convert
        Upload the checkpoints only, and make no exports.
    dtype
        Cast the exports' floating tensors.
    require_converted
        Skip each checkpoint until it holds a converted model, such as unwrapped_model/.
    force
        Convert and upload again, over what is in the store. Unfinished checkpoints are still skipped.
    ended
        No trainer is running, so files that it overwrites in place, such as latest.pt, go too.
    credentials
        An AWS Credentials or MinIO Credentials block. The default is the usual AWS environment.
    include
        Also sync the files that match this pattern, written as in .gitignore.
    exclude
        Never sync the files that match this pattern.
    work_dir
        Where exports and results are kept. The default is DIR/.trainflow.
    """
    from trainflow.config.paths import escape
    from trainflow.config.store import LogSync
    from trainflow.lifecycle.child_process import starting_ahead
    from trainflow.lifecycle.folder import checked, folder_to_publish

    if dtype and no_convert:
        raise InputError("--dtype has no effect with --no-convert. Remove one.")
    # Bad input is answered before Prefect's slow import.
    known_as = _layout(layout)
    folder = folder_to_publish(directory, to, name, known_as, None, credentials, None, work_dir, overrides)
    request: dict[str, Any] = {"name": name, "layout": known_as, "credentials": credentials}
    request["overrides"] = list(overrides)
    request["to"] = escape(folder.store.url or "")
    if include or exclude:
        logs = folder.store.logs
        patterns = {"include": [*logs.include, *(include or ())], "exclude": [*logs.exclude, *(exclude or ())]}
        request["logs"] = checked(LogSync, patterns)
    if dtype:
        from trainflow.config.checkpoints import Convert

        request["convert"] = checked(Convert, {**(folder.convert or Convert()).model_dump(), "dtype": dtype}, "--dtype")
    elif no_convert:
        request["convert"] = False

    choices: dict[str, Any] = {"require_converted": require_converted, "force": force, "ended": ended}
    choices["work_dir"] = work_dir and Path(escape(folder.work_dir))
    settings = request.get("convert", folder.convert)
    with starting_ahead() if settings and not settings.resources else nullcontext():
        from flows.publish import publish as flow

        run_flow(lambda: flow(folder.path, **request, **choices), lambda _: None, json)


def _layout(text: str | None) -> "str | CustomLayout | RollingLayout | None":
    from trainflow.config.checkpoints import CustomLayout, RollingLayout
    from trainflow.config.document import parse_document
    from trainflow.config.paths import trim
    from trainflow.config.validation import validate

    if text is None or "{" not in text:
        return text and trim(text)
    document = parse_document(text, "--layout")
    if document.get("rolling"):
        return validate(RollingLayout, document, None)
    return validate(CustomLayout, document, None)
