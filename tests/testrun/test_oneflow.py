import shlex
import sys

import pytest

from trainflow.errors import InputError
from trainflow.testrun.oneflow import split_arguments

LAUNCH = f"{sys.executable} -m oneflow.distributed.launch --master_port {{port}}"


@pytest.mark.parametrize(
    ("call", "flags", "command"),
    [
        (
            "--files a/*.py b --group-size 2 --shuffle -- pytest -n 2 -- {files}",
            "--files=a/*.py --files=b --group-size=2 --shuffle",
            "pytest -n 2 -- {files}",
        ),
        (
            "--files t/**/test_*.py --master_port 29500 --master_port=29501 -n master_port --group_size 2 "
            "--auto_cuda_visible_devices --device_num 4 -m oneflow.distributed.launch --nproc_per_node 2 -m pytest -x",
            "--files=t/**/test_*.py --master-port=29500 --master-port=29501 "
            "--slots=2 --group-size=2 --devices=4 --share",
            f"{LAUNCH} --nproc_per_node 2 -m pytest -x",
        ),
        (
            "-n4 --shuffle --files test_a.py test_b.py oneflow.distributed.launch --verbose",
            "--slots=4 --shuffle --files=test_a.py --files=test_b.py --share --set-devices=false",
            f"{LAUNCH} --verbose",
        ),
        ("--parallel_num 3 --auto_cuda_visible_devices -- pytest", "--slots=3 --share", "pytest"),
    ],
)
def test_old_and_new_calls_are_divided_into_flags_and_a_command(call, flags, command):
    assert split_arguments(shlex.split(call), {"--shuffle"}) == (flags.split(), command.split())


@pytest.mark.parametrize(
    ("call", "message"),
    [("-n master_port -m launcher", "there is none"), ("--devices 2 pytest {files}", "Write -- before")],
)
def test_unclear_calls_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        split_arguments(call.split(), set())
