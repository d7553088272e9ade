"""`trainflow worker`."""

import signal
import subprocess
import time
from contextlib import suppress

from flows.cli.deploy import PoolFlag
from flows.cli.output import err

_REST, _STOP_SECONDS = 5, 30


def worker(*, pool: PoolFlag = "trainflow") -> None:
    """Run the deployments' flows on this machine. Stopping it stops no job. Jobs inherit its environment."""
    from flows import deploying
    from flows.base import connected

    with connected():
        deploying.create_pool(pool)
        environment = {"PREFECT_WORKER_QUERY_SECONDS": "3", **deploying.prefect_environment()}
    command = [*deploying.PREFECT, "worker", "start", "--pool", pool, "--type", "process", "--install-policy", "never"]
    # Prefect's worker stops by sending itself SIGINT, which it would inherit as ignored from a shell's `&`.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    # Prefect's worker gives up when its server has been away for a while.
    while True:
        # Not in the current folder, which Prefect puts on the path: a `tasks.py` there would hide ours.
        with subprocess.Popen(command, env=environment, cwd="/") as child:
            try:
                child.wait()
            except KeyboardInterrupt:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_STOP_SECONDS)
                child.kill()
                return
        err.print(f"The worker exited with {child.returncode}, and starts again in {_REST} s.")
        time.sleep(_REST)
