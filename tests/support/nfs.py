"""A FUSE mount that behaves as NFS does at its worst, with default options. Each Slurm node is a client of its own.

A client remembers each answer to a lookup, a miss too, for a minute. Only close-to-open consistency ends that sooner:
opening a file renews its attributes, and opening a folder those of all the names in it. The process that mounted it
sees the server's truth. `Mount.set` changes these:

lead     seconds by which the server's clock is ahead
faults   each kind of call on each kind of path fails once for each of trainflow's own roles, with EIO or ESTALE
full     whatever takes a block fails with EDQUOT
stuck    reading the file `stuck` does not return for minutes, and no signal ends the reader
"""

import errno
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.waiting import wait_for
from trainflow.records import write_atomically

CACHED_SECONDS = 60
CALM_CALLS, CALM_SECONDS = 30, 1
"""After a fault, so many calls of that thread succeed. In a flow, whose steps are longer, so do those of a second."""
ROLES = re.compile(rb"runner\.pyz\0(job|task|record)|(flows\.)|(trainflow\.store\.job)")


class Mount:
    def __init__(self, path, server):
        self.path, self._server, self._settings = path, server, {}

    def set(self, **changes):
        self._settings |= changes
        write_atomically(self._server / "settings", json.dumps(self._settings).encode())

    def faults(self):
        """Those that were dealt: the role, the call and the kind of path."""
        log = self._server / "faults"
        return [tuple(line.split(" ", 2)) for line in log.read_text().splitlines()] if log.exists() else []

    def calls_in(self, seconds):
        """The role and the path of each call that reaches the server from now on, for this long."""
        (log := self._server / "calls").write_text("")
        self.set(counting=True)
        time.sleep(seconds)
        self.set(counting=False)
        return [tuple(line.split(" ", 1)) for line in log.read_text().splitlines()]


def is_possible():
    return os.access("/dev/fuse", os.R_OK | os.W_OK)


@contextmanager
def mounted(path, server):
    """`server` gets the files themselves."""
    (server / "files").mkdir(parents=True)
    path.mkdir(parents=True)
    mount = Mount(path, server)
    mount.set()
    command = [sys.executable, "-m", __name__, path, server, str(os.getpid())]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            wait_for(lambda: path.is_mount() or process.poll() is not None, "the mount")
            assert process.poll() is None
            yield mount
        finally:
            subprocess.run(["fusermount3", "-uz", path])
            process.kill()


class Client:
    """What one host remembers."""

    def __init__(self):
        self.answers = {}

    def lookup(self, path, ask):
        until, answer = self.answers.get(path, (0, None))
        if time.monotonic() > until:
            answer = ask()
            self.answers[path] = time.monotonic() + CACHED_SECONDS, answer
        return answer

    def forget(self, path):
        self.answers.pop(path, None)

    def forget_misses_in(self, folder):
        for path, (_, answer) in list(self.answers.items()):
            if answer is None and os.path.dirname(path) == folder:  # noqa: PTH120
                self.forget(path)

    def forget_tree(self, top):
        for path in list(self.answers):
            if path == top or path.startswith(f"{top}/"):
                self.forget(path)


def contents(path):
    """The server reads three files at each call, and pathlib would double its work."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 2**16), b""))
    finally:
        os.close(descriptor)


class Server:
    use_ns = True

    def __init__(self, folder, owner, caller):
        self._folder, self._owner, self._caller = folder, owner, caller
        self._clients, self._lock = {}, threading.Lock()
        self._dealt, self._begun, self._repeats = set(), set(), {}
        self._calm, self._calm_until = Counter(), Counter()

    def _settings(self):
        return json.loads(contents(f"{self._folder}/settings"))

    def _real(self, path):
        return self._folder / "files" / path.lstrip("/")

    def _enter(self, call, path, *, takes_room=False):
        """Deal the call its fault, if any, and return the caller's host."""
        thread, settings = self._caller(), self._settings()
        command = environment = b""
        with suppress(OSError):
            if os.access(f"/proc/{self._owner}/task/{thread}", os.F_OK):
                thread = 0
            else:
                command, environment = (contents(f"/proc/{thread}/{name}") for name in ("cmdline", "environ"))
        if takes_room and settings.get("full"):
            raise OSError(errno.EDQUOT, "")
        if settings.get("faults") and (role := ROLES.search(command)):
            with self._lock:
                self._maybe_fail(thread, role[role.lastindex].decode(), call, path or "")
        if call != "getattr" and settings.get("counting"):  # A lookup counts if its host does not remember it.
            self._count(path)
        node = re.search(rb"SLURMD_NODENAME=([^\0]*)", environment)
        return self._clients.setdefault(node and node[1], Client()) if thread else Client()

    def _count(self, path):
        with suppress(OSError):
            if self._settings().get("counting") and (role := ROLES.search(contents(f"/proc/{self._caller()}/cmdline"))):
                with (self._folder / "calls").open("a") as log:
                    log.write(f"{role[role.lastindex].decode()} {path}\n")

    def _maybe_fail(self, thread, role, call, path):
        # Python cannot bear a fault while it loads the runner.
        if role in {"job", "task", "record"} and thread not in self._begun:
            self._begun |= {thread} if path.endswith(".json") else set()
            return
        kind = role, call, re.sub(r"[0-9a-f]{8,}|\d+|(?<=trainflow-)\w+", "N", path)
        if numbers := self._repeats.get((thread, kind)):
            raise OSError(numbers.pop(), "")
        self._calm[thread] -= 1
        # A conversion starts over after a fault, so it could never get past one in each kind of call.
        is_spared = role == "trainflow.store.job" and any(dealt[0] == role for dealt in self._dealt)
        is_spared |= role == "flows." and time.monotonic() < self._calm_until[thread]
        if self._calm[thread] < 0 and kind not in self._dealt and not is_spared:
            self._dealt.add(kind)
            self._calm_until[thread] = time.monotonic() + CALM_SECONDS
            self._calm[thread], number = CALM_CALLS, (errno.EIO, errno.ESTALE)[len(self._dealt) % 2]
            # The kernel tries again by itself after ESTALE, and after any error in renewing a name.
            self._repeats[thread, kind] = [number] * ((1 + (number == errno.ESTALE)) * (1 + (call == "getattr")) - 1)
            with (self._folder / "faults").open("a") as log:
                log.write(" ".join(kind) + "\n")
            raise OSError(number, "")

    def _attributes(self, status):
        lead = int(self._settings().get("lead", 0) * 10**9)
        plain = {f"st_{name}": getattr(status, f"st_{name}") for name in ("mode", "ino", "nlink", "uid", "gid", "size")}
        return plain | {f"st_{name}": getattr(status, f"st_{name}_ns") + lead for name in ("atime", "mtime", "ctime")}

    def _ask(self, path):
        with suppress(FileNotFoundError, NotADirectoryError):
            return self._attributes(self._real(path).lstat())
        return None

    def _change(self, call, path, work, *, takes_room=False):
        """A host knows of its own changes at once."""
        client = self._enter(call, path, takes_room=takes_room)
        try:
            return work(self._real(path))
        finally:
            client.forget(path)

    def init_with_config(self, _connection, config):
        config.entry_timeout = config.attr_timeout = config.negative_timeout = 0
        config.use_ino = config.direct_io = 1

    def getattr(self, path, fh=None):
        client = self._enter("getattr", path)
        if fh is not None:
            return self._attributes(os.fstat(fh))
        if not (answer := client.lookup(path, lambda: self._count(path) or self._ask(path))):
            raise OSError(errno.ENOENT, "")
        return answer

    def opendir(self, path):
        client = self._enter("opendir", path)
        client.forget(path)
        client.forget_misses_in(path)
        if not self._real(path).is_dir():
            raise OSError(errno.ESTALE, "")
        return 0

    def readdir(self, path, _fh):
        self._enter("readdir", path)
        found = {child.name: self._ask(f"{path}/{child.name}") for child in self._real(path).iterdir()}
        return [(name, attributes, 0) for name, attributes in found.items() if attributes]

    def open(self, path, flags):
        try:
            return self._change("open", path, lambda real: os.open(real, flags))
        except FileNotFoundError:
            raise OSError(errno.ESTALE, "") from None

    def create(self, path, mode, flags):
        return self._change("create", path, lambda real: os.open(real, flags, mode))

    def read(self, path, size, offset, fh):
        self._enter("read", path)
        deadline = time.monotonic() + 200
        while path == "/stuck" and self._settings().get("stuck") and time.monotonic() < deadline:
            time.sleep(0.2)
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        return self._change("write", path, lambda _: os.pwrite(fh, data, offset), takes_room=True)

    def fsync(self, path, _datasync, _fh):
        self._enter("fsync", path)

    def release(self, _path, fh):
        os.close(fh)

    def truncate(self, path, length, _fh=None):
        self._change("truncate", path, lambda real: os.truncate(real, length))

    def mkdir(self, path, mode):
        self._change("mkdir", path, lambda real: real.mkdir(mode), takes_room=not self._real(path).exists())

    def rmdir(self, path):
        self._change("rmdir", path, Path.rmdir)

    def unlink(self, path):
        self._change("unlink", path, Path.unlink)

    def chmod(self, path, mode):
        self._change("chmod", path, lambda real: real.chmod(mode))

    def utimens(self, path, times=None):
        lead = int(self._settings().get("lead", 0) * 10**9)
        is_now = not times or abs(times[1] - time.time_ns()) < 10**9 or times[1] < 2 * 10**9
        options = {} if is_now else {"ns": (times[0] - lead, times[1] - lead)}
        self._change("utimens", path, lambda real: os.utime(real, **options))

    def symlink(self, path, target):
        self._change("symlink", path, lambda real: real.symlink_to(target))

    def readlink(self, path):
        return str(self._real(path).readlink())

    def link(self, path, source):
        self._change("link", path, lambda real: real.hardlink_to(self._real(source)))

    def rename(self, old, new):
        client = self._enter("rename", new)
        self._real(old).rename(self._real(new))
        client.forget_tree(old)
        client.forget_tree(new)

    def statfs(self, _path):
        """As under a quota, it shows room even when it is full."""
        status = os.statvfs(self._folder)
        return {name: getattr(status, name) for name in dir(status) if name.startswith("f_") and name != "f_fsid"}


if __name__ == "__main__":
    os.environ["FUSE_LIBRARY_NAME"] = "fuse3"
    import mfusepy

    server = Server(Path(sys.argv[2]), int(sys.argv[3]), caller=lambda: mfusepy.fuse_get_context()[2])
    mfusepy.FUSE(server, sys.argv[1], foreground=True)
