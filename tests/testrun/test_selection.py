"""Which files run, against what plain pytest runs."""

import subprocess
from pathlib import Path

import pytest

from tests.testrun.suites import LEAN, PYTEST, notes, run
from trainflow.errors import InputError
from trainflow.testrun.session import plan_session
from trainflow.testrun.settings import Settings

pytestmark = pytest.mark.slow

TEST = "import os\ndef test_it():\n    print(os.path.relpath(__file__), file=open('notes', 'a'))\n"
BROKEN = "import some_tpu_library\n"
XDIST = [*PYTEST[:3], *LEAN, "-n", "2"]
HOOK = "def pytest_ignore_collect(collection_path):\n    return collection_path.name == 'test_b.py' or None\n"
FLAG = "def pytest_addoption(parser):\n    parser.addoption('--tpu', action='store_true')\n"
BY_FLAG = f"{FLAG}collect_ignore = []\ndef pytest_configure(config):\n    collect_ignore.append('sub')\n"
FILES = ["tests/test_a.py", "tests/test_b.py", "tests/sub/test_c.py"]

# Each has further files, and flags for pytest.
SUITES = {
    "collect_ignore": ({"tests/conftest.py": "collect_ignore = ['test_b.py']", "tests/test_b.py": BROKEN}, []),
    "collect_ignore_glob": ({"conftest.py": "collect_ignore_glob = ['*_[bc].py']"}, []),
    "deeper conftest": ({"tests/sub/conftest.py": "collect_ignore = ['test_c.py']"}, []),
    "conftest that skips": ({"tests/sub/conftest.py": "import pytest\npytest.importorskip('some_tpu_library')"}, []),
    "hook": ({"tests/conftest.py": HOOK}, []),
    "set while configuring": ({"tests/conftest.py": BY_FLAG}, ["--tpu"]),
    "--ignore": ({"tests/sub/conftest.py": BROKEN}, ["--ignore=tests/sub", "--ignore", "tests/test_b.py"]),
    "--ignore-glob": ({}, ["--ignore-glob=*_b.py"]),
    "--deselect": ({}, ["--deselect", "tests/test_b.py", "--deselect=tests/sub/test_c.py::test_it"]),
    "addopts": ({"pytest.ini": "[pytest]\naddopts = --ignore=tests/sub"}, []),
    "norecursedirs": ({"pytest.ini": "[pytest]\nnorecursedirs = sub"}, []),
    "build and venv": (
        {"build/test_d.py": TEST, "env/pyvenv.cfg": "", "env/bin/activate": "", "env/test_e.py": TEST},
        [],
    ),
    "testpaths": ({"pytest.ini": "[pytest]\ntestpaths = tests/sub tests/test_a.py", "old/test_d.py": BROKEN}, []),
    "python_files": ({"pytest.ini": "[pytest]\npython_files = *_a.py sub/*.py", "tests/helpers.py": BROKEN}, []),
    "odd name": ({"tests/test_[1].py": TEST, "tests/test_[2].py": TEST}, ["--ignore=tests/test_[2].py"]),
}


def write(folder, files):
    for name, text in ({"pytest.ini": ""} | dict.fromkeys(FILES, TEST) | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def ran(folder):
    names = sorted(notes(folder))
    (folder / "notes").unlink()
    return names


def ignored(summary):
    return [result.file for result in summary.results if result.outcome == "ignored"]


@pytest.mark.parametrize(("files", "flags"), SUITES.values(), ids=SUITES)
def test_a_glob_runs_what_plain_pytest_runs(tmp_path, files, flags):
    write(tmp_path, files)
    subprocess.run([*PYTEST, *flags], cwd=tmp_path, check=True)
    plain = ran(tmp_path)
    assert run(tmp_path, [*PYTEST, *flags], ["**/*.py"], devices=2).ok
    assert ran(tmp_path) == plain


@pytest.mark.parametrize("batch_size", [None, 1])
def test_ignored_files_stay_out_under_xdist(tmp_path, batch_size):
    write(tmp_path, {"tests/sub/conftest.py": BROKEN})
    flags = ["--ignore", "tests/test_b.py", "--ignore=tests/sub"]
    summary = run(tmp_path, [*XDIST, *flags], ["tests/**/test_*.py"], batch_size=batch_size)
    assert summary.headline.endswith("1 passed, 2 ignored.") and ran(tmp_path) == ["tests/test_a.py"]


def test_what_is_asked_for_by_name_runs_as_it_does_in_pytest(tmp_path):
    settings = "[pytest]\ntestpaths = tests\naddopts = --ignore-glob=*_[bc].py"
    write(tmp_path, {"pytest.ini": settings, "tests/check_d.py": TEST, "build/test_e.py": TEST, "test_f.py": TEST})
    summary = run(tmp_path, files=["tests/**/test_*.py", "tests/test_b.py", "tests/check_*.py", "build/*", "test_*.py"])
    assert ignored(summary) == ["tests/sub/test_c.py"]
    assert ran(tmp_path) == ["build/test_e.py", "test_f.py", "tests/check_d.py", "tests/test_a.py", "tests/test_b.py"]


def test_a_run_of_which_all_is_ignored_fails(tmp_path):
    write(tmp_path, {})
    summary = run(tmp_path, [*PYTEST, "--ignore=tests"], ["**/test_*.py"])
    assert not summary.ok and len(ignored(summary)) == 3


def test_a_flag_that_a_deep_conftest_declares_is_known(tmp_path):
    write(tmp_path, {"tests/sub/conftest.py": FLAG})
    assert run(tmp_path, [*PYTEST, "--tpu"], ["**/test_*.py"]).ok


def test_a_folder_in_the_command_runs_no_file_twice(tmp_path):
    write(tmp_path, {})
    assert run(tmp_path, [*PYTEST, "tests"], ["tests/**/test_*.py"], batch_size=1).ok
    assert ran(tmp_path) == sorted(FILES)


def test_a_link_in_an_ignored_folder_does_not_hide_the_test(tmp_path):
    write(tmp_path, {"build/README": ""})
    (tmp_path / "build/tests").symlink_to("../tests")
    assert run(tmp_path, files=["**/test_*.py"]).ok and ran(tmp_path) == sorted(FILES)


def test_a_plugin_that_was_not_loaded_is_warned_of_and_the_way_out_works(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    write(tmp_path, {"conftest.py": "collect_ignore = ['tests/sub']"})
    run(tmp_path, files=["**/test_*.py"])
    assert capfd.readouterr().out.count("add -p trainflow_reporter") == 1
    assert ignored(run(tmp_path, [*PYTEST, "-p", "trainflow_reporter"], ["**/test_*.py"])) == ["tests/sub/test_c.py"]


def test_every_path_expands(tmp_path, monkeypatch):
    write(tmp_path, {})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    settings = Settings(devices=0, junit="$OUT/report.xml", state_dir="${OUT}/state ")
    session = plan_session(["~/tests/test_a.py", "$HOME/tests/sub/*.py"], PYTEST, Path("$HOME/tests"), settings)
    assert session.pending() == ["sub/test_c.py", "test_a.py"]
    assert (session.junit, session.folder.parent) == (tmp_path / "out/report.xml", tmp_path / "out/state")


@pytest.mark.parametrize("flag", ["--files", "--working-dir", "--junit", "--state-dir"])
def test_an_unset_variable_is_refused_with_its_flag(tmp_path, monkeypatch, trainflow_cli, flag):
    write(tmp_path, {})
    monkeypatch.chdir(tmp_path)
    done = trainflow_cli("test", "--files", "tests/*.py", flag, "$NO_SUCH_VARIABLE/x", "--", "true")
    assert done.returncode == 2 and f"{flag}: $NO_SUCH_VARIABLE is not set" in done.stderr


def test_a_url_is_no_place_for_the_report(tmp_path):
    write(tmp_path, {})
    with pytest.raises(InputError, match=r"--junit: .* looks like a URL"):
        plan_session(["tests/*.py"], PYTEST, tmp_path, Settings(junit="s3://bucket/report.xml"))
