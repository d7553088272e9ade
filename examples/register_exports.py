"""Train, and enter each published export in a model registry: `python register_exports.py CONFIG REGISTRY_URL`."""

import sys
from pathlib import Path
from typing import Any

import httpx
from prefect import task

from flows.base import flow
from flows.pretrain import train
from tasks.due_work import PublishedExport
from trainflow.runs.launch import Request


@flow(name="pretrain-and-register")
def pretrain_and_register(config: Path, registry: str) -> dict[str, Any]:
    """`pretrain`, with one more task. A checkpoint is not pruned until the registry has its export."""

    @task(task_run_name="register {export.run}/{export.checkpoint}", retries=5, retry_delay_seconds=[1, 10, 60])
    def register(export: PublishedExport) -> None:
        # A flow that is killed just after this runs it again, so the entry has a name of its own.
        entry = {"name": f"{export.run}/{export.checkpoint}", "step": export.step, "source": export.url}
        httpx.post(registry, json=entry).raise_for_status()

    return train(Request([config]), after_export=[register])


if __name__ == "__main__":
    pretrain_and_register(Path(sys.argv[1]), sys.argv[2])
