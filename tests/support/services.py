"""The real servers that tests and benchmarks start, all on loopback."""

import base64
import getpass
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from flows.server import NO_TELEMETRY
from tests.support.waiting import wait_for
from trainflow.processes import Process, free_port

ACCESS_KEY, SECRET_KEY = "dummy-access", "dummy-secret-key"
KMS_KEY = "lab-key"
SANDBOX = Path(__file__).with_name("slurm-sandbox")
SLURM_INSTALL = "apt-get install slurm-wlm slurmdbd munge mariadb-server"
MINIO_INSTALL = "micromamba create -p DIR -c conda-forge minio-server=2025.01.20.14.49.07, and put DIR/bin on PATH"


def isolate(home):
    """Cut this process and its children off from the user's Prefect, AWS and Slurm. Call it before Prefect loads."""
    for name in list(os.environ):
        if name.startswith(("PREFECT_", "AWS_", "SLURM_", "SBATCH_", "TRAINFLOW_")) and name != "TRAINFLOW_TEST_HOME":
            del os.environ[name]
    Path(home, "client").mkdir(parents=True, exist_ok=True)
    Path(home, "no-slurm.conf").touch()
    os.environ.update(
        NO_TELEMETRY,
        TRAINFLOW_HOME=str(home),
        PREFECT_HOME=f"{home}/client",
        PREFECT_SERVER_EPHEMERAL_ENABLED="false",
        SLURM_CONF=f"{home}/no-slurm.conf",
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        OMP_NUM_THREADS="1",
    )


def find(program):
    return shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin")


def installed(*programs):
    return all(map(find, programs))


def require(install_command, *programs):
    import pytest

    if not installed(*programs):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {programs[0]}: {install_command}")


@dataclass
class S3Server:
    endpoint: str
    process: subprocess.Popen

    def client(self):
        import boto3

        return boto3.client("s3", endpoint_url=self.endpoint)

    def new_bucket(self):
        name = f"bucket-{os.urandom(6).hex()}"
        self.client().create_bucket(Bucket=name)
        return name


def _answers(url, certificate=None):
    try:
        with urllib.request.urlopen(
            url, timeout=5, context=certificate and ssl.create_default_context(cafile=certificate)
        ):
            return True
    except OSError:
        return False


@contextmanager
def _serving(command, port, health, certificate=None, **environment):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | environment, **quiet) as process:
        try:
            server = S3Server(f"{'https' if certificate else 'http'}://127.0.0.1:{port}", process)
            wait_for(lambda: _answers(server.endpoint + health, certificate), command[0])
            yield server
        finally:
            process.kill()


def minio_server(folder, port=None):
    """With `public.crt` and `private.key` in `folder/certs`, it speaks HTTPS."""
    port = port or free_port()
    command = ["minio", "server", f"{folder}/data", "--certs-dir", f"{folder}/certs", "--address", f"127.0.0.1:{port}"]
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    settings |= {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    settings["MINIO_KMS_SECRET_KEY"] = f"{KMS_KEY}:{base64.b64encode(bytes(range(32))).decode()}"
    certificate = Path(folder, "certs/public.crt")
    return _serving(command, port, "/minio/health/cluster", certificate if certificate.exists() else None, **settings)


def moto_server():
    port = free_port()
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, "/moto-api/")


@dataclass
class Slurm:
    """A two-node cluster: partitions low (preemptible) and high, account lab, four stand-in GPUs a node."""

    folder: Path

    @property
    def conf(self):
        return str(self.folder / "slurm.conf")

    def run(self, *command):
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def queue(self, *flags):
        """The state of each job that has not ended, by id."""
        return dict(line.split() for line in self.run("squeue", *flags, "-h", "-r", "-o", "%i %T").splitlines())

    def clear(self):
        self.run("scancel", "--me")
        wait_for(lambda: not self.queue(), "an empty queue")

    def limit(self, jobs):
        """Set MaxSubmitJobs, or lift it with -1. It counts where AccountingStorageEnforce has `limits`."""
        self.run("sacctmgr", "-i", "modify", "user", getpass.getuser(), "set", f"MaxSubmitJobs={jobs}")
        shown = f"MaxSubmitJobs={jobs}(" if jobs >= 0 else "MaxSubmitJobs= "
        wait_for(lambda: shown in self.run("scontrol", "show", "assoc_mgr", "flags=assoc"), "the controller to hear")

    def admit(self, user):
        """Let root submit in another user's name, with `sbatch --uid`."""
        self.folder.chmod(0o711)
        self.run("sacctmgr", "-i", "add", "user", user, "account=lab")
        wait_for(lambda: f"UserName={user}(" in self.run("scontrol", "show", "assoc_mgr"), "the controller to hear")

    def pid(self, daemon):
        return int((self.folder / "pids" / daemon).read_text().split()[0])

    def preempt(self):
        """Take the whole cluster for a moment, from the partition that outranks the default one."""
        self.run("sbatch", "-p", "high", "-N", "2", "--exclusive", "-o", os.devnull, "--wrap", "true")

    @contextmanager
    def node_down(self, node):
        for state in "drain", "down":  # Without the drain, its slurmd would bring it back at once.
            self.run("scontrol", "update", f"nodename={node}", f"state={state}", "reason=smoke")
        try:
            yield
        finally:
            self.resume(node)

    def resume(self, node):
        self.run("scontrol", "update", f"nodename={node}", "state=resume")
        wait_for(lambda: not set("*~") & set(self.run("sinfo", "-h", "-n", node, "-o", "%t")), "the node to answer")

    @contextmanager
    def node_dead(self, node, number=signal.SIGSTOP):
        """As when its power fails, which Slurm takes minutes to notice. Its processes freeze, or get another signal."""
        daemon = f"slurmd-{node.rpartition('.')[2]}"
        processes = self._processes_on(node)
        # All stop first. A child of srun that saw it die would end the step on the other nodes too.
        for process in processes:
            process.signal(signal.SIGSTOP)
        # Children before their parents. The kernel wakes a stopped srun whose parent has died, and it ends its step.
        processes.sort(key=lambda one: (int(one.born) if one.born.isdecimal() else 0, one.pid), reverse=True)
        for process in processes:
            process.signal(number)
        Process.of(self.pid(daemon)).signal(signal.SIGKILL)
        try:
            yield
        finally:
            for process in processes:
                process.signal(signal.SIGKILL)
            self._start(daemon, "slurmd", "-D", "-N", node)

    def _processes_on(self, node):
        """Those of this cluster's jobs, with each step's slurmstepd, which comes first."""
        marks, found = {f"SLURMD_NODENAME={node}".encode(), f"SLURM_CONF={self.conf}".encode()}, {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if marks <= set((process / "environ").read_bytes().split(b"\0")):
                    parent = (process / "stat").read_text().rpartition(") ")[2].split()[1]
                    if Path("/proc", parent, "comm").read_text().strip() == "slurmstepd":
                        found[int(parent)] = 0
                    found[int(process.name)] = 1
        return [Process.of(pid) for pid in sorted(found, key=found.get)]

    def _start(self, name, program, *arguments):
        environment = self._environment | {"MYSQL_UNIX_PORT": str(self.folder / "mysql.sock")}
        with (self.folder / "log" / f"{name}.log").open("ab") as log:
            options = {"cwd": self.folder, "stdout": log, "stderr": log, "start_new_session": True}
            child = subprocess.Popen([find(program), *arguments], env=environment, **options)
        (self.folder / "pids" / name).write_text(f"{child.pid} {Process.of(child.pid).born}\n")

    @contextmanager
    def without(self, daemon):
        """Stop slurmctld or slurmdbd, and start it again."""
        process = Process.of(self.pid(daemon))
        process.signal(signal.SIGTERM)
        wait_for(lambda: not process.is_alive(), f"{daemon} to stop")
        try:
            yield
        finally:
            self._start(daemon, daemon, "-D")
            environment = self._environment
            asking = {"slurmctld": "squeue", "slurmdbd": "sacct"}[daemon]
            wait_for(lambda: not subprocess.run(asking, env=environment, capture_output=True).returncode, daemon)

    @property
    def _environment(self):
        return os.environ | {"SLURM_CONF": self.conf}


@contextmanager
def slurm_cluster(**settings):
    # Sandboxes that start at once must not pick the same ports, so each holds a lock on its hundred.
    import fcntl

    for port in range(16800, 20000, 100):
        lock = Path(tempfile.gettempdir(), f"trainflow-slurm-{os.getuid()}-{port}.lock").open("w")  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if free_port(preferred=port) == port:
                break
        except BlockingIOError:
            pass
        lock.close()
    with lock, tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        environment = os.environ | {"SANDBOX_PORT": str(port), **settings}
        subprocess.run([SANDBOX, "up", folder], env=environment, check=True)
        try:
            yield Slurm(Path(folder))
        finally:
            subprocess.run([SANDBOX, "down", folder], check=True)


def postgres_programs():
    return max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)


@contextmanager
def postgres_server():
    """Gives the URL of an empty database behind a password."""
    programs, port, password = postgres_programs(), free_port(), os.urandom(8).hex()
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp") as folder:
        Path(folder, "password").write_text(password)
        if user:
            shutil.chown(folder, "nobody")
        quiet = {"stdout": subprocess.DEVNULL, "cwd": folder, **user}
        setup = ["-U", "prefect", "-A", "scram-sha-256", "--pwfile", "password", "-E", "UTF8", "--no-sync"]
        subprocess.run([programs / "initdb", "data", *setup], check=True, **quiet)
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", folder, "-F"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **quiet) as process:
            try:
                asking = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
                wait_for(lambda: not subprocess.run(asking).returncode, "PostgreSQL")
                yield f"postgresql+asyncpg://prefect:{password}@127.0.0.1:{port}/postgres"
            finally:
                process.send_signal(signal.SIGQUIT)


class Worker:
    """`trainflow worker`, with the flows that it starts."""

    def __init__(self, log):
        self.log, self.process = log, None

    def start(self):
        with self.log.open("ab") as log:
            command = [sys.executable, "-c", "import flows.cli; flows.cli.main(['worker'])"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def stop(self, number=signal.SIGKILL):
        """Its flows are in sessions of their own, so SIGKILL only breaks the pipe that they log to."""
        with suppress(ProcessLookupError):
            (os.killpg if number == signal.SIGKILL else os.kill)(self.process.pid, number)
        self.process.wait()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


@contextmanager
def webhook(takes=lambda document: True):
    """Gives a URL, and the list of the JSON documents that are posted to it. One that it does not take gets a 503."""
    posted = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            document = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if is_taken := takes(document):
                posted.append(document)
            self.send_response(200 if is_taken else 503)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", posted
        server.shutdown()
