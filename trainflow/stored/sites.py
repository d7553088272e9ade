"""Which of two sites' settings differ only by where things are, and a plan with the shards where they are now."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainflow.config.experiment import Experiment
from trainflow.shards.manifest import ShardManifest

_PATH = re.compile(r"""(?<![\w.}~/*)-])(/(?!/)[^\s"',;:=]+)""")
_WHOLE_PATH = re.compile(r"((?:-*[\w.-]+=)?)(/[^\n:;,]*)")


class Sites:
    """Where a run was, and where it is to be."""

    def __init__(self, old: Experiment, new: Experiment) -> None:
        pairs = [(old.run_dir, new.run_dir), (old.checkpoint_dir, new.checkpoint_dir), (old.config_dir, new.config_dir)]
        self._projects = old.config_dir, new.config_dir
        self._roots = [*pairs, *(_without_common_end(*pair) for pair in pairs)]

    def moved(self, old: Any, new: Any) -> Any:
        """The old value, with each text replaced that differs from the new one's only by where its paths lead."""
        if isinstance(old, dict) and isinstance(new, dict):
            return {key: self.moved(value, new[key]) if key in new else value for key, value in old.items()}
        if isinstance(old, list | tuple) and isinstance(new, list | tuple):
            return [*map(self.moved, old, new), *old[len(new) :]]
        return new if isinstance(old, str) and isinstance(new, str) and self._is_same_text(old, new) else old

    def is_same_place(self, old: str, new: str) -> bool:
        """A path moves as the run's own folders did, or else keeps its name and is no longer where it was."""
        before, after = Path(old), Path(new)
        if old == new or any(_moves(before, after, *roots) for roots in self._roots):
            return True
        is_in_the_project = before.is_relative_to(self._projects[0]) and after.is_relative_to(self._projects[1])
        # Every data set has a manifest.jsonl or a {0..9}.tar, so a file is named by its folder too.
        fixed = Path(re.sub(r"/[^/]*[{*?\[].*", "", old))
        count = len(before.parts) - len(fixed.parts) + 1 if fixed != before else 2 if before.suffix else 1
        return before.parts[-count:] == after.parts[-count:] and not is_in_the_project and not os.path.lexists(fixed)

    def _is_same_text(self, old: str, new: str) -> bool:
        before, after = _WHOLE_PATH.fullmatch(old), _WHOLE_PATH.fullmatch(new)
        # A path may hold spaces, but then the rest may as well be a command's arguments.
        if before and after and before[1] == after[1] and not re.search(r" [-/]| .*=", old + new):
            return self.is_same_place(before[2], after[2])
        olds, news = _PATH.split(old), _PATH.split(new)
        return olds[::2] == news[::2] and all(map(self.is_same_place, olds[1::2], news[1::2]))


def rebased(value: Any, roots: Sequence[tuple[Path, Path]]) -> Any:
    """Plain settings, with each path under one of these folders put under its new one. The first that fits counts."""
    if isinstance(value, dict):
        return {key: rebased(item, roots) for key, item in value.items()}
    if isinstance(value, list):
        return [rebased(item, roots) for item in value]
    if not isinstance(value, str):
        return value
    places = {str(old): str(new) for old, new in reversed(roots)}
    olds = "|".join(re.escape(str(old)) for old, _ in roots)
    return re.sub(rf"""(?<![\w.}}/-])({olds})(?=$|[/\s"',;:])""", lambda match: places[match[1]], value)


def without_places(text: str) -> str:
    """What is left of a setting wherever it moves: of each path, the last name."""
    return re.sub(r"""(?<![\w.}~/*)-])/[^"]*/""", "", text)


def move_source(plan: Mapping[str, Any], place: int, manifest: ShardManifest, since_step: int) -> bool:
    """Point one source of a plan at another manifest's shards, if that has each of them with the same count.

    The segments up to `since_step` may be of other data, and take what fits.
    """
    by_name: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for row, size in enumerate(manifest.sizes.tolist()):
        by_name[(url := manifest.url(row)).rpartition("/")[2]].append((url, size))
    moved = []
    for segment in plan["segments"]:
        for draw in segment["sources"][place : place + 1]:
            twins = [_twin(url, by_name.get(url.rpartition("/")[2], ())) for url in draw["shards"]]
            found = list(filter(None, twins))
            if len(found) == len(twins) and sum(size for _, size in found) == draw["samples"]:
                moved.append((draw, [url for url, _ in found]))
            elif segment["step"] > since_step:
                return False
    for draw, shards in moved:
        draw["shards"] = shards
    plan["sources"][place]["manifest"] = manifest.location
    return True


def _twin(url: str, namesakes: Sequence[tuple[str, int]]) -> tuple[str, int] | None:
    """Shards in several folders may be numbered alike."""
    if len(namesakes) == 1:
        return namesakes[0]
    end = url.split("/")[::-1]
    return max(namesakes, key=lambda one: len(os.path.commonprefix([end, one[0].split("/")[::-1]])), default=None)  # noqa: RUF071


def _without_common_end(old: Path, new: Path) -> tuple[Path, Path]:
    while old.name and old.name == new.name:
        old, new = old.parent, new.parent
    return old, new


def _moves(before: Path, after: Path, old: Path, new: Path) -> bool:
    return before.is_relative_to(old) and after == new / before.relative_to(old)
