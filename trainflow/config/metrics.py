"""Where the training loss is read, and what counts as its divergence."""

from typing import Annotated, Literal

from pydantic import Field

from trainflow.config.fields import Section


class Metrics(Section):
    """The training curve. With no `pattern`, `tensorboard` or `jsonl`, the lines of the usual trainers are read."""

    pattern: str | None = None
    """A regular expression for a line of a rank's output, with the named groups `step`, `loss` and any others."""
    tensorboard: str | None = None
    """The folder in which the trainer writes event files, such as `{run_dir}/tb`."""
    jsonl: str | None = None
    """The file to which the trainer appends a JSON object for each logged step."""
    loss: str | None = None
    """The tag or key of the training loss there, if it is none of the usual ones."""
    step: str | None = None
    """The key of the step in `jsonl`, if it is none of the usual ones."""
    spike: Annotated[float, Field(gt=1)] | Literal[False] = 1.5
    """A loss is a spike if it is this many times the recent median, and beyond its noise. `false` leaves only NaN."""
    patience: Annotated[int, Field(ge=10, le=10_000)] = 40
    """For how many logged steps a spike may last without coming back. A NaN may last a quarter of that."""
