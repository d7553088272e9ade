"""Many runs at one look: which need their user, in what order they are listed, and which are old news."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trainflow.lifecycle.concerns import Urgency
from trainflow.lifecycle.tables import Overview, run_labels, some_of

FOLD_DAYS = 7
"""A run that ended on Friday is still shown after a long weekend."""


@dataclass(frozen=True)
class Finding:
    """A concern, with all the runs that have it. The cause and the remedy are the first one's."""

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
    def others(self) -> str:
        return f"The same goes for {some_of(self.runs[1:])}." if self.runs[1:] else ""


def findings(runs: Sequence[Overview], levels: Collection[Urgency] = tuple(Urgency)) -> list[Finding]:
    """Trouble first. What several runs have in common is found once."""
    groups: dict[tuple[str, str, str], tuple[Mapping[str, str], list[str]]] = {}
    for run, label in zip(runs, run_labels(runs), strict=True):
        for one in run.get("attention", ()):
            key = one["level"], one["label"], one["gist"] or one["cause"]
            groups.setdefault(key, (one, []))[1].append(label)
    found = [
        Finding(names, one["label"], one["cause"], one["remedy"], Urgency(one["level"]), one["error"])
        for one, names in groups.values()
    ]
    return [one for level in Urgency if level in levels for one in found if one.level is level]


def troubles(run: Overview) -> list[str]:
    return [one["label"] for one in run.get("attention", ()) if one["level"] == Urgency.TROUBLE]


def by_urgency(runs: Sequence[Overview]) -> list[Overview]:
    """Those in trouble, those that are not over, and then the others, the last to end first."""
    return sorted(runs, key=lambda run: (not troubles(run), run["ended"] is not None, -(run["ended"] or 0)))


def is_old_news(run: Overview, now: float) -> bool:
    """Whether it ended long ago, and is not known to need anything. Its store may well be closed by now."""
    is_old = run["ended"] is not None and now - run["ended"] > FOLD_DAYS * 86400
    return is_old and len(troubles(run)) <= ("store not read" in troubles(run))
