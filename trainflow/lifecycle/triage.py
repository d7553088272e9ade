"""Many runs at one look: which need their user, in what order they are listed, and which are old news."""

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trainflow.advice import command
from trainflow.lifecycle.concerns import Urgency
from trainflow.lifecycle.tables import Overview, run_labels, some_of

FOLD_DAYS = 7
"""A run that ended on Friday is still shown after a long weekend."""


@dataclass(frozen=True)
class Finding:
    """A concern, with all the runs that have it. The cause is the first one's."""

    runs: Sequence[str]
    label: str
    cause: str
    remedy: str
    level: Urgency
    error: str

    @property
    def title(self) -> str:
        return f"{self.runs[0]}: {self.label}"

    @property
    def lines(self) -> list[str]:
        """All that stands under its title."""
        others = f"The same goes for {some_of(self.runs[1:])}." if self.runs[1:] else ""
        return "\n".join(filter(None, [self.cause, others, self.remedy])).splitlines()


def findings(runs: Sequence[Overview], levels: Collection[Urgency] = tuple(Urgency)) -> list[Finding]:
    """Trouble first. What several runs have in common is found once."""
    groups: dict[tuple[str, str, str], tuple[Mapping[str, str], dict[str, str]]] = {}
    for run, label in zip(runs, run_labels(runs), strict=True):
        for one in run.get("attention", ()):
            key = one["level"], one["label"], one["gist"] or one["cause"]
            groups.setdefault(key, (one, {}))[1][run["folder"]] = label
    found = []
    for one, labels in groups.values():
        remedy, level = _for_all(one["remedy"], list(labels)), Urgency(one["level"])
        found.append(Finding(list(labels.values()), one["label"], one["cause"], remedy, level, one["error"]))
    return [one for level in Urgency if level in levels for one in found if one.level is level]


def _for_all(remedy: str, folders: Sequence[str]) -> str:
    """A command that attaches to the first run, or retries it, is made to take them all.

    Their sweep's file would not do: it may have gained members, or have been launched with overrides.
    """
    shared = os.path.commonprefix(folders)  # noqa: RUF071  A part of a name will do.
    ends = [folder.removeprefix(shared) for folder in folders]
    if folders[1:] and all(re.fullmatch(r"[\w./-]+", end) for end in ends):
        named = f"{shlex.quote(shared)}{{{','.join(ends)}}}"  # The shell expands this.
    else:
        named = shlex.join(folders)
    first = re.escape(command("pretrain", folders[0]))
    return re.sub(rf"{first}(?=( --retry)?$)", lambda _: f"trainflow pretrain {named}", remedy, flags=re.MULTILINE)


def troubles(run: Overview) -> list[str]:
    return [one["label"] for one in run.get("attention", ()) if one["level"] == Urgency.TROUBLE]


def by_urgency(runs: Sequence[Overview]) -> list[Overview]:
    """Those in trouble, those that are not over, and then the others, the last to end first."""
    return sorted(runs, key=lambda run: (not troubles(run), run["ended"] is not None, -(run["ended"] or 0)))


def is_old(ended: float | None, now: float) -> bool:
    return ended is not None and now - ended > FOLD_DAYS * 86400


def is_old_news(run: Overview, now: float) -> bool:
    """Whether it ended long ago, and is not known to need anything. Its store may well be closed by now."""
    return is_old(run["ended"], now) and set(troubles(run)) <= {"store not read"}
