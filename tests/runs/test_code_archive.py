import io
import os
import tarfile

import pytest

from tests.runs.test_code import freeze, git, root, write  # noqa: F401
from tests.support.known_secrets import no_known_secrets  # noqa: F401
from trainflow.errors import TrainflowError
from trainflow.records import read_record, write_record
from trainflow.runs.code_archive import pack, unpack

KEY = "0a1b2c3d4e5f60718293a4b5c6d7e8f901234567"


@pytest.fixture
def source(root):  # noqa: F811
    return root


def there_and_back(copy, tmp_path):
    packed = pack(copy, tmp_path / "code.tar.gz")
    unpack(tmp_path / "code.tar.gz", back := tmp_path / "elsewhere" / "1", mode=0o750)
    files = {str(path.relative_to(back)): path for path in back.rglob("*") if not path.is_dir()}
    return packed, files


@pytest.mark.parametrize("is_older", [False, True])
def test_archive_has_what_was_copied_and_nothing_of_the_trainers(source, tmp_path, is_older):
    write(source, {"src/a.py": "a"})
    (source / "train.py").chmod(0o755)
    (source / "near.py").symlink_to("train.py")
    copy = freeze(source)
    if is_older:
        record = read_record(copy.with_suffix(".json"))
        write_record(copy.with_suffix(".json"), {key: value for key, value in record.items() if key != "files"})
    write(copy, {"wandb/debug.log": "", "src/out.txt": ""})
    packed, files = there_and_back(copy, tmp_path)
    assert files.keys() == {"e.yaml", "train.py", "near.py", "src/a.py"} and not packed.left_out + packed.masked
    assert files["train.py"].stat().st_mode & 0o777 == 0o755 and str(files["near.py"].readlink()) == "train.py"
    assert files["train.py"].parent.stat().st_mode & 0o777 == 0o750


def test_credentials_are_left_out_and_values_become_markers(source, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_KEY", KEY)
    monkeypatch.setenv("PASSWORD", "password")
    left = [".aws/credentials", ".env", ".env.local", ".netrc", "a b/prod.env", "keys/id_rsa", "tls.pem"]
    code = "connect(password=password)\n"
    write(source, dict.fromkeys(left, "A=before\n") | {".env.example": "A=", "db.py": code, "gone.env": "A=before\n"})
    git(source.parent, "init")
    git(source, "add", "-f", ".")
    git(source, "commit", "-m", "first")
    (source / "gone.env").unlink()
    write(source, dict.fromkeys(left, "A=after\n") | {"train.py": f"login('{KEY}')\n", "w.bin": f"\0{KEY}"})
    write(source, {"deploy": "-----BEGIN OPENSSH PRIVATE KEY-----\n", "other.yaml": f"DB_PASS: {KEY[::-1]}\n"})
    packed, files = there_and_back(freeze(source), tmp_path)
    assert packed.left_out == sorted([*left, "deploy", "w.bin"]) and packed.masked == ["other.yaml", "train.py"]
    assert files.keys() == {".env.example", "db.py", "e.yaml", "other.yaml", "train.py"}
    assert (files["train.py"].read_text(), files["db.py"].read_text()) == ("login('<secret:WANDB_KEY>')\n", code)
    assert b"+login('<secret:WANDB_KEY>')" in packed.diff and b"A=" not in packed.diff


def test_mode_is_that_of_the_least_readable_file_that_is_packed(source, tmp_path):
    write(source, {".env": ""})
    copy = freeze(source)
    copy.chmod(0o755)
    for name, mode, widest in (".env", 0o600, 0o755), ("train.py", 0o640, 0o750), ("e.yaml", 0o600, 0o700):
        (copy / name).chmod(mode)
        assert pack(copy, tmp_path / "code.tar.gz").mode == widest


@pytest.mark.parametrize(
    "members",
    [["../out"], ["{tmp}/out"], ["link -> {tmp}", "link/out"], ["link -> {tmp}/out", "link"], ["a", "a/b"]],
    ids=str,
)
def test_name_that_leaves_the_folder_is_refused(tmp_path, members):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        for text in members:
            name, _, target = text.format(tmp=tmp_path).partition(" -> ")
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE if target else tarfile.REGTYPE, target
            archive.addfile(member, io.BytesIO())
    with pytest.raises(TrainflowError, match="is damaged"):
        unpack(tmp_path / "a.tar.gz", tmp_path / "1", mode=0o700)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar.gz"]


@pytest.mark.parametrize("damage", ["empty", "cut", "no end", "crc", "middle"])
def test_damaged_archive_leaves_no_folder(source, tmp_path, damage):
    (source / "noise").write_bytes(os.urandom(50_000))
    pack(freeze(source), archive := tmp_path / "code.tar.gz")
    whole = archive.read_bytes()
    at = len(whole) - 6 if damage == "crc" else 25_000
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    archive.write_bytes({"empty": b"", "cut": whole[:at], "no end": whole[:-4]}.get(damage, flipped))
    with pytest.raises(TrainflowError, match="is damaged"):
        unpack(archive, tmp_path / "back" / "1", mode=0o700)
    assert not list((tmp_path / "back").iterdir())
