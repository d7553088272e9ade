import socket

import pytest

from trainflow.errors import InputError, TrainflowError
from trainflow.testrun.slots import SlotLayout, make_slots


def fake_nvidia_smi(folder, monkeypatch, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


@pytest.mark.parametrize(
    ("layout", "inherited", "devices", "warning"),
    [
        (SlotLayout(4, 2), None, ["0,1", "2,3"], None),
        (SlotLayout(5, 2), None, ["0,1", "2,3"], "not used: 4."),
        (SlotLayout(4, slots=2), None, ["0", "1"], "not used: 2,3."),
        (SlotLayout(None, 2), "7, 5,3,1", ["7,5", "3,1"], None),
        (SlotLayout(1), "GPU-ab,GPU-cd", ["GPU-ab"], None),
        (SlotLayout(), "2,-1,3", ["2"], None),
        (SlotLayout(4, 2, slots=3, share=True), None, ["0,1", "2,3", "0,1"], "3 slots share 2 groups"),
        (SlotLayout(0, slots=2), "0,1", ["", ""], None),
        (SlotLayout(4, 2), "", ["", ""], "CPU-only"),
        (SlotLayout(4, 2, set_devices=False), "0", [None, None], "Every slot sees every device"),
    ],
)
def test_devices_are_divided_into_groups(layout, inherited, devices, warning):
    slots, warnings = make_slots(layout, inherited)
    assert [None if slot.devices is None else ",".join(slot.devices) for slot in slots] == devices
    assert [warning in text for text in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("layout", "inherited", "message"),
    [
        (SlotLayout(2, 4), None, "--group-size"),
        (SlotLayout(2, slots=3), None, "Add --share"),
        (SlotLayout(4), "2,3", "Write --devices 2"),
        (SlotLayout(2, ports=(29500, 29500)), None, "twice"),
    ],
)
def test_impossible_layouts_are_refused(layout, inherited, message):
    with pytest.raises(InputError, match=message):
        make_slots(layout, inherited)


def test_devices_default_to_the_installed_gpus(tmp_path, monkeypatch):
    fake_nvidia_smi(tmp_path, monkeypatch, "echo 'GPU 0: A100'; echo '  MIG 1g.5gb Device 0:'; echo 'GPU 1: A100'")
    assert [slot.devices for slot in make_slots(SlotLayout(), None)[0]] == [("0",), ("1",)]


def test_a_broken_driver_does_not_become_a_cpu_run(tmp_path, monkeypatch):
    fake_nvidia_smi(tmp_path, monkeypatch, "exit 9")
    with pytest.raises(TrainflowError, match="Cannot count the GPUs"):
        make_slots(SlotLayout(), None)


def test_given_ports_are_used_and_a_busy_one_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        slots, warnings = make_slots(SlotLayout(2, ports=(port,)), None)
    assert [slot.port for slot in slots] == [port, None]
    assert warnings == [f"Port {port} is in use by another program."]
