"""The drill's trainer: `python trainer.py SIGNAL`. It runs from a copy, and imports only the standard library.

Each attempt goes on from the last step that was saved, whichever checkpoint it is told to resume from:

    step 1   is saved at the start
    step 2   is saved when the signal comes, and the trainer exits
    step 3   is saved at the next start, and the last rank then crashes
    step 4   is saved at the start after that, and ends the run

What a rank sees, it prints as notes, which the drill reads from its log.
"""

import atexit
import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FIRST_STEP, WARNED_STEP, CRASH_STEP, LAST_STEP = 1, 2, 3, 4
PATTERN, MARKER = "drill-{step}", "DONE"
NOTE = "drill note: "

_MEETING_SECONDS = 120
_GPU_VARIABLES = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def shard_name(rank: int) -> str:
    return f"rank-{rank}.bin"


def shard(step: int, rank: int) -> bytes:
    return hashlib.shake_128(f"{step}/{rank}".encode()).digest(2**16)


def note(event: str, **facts: object) -> None:
    print(NOTE + json.dumps({"event": event, **facts}), flush=True)


@contextmanager
def noting_errors(event: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        note(event, error=str(error))
        sys.exit(1)


class Group:
    """The ranks, each connected to rank 0 as torch's store connects them."""

    def __init__(self, rank: int, size: int, address: str, port: int) -> None:
        self.rank, self.size = rank, size
        self._peers: list[socket.socket] = []
        if rank:
            self._peers = [_connect(address, port)]
            self._peers[0].sendall(bytes([rank]))
            return
        with _listen(address, port) as listener, _connect(address, port) as own:
            listener.settimeout(_MEETING_SECONDS)
            own.sendall(b"\0")
            connections = [listener.accept()[0] for _ in range(size)]
            # Rank 0's own may not be the first to arrive.
            self._peers = [peer for peer in connections if _receive(peer)]

    def agree(self, value: int) -> int:
        """Wait for every rank, and return rank 0's value."""
        if self.rank:
            self._peers[0].sendall(b"\0")
            return _receive(self._peers[0])
        for peer in self._peers:
            _receive(peer)
        for peer in self._peers:
            peer.sendall(bytes([value]))
        return value


def _listen(address: str, port: int) -> socket.socket:
    if address.startswith("127."):
        return socket.create_server((address, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _connect(address: str, port: int) -> socket.socket:
    deadline = time.monotonic() + _MEETING_SECONDS
    while True:
        try:
            return socket.create_connection((address, port), timeout=10)
        except OSError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def _receive(peer: socket.socket) -> int:
    peer.settimeout(_MEETING_SECONDS)
    if not (received := peer.recv(1)):
        raise ConnectionAbortedError("another rank has gone")
    return received[0]


def visible_gpus() -> list[str]:
    """By UUID where possible: under cgroups, tasks that have different GPUs may each call theirs 0."""
    uuids: list[str] = []
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        uuids = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    listed = next((os.environ[name] for name in _GPU_VARIABLES if name in os.environ), None)
    if listed is None:
        return uuids
    devices = [one for one in listed.replace(" ", "").split(",") if one not in {"", "-1", "NoDevFiles"}]
    by_index = {str(index): uuid for index, uuid in enumerate(uuids)}
    return [by_index.get(device, device) for device in devices]


def resumed_step(rank: int) -> int | None:
    """The step whose bytes this rank finds in the checkpoint that it was given."""
    if given := os.environ["TRAINFLOW_RESUME_FROM"]:
        with suppress(OSError):
            found = Path(given, shard_name(rank)).read_bytes()
            return next((step for step in range(FIRST_STEP, LAST_STEP + 1) if found == shard(step, rank)), None)
    return None


def save(step: int, group: Group, progress: Path) -> None:
    folder = Path(os.environ["TRAINFLOW_CHECKPOINT_DIR"], PATTERN.format(step=step))
    with noting_errors("not saved"):
        folder.mkdir(exist_ok=True)  # Not its parents, which are missing on a node that lacks this file system.
        (folder / shard_name(group.rank)).write_bytes(shard(step, group.rank))
    group.agree(step)
    if group.rank == 0:
        with noting_errors("not saved"):
            (folder / MARKER).touch()
        progress.write_text(str(step))
    group.agree(step)
    note("saved", step=step)


def main(signal_name: str) -> int:
    signals: list[int] = []
    signal.signal(signal.Signals[signal_name], lambda number, _: signals.append(number))
    atexit.register(signal.signal, signal.Signals[signal_name], signal.SIG_IGN)  # Python drops handlers at exit.

    def await_signal() -> None:
        while not signals:
            time.sleep(0.05)

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    note("started", node=node, local_rank=int(os.environ["LOCAL_RANK"]), gpus=visible_gpus(), at=f"{address}:{port}")
    progress = Path(os.environ["TRAINFLOW_RUN_DIR"], "drill-progress")
    with noting_errors("not met"):
        group = Group(rank, size, address, port)
        newest = group.agree(int(progress.read_text() or 0) if rank == 0 and progress.exists() else 0)
    note("met", newest=newest, resumed=resumed_step(rank))

    if newest < FIRST_STEP:
        save(FIRST_STEP, group, progress)
    if newest < WARNED_STEP:
        await_signal()
        note("signalled")
        save(WARNED_STEP, group, progress)
    elif newest < CRASH_STEP:
        save(CRASH_STEP, group, progress)
        if rank == size - 1:
            note("crashing")
            return 3
        await_signal()  # As a real rank waits in a collective, until something ends it.
    elif newest < LAST_STEP:
        save(LAST_STEP, group, progress)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
