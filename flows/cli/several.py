"""The argument of a command that takes several runs."""

from typing import Annotated

from cyclopts import Parameter

_WAYS = "Config files, runs' folders, names, signatures, job ids, or a sweep's members as SWEEP:lr=1e-3"

RunsArgument = Annotated[str, Parameter(name="RUN", required=True, help=f"{_WAYS}.")]
RunsOrUrls = Annotated[str, Parameter(name="RUN", required=True, help=f"{_WAYS}. Or URL/NAME.")]
