"""Slots: each runs one command at a time, on its own devices and port."""

import os
import random
import shutil
import socket
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainflow.advice import option
from trainflow.errors import InputError, TrainflowError

# Below the ports that Linux hands out by itself: one of those could go to another slot's connection
# in the seconds before the command binds it.
_PORTS = range(20000, 32768)


@dataclass(frozen=True)
class SlotLayout:
    """How the user wants a machine divided."""

    devices: int | None = None
    group_size: int = 1
    slots: int | None = None
    share: bool = False
    ports: Sequence[int] = ()
    set_devices: bool = True


@dataclass(frozen=True)
class Slot:
    """A group of devices, on which one command runs at a time."""

    number: int
    devices: tuple[str, ...] | None
    """None leaves CUDA_VISIBLE_DEVICES as it was inherited."""
    port: int | None = None
    """None takes a free port for each command."""

    def __str__(self) -> str:
        if self.devices is None:
            return f"slot {self.number}"
        return f"slot {self.number} " + (f"gpu {','.join(self.devices)}" if self.devices else "cpu")


def make_slots(layout: SlotLayout, inherited: str | None) -> tuple[list[Slot], list[str]]:
    """Divide this machine, given the CUDA_VISIBLE_DEVICES that we inherited. Returns the slots, and warnings."""
    if len(set(layout.ports)) < len(layout.ports):
        raise InputError(
            f"{option('--master-port')}: a port is given twice, and two slots cannot listen on one. Remove it."
        )
    size, warnings = layout.group_size, []
    groups: Sequence[tuple[str, ...] | None]
    if layout.set_devices and (devices := _devices(layout.devices, inherited)):
        groups = [tuple(devices[start : start + size]) for start in range(0, len(devices) - size + 1, size)]
        if not groups:
            raise InputError(
                f"{option('--group-size')}: a group of {size} needs more than the {len(devices)} devices. Lower it."
            )
        count = layout.slots or len(groups)
        if count > len(groups):
            crowd = f"{count} slots share {len(groups)} groups of devices"
            if not layout.share:
                slots, share = option("--slots"), option("--share")
                raise InputError(f"{slots}: that would make {crowd}. Add {share} if you mean it, or lower {slots}.")
            warnings.append(f"{crowd}, in turn.")
        if leftover := devices[min(count, len(groups)) * size :]:
            warnings.append(f"Devices left over, and not used: {','.join(leftover)}.")
    else:
        groups = [() if layout.set_devices else None]
        count = layout.slots or max(1, (layout.devices or len(os.sched_getaffinity(0))) // size)
        if not layout.set_devices:
            setting = option("--auto_cuda_visible_devices")
            warnings.append(f"Every slot sees every device. Add {setting} to give each its own.")
        elif layout.devices != 0:
            warnings.append("No GPU is visible, so the slots are CPU-only.")
    if spare := layout.ports[count:]:
        warnings.append(f"Ports left over, and not used: {','.join(map(str, spare))}.")
    warnings += [f"Port {port} is in use by another program." for port in layout.ports[:count] if not _is_free(port)]
    ports = [*layout.ports, *[None] * count]
    return [Slot(number, groups[number % len(groups)], ports[number]) for number in range(count)], warnings


def random_port(taken: Collection[int | None]) -> int:
    """A free port that is none of the `taken` ones."""
    for port in random.SystemRandom().sample(_PORTS, 1000):
        if port not in taken and _is_free(port):
            return port
    way = f"Name some with {option('--master-port')}."
    raise TrainflowError(f"No port from {_PORTS.start} to {_PORTS.stop - 1} is free. {way}")


def _devices(wanted: int | None, inherited: str | None) -> list[str]:
    if inherited is None:
        return [str(index) for index in range(_installed_gpus() if wanted is None else wanted)]
    visible: list[str] = []
    for name in map(str.strip, inherited.split(",")):
        # CUDA reads the list up to the first entry that names no device.
        if not (name.isdigit() or name.startswith(("GPU-", "MIG-"))) or name in visible:
            break
        visible.append(name)
    if visible and wanted is not None and wanted > len(visible):
        raise InputError(
            f"{option('--devices')}: {wanted} is more than CUDA_VISIBLE_DEVICES={inherited} allows, and the other "
            f"devices may belong to someone else. Write {option('--devices', len(visible))}, or unset the variable."
        )
    return visible[:wanted]


def _installed_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        # Falling back to the CPU would let a suite that skips without a GPU pass on a broken machine.
        way = f"Give {option('--devices', 'N')}, or {option('--devices', 0)} for none."
        raise TrainflowError(f"Cannot count the GPUs: {error} {way}") from None
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
