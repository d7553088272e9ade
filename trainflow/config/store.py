"""Where a run's checkpoints, exports and logs are kept."""

from typing import Annotated

from pydantic import AfterValidator, Field, PositiveInt, field_validator

from trainflow.config.connection import Connection
from trainflow.config.fields import Duration, Location, Section, Trimmed
from trainflow.config.resources import Resources
from trainflow.errors import InputError


def _pattern(text: str) -> str:
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([text])
    except ValueError:
        raise ValueError(
            f"{text!r} is not a pattern. Write it as in .gitignore, such as `wandb/` or `*.csv`."
        ) from None
    return text


Pattern = Annotated[str, Field(min_length=1), Trimmed, AfterValidator(_pattern)]


class LogSync(Section):
    """Which other files of the run's folder are copied to the store. Patterns are written as in .gitignore."""

    include: tuple[Pattern, ...] = ()
    """Files to sync besides `logs`, `tb_run_*`, TensorBoard's files, the config, the plan and evaluation results."""
    exclude: tuple[Pattern, ...] = ()
    """Files never to sync. This wins over `include` and over the defaults."""
    interval: Duration = Field(default=300.0, gt=0)
    """The time between two syncs while the job runs."""


class Store(Connection):
    """Where checkpoints, exports and logs are published."""

    url: Location | None = None
    """`s3://bucket/prefix`, a folder, or any fsspec URL. The default is `store` beside the experiment file."""
    retries: int = Field(default=5, ge=0, le=50)
    """How often an upload is tried again after an error that can pass."""
    resources: Resources | None = None
    """Run each upload and restore as a job with these resources, off the login node. Its `nodes` share the bytes."""
    keep_last: PositiveInt | None = None
    """Thin the store down to the newest N checkpoints, and those that always stay. By default nothing is deleted."""
    keep_every: PositiveInt | None = None
    """When the store is thinned, keep the checkpoints whose step is a multiple of N."""
    keep_exports: bool = True
    """When the store is thinned, keep the exports of the checkpoints that go."""
    logs: LogSync = LogSync()
    """Which other files are synced, and how often."""

    def url_of(self, name: str) -> str:
        """The place of the run of this name."""
        if not self.url:
            raise InputError("store.url is not set. Name a folder or a URL.")
        return f"{self.url.removesuffix('/')}/{name}"

    @field_validator("resources")
    @classmethod
    def _one_task(cls, resources: Resources | None) -> Resources | None:
        if resources and resources.tasks != (resources.node_count or 1):
            raise ValueError("an upload is one process on each node. Leave out GPUs, and give it cpus_per_task.")
        return resources
