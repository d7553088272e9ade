"""Putting the flows on a Prefect server: a process work pool, the deployments and the automations."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectAlreadyExists
from prefect.settings import get_current_settings

from flows.base import DEFAULT_POOL
from flows.server import NO_TELEMETRY
from trainflow.config.document import dump_document, read_document
from trainflow.errors import InputError, TrainflowError

PREFECT = [sys.executable, "-P", "-m", "prefect", "--no-prompt"]


def shipped(name: str) -> Path:
    """A wheel has `deployments` inside this package, and a checkout has it beside."""
    package = Path(__file__).parent
    return (package if (package / "deployments").is_dir() else package.parent) / "deployments" / name


def prefect_environment() -> dict[str, str]:
    """For a child process that is to use this one's server."""
    settings = get_current_settings()
    password = {"PREFECT_API_AUTH_STRING": auth.get_secret_value()} if (auth := settings.api.auth_string) else {}
    patience = {
        "PREFECT_CLIENT_MAX_RETRIES": str(settings.client.max_retries),
        "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(settings.flows.heartbeat_frequency),
    }
    return {**NO_TELEMETRY, **os.environ, "PREFECT_API_URL": str(settings.api.url), **password, **patience}


def create_pool(name: str) -> None:
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template))


def apply_deployments(path: Path, pool: str) -> list[str]:
    """Apply a prefect.yaml, with `pool` wherever it says `trainflow`. Returns each deployment as FLOW/NAME."""
    document = read_document(path).plain()
    deployments: Any = document.get("deployments") if isinstance(document, dict) else None
    if not deployments or not all(
        isinstance(one, dict) and {"name", "entrypoint"} <= one.keys() for one in deployments
    ):
        raise InputError(
            f"{path}: expected `deployments`, each with a name and an entrypoint. See {shipped('examples.yaml')}."
        )
    for deployment in deployments:
        for named in deployment, deployment.setdefault("work_pool", {}):
            if named.get("name", DEFAULT_POOL) == DEFAULT_POOL:
                named["name"] = pool
    # In an empty folder, since Prefect puts the current one on the path, where a `tasks.py` would hide ours.
    with tempfile.TemporaryDirectory(prefix="trainflow-") as folder:
        Path(folder, "prefect.yaml").write_text(dump_document({"pull": [], **document}), encoding="utf-8")
        command, environment = [*PREFECT, "deploy", "--all"], prefect_environment() | {"COLUMNS": "500"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    # Prefect skips a deployment that it cannot use, and still exits with 0.
    if done.returncode or len(made := re.findall(r"Deployment '(.+?)' successfully created", done.stdout)) < len(
        deployments
    ):
        raise TrainflowError(f"Prefect did not take all of {path}:\n{(done.stdout + done.stderr).strip()[-2000:]}")
    return made


def apply_automations(path: Path) -> list[str]:
    automations = [AutomationCore.model_validate(one) for one in read_document(path).plain()["automations"]]
    with get_client(sync_client=True) as client:
        for automation in automations:
            if known := client.read_automations_by_name(automation.name):
                client.update_automation(known[0].id, automation)
            else:
                client.create_automation(automation)
    return [automation.name for automation in automations]
