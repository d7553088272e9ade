"""Tars and manifests that would be misread, or take all the memory."""

import gzip
import json
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shards.sources import write_rows
from tests.shards.test_indexing import write_tar
from tests.shards.test_manifest import SPELLINGS, A, B
from trainflow.config.data import Data
from trainflow.errors import InputError
from trainflow.shards import make_plan, manifest, open_lm
from trainflow.shards.manifest import read_manifest
from trainflow.shards.tars import read_tar

ONE_STEP = {"samples_per_checkpoint": 1, "checkpoints": 1, "global_batch_size": 1, "seq_len": 1}


def test_every_tar_whose_samples_are_not_side_by_side_is_named(tmp_path, trainflow_cli):
    write_tar(tmp_path / "one.tar", ["a.jpg", "b.jpg", "a.txt", "b.txt"])
    write_tar(tmp_path / "sorted.tar", ["b.txt", "b.jpg", "a.jpg", "a.txt"])
    write_tar(tmp_path / "two.tar.gz", ["a.jpg", "b.jpg", "b.txt", "a.txt"])
    done = trainflow_cli("manifest", tmp_path)
    assert done.returncode == 2 and not (tmp_path / "manifest.jsonl").exists()
    assert all(words in done.stderr for words in ("one.tar", "two.tar.gz", "'a'", "--sort=name"))
    assert "sorted.tar" not in done.stderr


def test_key_that_comes_back_with_the_same_files_is_another_sample(tmp_path):
    contents = read_tar(write_tar(tmp_path / "a.tar", ["a.jpg", "a.txt", "b.jpg", "b.txt"] * 2))
    assert (contents.samples, contents.in_pieces, contents.warnings) == (4, "", [])


@given(st.permutations([f"{key}.{kind}" for key in "abc" for kind in ("jpg", "txt")]))
def test_tar_in_any_order_is_counted_right_or_named(tmp_path_factory, names):
    contents = read_tar(write_tar(tmp_path_factory.getbasetemp() / "order.tar", names))
    side_by_side = all(one[0] == other[0] for one, other in zip(names[::2], names[1::2], strict=True))
    assert (contents.samples == 3) == side_by_side == (not contents.in_pieces)


def add_link(path):
    with tarfile.open(path, "a") as tar:
        link = tarfile.TarInfo("1.txt")
        link.type, link.linkname = tarfile.LNKTYPE, "0.txt"
        tar.addfile(link)


PASSED_OVER = {
    "skips links, such as '1.txt'": add_link,
    "follows its end mark": lambda path: path.write_bytes(path.read_bytes() * 2),
    "'0' has a file twice": lambda path: write_tar(path, ["0.txt", "0.TXT"]),
    "has no samples": lambda path: write_tar(path, ["README"]),
    "b.tar.zst": lambda path: path.with_name("b.tar.zst").touch(),
    "more/b.tar": lambda path: write_rows(path.parent / "more" / "b.tar", []),
}


@pytest.mark.parametrize("warning", PASSED_OVER)
def test_command_tells_what_no_trainer_will_get(tmp_path, trainflow_cli, warning):
    PASSED_OVER[warning](write_tar(tmp_path / "a.tar", ["0.txt"]))
    done = trainflow_cli("manifest", tmp_path)
    assert done.returncode == 0 and warning in " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        (tarfile.GNUTYPE_LONGNAME, 2**33, "the limit is 1,048,576"),
        (tarfile.XHDTYPE, 2**33, "the limit is 1,048,576"),
        (tarfile.REGTYPE, -512, "not a whole tar"),
    ],
)
def test_header_with_a_size_that_cannot_be_is_refused(tmp_path, kind, size, message):
    path, member = write_tar(tmp_path / "a.tar", ["0.txt"]), tarfile.TarInfo("1.txt")
    member.type, member.size = kind, size
    path.write_bytes(path.read_bytes()[:1024] + member.tobuf(tarfile.GNU_FORMAT) + bytes(10240))
    with pytest.raises(InputError, match=message):
        read_tar(path)


def plan_of(path):
    return make_plan(Data(sources=[str(path)], **ONE_STEP), 1)


@pytest.mark.parametrize("wids", [False, True])
@pytest.mark.parametrize(
    "name", ["s-{000..099}", "s-{0..9}.tar", "{a,b}", "*.tar", "a.tar::b.tar", "~/a", "$D/a", "a "]
)
def test_row_that_is_not_one_shard_stops_the_plan_with_its_line(tmp_path, name, wids):
    keys = ("url", "nsamples") if wids else ("shard", "num_sequences")
    rows = [json.dumps(dict(zip(keys, (one, 5), strict=True))) for one in ("first.tar", name)]
    (tmp_path / "m").write_text('{"shardlist": [' + ",\n".join(rows) + "]}" if wids else "\n".join(rows))
    with pytest.raises(InputError, match=r"m:2: .* is not the name of one shard"):
        plan_of(tmp_path / "m")


@pytest.mark.parametrize("base", ["~/data", "$DATA", "/data/part-{0..3}"])
def test_wids_base_that_is_not_one_folder_stops_the_plan(tmp_path, base):
    (tmp_path / "m").write_text(json.dumps({"base": base, "shardlist": [{"url": "a.tar", "nsamples": 1}]}))
    with pytest.raises(InputError, match=r"`base` is .* nothing in it is expanded"):
        plan_of(tmp_path / "m")


def test_file_that_really_has_braces_in_its_name_is_one_shard(tmp_path):
    path = write_rows(tmp_path / "{a,b}" / "m", [{"shard": "{0..9}", "num_sequences": 1}])
    (tmp_path / "{a,b}" / "{0..9}.tar").touch()
    assert plan_of(path).sources[0].samples == 1


def test_open_lm_functions_warn_of_a_brace_range_and_answer_as_open_lm_does(tmp_path, caplog):
    path = write_rows(tmp_path / "m", [{"shard": "{0..9}", "num_sequences": 5}])
    assert open_lm.get_shards_for_chunk(1, 0, path, None) == (["{0..9}"], 5)
    assert "is not the name of one shard" in caplog.text


def test_false_is_no_seed():
    with pytest.raises(ValueError, match="null for the manifest's order"):
        Data(sources=["/m"], seed=False, **ONE_STEP)


def test_gzipped_manifest_that_inflates_to_5_gib_is_refused(tmp_path):
    (tmp_path / "m.gz").write_bytes(gzip.compress(b"\n" * 2**20) * 5 * 2**10)
    with pytest.raises(InputError, match=r"m\.gz holds over 256 MiB"):
        read_manifest(str(tmp_path / "m.gz"))


def test_shard_given_as_a_manifest_is_refused_by_its_size(tmp_path):
    with (tmp_path / "a.tar").open("wb") as file:
        file.truncate(5 * 2**30)
    with pytest.raises(InputError, match="over 256 MiB"):
        read_manifest(str(tmp_path / "a.tar"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_manifest_is_read_whole_up_to_the_limit(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(manifest, "_LARGEST", 1000)
    (tmp_path / "m").write_bytes(pack(f"{A}\n{B:>{999 - len(A)}}".encode()))
    assert read_manifest(str(tmp_path / "m")).samples == 7
    (tmp_path / "m").write_bytes(pack(f"{A}\n{B:>{1000 - len(A)}}".encode()))
    with pytest.raises(InputError, match="too much for a manifest"):
        read_manifest(str(tmp_path / "m"))


@pytest.mark.parametrize("key", ["shardlist", "shard"])
@pytest.mark.parametrize(
    ("piece", "times", "message"),
    [("[", 100_000, "nested over 200 deep"), ('{"a":', 300, "nested over 200 deep"), ("[1,", 5_000_001, "10,000,000")],
)
def test_json_that_is_too_deep_or_too_long_is_refused(tmp_path, key, piece, times, message):
    (tmp_path / "m").write_text(f'{{"{key}": {piece * times}')
    with pytest.raises(InputError, match=message):
        read_manifest(str(tmp_path / "m"))


def test_name_that_no_file_can_have_is_refused(tmp_path):
    with pytest.raises(InputError, match="m:1: `shard` has over 10,000 characters"):
        read_manifest(write_rows(tmp_path / "m", [{"shard": "a" * 10_001, "num_sequences": 1}]))


def edited(content, edits):
    for place, removed, added in edits:
        place %= len(content) + 1
        content = content[:place] + added + content[place + removed :]
    return content


PIECES = st.sampled_from([*b'{ } [ ] " , : \\ - 1e999 null \\ud800 "shardlist": "base":"x", ../ ://'.split(), b"\n"])
EDITS = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 8), PIECES | st.binary(max_size=2)), max_size=3)


@settings(max_examples=400)
@given(st.sampled_from([*SPELLINGS.values(), gzip.compress(A.encode(), mtime=0)]), EDITS)
def test_damaged_manifest_gives_shards_or_a_refusal_that_names_it(tmp_path_factory, content, edits):
    (path := tmp_path_factory.getbasetemp() / "damaged.jsonl").write_bytes(edited(content, edits))
    try:
        found = read_manifest(str(path))
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert len(set(found.names)) == len(found.sizes) > 0 and found.sizes.min() >= 0


# Where a tar header has its name, size, type and sparse map, or a long header its text.
FIELDS = st.sampled_from([0, 124, 125, 135, 156, 257, 345, 386, 482]) | st.integers(0, 511)
BYTES = st.sampled_from([b"\xff" * 12, b"\x80", b"7" * 11, b"-1", b"0 ", *(bytes([kind]) for kind in b"LKSxg15")])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 5), FIELDS, BYTES | st.binary(max_size=2)), max_size=3), st.booleans())
def test_damaged_tar_gives_a_count_or_a_refusal_that_names_it(tmp_path_factory, edits, zipped):
    path = write_tar(tmp_path_factory.getbasetemp() / "damaged.tar", ["0.txt", "1" * 120 + ".txt"])
    content = bytearray(path.read_bytes())
    for block, field, new in edits:
        start = 512 * block
        content[start + field : start + field + len(new)] = new
        if block in {0, 2, 4}:  # A header, which is read no further unless its checksum is right.
            content[start + 148 : start + 156] = b" " * 8
            content[start + 148 : start + 155] = b"%06o\0" % sum(content[start : start + 512])
    path.write_bytes(gzip.compress(content) if zipped else content)
    try:
        assert read_tar(path).samples <= 3
    except InputError as error:
        assert edits and str(path) in str(error)
