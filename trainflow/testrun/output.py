"""Live output: whole lines, each with the name of its slot."""

import codecs
import contextlib
import re
import sys

_LONGEST = 64 * 1024


def say(text: str) -> None:
    """Print a line. A closed pipe or a narrow encoding is no reason to abandon the tests, which have their logs."""
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(OSError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class Lines:
    """Turns a stream of bytes into prefixed lines. Memory stays bounded: a very long line comes in pieces."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._rest = ""

    def feed(self, data: bytes) -> None:
        """Print the lines that are complete. Empty `data` is the end of the stream."""
        # A bare carriage return, as progress bars send, would write over the prefix.
        *lines, self._rest = re.split(r"\r?\n|\r(?=[^\n])", self._rest + self._decoder.decode(data, final=not data))
        if self._rest and (not data or len(self._rest) > _LONGEST):
            lines, self._rest = [*lines, self._rest], ""
        if lines:
            say("\n".join(self._prefix + line for line in lines))
