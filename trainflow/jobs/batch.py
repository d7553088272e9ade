"""One submission to an executor: a job, or an array of jobs with equal resources."""

import io
import py_compile
import shlex
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import trainflow
from trainflow.config.resources import Resources
from trainflow.jobs.work import Work

RUNNER, SCRIPT = "runner.pyz", "job.sh"


@dataclass(frozen=True)
class Batch:
    token: str
    name: str
    members: Sequence[tuple[Work, int]]
    """Each work, with the number of its submission."""
    throttle: int

    @property
    def first(self) -> Work:
        return self.members[0][0]

    @property
    def resources(self) -> Resources:
        return self.first.resources

    def preamble(self, index_variable: str) -> list[str]:
        """The shell lines that find the member's folder and run the user's `setup`."""
        folders = [f"  {shlex.quote(str(work.folder.path))}" for work, _ in self.members]
        member = f"${{{index_variable}:-0}}"
        lines = [
            "trap '' USR2  # The warning before the time limit must not kill a job that is still starting.",
            *("trainflow_folders=(", *folders, ")"),
            f"trainflow_submissions=({' '.join(str(number) for _, number in self.members)})",
            f"trainflow_folder=${{trainflow_folders[{member}]}}",
            f"trainflow_submission=${{trainflow_submissions[{member}]}}",
            # A network file system fails now and then.
            'for _ in 1 2 3; do exec >>"$trainflow_folder/logs/job.log" 2>&1 && break; sleep 1; done',
            f"trainflow_python={shlex.quote(sys.executable)}",
        ]
        if self.resources.python:
            # The job's own interpreter may exist only inside a container, which `srun` has yet to start.
            lines.append(
                f'"$trainflow_python" -c "" 2>/dev/null || trainflow_python={shlex.quote(self.resources.python)}'
            )
        return lines + setup_lines(self.first)

    def command(self, launcher: Sequence[str] = ()) -> str:
        """The shell line that hands over to the node runner, which starts the tasks through `launcher`."""
        runner = f'"$trainflow_python" -I "$trainflow_folder/jobs/{self.token}/{RUNNER}"'
        return f'exec {runner} job "$trainflow_folder" "$trainflow_submission" {shlex.join(launcher)}'.rstrip()


def setup_lines(work: Work) -> list[str]:
    """The user's `setup`, as shell lines."""
    if not work.resources.setup:
        return []
    folder = shlex.quote(str(work.launch_dir or work.spec.work_dir))
    return [f"cd {folder} || exit", "set -e", *work.resources.setup, "set +e"]


@cache
def node_runner() -> bytes:
    """The node runner as a zip application.

    Each submission keeps its own, so the job's Python needs nothing installed, and upgrading trainflow cannot break a
    job that is requeued weeks later.
    """
    package = Path(trainflow.__file__).parent
    sources = [*package.glob("*.py")]
    sources += [path for part in ("checkpoints", "curves", "jobs", "node") for path in (package / part).glob("*.py")]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        bundle.write(package / "node" / "__main__.py", "__main__.py")
        for path in sorted(sources):
            name = str(path.relative_to(package.parent))
            bundle.write(path, name)
            bundle.writestr(zipfile.ZipInfo(f"{name}c"), _byte_code(path, name), zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def _byte_code(source: Path, name: str) -> bytes:
    """Python caches nothing for a zip, so every task would compile the runner. Another version takes the source."""
    with tempfile.TemporaryDirectory(prefix="trainflow-") as scratch:
        compiled, unchecked = Path(scratch, "module.pyc"), py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(str(source), str(compiled), name, doraise=True, optimize=0, invalidation_mode=unchecked)
        return compiled.read_bytes()
