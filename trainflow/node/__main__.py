import importlib
import logging
import sys
from pathlib import Path

from trainflow.jobs.folder import JobFolder


def main(role: str, path: str, number: str = "0", *launcher: str) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s trainflow: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    if role == "check":
        for module in "deputy", "dispatch", "job", "task":
            importlib.import_module(f"trainflow.node.{module}")
        print(sys.version.split()[0])
        return 0
    if role == "dispatch":
        from trainflow.node.dispatch import dispatch

        return dispatch(Path(path))
    if role == "deputy":
        from trainflow.node.deputy import stand_by

        return stand_by(JobFolder(Path(path)), int(number))
    if role == "record":
        from trainflow.node.recording import record

        return record(JobFolder(Path(path)))
    if role == "shell":
        from trainflow.node.shell import run_shell

        return run_shell(Path(path))
    if role == "job":
        from trainflow.node.job import run_job

        return run_job(JobFolder(Path(path)), int(number), launcher)
    from trainflow.node.task import check_health, run_task

    return (check_health if role == "health" else run_task)(JobFolder(Path(path)), int(number))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
