import itertools
import os
import random
import struct
import subprocess
import time
from pathlib import Path

import pytest
from awscrt.checksums import crc32c

from tests.store.killing import killed_at
from tests.store.samples import MIB, stored
from tests.support.known_secrets import no_known_secrets  # noqa: F401
from trainflow.runs.rank_logs import RankLogReader
from trainflow.store import pieces, synced_file
from trainflow.store.content import LocalFile
from trainflow.store.growing import SMALL
from trainflow.store.pieces import kept_apart, open_log
from trainflow.store.run_store import RunStore
from trainflow.store.sync import sync
from trainflow.stored.files import fetch_log
from trainflow.stored.output import StoredLogs

LOG, EVENTS = "logs/attempt-1/rank-0.log", "tb/events.out.tfevents.1.node"
KEY = b"0a1b2c3d4e5f6071"
BEGINNING = SMALL + 1


class Log:
    """A file that grows, and its copy in a store."""

    def __init__(self, store, folder, name=LOG):
        self.store, self.name, self.path, self._random = store, name, folder / "run" / name, random.Random(0)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()

    def add(self, *contents):
        """Each is bytes, or how many, and is followed by a sync."""
        for content in contents:
            with self.path.open("ab") as file:
                file.write(content if isinstance(content, bytes) else self.text(content))
            self.sync()

    def text(self, size):
        return self._random.randbytes(size // 2 + 1).hex().encode()[: size - 1] + b"\n"

    def sync(self, growing=True, **options):
        return sync(self.store, {self.name: self.path}, growing=growing, **options)

    def read(self):
        with open_log(self.store.backend, self.name) as file:
            return file.read()

    def objects(self):
        return {key: entry.size for key, entry in sorted(self.store.backend.entries(self.name.split("/")[0]).items())}

    def is_stored(self):
        return self.read() == self.path.read_bytes()


@pytest.fixture
def log(tmp_path):
    return Log(RunStore(str(tmp_path / "store")), tmp_path)


@pytest.fixture
def few_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "FAN", 3)


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [([1, 1], 1), ([1, 1, 1], 0), ([3, 1, 1], 2), ([3, 1, 1, 1], 1), ([3, 3, 1, 1, 1], 0), ([1, 1, 1, 9], 3)],
)
def test_which_objects_are_joined(few_pieces, sizes, kept):
    assert kept_apart(sizes) == kept


@pytest.mark.parametrize("size", [lambda _: 1, lambda n: n + 1, lambda n: random.Random(n).choice([1, 1, 1, 50])])
def test_month_of_syncs_sends_each_byte_about_twice_and_leaves_few_objects(size):
    sizes, sent, most = [], 0, 0
    for number in range(30 * 24 * 12):
        sizes.append(size(number))
        kept = kept_apart(sizes)
        sizes[kept:] = [sum(sizes[kept:])]
        sent, most = sent + sizes[-1], max(most, len(sizes))
    assert sent <= 2.01 * sum(sizes) and most < 600


def test_only_new_bytes_go_and_the_end_leaves_one_object(store, tmp_path):
    log = Log(store, tmp_path)
    log.add(100, 100)
    assert log.objects() == {LOG: 200}
    log.add(SMALL, 50)
    assert list(log.objects().values()) == [200, SMALL, 50] and log.is_stored() and log.sync() == []
    assert b"".join(chunk for _, chunk in RankLogReader(StoredLogs(store), 0).read([1], 1)) == log.read()
    assert StoredLogs(store).ranks(1) == [0]
    fetch_log(store, LOG, tmp_path / "fetched")
    assert (tmp_path / "fetched").read_bytes() == log.read()
    assert log.sync(growing=False) == [LOG] and log.sync(growing=False) == []
    assert stored(store, "logs") == {"attempt-1/rank-0.log": log.path.read_bytes()}


def test_loop_in_the_manual_reads_it(log, few_pieces):
    log.add(BEGINNING, 10, 10, 10, 10)
    log.store.backend.write(pieces.piece_key(LOG, BEGINNING + 10), b"left by a kill")
    manual = (Path(__file__).parents[2] / "docs/store.md").read_text()
    loop = next(line for line in manual.splitlines() if line.startswith("while "))
    folder = Path(log.store.url, LOG).parent
    subprocess.run(["sh", "-c", f"cp rank-0.log whole.log; {loop}"], cwd=folder, check=True)
    assert (folder / "whole.log").read_bytes() == log.path.read_bytes()


def rewritten(log, size):
    log.path.write_bytes(log.text(size))


CHANGES = {
    "a piece": lambda log: log.add(1000),
    "a join": lambda log: log.add(10),
    "the end": lambda log: log.sync(growing=False),
    "a rewrite that ends where a piece began": lambda log: (rewritten(log, BEGINNING + 10), log.sync()),
    "a rewrite of the first object's size": lambda log: (rewritten(log, BEGINNING), log.sync()),
    "a shorter rewrite": lambda log: (rewritten(log, BEGINNING - 1), log.sync()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_kill_at_any_change_leaves_a_true_beginning_and_the_next_sync_mends_it(tmp_path, few_pieces, change):
    for changes in itertools.count():
        log = Log(RunStore(str(tmp_path / f"store-{changes}")), tmp_path / str(changes))
        log.add(BEGINNING, 10, 10)
        before = log.read()
        with killed_at(log.store, changes) as refused:
            CHANGES[change](log)
        if "rewrite" in change:
            assert before.startswith(log.read()) or log.is_stored()
            assert log.read() == before or before in stored(log.store, "history").values()
        else:
            assert log.path.read_bytes().startswith(log.read()) and log.read().startswith(before)
        for size in 1, 9, 1:
            log.add(size)
            assert log.is_stored() and sum(log.objects().values()) == log.path.stat().st_size
        if not refused:
            break
    assert changes > 1


def test_reader_goes_on_through_a_join(log):
    log.add(BEGINNING, 10, 10)
    expected = log.read()
    with open_log(log.store.backend, LOG) as file:
        first = file.read(5)
        log.add(10)
        log.sync(growing=False)
        assert first + file.read() == expected


def test_large_log_is_not_read_again_at_each_sync(log, monkeypatch):
    monkeypatch.setenv("WANDB_KEY", KEY.decode())
    log.add(8 * MIB)
    chunks, read = LocalFile.chunks, []
    monkeypatch.setattr(LocalFile, "chunks", lambda *arguments: read.append(arguments[2]) or chunks(*arguments))
    log.add(1000, 1000)
    assert sum(read) < MIB and log.is_stored()
    synced_file._sightings.clear()
    log.add(1000)
    assert sum(read) > 8 * MIB and list(log.objects().values())[1:] == [1000] * 3


@pytest.mark.parametrize(
    ("offset", "later"),
    [(5, [10]), (2 * MIB - 5, [10]), (MIB, [b""]), (MIB, [MIB, 10])],
    ids=["its start", "its end", "the middle, with no growth", "the middle, once it has grown by a quarter"],
)
def test_log_that_is_written_over_is_sent_again(log, offset, later):
    log.add(2 * MIB, 10)
    with log.path.open("r+b") as file:
        file.seek(offset)
        file.write(b"CHANGED")
    log.add(*later)
    assert log.is_stored()


def test_log_that_is_cut_is_kept_with_its_pieces(log):
    log.add(BEGINNING, 10)
    before = log.read()
    rewritten(log, 5)
    log.sync()
    assert log.objects() == {LOG: 5} and list(stored(log.store, "history").values()) == [before]


def test_secret_is_starred_wherever_a_sync_falls(log, monkeypatch):
    monkeypatch.setenv("WANDB_KEY", KEY.decode())
    log.add(BEGINNING)
    first = log.store.backend.stat(LOG)
    for cut in range(1, len(KEY)):
        log.add(b"key " + KEY[:cut])
        assert log.read().endswith(b"key ")
        log.add(KEY[cut:] + b" and " + KEY[:cut], b"-no\n")
    assert log.read() == log.path.read_bytes().replace(KEY, b"*" * len(KEY)) and log.store.backend.stat(LOG) == first


@pytest.mark.parametrize("more", [10, b""])
def test_secret_that_becomes_known_is_starred_in_what_was_sent(log, monkeypatch, more):
    monkeypatch.setattr("trainflow.store.sync._SETTLED_NS", 0)
    log.add(MIB, KEY + b"\n", MIB // 8, MIB // 8)
    monkeypatch.setenv("WANDB_KEY", KEY.decode())
    log.add(more)
    assert list(stored(log.store, "logs").values()) == [log.path.read_bytes().replace(KEY, b"*" * len(KEY))]


def record(data):
    def check(content):
        crc = crc32c(content)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return (length := struct.pack("<Q", len(data))) + check(length) + data + check(data)


def test_each_piece_of_an_event_file_is_an_event_file_beside_it(log, tmp_path, few_pieces, monkeypatch):
    monkeypatch.setenv("WANDB_KEY", KEY.decode())
    events, records = Log(log.store, tmp_path, EVENTS), [record(bytes(size)) for size in (2 * MIB, 30, 30, 30, 30)]
    events.add(records[0] + records[1][:5], records[1][5:] + records[2][:20], records[2][20:], *records[3:])
    assert [content for _, content in sorted(stored(log.store, "tb").items())] == records
    assert all(key.startswith(EVENTS) and key.count("/") == 1 for key in events.objects())
    events.sync(growing=False)
    assert events.objects() == {EVENTS: sum(map(len, records))}
    events.add(records[1], record(KEY))
    assert KEY not in b"".join(stored(log.store, "tb").values())


@pytest.mark.parametrize("name", [EVENTS, "events.out.tfevents.1", "logs/state.db", "reports/metrics.csv"])
def test_what_may_be_no_log_goes_whole(log, tmp_path, name):
    other = Log(log.store, tmp_path, name)
    other.add(BEGINNING, 100)
    assert log.store.backend.read(name) == other.path.read_bytes()


def test_log_at_the_top_goes_in_pieces_too(log, tmp_path):
    top = Log(log.store, tmp_path, "slurm-1.out")
    top.add(BEGINNING, 10, 10)
    assert top.is_stored() and len(log.store.backend.entries("slurm-1.out.tail")) == 2


def test_log_is_folded_once_its_attempt_is_over_or_it_lies_still(log, tmp_path):
    log.add(BEGINNING, 10)
    later = Log(log.store, tmp_path, "logs/attempt-2/rank-0.log")
    later.add(BEGINNING, 10)
    sync(log.store, {LOG: log.path, later.name: later.path}, growing=True)
    assert list(log.objects().values()) == [BEGINNING + 10, BEGINNING, 10]
    os.utime(later.path, (0, time.time() - 25 * 3600))
    later.sync()
    assert list(log.objects().values()) == [BEGINNING + 10] * 2


def test_next_owner_keeps_and_folds_what_the_last_left_in_pieces(log, tmp_path):
    job = Log(log.store, tmp_path, "logs/job.log")
    for one in log, job:
        one.add(BEGINNING, 10)
    before = job.read()
    job.path.write_bytes(b"another site\n" * SMALL)
    job.sync(owner=2)
    assert job.is_stored() and before in stored(log.store, "history/2/replaced").values()
    job.sync(owner=2, growing=False)
    assert log.is_stored() and list(log.objects()) == [LOG, job.name]


@pytest.mark.slow
def test_bucket_that_denies_deleting(proxy, tmp_path, few_pieces):
    log = Log(proxy.store, tmp_path)
    log.add(BEGINNING)
    proxy.fail("denied", "delete", times=100)
    log.add(10, 10, 10, 10)
    assert log.is_stored()
    rewritten(log, BEGINNING + 10)
    log.add(b"", 10)
    assert log.is_stored()
    log.sync(growing=False)
    assert [key for key, size in log.objects().items() if size] == [LOG] and log.is_stored()


@pytest.mark.slow
def test_versioned_bucket_keeps_about_twice_the_log(proxy, tmp_path):
    proxy.client.put_bucket_versioning(Bucket=proxy.bucket, VersioningConfiguration={"Status": "Enabled"})
    log = Log(proxy.store, tmp_path)
    log.add(*[50_000] * 20)
    log.sync(growing=False)
    versions = proxy.client.list_object_versions(Bucket=proxy.bucket, Prefix="run/logs/")["Versions"]
    assert sum(one["Size"] for one in versions) == sum(one.size for one in proxy.seen("put", "/logs/")) == 2 * 10**6
