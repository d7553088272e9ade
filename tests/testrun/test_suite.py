import pytest

from trainflow.errors import InputError
from trainflow.testrun.suite import digest, find_files


def test_each_file_is_found_once_however_the_globs_overlap(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in "test_a.py", "sub/test_[b].py":
        (tmp_path / name).touch()
    (tmp_path / "test_link.py").symlink_to("test_a.py")
    patterns = ["sub/test_[b].py", "./test_a.py", "**/test_*.py", f"{tmp_path}/*.py", "sub/../test_a.py"]
    assert find_files(patterns, tmp_path) == ["sub/test_[b].py", "test_a.py"]


@pytest.mark.parametrize(("pattern", "message"), [("typo/*.py", "matches no file"), ("sub", r"Write 'sub/\*\*")])
def test_any_glob_without_a_match_is_an_error(tmp_path, pattern, message):
    (tmp_path / "sub").mkdir()
    (tmp_path / "test_a.py").touch()
    with pytest.raises(InputError, match=message):
        find_files(["*.py", pattern], tmp_path)


def test_the_hash_is_of_the_set_of_names():
    assert digest(["a", "b"]) == digest(["b", "a"]) != digest(["ab"])
