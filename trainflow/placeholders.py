"""`{name}` in a user's command, or in a layout."""

import re
from collections.abc import Mapping

# After a dollar sign it is an interpolation of Hydra's.
PARAM = re.compile(r"(?<!\$)\{(params\.[\w.+@/-]*)\}")
SECRET_PARAMS = "TRAINFLOW_SECRET_PARAMS"
"""The variable that brings a job the values of `{params.NAME}` that no record may hold, as JSON."""

_PLACEHOLDER = re.compile(rf"\{{\w+\}}|{PARAM.pattern}")


def fill(text: str, values: Mapping[str, object]) -> str:
    """Replace each known `{name}`, in one pass, so that all other braces, and those within a value, stay text."""
    return _PLACEHOLDER.sub(lambda match: str(values.get(match[0][1:-1], match[0])), text)


def has_placeholder(text: str) -> bool:
    """Known or not."""
    return bool(_PLACEHOLDER.search(text))
