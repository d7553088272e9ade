"""Paths and URLs as people type them. Each function raises ValueError with the cause and the way out."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from trainflow.errors import InputError

Typed = str | os.PathLike[str]

_STRAY = re.compile(r"\A[\s\u200b\ufeff]+|[\s\u200b\ufeff]+\Z")
_VARIABLE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>[^}]*)\}?)", re.ASCII)
_COMMAND = re.compile(r"\$\(.*\)|`.*`")
_PLACEHOLDER = re.compile(r"\{(run_dir|config_dir|checkpoint_dir|name)\}")
_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
_SCHEMES = "s3[an]?|gc?s|az|abfss?|wasbs?|r2|oss|hf|hdfs|https?|s?ftp|ssh|file|arn"
_STORAGE_HOSTS = r"amazonaws\.com|googleapis\.com|windows\.net|cloudflarestorage\.com"
_NEARLY_A_URL = re.compile(rf"""["'<]?(({_SCHEMES})\s*([:;]|//)|[\w.-]+\.({_STORAGE_HOSTS})(/|$))""", re.IGNORECASE)
# As scp and rclone write it. A colon before two digits is a time of day.
_OTHER_MACHINE = re.compile(r"[\w.@-]+:(?!\d\d(?!\d))[^/]*")

_has_current_folder = ContextVar("has_current_folder", default=True)


@contextmanager
def no_current_folder() -> Iterator[None]:
    """Refuse each path that would start at the current folder. A worker's is temporary, and deleted with the flow."""
    token = _has_current_folder.set(False)
    try:
        yield
    finally:
        _has_current_folder.reset(token)


def trim(text: str) -> str:
    """Without the white space that comes along when text is pasted into a form."""
    return _STRAY.sub("", text)


def expand(text: str) -> str:
    """Trim, and replace `~`, `$NAME` and `${NAME}`. `$$` is a dollar sign."""
    if command := _COMMAND.search(text.replace("$$", "")):
        raise ValueError(f"{command[0]} needs a shell, and none reads this. Write the path out, or use $NAME.")
    text = _VARIABLE.sub(_value_of, trim(text))
    if placeholder := _PLACEHOLDER.search(text):
        raise ValueError(f"{placeholder[0]} is filled in commands and params, and not here. Write the path out.")
    if (home := os.path.expanduser(text)) == text and text.startswith("~"):  # noqa: PTH111  It keeps a URL's slashes.
        raise ValueError(f"{text.partition('/')[0]} is no user's home. Write ~/ for your own.")
    return home


def escape(path: Typed) -> str:
    """The text that `expand` turns into this very path."""
    return os.fspath(path).replace("$", "$$")


def absolute(path: Typed, base: Path | None = None) -> Path:
    """Nothing is expanded. A relative path starts at `base`, or else at the current folder."""
    if base is None and not Path(path).is_absolute():
        if not _has_current_folder.get():
            raise ValueError(f"{path} is a relative path, and a deployment has no folder to start at. Give all of it.")
        base = Path.cwd()
    return Path(os.path.normpath(Path(base or "/", path)))


def location(text: Typed, base: Path | None = None) -> str:
    """A URL, or else an absolute path."""
    text = _expand_unless_there(os.fspath(text), base)
    if not text or "\0" in text:
        raise ValueError("this is empty, or no name at all. Write a path or a URL.")
    if not _URL.match(text):
        _refuse_near_url(text, base)
        if text[0] in "\"'" and text[0] == text[-1]:
            raise ValueError(f"{text} would be a folder with quotes in its name. Leave them out.")
        return str(absolute(text, base))
    if re.match(r"[^/]*://[^/]*:[^/]*@", text):
        raise ValueError("this URL holds a password, which would reach logs. Use a credentials block instead.")
    text = re.sub(r"^file://localhost/", "file:///", text)
    if (local := re.match(r"(?:file|local)://(?!/)", text)) and (rest := text[local.end() :]):
        return f"file://{absolute(Path(rest).expanduser(), base)}"
    return text


def local_path(text: Typed, base: Path | None = None) -> Path:
    """An absolute path, where a URL will not do."""
    found = location(text, base).removeprefix("file://")
    if _URL.match(found):
        raise ValueError(f"{found} is a URL, and this takes a file or folder on a disk. Write its path.")
    return Path(found)


def existing_location(text: str) -> str:
    """As `location`, of something that is to be read."""
    return str(absolute(text)) if text and os.path.lexists(text) else location(text)


def existing_path(text: Typed, base: Path | None = None) -> Path:
    """As `local_path`, of something that is to be read. What is there under this very name is what was meant."""
    is_there = os.fspath(text) and os.path.lexists(Path(base or "", text))
    return absolute(text, base) if is_there else local_path(text, base)


def as_written(text: str, base: Path | None = None) -> str:
    """What `location` gives if it trims nothing and expands no variable, as format 1 did."""
    return text if "://" in text else os.path.normpath(Path(base or "", os.path.expanduser(text)))  # noqa: PTH111


@contextmanager
def naming(parameter: str) -> Iterator[None]:
    """Report what these functions refuse as the fault of a flag, or of a flow's parameter."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{parameter}: {error}") from None


def _value_of(match: re.Match[str]) -> str:
    if match["dollar"]:
        return "$"
    name = match["bare"] or match["braced"]
    if not name.isidentifier() or (match["braced"] and not match[0].endswith("}")):
        raise ValueError(f"{match[0]} needs a shell, and none reads this. Write $NAME or ${{NAME}}.")
    if not (value := os.environ.get(name)):
        raise ValueError(f"${name} is not set. Export it where trainflow starts, or write $$ for a dollar sign.")
    return value


def _expand_unless_there(text: str, base: Path | None) -> str:
    """A name such as `a$b` is no mistake if there is something of that name."""
    try:
        return expand(text)
    except ValueError:
        if os.path.lexists(Path(base or "", text)):
            return text
        raise


def _refuse_near_url(text: str, base: Path | None) -> None:
    remote = _OTHER_MACHINE.match(text)
    if "://" in text or _NEARLY_A_URL.match(text) or (remote and not os.path.lexists(Path(base or "", remote[0]))):
        shown = re.sub(r":[^/:]*@", ":***@", text)
        raise ValueError(
            f"{shown} looks like a URL, but would be a folder on this disk. "
            "A store's URL is written s3://bucket/prefix, and a folder of such a name with its whole path."
        )
