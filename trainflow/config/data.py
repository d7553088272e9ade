"""Which shards a run trains on, and how they are cut into checkpoints."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from trainflow.config.fields import Location, Section


class Source(Section):
    """One data set."""

    manifest: Location
    """Lists the shards: open_lm's JSON lines or a wids index, as a path or any fsspec URL."""
    weight: NonNegativeFloat = 1.0
    """This source's part of the mix, relative to the other weights."""

    @model_validator(mode="before")
    @classmethod
    def _bare_manifest(cls, value: Any) -> Any:
        return {"manifest": value} if isinstance(value, str) else value


class Data(Section):
    """The data of the whole run, which is planned before anything is queued."""

    sources: tuple[Source, ...] = Field(min_length=1)
    """The data sets to mix."""
    samples_per_checkpoint: PositiveInt
    """Samples (sequences, not tokens) between two checkpoints, over all ranks."""
    checkpoints: PositiveInt
    """How many checkpoints the run has."""
    global_batch_size: PositiveInt
    """Samples in one step, over all ranks."""
    seq_len: PositiveInt
    """Tokens in one sample."""
    workers: PositiveInt = 1
    """Data loader workers of each rank."""
    seed: NonNegativeInt | None = 0
    """Shuffles the shards. `null` keeps the manifest's order."""
    multi_pass: bool = False
    """Whether a source that runs out starts again, in a new order."""
    rules: Literal["weighted", "open_lm"] = "weighted"
    """`weighted` gives the mix that the weights ask for. `open_lm` predicts what open_lm will do."""

    @field_validator("seed", mode="before")
    @classmethod
    def _seed_is_no_switch(cls, value: Any) -> Any:
        if isinstance(value, bool):  # `false` would be read as 0, which shuffles.
            raise ValueError("this is a number, and no switch. Write 0 to shuffle, or null for the manifest's order.")
        return value

    @model_validator(mode="after")
    def _draws_something(self) -> Self:
        if not any(source.weight for source in self.sources):
            raise ValueError("every source has weight 0, so there is nothing to train on. Raise one weight.")
        return self
