"""Which files are a run's code."""

import hashlib
import os
import re
import stat
import subprocess
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec
from rich.filesize import decimal

from trainflow import disk
from trainflow.config.fields import format_size
from trainflow.config.program import Code
from trainflow.errors import InputError, TrainflowError
from trainflow.records import read_if_there
from trainflow.runs.copied_files import copied_names
from trainflow.runs.run import is_run_folder

_NEVER = {".git", ".trainflow", "__pycache__"}
_CORE_DUMP = re.compile(r"core(\.\d+)?")
Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass(frozen=True)
class Sources:
    root: Path
    files: dict[str, os.stat_result]
    commit: str | None
    diff: bytes
    """What differs from that commit, in the files that git tracks."""
    untracked: list[str]
    recorded_digest: str | None = None
    """For a frozen copy, that of what it was made from."""

    @property
    def digest(self) -> str:
        if self.recorded_digest:
            return self.recorded_digest
        rows = [(name, file.st_size, file.st_mtime_ns, file.st_mode) for name, file in self.files.items()]
        return hashlib.sha256(ascii((self.root, self.commit, rows)).encode()).hexdigest()[:16]


def find_sources(code: Code, outputs: Collection[Path]) -> Sources:
    """List and check the code. `outputs` are folders that runs write to, which are never code."""
    root = code.root
    if not disk.is_dir(root):
        raise InputError(f"code.root: {root} is not a folder.")
    if frozen := _frozen_copy(root):
        return frozen
    if inside := next((folder for folder in outputs if root.is_relative_to(folder)), None):
        raise InputError(f"code.root: {root} is within {inside}, which the run writes to. Give the run its own folder.")
    try:
        excluded = GitIgnoreSpec.from_lines(code.exclude)
    except ValueError as error:
        raise InputError(f"code.exclude: {error}. Write patterns as in .gitignore.") from None
    # A project in a folder that the repository around it ignores is a project of its own.
    top = _git(root, "rev-parse", "--show-toplevel") if _git(root, "check-ignore", "-q", ".") is None else None
    tracked = {os.fsdecode(name) for name in ((top and _git(root, "ls-files", "-z")) or b"").split(b"\0") if name}
    real, skipped = root.resolve(), {folder.resolve() for folder in outputs}
    above = [folder for folder in real.parents if top and folder.is_relative_to(os.fsdecode(top.rstrip(b"\n")))]
    try:
        names = {*_walk(real, real, _rules(above[::-1]), excluded, skipped)}
        names |= {name for name in tracked - names if _is_code(real, name, excluded, skipped)}
        files = {name: (root / name).lstat() for name in sorted(names)}
    except OSError as error:
        raise InputError(f"code.root: {error.filename}: {error.strerror}. Leave it out with code.exclude.") from None
    commit = top and _git(root, "rev-parse", "--verify", "-q", "HEAD")
    diff = (commit and _git(root, "diff", "--no-ext-diff", "--no-color", "HEAD", "--", ".")) or b""
    # git lists a submodule as one name.
    untracked = [name for name in files if tracked.isdisjoint([name, *map(str, Path(name).parents)])] if commit else []
    sources = Sources(root, files, commit.decode().strip() if commit else None, diff, untracked)
    _require_small(sources, code.max_size)
    if code.require_clean:
        _require_clean(sources)
    return sources


def _frozen_copy(root: Path) -> Sources | None:
    """A run's `code/N` was chosen and checked when it was made, and git knows nothing of it."""
    if root.parent.name != "code" or not root.name.isdecimal():
        return None
    try:
        record = read_if_there(root.with_suffix(".json"))
    except TrainflowError:  # Some other program's file.
        return None
    if not record or "digest" not in record:
        return None
    try:
        files = {name: (root / name).lstat() for name in copied_names(root)}
        diff = disk.afresh(Path.read_bytes, path) if disk.exists(path := root.with_suffix(".diff")) else b""
    except PermissionError as error:
        raise InputError(f"code.root: {error.filename}: {error.strerror}. Ask its owner for a copy.") from None
    return Sources(root, files, record.get("commit"), diff, record.get("untracked", []), record["digest"])


def _walk(root: Path, folder: Path, rules: Rules, excluded: GitIgnoreSpec, skipped: set[Path]) -> Iterator[str]:
    rules = rules + _rules([folder])
    for path in folder.iterdir():
        mode = path.lstat().st_mode
        name, slash = str(path.relative_to(root)), "/" * stat.S_ISDIR(mode)
        verdicts = [spec.check_file(f"{path.relative_to(base)}{slash}").include for base, spec in reversed(rules)]
        ignored = next((verdict for verdict in verdicts if verdict is not None), False)
        if ignored or path.name in _NEVER or excluded.match_file(name + slash):
            continue
        if slash:
            if path not in skipped and not _holds_no_code(path):
                yield from _walk(root, path, rules, excluded, skipped)
        elif stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and not _is_core_dump(path)):
            yield name


def _rules(folders: list[Path]) -> Rules:
    files = [file for folder in folders if disk.is_file(file := folder / ".gitignore")]
    return [(file.parent, GitIgnoreSpec.from_lines(filter(_is_pattern, _lines(file)))) for file in files]


def _lines(file: Path) -> list[str]:
    return file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()


def _is_pattern(line: str) -> bool:
    """git passes over a line that it cannot read."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_code(root: Path, name: str, excluded: GitIgnoreSpec, skipped: set[Path]) -> bool:
    """For a file that git tracks, which no .gitignore hides."""
    path = root / name
    return (
        (disk.is_file(path) or disk.is_symlink(path))
        and not excluded.match_file(name)
        and skipped.isdisjoint(path.parents)
    )


def _holds_no_code(folder: Path) -> bool:
    is_environment = disk.exists(folder / "pyvenv.cfg") or disk.is_dir(folder / "conda-meta")
    is_store = disk.is_file(folder / "owner.json") and any(
        disk.exists(folder / name) for name in ("manifests", "logs", "history")
    )
    return is_environment or is_store or is_run_folder(folder)


def _is_core_dump(path: Path) -> bool:
    if not _CORE_DUMP.fullmatch(path.name):
        return False
    with path.open("rb") as file:
        head = file.read(18)
    return head.startswith(b"\x7fELF") and head[16:] in (b"\4\0", b"\0\4")


def _require_small(sources: Sources, limit: int) -> None:
    sizes = Counter[str]()
    for name, file in sources.files.items():
        sizes["".join(name.partition("/")[:2])] += file.st_size
    if sizes.total() > limit:
        largest = ", ".join(f"{name} ({decimal(size)})" for name, size in sizes.most_common(5))
        raise InputError(
            f"code.root: {sources.root} holds {decimal(sizes.total())}, and code.max_size is {format_size(limit)}. "
            f"The largest are {largest}. Leave data out with code.exclude, or raise the limit."
        )


def _require_clean(sources: Sources) -> None:
    if not sources.commit:
        raise InputError(f"code.require_clean: {sources.root} has no git commit. Commit it, or turn this off.")
    changed = (_git(sources.root, "diff", "--name-only", "--relative", "-z", "HEAD") or b"").split(b"\0")
    if names := [*map(os.fsdecode, filter(None, changed)), *sources.untracked]:
        shown = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
        raise InputError(f"code.require_clean: not committed: {shown}. Commit them, or turn this off.")


def _git(root: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", "-C", root, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout
