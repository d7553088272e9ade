"""The tasks of the test-parallel flow. There is a task run for each round of files, never for each file."""

from pathlib import Path

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from trainflow.testrun.pool import Pool
from trainflow.testrun.suite import Suite


@task(cache_policy=NO_CACHE, persist_result=False, task_run_name="{folder.name}")
def run_here(suite: Suite, files: list[str], folder: Path) -> None:
    """Run the files on this machine's slots. Their results are in `folder`, however it ends."""
    Pool(suite, files, folder).run()


@task(cache_policy=NO_CACHE, persist_result=False)
def publish_summary(markdown: str) -> None:
    create_markdown_artifact(markdown, key="test-summary", description="The outcome of each test file")
