"""A frozen copy of the code as one file for the store, without its secrets."""

import gzip
import io
import os
import re
import secrets
import shutil
import stat
import tarfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from trainflow import disk
from trainflow.errors import TrainflowError
from trainflow.records import read_if_there
from trainflow.runs.copied_files import copied_names, holds_one_of, is_code, text_of
from trainflow.runs.modes import PRIVATE, mode_in_group, open_to
from trainflow.secret_rules import MARKER, Secret, is_weak, secrets_by_their_look
from trainflow.secret_values import hidden_in_file, known_secrets, secrets_in
from trainflow.secret_values import known as known_values

_CREDENTIALS = re.compile(
    r"(^|/)("
    r"\.env(\.[^/]*)?|[^/]*\.env|\.envrc|id_(rsa|dsa|ecdsa|ed25519)[^/.]*|[^/]*\.(pem|key|p12|pfx|jks|ppk|keytab)"
    r"|[._]netrc|\.pypirc|\.npmrc|\.pgpass|\.my\.cnf|\.s3cfg|\.boto|\.htpasswd|\.git-credentials|\.vault-token"
    r"|rclone\.conf|kaggle\.json|\.?secrets\.(json|ya?ml|toml)|credentials\.json|client_secret[^/]*\.json"
    r"|\.aws/credentials|\.docker/config\.json|\.kube/config|\.?huggingface/(token|stored_tokens)|\.(ssh|gnupg)/.*"
    r")$",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(r"(^|/)(\.env\.(example|sample|template|dist)|(example|sample|template)\.env)$", re.IGNORECASE)
_PRIVATE_KEY = re.compile(r'\A\s*-----BEGIN [A-Z ]*PRIVATE KEY|"private_key": *"-----BEGIN ')
_DIFF_PART = re.compile(r"^(?=diff --git )", re.MULTILINE)


@dataclass(frozen=True)
class Packed:
    left_out: list[str]
    """The files of credentials, and those with a secret that no marker can replace."""
    masked: list[str]
    """The files in which markers stand for secrets."""
    diff: bytes
    """The copy's diff, without the same secrets."""
    mode: int
    """The widest mode of a folder that holds the archive."""


def pack(copy: Path, dest: Path) -> Packed:
    """Write what was copied into `code/N` as a .tar.gz, which only its owner can read."""
    names, known, top = copied_names(copy), known_secrets(), copy.stat()
    # These are private only for the secrets in them.
    wider = (read_if_there(copy.with_suffix(".json")) or {}).get("modes", {})
    left_out, masked, folder_modes, file_modes = list[str](), list[str](), [top.st_mode], list[int]()
    with (
        os.fdopen(os.open(dest, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, PRIVATE), "wb") as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w|") as archive,
    ):
        for parent in sorted({str(parent) for name in names for parent in Path(name).parents} - {"."}):
            archive.addfile(_member(parent, folder := (copy / parent).lstat(), tarfile.DIRTYPE))
            folder_modes.append(mode_in_group(folder, top.st_gid))
        for name in names:
            found = (copy / name).lstat()
            if stat.S_ISLNK(found.st_mode):
                link = _member(name, found, tarfile.SYMTYPE)
                link.linkname = str((copy / name).readlink())
                archive.addfile(link)
            elif (is_masked := _add_file(archive, copy, name, known)) is None:
                left_out.append(name)
            else:
                masked += [name] if is_masked else []
                file_modes.append(wider[name] if is_masked and name in wider else mode_in_group(found, top.st_gid))
    return Packed(left_out, masked, _diff(copy, left_out, known), 0o755 & open_to(folder_modes, file_modes))


def unpack(archive: Path, dest: Path, *, mode: int) -> None:
    """Make the folder `dest`, whole or not at all."""
    disk.make_folder(dest.parent)
    staged = dest.with_name(f".{secrets.token_hex(4)}")
    staged.mkdir(mode=0o700)
    try:
        with gzip.open(archive) as zipped, tarfile.open(fileobj=zipped, mode="r|") as members:
            for member in members:
                _extract(members, member, staged)
            while zipped.read(2**20):  # The CRC is checked at the end, which tar stops short of.
                pass
        staged.chmod(mode | (staged.stat().st_mode & stat.S_ISGID))
        staged.rename(dest)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, OverflowError) as error:
        raise TrainflowError(f"{archive} is damaged: {error}.") from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def unmask(path: Path, source: Path | None) -> bool:
    """Give an unpacked file its secrets back: from a source that differs only by them, or else by their names.

    Returns whether no marker is left.
    """
    text, values = text_of(path) or "", known_values()
    theirs = text_of(source) if source and disk.is_file(source) else None
    if theirs is None or _hidden(path.name, theirs, known_secrets()) != text:
        theirs = MARKER.sub(lambda marker: values.get(marker[1], marker[0]), text)
    if theirs != text:
        path.chmod(path.stat().st_mode & 0o700 | PRIVATE)
        path.write_bytes(os.fsencode(theirs))
    return not MARKER.search(theirs)


def _holds_credentials(name: str) -> bool:
    return bool(_CREDENTIALS.search(name)) and not _EXAMPLE.search(name)


def _member(name: str, found: os.stat_result, kind: bytes) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.mtime = kind, found.st_mode & 0o777, int(found.st_mtime)
    return member


def _add_file(archive: tarfile.TarFile, copy: Path, name: str, known: Collection[Secret]) -> bool | None:
    """Returns whether it was masked, or None if it was left out."""
    path = copy / name
    if _holds_credentials(name) or not disk.is_file(path):
        return None
    member = _member(name, found := path.stat(), tarfile.REGTYPE)
    if (text := text_of(path)) is None:
        if holds_one_of(path, known):
            return None
        member.size = found.st_size
        with path.open("rb") as file:
            archive.addfile(member, file)
        return False
    if _PRIVATE_KEY.search(text):
        return None
    shown = _hidden(name, text, known)
    member.size = len(content := os.fsencode(shown))
    archive.addfile(member, io.BytesIO(content))
    return shown != text


def _hidden(name: str, text: str, known: Collection[Secret]) -> str:
    """Another experiment's file or script has secrets of its own, and a diff has those that were replaced."""
    is_settings = name.endswith((".yaml", ".yml", ".sh", ".sbatch", ".slurm"))
    own = (
        [secret for secret in secrets_in(text) if not is_weak(secret.value)]
        if is_settings
        else secrets_by_their_look(text)
    )
    return hidden_in_file(text, [*known, *own], is_code=is_code(name))


def _diff(copy: Path, left_out: Collection[str], known: Collection[Secret]) -> bytes:
    if not disk.exists(path := copy.with_suffix(".diff")):
        return b""
    kept = []
    for part in filter(None, _DIFF_PART.split(os.fsdecode(disk.afresh(Path.read_bytes, path)))):
        names = _names_in(part)
        # They start at the repository's top, which may be above the copy's.
        is_left_out = any(f"/{name}".endswith(f"/{other}") for name in names for other in left_out)
        if not (is_left_out or any(map(_holds_credentials, names)) or "PRIVATE KEY-----" in part):
            kept.append(_hidden(names[-1] if names else "", part, known))
    return os.fsencode("".join(kept))


def _names_in(part: str) -> list[str]:
    """The file that a part of a diff is about, before and after."""
    head = part.partition("\n@@")[0]
    names = re.findall(r'^(?:---|\+\+\+|rename from|rename to) "?(.*?)"?\t?$', head, re.MULTILINE)
    last_word = head.partition("\n")[0].rpartition(" ")[2].strip('"')
    return [name for name in names if name != "/dev/null"] or [last_word]


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, top: Path) -> None:
    name = PurePosixPath(member.name)
    if name.is_absolute() or ".." in name.parts:
        raise ValueError(f"{member.name} is outside its folder")
    for parent in reversed(name.parents[:-1]):
        _make_folder(top / parent, member)
    path = top / name
    if member.isdir():
        if name.parts:
            _make_folder(path, member)
            path.chmod(member.mode & 0o777 | 0o700)
    elif os.path.lexists(path):
        raise ValueError(f"it holds {member.name} twice")
    elif member.issym():
        path.symlink_to(member.linkname)
    elif member.isfile() and (content := archive.extractfile(member)):
        with path.open("xb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(member.mode & 0o777)
        os.utime(path, (member.mtime, member.mtime))
    else:
        raise ValueError(f"{member.name} is no file, folder or symbolic link")


def _make_folder(path: Path, member: tarfile.TarInfo) -> None:
    if not os.path.lexists(path):
        path.mkdir()
    elif not stat.S_ISDIR(path.lstat().st_mode):
        raise ValueError(f"{member.name} would be written through {path.name}, which is no folder")
