import io
import json
import tarfile

import pytest

from trainflow.shards import indexing
from trainflow.shards.manifest import read_manifest


def write_tar(path, names):
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type, member.size = (tarfile.DIRTYPE, 0) if name.endswith("/") else (tarfile.REGTYPE, 5)
            tar.addfile(member, io.BytesIO(b"hello"))
    return path


@pytest.mark.parametrize(
    ("names", "samples"),
    [
        (["0.jpg", "0.json", "0.seg.png", "1.jpg", "1.json"], 2),
        (["v1.0/", "v1.0/a.txt", "v1.0/b.txt", "v2.0/a.txt", "./c.txt", "./c.json"], 4),
        (["README", "__meta__/a.json", "._a.txt", "a.txt", "x/._a.json", "a.json"], 1),
        ([], 0),
    ],
)
def test_samples_are_counted_not_members(tmp_path, names, samples):
    assert list(indexing.count_samples([write_tar(tmp_path / "a.tar", names)])) == [samples]


def test_command_writes_a_manifest_that_names_the_same_files(tmp_path, trainflow_cli):
    files = {"a.v1.tar": 1, "a.v2.tar": 2, "b.tar.gz": 3, "c.tar.tar": 4, "d.tgz": 5}
    for name, samples in files.items():
        write_tar(tmp_path / name, [f"{key}.{kind}" for key in range(samples) for kind in ("txt", "json")])
    (tmp_path / "._a.v1.tar").write_text("left by macOS")

    result = trainflow_cli("manifest", tmp_path, "--json")

    path = tmp_path / "manifest.jsonl"
    assert json.loads(result.stdout) == {"manifest": str(path), "shards": 5, "samples": 15}
    assert path.read_text().startswith('{"shard": "a.v1", "num_sequences": 1}\n')
    manifest = read_manifest(str(path))
    assert dict(zip(manifest.names, manifest.sizes.tolist(), strict=True)) == files


def test_other_manifest_is_replaced_only_by_force(tmp_path, trainflow_cli):
    write_tar(tmp_path / "a.tar", ["0.txt"])
    (tmp_path / "manifest.jsonl").write_text("mine")
    assert trainflow_cli("manifest", tmp_path).returncode == 2
    assert (tmp_path / "manifest.jsonl").read_text() == "mine"
    assert trainflow_cli("manifest", tmp_path, "--force").returncode == 0
    assert trainflow_cli("manifest", tmp_path).stdout.endswith(": 1 shard, 1 sample\n")


DAMAGE = {
    "empty": lambda content: b"",
    "not a tar": lambda content: b"<html>" * 200,
    "cut in a member": lambda content: content[:1538],
    "cut between members": lambda content: content[:1024],
    "bad header": lambda content: content[:1024] + b"x" * 512 + content[1536:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_shard_is_refused_by_name(tmp_path, trainflow_cli, damage):
    shard = write_tar(tmp_path / "a.tar", ["0.txt", "1.txt", "2.txt"])
    shard.write_bytes(DAMAGE[damage](shard.read_bytes()))
    result = trainflow_cli("manifest", tmp_path)
    assert result.returncode == 2
    assert "a.tar is not a whole tar file" in result.stderr
    assert not (tmp_path / "manifest.jsonl").exists()


@pytest.mark.parametrize(("name", "message"), [(".", "no .tar files"), ("missing", "No such file")])
def test_folder_without_shards_is_refused(tmp_path, trainflow_cli, name, message):
    result = trainflow_cli("manifest", tmp_path / name)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.slow
def test_several_processes_keep_the_order(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "_BYTES_PER_PROCESS", 1)
    shards = [write_tar(tmp_path / f"{n}.tar", [f"{key}.txt" for key in range(n)]) for n in (300, 1, 20)]
    assert list(indexing.count_samples(shards)) == [300, 1, 20]
