"""`trainflow deploy`."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from flows.cli.output import JsonFlag, emit, out
from trainflow.errors import InputError


def _pool_name(_kind: object, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name) or name.lower().startswith("prefect"):
        raise InputError(f"--pool: {name!r} cannot name a work pool. Use letters, digits and . _ -")


PoolFlag = Annotated[
    str,
    Parameter(
        help="The work pool, which also names the deployments. On a shared server, one a user.", validator=_pool_name
    ),
]


def deploy(
    *files: Annotated[Path, Parameter(name="FILE")], pool: PoolFlag = "trainflow", json: JsonFlag = False
) -> None:
    """Create or update the work pool, the deployments and the automations.

    Parameters
    ----------
    files
        Further deployments of your own, such as schedules, in Prefect's YAML.
    """
    from trainflow.config.document import read_document
    from trainflow.config.paths import existing_path, naming

    with naming("FILE"):
        files = tuple(map(existing_path, files))
    for file in files:
        read_document(file)  # Before Prefect's slow import.

    from flows import deploying
    from flows.base import DEFAULT_POOL, connected

    with connected():
        deploying.create_pool(pool)
        paths = deploying.shipped("prefect.yaml"), *files
        names = [name for path in paths for name in deploying.apply_deployments(path, pool)]
        automations = deploying.apply_automations(deploying.shipped("automations.yaml"))
    if json:
        emit({"pool": pool, "deployments": names, "automations": automations})
    else:
        flag = "" if pool == DEFAULT_POOL else f" --pool {pool}"
        out.print(f"Deployed {', '.join(names)}.\nTo run them, keep this going: trainflow worker{flag}", soft_wrap=True)
