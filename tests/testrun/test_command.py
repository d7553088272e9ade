from pathlib import Path

import pytest

from trainflow.testrun.command import command_for, takes_one_file


@pytest.mark.parametrize(
    ("command", "filled"),
    [
        (["pytest", "{files}", "-q"], ["pytest", "a $b.py", "./-{port}.py", "-q"]),
        (["run", "--port={port}", "{other}"], ["run", "--port=5", "{other}", "a $b.py", "./-{port}.py"]),
        (["run", "--xml={junit}"], ["run", "--xml=/my logs/j.xml", "a $b.py", "./-{port}.py"]),
        (["sh", "-c", "run {junit} {files}"], ["sh", "-c", "run '/my logs/j.xml' 'a $b.py' './-{port}.py'"]),
    ],
)
def test_placeholders_are_filled_and_names_stay_text(command, filled):
    assert command_for(command, ["a $b.py", "-{port}.py"], 5, Path("/my logs/j.xml")) == filled


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python", True),
        ("/usr/bin/python3.11 -u {files} --verbose", True),
        ("torchrun --nproc-per-node 2 --master-port {port}", True),
        ("python -m oneflow.distributed.launch --master_port {port} --nproc_per_node 2", True),
        ("bash {files}", True),
        ("{files}", True),
        ("pytest {files}", False),
        ("python -m unittest", False),
        ("python runner.py {files}", False),
        ("torchrun --nproc-per-node 2 -m pytest", False),
        ("./run-tests", False),
    ],
)
def test_a_file_in_the_place_of_a_script_is_recognised(command, expected):
    assert takes_one_file(command.split()) is expected
