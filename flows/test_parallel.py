"""Run a test suite over groups of devices, in the least time: `python -m flows.test_parallel --help`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "test")
    runpy.run_module("flows.cli", run_name="__main__")

from pathlib import Path
from typing import Any

from flows.base import form_flow, name_after
from flows.live_artifacts import SuiteArtifacts, kept_fresh
from tasks.run_tests import NodesLost, run_here, run_on_nodes
from trainflow.config.resources import Resources
from trainflow.errors import FlowFailed
from trainflow.testrun.output import say
from trainflow.testrun.session import plan_session
from trainflow.testrun.settings import Settings

_DEFAULTS = Settings()


@form_flow(name="test-parallel", flow_run_name=name_after("test", "working_dir"))
def test_parallel(
    files: list[str],
    command: list[str],
    working_dir: Path = Path(),
    settings: Settings = _DEFAULTS,
    resources: Resources | None = None,
) -> dict[str, Any]:
    """Run each test file once, on groups of devices, and merge the results. The flow fails if any file does.

    Args:
        files: The test files, as globs such as `tests/**/test_*.py`.
        command: The program and its arguments. `{files}`, `{port}` and `{junit}` are replaced.
        working_dir: The folder that the command runs in, and that globs and paths start at. A deployment
            has no folder of its own, so replace the `.` by an absolute path.
        settings: How to divide the devices, and what to do about failures.
        resources: Run as a Slurm job array, with a member for each of `nodes`. The default is this machine.
    """
    session = plan_session(files, command, working_dir, settings, resources)
    session.open()
    with kept_fresh(SuiteArtifacts(session).draw):
        try:
            while pending := session.pending():
                with session.round() as folder:
                    if resources:
                        try:
                            run_on_nodes(session.suite, pending, folder, resources)
                        except NodesLost as lost:
                            session.lose(lost.files)
                    else:
                        run_here(session.suite, pending, folder)
        finally:
            summary = session.close()
            say(summary.text())
    if not summary.ok:
        raise FlowFailed("\n".join([summary.headline, *map(str, summary.failures(most=3))]), summary.to_json())
    return summary.to_json()
