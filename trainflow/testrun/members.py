"""A suite as a job array: each member has one node, and runs a pool over its share of the files."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from trainflow.config.resources import Resources
from trainflow.errors import TrainflowError
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.spec import Limits, Spec
from trainflow.jobs.work import Work
from trainflow.processes import handle_signal
from trainflow.records import read_record, write_record
from trainflow.testrun.pool import Pool
from trainflow.testrun.schedule import deal, order
from trainflow.testrun.suite import Suite

_SHARE = "share.json"


def member_works(
    suite: Suite, files: Sequence[str], folder: Path, resources: Resources
) -> dict[Path, tuple[Work, list[str]]]:
    """Each member's work and files, by its folder. The shares are balanced by the recorded durations."""
    shares = deal(order(files, suite.timings, suite.seed), suite.timings, [0.0] * (resources.node_count or 1))
    members = {}
    for number, share in enumerate(filter(None, shares), len(list(folder.glob("node-*/jobs"))) + 1):
        place = folder / f"node-{number}"
        write_record(place / _SHARE, {"suite": suite.to_json(), "files": share})
        # No requeue: the flow retries at once, and only the files that have no result.
        command, limits = ["{python}", "-P", "-m", "trainflow.testrun.members", str(place)], Limits(max_requeues=0)
        spec = Spec(command, suite.working_dir, limits=limits)
        members[place] = Work(JobFolder(place), "tests", spec, resources.for_one_node()), share
    return members


def main(place: Path) -> int:
    share = read_record(place / _SHARE)
    try:
        pool = Pool(Suite.from_json(share["suite"]), share["files"], place.parent, place.name.replace("-", " "))
        handle_signal(signal.SIGTERM, lambda *_: setattr(pool, "interrupted", True))
        pool.run()
    except TrainflowError as error:
        sys.exit(f"error: {error}")
    return int(pool.interrupted)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
