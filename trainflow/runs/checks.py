"""What `doctor` checks of a run. Each check returns what it found, or raises an error with the remedy."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal

from trainflow import disk
from trainflow.config.experiment import Experiment
from trainflow.config.resources import Resources
from trainflow.errors import InputError, TrainflowError
from trainflow.jobs.batch import RUNNER, node_runner
from trainflow.jobs.slurm_queue import SlurmUnavailable, slurm
from trainflow.jobs.slurm_request import cluster_of
from trainflow.jobs.slurm_room import passing_refusal, rehearse
from trainflow.jobs.submit import check_resources
from trainflow.jobs.work import executor_of, inherited_environment
from trainflow.records import read_if_there
from trainflow.runs.run import Run, read_identity
from trainflow.shards import make_plan
from trainflow.store.backend import Access
from trainflow.store.run_store import RunStore

_LEAST_ROOM = 2**30
_SETUP_SECONDS = 600


def all_resources(experiment: Experiment) -> Iterator[tuple[str, Resources]]:
    convert, training = experiment.checkpoints.convert, experiment.resources
    if experiment.recovery.spare_nodes and executor_of(training) == "slurm":
        training = training.with_spares(experiment.recovery.spare_nodes)
    wanted = {"training": training if experiment.has_trainer else None, "conversion": convert and convert.resources}
    scoring = [one for one in experiment.evaluations if one.resources or one.like_trainer]
    wanted |= {"uploads": experiment.store.resources}
    wanted |= {one.name: one.resources_beside(experiment.resources) for one in scoring}
    return ((name, resources) for name, resources in wanted.items() if resources)


def check_request(resources: Resources) -> str:
    check_resources(resources)
    if executor_of(resources) == "local":
        return "this machine can give it (the local executor)"
    partitions = ", ".join(slurm("sinfo", "-h", "-o", "%R", cluster=cluster_of(resources)).split())
    try:
        rehearse(resources)
    except SlurmUnavailable as refusal:
        if reason := passing_refusal(str(refusal)):
            return f"a launch would wait, since Slurm cannot take a job just now: {reason}"
        raise InputError(f"{refusal}\nChange `resources`. The partitions are: {partitions}.") from None
    return "Slurm would take it"


def check_interpreter(resources: Resources, launch_dir: Path) -> str:
    """On this machine, after the `setup` lines. A compute node may still differ."""
    python = resources.python or sys.executable
    if any("container" in argument for argument in resources.srun_args):
        return f"{python} was not tried, since it runs in a container"
    with tempfile.TemporaryDirectory(prefix="trainflow-") as folder:
        Path(folder, RUNNER).write_bytes(node_runner())
        script = "\n".join(["set -e", *resources.setup, shlex.join([python, "-I", f"{folder}/{RUNNER}", "check", ""])])
        try:
            done = subprocess.run(
                ["bash", "-c", script],
                cwd=launch_dir,
                env=inherited_environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_SETUP_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"resources.setup did not end within {_SETUP_SECONDS} s. A job would wait too.") from None
    if done.returncode:
        said = "\n".join(done.stderr.strip().splitlines()[-3:])
        raise InputError(f"{said}\nSee that resources.setup works, and that resources.python is Python 3.11 or newer.")
    return f"{python} ({done.stdout.split()[-1]}) runs the node runner"


def check_folder(folder: Path, needs: int = 0) -> str:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with tempfile.NamedTemporaryFile(dir=nearest, prefix=".trainflow-") as probe:
            os.link(probe.name, link := Path(f"{probe.name}.link"))
            link.unlink()
    except OSError as error:
        remedy = "Choose a folder that you can write to, on a file system with hard links."
        raise InputError(f"{nearest}: {error.strerror}. {remedy}") from None
    if (free := shutil.disk_usage(nearest).free) < (needs := max(needs, _LEAST_ROOM)):
        raise InputError(f"{nearest} has {decimal(free)} free, and needs {decimal(needs)}. Make room, or move it.")
    return f"{folder} is writable, with {decimal(free)} free"


def check_checkpoint_folder(run: Run) -> str:
    newest = run.scanner().complete(ended=True)[-1:]
    size = sum(path.stat().st_size for checkpoint in newest for path in checkpoint.files().values())
    return check_folder(run.experiment.checkpoint_dir, needs=2 * size)


def check_store(run: Run, access: Access | None) -> str:
    store, key, content = (
        RunStore(run.store_url, access),
        f".trainflow-probe-{secrets.token_hex(4)}",
        os.urandom(64),
    )
    was_purged = not read_identity(run.folder) and (owner := store.owner()) and owner.folders[-1] == run.folder
    if not was_purged:  # A launch then makes its folder anew.
        store.require_free_for(run.identity.owner)
    made = [
        path for path in (Path(store.url), *Path(store.url).parents) if path.is_absolute() and not disk.exists(path)
    ]
    store.backend.write(key, content)
    try:
        if store.backend.read(key) != content:
            raise TrainflowError(f"{store.url} gave back other bytes than it took. Choose another store.")
        return f"{store.url} takes a write, and uploads are checked by {store.backend.level}"
    finally:
        store.backend.delete(key)
        for folder in filter(disk.exists, made):
            folder.rmdir()


def check_data(run: Run) -> str:
    if not (data := run.experiment.data):
        return "the trainer finds its own"
    plan = read_if_there(run.plan_file) or make_plan(data, run.world_size).to_json()
    shards = {source["shards"][0] for segment in plan["segments"] for source in segment["sources"] if source["shards"]}
    if missing := sorted(shard for shard in shards if shard.startswith("/") and not disk.exists(Path(shard))):
        raise InputError(f"{missing[0]} is in a manifest, and not on the disk. Rebuild it with `trainflow manifest`.")
    last = plan["segments"][-1]
    return "\n".join([f"enough for {last['step']:,} steps and {last['tokens']:,} tokens", *plan["warnings"]])
