"""A loopback relay that is as slow as the way to a real store: `python -m tests.support.link PORT TARGET_PORT JSON`.

MinIO on this machine answers at once, and one connection to it is as fast as a hundred. That hides how many requests a
client keeps in flight, and on how many nodes.
"""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

MIB = 2**20
_MOST_HELD = MIB // 4


class _Wire:
    """Bytes leave it one after another, at a rate."""

    def __init__(self, mib_per_second):
        self._rate, self._free_at = mib_per_second and mib_per_second * MIB, 0.0

    def done_with(self, size, now):
        if self._rate:
            self._free_at = now = max(self._free_at, now) + size / self._rate
        return now


class _End(asyncio.Protocol):
    """One socket of a relayed connection. What it reads is written to its `other` once it is due."""

    def __init__(self, wires, delay, other=None):
        self._wires, self._delay, self.other = wires, delay, other
        self._held, self._due, self._is_other_full = 0, 0.0, False
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        now = self._loop.time()
        self._held += len(data)
        self._later(max(wire.done_with(len(data), now) for wire in self._wires), self._pass_on, data)
        self._steer()

    def connection_lost(self, _error):
        if self.other:
            self._later(self._loop.time(), self.other.transport.close)

    def pause_writing(self):
        self.other._is_other_full = True
        self.other._steer()

    def resume_writing(self):
        self.other._is_other_full = False
        self.other._steer()

    def _later(self, sent_at, *call):
        self._due = max(self._due + 1e-6, sent_at + self._delay)  # Timers of one moment fire in any order.
        self._loop.call_at(self._due, *call)

    def _pass_on(self, data):
        self._held -= len(data)
        if not self.other.transport.is_closing():
            self.other.transport.write(data)
        self._steer()

    def _steer(self):
        is_full = self._is_other_full or self._held > _MOST_HELD
        (self.transport.pause_reading if is_full else self.transport.resume_reading)()


async def _serve(port, target, each=None, in_all=None, milliseconds=0):
    loop, up, down, delay = asyncio.get_running_loop(), _Wire(in_all), _Wire(in_all), milliseconds / 2000

    class Near(_End):
        def connection_made(self, transport):
            self.transport = transport
            transport.pause_reading()
            self._joining = loop.create_task(self._join())

        async def _join(self):
            try:
                _, self.other = await loop.create_connection(
                    lambda: _End([_Wire(each), down], delay, self), "127.0.0.1", target
                )
            except OSError:
                self.transport.close()
            else:
                self.transport.resume_reading()

    server = await loop.create_server(lambda: Near([_Wire(each), up], delay), "127.0.0.1", port, backlog=1024)
    print(flush=True)
    await server.serve_forever()


@dataclass
class NarrowLink:
    endpoint: str
    process: subprocess.Popen


@contextmanager
def narrow_link(endpoint, *, each=None, in_all=None, milliseconds=0):
    """The way to a loopback server. Each direction carries `each` MiB/s on a connection, and `in_all` on all of them.

    `milliseconds` is the round trip.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    limits = json.dumps({"each": each, "in_all": in_all, "milliseconds": milliseconds})
    command = [sys.executable, "-P", Path(__file__), str(port), str(urlsplit(endpoint).port), limits]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline(), "the relay did not start"
            yield NarrowLink(f"http://127.0.0.1:{port}", process)
        finally:
            process.kill()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), int(sys.argv[2]), **json.loads(sys.argv[3])))
