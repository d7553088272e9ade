"""`trainflow worker`."""

import os
import sys

from flows.cli.deploy import PoolFlag


def worker(*, pool: PoolFlag = "trainflow") -> None:
    """Run the deployments' flows on this machine. Stopping it stops no job. Jobs inherit its environment."""
    from flows import deploying
    from flows.base import connected

    with connected():
        deploying.create_pool(pool)
        environment = {"PREFECT_WORKER_QUERY_SECONDS": "3", **deploying.prefect_environment()}
    sys.stdout.flush()
    os.chdir("/")  # Prefect puts the current folder on the path, where a `tasks.py` would hide ours.
    command = [*deploying.PREFECT, "worker", "start", "--pool", pool, "--type", "process", "--install-policy", "never"]
    os.execve(command[0], command, environment)
