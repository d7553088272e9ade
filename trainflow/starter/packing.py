"""Pack text into the WebDataset shards that the starter trains on. A token is a byte."""

import io
import logging
import sysconfig
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from trainflow.errors import InputError
from trainflow.shards.indexing import write_manifest

SAMPLE_BYTES = 256 + 1  # the template's seq_len, and the target of the last token
SHARD_SAMPLES = 64

_END_OF_TEXT = b"\0"
_PYTHON_BYTES = 1_200_000  # a little more than the template's run reads
_HELD_OUT_SAMPLES = 128
_HELD_OUT_EVERY = 32
_CHUNK = 2**20

logger = logging.getLogger(__name__)


def python_text() -> list[Path]:
    """The first modules of the standard library."""
    files, size = [], 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        files.append(path)
        if (size := size + path.stat().st_size) >= _PYTHON_BYTES:
            break
    return files


def text_files(source: Path) -> list[Path]:
    """The files below `source` that are not hidden."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source} does not exist. Give --text a folder of text files.")
    paths = (p for p in source.rglob("*") if not any(part.startswith(".") for part in p.relative_to(source).parts))
    return sorted(path for path in paths if path.is_file())


def pack(documents: Sequence[Path], directory: Path) -> None:
    """Write `train/` with its manifest, and `held-out.tar` with samples that are not in it."""
    held_out: list[bytes] = []

    def training_samples() -> Iterator[bytes]:
        for index, sample in enumerate(_samples(documents)):
            if index % _HELD_OUT_EVERY == 0 and len(held_out) < _HELD_OUT_SAMPLES:
                held_out.append(sample)
            else:
                yield sample

    (directory / "train").mkdir(parents=True)
    samples = training_samples()
    counts: dict[str, int] = {}
    # A last, smaller shard is dropped: it would end its segment early for every rank.
    while len(shard := list(islice(samples, SHARD_SAMPLES))) == SHARD_SAMPLES:
        name = f"{len(counts):08}.tar"
        _write_shard(directory / "train" / name, shard, first_key=len(counts) * SHARD_SAMPLES)
        counts[name] = SHARD_SAMPLES
    if not counts:
        raise InputError("There is too little UTF-8 text to fill one shard. Give --text at least 20 KB.")
    write_manifest(directory / "train", counts)
    _write_shard(directory / "held-out.tar", held_out, first_key=0)


def _samples(documents: Iterable[Path]) -> Iterator[bytes]:
    rest = b""
    for chunk in _text(documents):
        text = rest + chunk
        whole = len(text) - len(text) % SAMPLE_BYTES
        yield from (text[start : start + SAMPLE_BYTES] for start in range(0, whole, SAMPLE_BYTES))
        rest = text[whole:]


def _text(documents: Iterable[Path]) -> Iterator[bytes]:
    skipped = []
    for path in documents:
        if _is_text(path):
            yield from (chunk.encode() for chunk in _read(path))
            yield _END_OF_TEXT
        else:
            skipped.append(path)
    if skipped:
        logger.warning("Files left out since they are not UTF-8 text: %d, such as %s", len(skipped), skipped[0])


def _is_text(path: Path) -> bool:
    try:
        return not any("\0" in chunk for chunk in _read(path))
    except UnicodeDecodeError:
        return False


def _read(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        while chunk := file.read(_CHUNK):
            yield chunk


def _write_shard(path: Path, samples: Iterable[bytes], first_key: int) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for key, sample in enumerate(samples, first_key):
            member = tarfile.TarInfo(f"{key:09}.bin")
            member.size = len(sample)
            tar.addfile(member, io.BytesIO(sample))
