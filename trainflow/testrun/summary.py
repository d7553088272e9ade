"""How a session ended: for the terminal, for the Prefect UI and for scripts."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trainflow.advice import is_for_a_form, option
from trainflow.jobs.folder import tail
from trainflow.records import write_record
from trainflow.secret_values import masked_text
from trainflow.testrun.results import FileOutcome, Result, printable

_MOST_SHOWN = 100


@dataclass(frozen=True)
class FailedTest:
    """A test that failed, or a file that did with no test to blame."""

    name: str
    message: str
    """Such as the assertion."""
    detail: str
    """The traceback, or else the end of the log."""

    def __str__(self) -> str:
        return printable(f"{self.name}: {_shorten(' '.join(masked_text(self.message).split()))}")


@dataclass(frozen=True)
class Summary:
    """A session's results, for the terminal, the UI and JSON."""

    results: Sequence[Result]
    seconds: float
    seed: int | None
    junit: Path
    folder: Path

    @property
    def ok(self) -> bool:
        return all(result.outcome.ok for result in self.results) and not self._empty

    @property
    def headline(self) -> str:
        counts = Counter(result.outcome for result in self.results)
        parts = ", ".join(f"{counts[outcome]} {outcome}" for outcome in FileOutcome if counts[outcome])
        files, tests = _count(len(self.results), "file"), sum(len(result.cases) for result in self.results)
        if self._empty:
            return f"No test was selected in {files}."
        return f"{files}{' with ' + _count(tests, 'test') if tests else ''} in {self.seconds:.1f} s: {parts}."

    @property
    def done(self) -> int:
        """How many files have a result."""
        return sum(result.outcome is not FileOutcome.NOT_RUN for result in self.results)

    @property
    def progress(self) -> str:
        """In place of the headline, while it runs."""
        counts = Counter(result.outcome for result in self.results)
        del counts[FileOutcome.NOT_RUN]
        parts = "".join(f", {counts[outcome]} {outcome}" for outcome in FileOutcome if counts[outcome])
        return f"{self.done} of {_count(len(self.results), 'file')} done{parts}."

    def failures(self, most: int) -> list[FailedTest]:
        """Each file's first comes before any file's second."""
        failed = [result for result in self.results if result.outcome.is_failure][:most]
        found = [pair for result in failed for pair in enumerate(islice(_failed_tests(result), most))]
        return [failure for _, failure in sorted(found, key=lambda pair: pair[0])][:most]

    def to_json(self) -> dict[str, Any]:
        files = [
            {
                "file": result.file,
                "outcome": str(result.outcome),
                "seconds": round(result.seconds, 3),
                "tests": len(result.cases),
                "reason": result.reason,
                "log": result.log or None,
            }
            for result in self.results
        ]
        places = {"junit": str(self.junit), "logs": str(self.folder)}
        return {"ok": self.ok, "seconds": round(self.seconds, 3), "seed": self.seed, **places, "files": files}

    def write(self) -> None:
        write_record(self.folder / "summary.json", self.to_json())

    def text(self) -> str:
        lines = [""]
        for result in self._notable:
            lines.append(f"{result.outcome.upper():<17}{result.file}: {_shorten(result.reason)}")
            lines += [f"{'':<17}{result.log}"] if result.log else []
        lines += [f"Logs: {self.folder}", f"JUnit: {self.junit}"]
        lines += [f"Replay this order with {option('--seed', self.seed)}."] if self.seed is not None else []
        return "\n".join(map(printable, [*lines, self.headline]))

    def markdown(self, headline: str = "", details: Sequence[str] = ()) -> str:
        """`details` are blocks of Markdown, each about one failure."""
        lines = [f"**{headline or self.headline}**", "", f"Logs: {_code(str(self.folder))}", ""]
        if self.seed is not None:
            seed = option("--seed", self.seed)
            lines += [f"Replay this order with {seed if is_for_a_form() else f'`{seed}`'}.", ""]
        if details:
            lines += ["### What failed", "", "\n\n".join(details), ""]
        slowest = sorted(
            (each for each in self.results if each.outcome is FileOutcome.PASSED), key=lambda r: -r.seconds
        )
        for title, results in ("Did not pass at once", self._notable[:_MOST_SHOWN]), ("Slowest", slowest[:10]):
            if results:
                lines += [f"### {title}", "", "| file | outcome | seconds | why |", "|---|---|--:|---|"]
                lines += [
                    f"| {_code(each.file)} | {each.outcome} | {each.seconds:.1f} | {_code(_shorten(each.reason))} |"
                    for each in results
                ]
                lines.append("")
        return "\n".join(lines)

    @property
    def _notable(self) -> list[Result]:
        plain = FileOutcome.PASSED, FileOutcome.NOT_RUN, FileOutcome.IGNORED
        return [result for result in self.results if result.outcome not in plain]

    @property
    def _empty(self) -> bool:
        """Pytest fails a run that selects no test, so that a mistyped `-k` does not pass. So do we."""
        return all(result.outcome.ok and result.counted and not result.cases for result in self.results)


def _failed_tests(result: Result) -> Iterator[FailedTest]:
    if not (cases := [case for case in result.cases if case.failed]):
        yield FailedTest(result.file, f"{result.outcome}, {result.reason}", tail(Path(result.log), lines=40))
    for case in cases:
        yield FailedTest(f"{result.file}::{case.name}", case.message or case.status, case.detail or case.message)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _shorten(text: str) -> str:
    return text if len(text) <= 160 else text[:157] + "..."


def _code(text: str) -> str:
    """A table cell that shows any text as it is."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    cell = printable(text).replace("|", "\\|")
    return f"{fence} {cell} {fence}" if text else ""
