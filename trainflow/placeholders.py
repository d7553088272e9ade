"""`{name}` in a user's command, or in a layout."""

import re
from collections.abc import Mapping


def fill(text: str, values: Mapping[str, object]) -> str:
    """Replace each known `{name}`, in one pass, so that all other braces, and those within a value, stay text."""
    return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), text)
