"""What is special to many nodes. The tests that use the fixture `nodes` show that the usual promises hold for them."""

import itertools
import os
import shutil
import threading
from contextlib import ExitStack
from multiprocessing.connection import wait

import pytest

from tests.store.nodes import Reads, bytes_fetched, start_job, team_of
from tests.store.proxy import proxy_to
from tests.store.samples import PART, flip_a_bit, make_checkpoint, publish, stored, tree
from tests.support.waiting import wait_for
from trainflow import disk
from trainflow.errors import TransientError
from trainflow.store import job
from trainflow.store.backend import Access
from trainflow.store.damage import check_upload, is_marked
from trainflow.store.errors import DamagedUpload, SourceChanged, StoreError
from trainflow.store.fetching import contents_tag, fetch_files, is_fetched
from trainflow.store.restore import restore
from trainflow.store.run_store import RunStore
from trainflow.store.verify import verify

SIX_PARTS = {"model.bin": 6 * PART, "a": 10, "b": 10, "c": 10}


class Links:
    """Three nodes, each with a proxy of its own in front of the one that they share."""

    def __init__(self, shared, folder, stack):
        self.shared, self.folder, self.store = shared, folder, shared.store
        self.proxies = [stack.enter_context(proxy_to(shared.endpoint)) for _ in range(3)]
        accesses = [Access(keys=lambda one=one: {"endpoint_url": one.endpoint}) for one in self.proxies]
        self.stores = [RunStore(shared.store.url, access) for access in accesses]

    def team(self, request="one"):
        for proxy in self.proxies:
            proxy.requests.clear()
        return team_of(3, None, self.folder, request, self.stores.__getitem__)

    def publish(self, checkpoint, request="one", **options):
        with self.team(request) as team:
            return publish(self.stores[0], checkpoint, team=team, **options)

    def fetch(self, manifest, folder):
        with self.team() as team:
            fetch_files(self.stores[0], manifest, folder, team=team)

    def parts_sent(self):
        return [sorted(int(one.query["partNumber"][0]) for one in proxy.seen("part")) for proxy in self.proxies]

    def fetched(self):
        return [bytes_fetched(proxy.seen("get", "model.bin")) for proxy in self.proxies]

    def cut_off(self, node):
        self.proxies[node].fault = lambda request: "drop" if "model.bin" in request.path else None

    def mend(self):
        for proxy in self.proxies:
            proxy.fail(None, "")


@pytest.fixture
def links(proxy, tmp_path):
    with ExitStack() as stack:
        yield Links(proxy, tmp_path / "job", stack)


@pytest.fixture
def checkpoint(tmp_path):
    return make_checkpoint(tmp_path / "run", 1, SIX_PARTS)


@pytest.fixture
def broken_off(links, checkpoint):
    """The second node's link was down for the large file."""

    def small_files_on_record():
        return sum(path.read_text().count('"sent"') for path in links.folder.glob("journal/*"))

    def fault(request):
        if "model.bin" not in request.path:
            return None
        wait_for(lambda: small_files_on_record() == 4, "the small files", 20)  # A node's failure ends all its requests.
        return "drop"

    links.proxies[1].fault = fault
    with pytest.raises(TransientError):
        links.publish(checkpoint)
    links.mend()
    assert not links.store.published()
    return sorted(set(links.parts_sent()[1]))


def test_each_node_sends_and_fetches_its_share_of_one_file(links, checkpoint, tmp_path):
    manifest = links.publish(checkpoint).manifest
    assert sorted(links.parts_sent()) == [[1, 2], [3, 4], [5, 6]] and links.fetched() == [0, 0, 0]
    assert stored(links.store, "opt_step-1") == tree(checkpoint.path)
    assert not links.shared.unfinished() and not (links.folder / "journal").exists()

    links.fetch(manifest, tmp_path / "back")
    assert links.fetched() == [2 * PART] * 3
    assert tree(tmp_path / "back") == tree(checkpoint.path) and is_fetched(manifest, tmp_path / "back")


def test_reading_back_is_shared_too(careless, checkpoint, tmp_path):
    with ExitStack() as stack:
        links = Links(careless, tmp_path / "job", stack)
        assert links.publish(checkpoint).manifest.level == "read-back"
        assert links.fetched() == [2 * PART] * 3


def test_comparing_another_tools_objects_is_shared_too(links, checkpoint):
    for name, content in tree(checkpoint.path).items():
        links.shared.client.put_object(Bucket=links.shared.bucket, Key=f"run/opt_step-1/{name}", Body=content)
    assert links.publish(checkpoint).adopted == 5
    assert links.fetched() == [2 * PART] * 3


def test_what_the_others_finished_is_neither_sent_nor_read_again(links, checkpoint, broken_off, monkeypatch):
    reads = Reads(monkeypatch)
    assert links.publish(checkpoint, request="another").sent == 5
    assert sorted(itertools.chain(*links.parts_sent())) == broken_off and len(broken_off) == 2
    assert sorted(reads.of) == [("model.bin", (number - 1) * PART) for number in broken_off]
    assert stored(links.store, "opt_step-1") == tree(checkpoint.path)


def rewrite_with_the_old_time(links, checkpoint):
    for name in "model.bin", "a", "b", "c":
        before = (path := checkpoint.path / name).stat()
        path.write_bytes(os.urandom(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_the_parts(links, checkpoint):
    client, where = links.shared.client, {"Bucket": links.shared.bucket, "Key": "run/opt_step-1/model.bin"}
    [upload] = client.list_multipart_uploads(Bucket=where["Bucket"], Prefix=where["Key"])["Uploads"]
    for number in range(1, 7):
        options = {"UploadId": upload["UploadId"], "PartNumber": number, "ChecksumAlgorithm": "CRC64NVME"}
        client.upload_part(**where, **options, Body=bytes(PART))


def replace_the_objects(links, checkpoint):
    for name in "abc":
        links.store.backend.write(f"opt_step-1/{name}", bytes(10))


def tear_the_journal(links, checkpoint):
    for path in (links.folder / "journal").iterdir():
        path.write_bytes(b"\0" * 9 + path.read_bytes()[9:-9])


@pytest.mark.parametrize(
    "meanwhile",
    [
        rewrite_with_the_old_time,
        replace_the_parts,
        replace_the_objects,
        tear_the_journal,
        pytest.param(lambda links, _: links.store.backend.clean("opt_step-1"), id="abort_the_upload"),
    ],
)
def test_stale_shares_of_an_earlier_try_are_not_believed(links, checkpoint, broken_off, meanwhile):
    meanwhile(links, checkpoint)
    manifest = links.publish(checkpoint).manifest
    assert stored(links.store, "opt_step-1") == tree(checkpoint.path)
    assert not verify(links.store, manifest, deep=True)


@pytest.mark.parametrize(("request_id", "small_files_sent"), [("one", 0), ("another", 4)])
def test_force_believes_only_its_own_jobs(links, checkpoint, broken_off, request_id, small_files_sent):
    links.publish(checkpoint, request=request_id, force=True)
    assert sum(len(proxy.seen("put", "opt_step-1/")) for proxy in links.proxies) == small_files_sent


def test_file_that_has_rotted_under_its_tag_is_sent_whatever_the_journal_says(tmp_path, monkeypatch):
    store, checkpoint = RunStore(str(tmp_path / "store")), make_checkpoint(tmp_path, 1)
    with team_of(2, store, tmp_path / "job") as team:
        monkeypatch.setattr(team.journal, "clear", lambda: None)  # As when it is killed just after the commit.
        manifest = publish(store, checkpoint, team=team).manifest
    before = (path := tmp_path / "store/opt_step-1/model.bin").stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert check_upload(store, manifest, deep=True)
    with team_of(2, store, tmp_path / "job") as team:
        assert publish(store, checkpoint, team=team).sent == 1
    assert stored(store, "opt_step-1") == tree(checkpoint.path)


@pytest.mark.parametrize(("field", "is_the_same_file"), [("st_ino", True), ("st_dev", True), ("st_mtime_ns", False)])
def test_another_node_may_number_a_file_differently_but_not_date_it_so(tmp_path, monkeypatch, field, is_the_same_file):
    store, checkpoint = RunStore(str(tmp_path / "store")), make_checkpoint(tmp_path, 1, {"a": 100})
    current_stat, elsewhere = disk.current_stat, set()

    class Seen:
        def __init__(self, real):
            self._real = real

        def __getattr__(self, name):
            return getattr(self._real, name) + (name == field)

    def store_of(node):
        elsewhere.add(threading.get_ident())  # Its one file is sent by this thread.
        return store

    def stat(path):
        return Seen(current_stat(path)) if threading.get_ident() in elsewhere else current_stat(path)

    monkeypatch.setattr(disk, "current_stat", stat)
    with team_of(2, None, tmp_path / "job", store_of=store_of) as team, ExitStack() as stack:
        if not is_the_same_file:
            stack.enter_context(pytest.raises(SourceChanged))
        publish(store, checkpoint, team=team)
    assert elsewhere and bool(store.published()) == is_the_same_file


def test_node_that_writes_to_another_store_stops_the_commit(tmp_path):
    here, there = RunStore(str(tmp_path / "here")), RunStore(str(tmp_path / "there"))
    with team_of(2, there, tmp_path / "job") as team, pytest.raises(TransientError, match="is missing"):
        publish(here, make_checkpoint(tmp_path, 1), team=team)
    assert not here.published()


def test_upload_can_be_interrupted_while_it_hashes_what_it_may_adopt(tmp_path, checkpoint, monkeypatch):
    store = RunStore(str(tmp_path / "store"))
    shutil.copytree(checkpoint.path, tmp_path / "store/opt_step-1")
    reads = Reads(monkeypatch)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        publish(store, checkpoint, progress=interrupt)
    assert not reads.of


def test_refusal_on_another_node_is_the_uploads_error(links, checkpoint):
    links.proxies[2].fail("denied", "part", times=99)
    with pytest.raises(StoreError, match="AccessDenied"):
        links.publish(checkpoint)


def test_restore_that_lost_a_node_fetches_only_its_share_again(links, checkpoint, tmp_path):
    manifest, back = links.publish(checkpoint).manifest, tmp_path / "back"
    links.cut_off(2)
    with pytest.raises(TransientError):
        links.fetch(manifest, back)
    assert not is_fetched(manifest, back)
    links.mend()
    links.fetch(manifest, back)
    assert sum(links.fetched()) == 2 * PART and tree(back) == tree(checkpoint.path)


def test_damage_that_another_node_meets_is_marked_and_named(store, checkpoint, tmp_path):
    manifest = publish(store, checkpoint).manifest
    flip_a_bit(store, "opt_step-1/model.bin")
    shutil.rmtree(checkpoint.path)
    with team_of(4, store, tmp_path / "job") as team, pytest.raises(DamagedUpload, match=r"model\.bin has other bytes"):
        fetch_files(store, manifest, tmp_path / "back", team=team)
    assert is_marked(store, "opt_step-1")


def test_restore_by_others_takes_its_name_only_when_they_are_done_and_leaves_nothing(tmp_path):
    store, checkpoint = RunStore(str(tmp_path / "store")), make_checkpoint(tmp_path, 1)
    manifest, dest = publish(store, checkpoint).manifest, tmp_path / "back" / "here"

    def by(store, manifest, hidden):
        hidden.with_name(f"{hidden.name}-of-a-killed-one").mkdir()
        fetch_files(store, manifest, folder := hidden.with_name(f"{hidden.name}-1"))
        assert not dest.exists()
        return folder

    assert restore(store, manifest, dest, by=by)
    assert tree(dest) == tree(checkpoint.path) and list(dest.parent.iterdir()) == [dest]


@pytest.mark.parametrize(
    "request_fields", [{}, {"made_with": "", "check": None, "owner": None}], ids=["first release", "with an owner"]
)
def test_job_that_an_earlier_release_queued_still_uploads(tmp_path, request_fields):
    checkpoint, url = make_checkpoint(tmp_path, 1), str(tmp_path / "store")
    request = {"work": "upload", "checkpoint": checkpoint.to_json(), "url": url, "client": {}, "force": False}
    job.write_request(tmp_path / "job", request | request_fields)
    assert job.answer_request(tmp_path / "job") == 0 and job.take_answer(tmp_path / "job")["committed"]


def test_restore_job_leaves_an_upload_that_was_replaced_while_it_was_queued(tmp_path):
    store = RunStore(str(tmp_path / "store"))
    old = publish(store, make_checkpoint(tmp_path, 1)).manifest
    publish(store, make_checkpoint(tmp_path, 1, seed=1), force=True)
    request = {"work": "restore", "checkpoint": {"name": old.name}, "url": store.url, "client": {}}
    job.write_request(tmp_path / "job", request | {"contents": contents_tag(old), "into": str(tmp_path / "back")})
    assert job.answer_request(tmp_path / "job") == 1
    with pytest.raises(TransientError, match="was replaced"):
        job.take_answer(tmp_path / "job")


@pytest.mark.parametrize("force", [False, True], ids=["new", "forced over other bytes"])
def test_kill_at_any_write_leaves_no_manifest_over_missing_bytes(proxy, minio, tmp_path, force):
    """Each point is met from the start, with the write lost and with it done. Then a job takes up what is left."""
    checkpoint = make_checkpoint(tmp_path / "new", 1, {"model.bin": PART + 1})
    earlier = make_checkpoint(tmp_path / "earlier", 1, {"model.bin": 9}, seed=1)
    contents = [tree(one.path) for one in (checkpoint, earlier)]

    def run_job(folder, killed_at=None, write_is_done=False):
        """Returns whether it was killed."""
        writes, lock, started, killed = itertools.count(), threading.Lock(), threading.Event(), []

        def fault(request):
            started.wait()
            with lock:
                if request.method in {"GET", "HEAD"} or request.is_probe or next(writes) != killed_at:
                    return None
                killed.append(request)
                for process in processes:
                    process.kill()
            return "lose-reply" if write_is_done else "drop"

        proxy.fault = fault
        processes = start_job(folder, 2)
        started.set()
        for process in processes:
            assert wait([process.sentinel], 120)
        return bool(killed)

    operations = set()
    for point in itertools.count():
        url, folder = f"s3://{proxy.bucket}/{point}", tmp_path / f"job-{point}"
        store = RunStore(url, Access(keys=lambda: {"endpoint_url": minio.endpoint}))
        if force:
            publish(store, earlier)
        request = {"work": "upload", "checkpoint": checkpoint.to_json(), "url": url, "client": {}, "force": force}
        job.write_request(folder, request)
        if not run_job(folder, point // 2, write_is_done=bool(point % 2)):
            break
        operations.add(proxy.faults[-1])
        if manifest := store.manifest("opt_step-1"):
            assert {name: store.backend.read(manifest.key(name)) for name in manifest.files} in contents
            assert not verify(store, manifest, deep=True)
        run_job(folder)
        assert job.take_answer(folder) and stored(store, "opt_step-1") == contents[0]
    assert point >= 2 * 6 and operations == {"drop", "lose-reply"}
