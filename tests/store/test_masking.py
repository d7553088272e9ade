import json
import os
import tracemalloc

import pytest

from tests.support.known_secrets import no_known_secrets  # noqa: F401
from trainflow.store import masking
from trainflow.store.content import MIB, LocalFile
from trainflow.store.masking import masked

KEY = b"0a1b2c3d4e5f6071"
STARS = b"*" * len(KEY)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_KEY", KEY.decode())

    def write(content, name="output"):
        (tmp_path / name).write_bytes(content)
        return LocalFile.at(tmp_path / name, growing=True)

    return write


def read(source, start=0, size=None):
    return b"".join(map(bytes, source.chunks(start, source.size if size is None else size)))


def test_value_is_starred_wherever_the_file_is_cut(file, monkeypatch):
    monkeypatch.setattr(masking, "_STEP", 7)
    content = KEY + b" a\0\0\0 " + KEY + KEY + b"\n" + KEY
    source = masked(file(content))
    for cut in range(len(content) + 1):
        assert read(source, 0, cut) + read(source, cut, len(content) - cut) == content.replace(KEY, STARS)


def test_value_that_is_half_written_or_escaped_is_starred_and_a_short_one_is_not(file, monkeypatch):
    monkeypatch.setenv("DB_PASS", 'pa"ss\\word')
    monkeypatch.setenv("OTHER_PASS", "step")
    source = masked(file(b"step " + json.dumps('pa"ss\\word').encode() + KEY[:9]))
    with source.path.open("ab") as log:
        log.write(KEY[9:])
    assert read(source) == b'step "************"*********'


def test_memory_does_not_grow_with_the_file(file):
    source = masked(file((b"x" * 1007 + KEY + b"\n") * 2**14))
    tracemalloc.start()
    stars = sum(bytes(chunk).count(b"*") for chunk in source.chunks(0, source.size))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert stars == len(KEY) * 2**14 and peak < 6 * MIB


def test_binary_file_is_kept_back_only_if_it_holds_a_value(file, caplog):
    noise = bytes(range(256)) * 4096
    assert masked(clean := file(noise)) is clean
    assert masked(file(noise[: MIB // 2 - 5] + KEY)) is None
    assert [masked(file(b"hparams " + KEY, "events.out.tfevents.1")) for _ in range(2)] == [None, None]
    assert caplog.text.count("tfevents.1 is not stored") == 1 and KEY.decode() not in caplog.text


def test_source_goes_as_it_is_where_nothing_is_known(file, monkeypatch):
    source = file(KEY)
    monkeypatch.setattr(os, "environ", {})
    assert masked(source) is source
