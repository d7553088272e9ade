"""What became of a test, and of a file."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Literal, Self


class FileOutcome(StrEnum):
    """How one test file ended."""

    PASSED = "passed"
    FLAKY = "flaky"
    FAILED = "failed"
    COLLECTION_ERROR = "collection error"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    LOST_NODE = "lost node"
    NOT_RUN = "not run"
    IGNORED = "ignored"

    @property
    def ok(self) -> bool:
        return self in (FileOutcome.PASSED, FileOutcome.FLAKY, FileOutcome.IGNORED)

    @property
    def is_failure(self) -> bool:
        """Whether the file itself is at fault."""
        return not self.ok and self not in (FileOutcome.LOST_NODE, FileOutcome.NOT_RUN)


@dataclass(frozen=True)
class Case:
    """One test. `status` takes JUnit's words."""

    name: str
    status: Literal["passed", "skipped", "failure", "error"]
    seconds: float = 0.0
    message: str = ""
    detail: str = ""

    @property
    def failed(self) -> bool:
        return self.status in ("failure", "error")


@dataclass(frozen=True)
class Result:
    """One run of one file."""

    file: str
    outcome: FileOutcome
    seconds: float = 0.0
    reason: str = ""
    log: str = ""
    cases: tuple[Case, ...] = ()
    counted: bool = False
    """Whether the command listed its tests, so that no cases means no tests."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        cases = tuple(Case(**case) for case in fields["cases"])
        return cls(**{**fields, "outcome": FileOutcome(fields["outcome"]), "cases": cases})


def printable(text: str) -> str:
    """Spell out line breaks, control characters and bytes that are not UTF-8, as file names may hold them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
