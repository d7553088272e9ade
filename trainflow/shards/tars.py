"""What WebDataset would make of one tar file."""

import lzma
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from trainflow.errors import InputError

# A member's key is its name up to the first dot of the last part. Members with no extension, hidden ones and
# WebDataset's `__meta__` entries belong to no sample.
_KEY = re.compile(r"(?!__[^/]*__/)((?:.*/)?[^./]+)\.([^/]*)")
_LARGEST_HEADER = 2**20
_LONG_HEADERS = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")
# tarfile lets all of these through from a damaged file.
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, ValueError, IndexError, OverflowError)


@dataclass
class TarContents:
    """How many samples a shard has, and what is odd about it."""

    samples: int = 0
    in_pieces: str = ""
    """The key of the first sample whose files are not side by side."""
    warnings: list[str] = field(default_factory=list)


class _Member(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It would read a header of any length into memory."""
        if self.type in _LONG_HEADERS and not 0 <= self.size <= _LARGEST_HEADER:
            raise tarfile.ReadError(f"a header has {self.size:,} bytes, and the limit is {_LARGEST_HEADER:,}")
        member: tarfile.TarInfo = super()._proc_member(tar)  # type: ignore[misc]
        if member.size < 0 or tar.offset <= member.offset:  # tarfile would go round for ever.
            raise tarfile.ReadError("a member has a negative size")
        return member


def read_tar(path: Path) -> TarContents:
    """Raises InputError for a file that is not a whole tar."""
    links: list[str] = []
    try:
        with tarfile.open(path, tarinfo=_Member) as tar:
            contents = _group(_file_names(tar, links))
            # tarfile takes a damaged header, or a file cut between two members, for the end of the archive.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
            if tar.fileobj.read(2 * tarfile.RECORDSIZE).strip(b"\0"):
                contents.warnings.append("what follows its end mark is never read. Join tars with `tar -A`, not `cat`.")
    except (*_DAMAGE, RecursionError) as error:
        cause = str(error).partition(":\n")[0]
        raise InputError(f"{path} is not a whole tar file: {cause}. Replace it, or move it away.") from None
    if links:
        contents.warnings.append(
            f"WebDataset skips links, such as {links[0]!r}. Pack with `tar -h --hard-dereference`."
        )
    if not contents.samples:
        contents.warnings.append("it has no samples. A sample's files are named KEY.EXTENSION.")
    return contents


def _file_names(tar: tarfile.TarFile, links: list[str]) -> Iterator[str]:
    """The first link's name goes into `links`."""
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep them all.
        if member.isfile():
            yield member.name
        elif not links and (member.issym() or member.islnk()):
            links.append(member.name)


def _group(names: Iterable[str]) -> TarContents:
    """A key that comes back with only new extensions is one sample in pieces. With an old one, it is a new sample."""
    contents, seen = TarContents(), set[int]()  # Hashes, since a name can be long.
    for key, matches in groupby(filter(None, map(_KEY.fullmatch, names)), key=lambda match: match[1]):
        files = [hash((key, match[2].lower())) for match in matches]
        if hash(key) in seen and seen.isdisjoint(files):
            contents.in_pieces = contents.in_pieces or key
        if len(set(files)) < len(files) and not contents.warnings:
            contents.warnings.append(f"the sample {key!r} has a file twice, at which WebDataset stops. Remove one.")
        seen.update(files, [hash(key)])
        contents.samples += 1
    return contents
