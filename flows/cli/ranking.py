"""`trainflow report` of several runs."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from flows.cli.output import emit, err, out, print_table
from trainflow import disk
from trainflow.config.paths import local_path, naming
from trainflow.errors import InputError
from trainflow.evaluations.metrics import headline
from trainflow.lifecycle import ranking_table
from trainflow.lifecycle.contenders import Ranking, contenders_of, rank
from trainflow.lifecycle.from_store import stored_contender
from trainflow.lifecycle.ranking import TRAINING_LOSS, Direction
from trainflow.records import write_atomically
from trainflow.runs.run import Run
from trainflow.secret_values import masked_text, masked_texts
from trainflow.stored.stored_run import StoredRun


@dataclass(frozen=True)
class RankingFlags:
    """What the user has chosen."""

    metric: str | None
    mode: Direction | None
    step: int | None
    csv: Path | None
    markdown: Path | None


def report_ranking(runs: Sequence[Run], stored: Sequence[StoredRun], flags: RankingFlags, as_json: bool) -> None:
    chosen = {"csv": _file("--csv", flags.csv), "markdown": _file("--markdown", flags.markdown)}
    with ExitStack() as stack:
        contenders = [*contenders_of(runs), *(stack.enter_context(stored_contender(one)) for one in stored)]
        ranking = rank(contenders, flags.metric, flags.mode, flags.step)
    texts = {"csv": ranking_table.ranking_csv(ranking), "markdown": ranking_table.ranking_markdown(ranking)}
    written: dict[str, Path | None] = dict(chosen)
    for kind, name in ("csv", "ranking.csv"), ("markdown", "ranking.md"):
        content = masked_text(texts[kind]).encode(errors="replace")
        if path := chosen[kind]:
            _write_chosen(f"--{kind}", path, content)
        elif runs:
            written[kind] = _write_in_reports(f"--{kind}", runs[0].reports / name, content)
    if as_json:
        return emit(masked_texts(ranking_table.ranking_json(ranking)) | written)
    return _show(ranking, [path for path in written.values() if path])


def _file(flag: str, path: Path | None) -> Path | None:
    with naming(flag):
        path = path and local_path(path)
    if path and not disk.is_dir(path.parent):
        raise InputError(f"{flag}: {path.parent} is not a folder.")
    return path


def _write_chosen(flag: str, path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"{flag}: {path}: {error.strerror}.") from None


def _write_in_reports(flag: str, path: Path, content: bytes) -> Path | None:
    """Someone else's runs can be ranked too."""
    try:
        write_atomically(path, content)
    except OSError as error:
        err.print(f"warning: {path} is not written: {error.strerror}. Name a file with {flag}.", style="yellow")
        return None
    return path


def _show(ranking: Ranking, files: Sequence[Path]) -> None:
    metrics, criterion = ranking_table.metrics_of(ranking), ranking.criterion
    first = {criterion.metric, TRAINING_LOSS, *headline((name for name in metrics if name != TRAINING_LOSS), most=4)}
    shown = [name for name in metrics if name in first]
    print_table(masked_texts(ranking_table.rounded_table(ranking, shown)))
    lines = [f"{ranking_table.caption(ranking)} It is that metric because {criterion.reason}."]
    if unranked := sum(row.rank is None for row in ranking.rows):
        lines.append(f"{unranked} of {len(ranking.rows)} have no rank there. --step and --metric choose otherwise.")
    if hidden := len(metrics) - len(shown):
        lines.append(f"The files and --json have {hidden} more score(s).")
    out.print(masked_text("\n".join(["", *lines, *(f"The table is in {path}" for path in files)])), soft_wrap=True)
