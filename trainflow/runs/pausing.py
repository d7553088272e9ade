"""A Pause in the Prefect UI: stopping a flow's runs, and knowing at the Resume which of them it stopped."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trainflow.errors import TransientError
from trainflow.home import home
from trainflow.jobs import control
from trainflow.jobs.folder import JobFolder, Wish
from trainflow.jobs.watch import observe
from trainflow.records import read_if_there, write_record


@dataclass(frozen=True)
class PauseRecord:
    """What the pauses of one flow run have done."""

    stopped: dict[str, int]
    """By folder, the series that was stopped. One that its user had stopped before is not among them."""
    has_launched: bool
    """Whether the flow had done what its mode asks."""

    def to_resume(self) -> list[Path]:
        """Less those that have been launched again since."""
        series = {folder: JobFolder(Path(folder)).current_submission() for folder in self.stopped}
        return [Path(folder) for folder, now in series.items() if now and now.series == self.stopped[folder]]


def pause_runs(flow_run: str, runs: Sequence[str], has_launched: bool = True) -> None:
    """Have their trainers save and exit. It is safe to repeat, and with no runs only notes the Pause."""
    statuses = [one for one in observe([JobFolder(Path(run)) for run in runs]) if not one.phase.is_over]
    going = [one for one in statuses if one.wish in {Wish.RUN, Wish.DETACH}]
    earlier = read_pause(flow_run) or PauseRecord({}, has_launched)
    stopped = {str(one.folder.path): one.submission.series for one in going if one.submission}
    write_record(_path(flow_run), asdict(PauseRecord(earlier.stopped | stopped, earlier.has_launched or has_launched)))
    with suppress(TransientError):  # The wishes are written, and each job reads its own.
        control.stop([one for one in going if one.submission])


def read_pause(flow_run: str) -> PauseRecord | None:
    """None where no Pause has met its runs, as when a user's own flow has suspended itself before it trains."""
    return PauseRecord(**fields) if (fields := read_if_there(_path(flow_run))) else None


def _path(flow_run: str) -> Path:
    return home() / "paused" / f"{flow_run}.json"
