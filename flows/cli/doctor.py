"""`trainflow doctor`."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

from flows.cli.output import JsonFlag, SetFlag, emit, err, out
from trainflow.drill.verdicts import CheckResult, Grade, failed, passed, skipped
from trainflow.errors import InputError, TrainflowError

if TYPE_CHECKING:
    from trainflow.runs.run import Run

Check = tuple[str, Callable[[], str]]

_STYLES = {Grade.OK: "green", Grade.WARNING: "yellow", Grade.FAILED: "bold red", Grade.SKIPPED: "dim"}


class _Doubt(Exception):
    """A check found something that is wrong for most users, and right for some."""


class _Report:
    """The rows, each printed as it is decided."""

    def __init__(self, console: Console | None) -> None:
        self._console = console
        self.rows: list[dict[str, object]] = []

    @property
    def is_ok(self) -> bool:
        return all(row["ok"] for row in self.rows)

    def add(self, name: str, result: CheckResult) -> None:
        marks = {
            "ok": result.is_ok,
            "warning": result.grade is Grade.WARNING,
            "tried": result.grade is not Grade.SKIPPED,
        }
        self.rows.append({"check": name, **marks, "text": result.text})
        if self._console:
            mark, text = (f"{result.grade:8}", _STYLES[result.grade]), result.text.replace("\n", "\n" + " " * 8)
            self._console.print(Text.assemble(mark, (f"{name}: ", "bold"), text), soft_wrap=True)


def doctor(
    config: Annotated[Path | None, Parameter(name="CONFIG")] = None,
    /,
    *,
    overrides: SetFlag = (),
    drill: bool = False,
    sample: Path | None = None,
    json: JsonFlag = False,
) -> int:
    """Check this machine and a config, before hours in the queue. Only --drill submits a job. A failure exits with 1.

    Parameters
    ----------
    config
        An experiment file, or a run's folder. Of a sweep, the first run is checked in full.
    drill
        Then take a tiny job through a save, a requeue, a crash, a resume and an upload, and remove it.
    sample
        Only show the curve that the config's `metrics` takes from this log, JSONL file or TensorBoard folder.
    """
    from flows.cli.doctor_metrics import check_last_attempt, check_sample
    from trainflow.config import load_experiments
    from trainflow.config.paths import existing_path, naming
    from trainflow.runs.lineage import current
    from trainflow.runs.run import Identity, Run, read_identity

    experiments = []
    with naming("CONFIG"):
        folder = config and existing_path(config)
    if folder and read_identity(folder):
        experiments = [Run.open(folder, overrides).experiment]
    elif config:
        experiments = list(map(current, load_experiments([config], overrides)))
    if sample and drill:
        raise InputError("--sample only reads a file, and --drill submits a job. Give one at a time.")
    if drill and not config:
        from trainflow.drill.throw_away import default_experiment

        experiments = [default_experiment(overrides)]
    runs = [Run(one, read_identity(one.run_dir) or Identity.of(one)) for one in experiments]
    report, extras = _Report(out if not json else err if drill else None), {}
    with ExitStack() as connection:
        if sample:
            report.add("metrics", check_sample(experiments[0] if experiments else None, sample))
        else:
            for name, check in _checks(runs, connection, config, overrides):
                report.add(name, _result_of(check))
            if config and (result := check_last_attempt(runs[0])):
                report.add("metrics", result)
        if drill:
            extras["logs"] = _drill(runs[0], report)
    if json:
        emit({"ok": report.is_ok, "checks": report.rows, **extras})
    return int(not report.is_ok)


def _result_of(check: Callable[[], str]) -> CheckResult:
    try:
        return passed(check())
    except _Doubt as doubt:
        return CheckResult(Grade.WARNING, str(doubt))
    except (TrainflowError, OSError) as error:
        return failed(str(error))


def _drill(run: "Run", report: _Report) -> Path | None:
    """Returns the folder of the logs, if that is kept."""
    from flows.drill import run_drill
    from trainflow.drill.checks import CHECKS

    reason = "a check above failed"
    if report.is_ok:
        try:
            return run_drill(run.experiment, report.add)
        except (TrainflowError, OSError) as error:
            report.add(
                "drill", failed(str(error), "It writes beside run_dir, beside checkpoints.dir, and in store.url.")
            )
            reason = "the drill could not begin"
    for check in CHECKS:
        report.add(check.name, skipped(reason))
    return None


def _checks(runs: "list[Run]", connection: ExitStack, config: Path | None, overrides: Sequence[str]) -> Iterator[Check]:
    from tasks.credentials import access_to
    from tasks.notify import load_block
    from trainflow.home import home
    from trainflow.runs import checks

    yield "state folder", partial(checks.check_folder, home())
    yield "Prefect server", partial(_check_server, connection)
    if not runs:
        yield "Slurm", _check_slurm
        return
    run, experiment = runs[0], runs[0].experiment
    if config:
        yield "run", partial(_check_run, runs, config, overrides)
    wanted = {
        resources.model_dump_json(): (name, resources)
        for one in runs
        for name, resources in reversed([*checks.all_resources(one.experiment)])
    }
    for name, resources in wanted.values():
        yield f"resources for {name}", partial(checks.check_request, resources)
        yield f"interpreter for {name}", partial(checks.check_interpreter, resources, experiment.config_dir)
    yield "run folder", partial(checks.check_folder, run.folder)
    yield "checkpoint folder", partial(checks.check_checkpoint_folder, run)
    yield "store", partial(checks.check_store, run, access_to(experiment.store))
    if config:
        yield "data", partial(checks.check_data, run)
    if experiment.init_from:
        yield "init_from", partial(_check_init, run)
    for block in experiment.notify:
        yield "notify", partial(lambda name: f"{name} is a {load_block(name).get_block_type_name()} block", block)


def _check_run(runs: "list[Run]", config: Path, overrides: Sequence[str]) -> str:
    from rich.filesize import decimal

    from trainflow.runs.changing import changes_of, refusal
    from trainflow.runs.code import Freezer
    from trainflow.runs.command_checks import CommandChecks
    from trainflow.runs.named_paths import path_warnings
    from trainflow.runs.ownership import require_original, require_own_checkpoint_dirs

    for run in runs:
        require_original(run)
        if run.experiment.has_trainer and (changes := changes_of(run)) and changes.need_consent:
            raise refusal(run, changes)
    require_own_checkpoint_dirs(runs)
    experiment, freezer = runs[0].experiment, Freezer([run.experiment for run in runs])
    sources, commands = freezer.sources(experiment), CommandChecks(freezer, [config], overrides)
    for run in runs:
        commands.add(run)
    size = decimal(sum(file.st_size for file in sources.files.values()))
    found = f"its code is {len(sources.files)} files, {size}"
    if warnings := [*commands.warnings(), *path_warnings(experiment, sources)]:
        raise _Doubt("\n".join([found, *warnings]))
    return found


def _check_init(run: "Run") -> str:
    from tasks.fetch_init import locate_init
    from trainflow.jobs.folder import JobFolder
    from trainflow.jobs.watch import observe
    from trainflow.runs.stages import Kind, find_inits, unused_init_warning, why_wait

    init = find_inits([run])[run.folder]
    if (
        init.kind is Kind.RUN
        and not init.path
        and (reason := why_wait(init, observe([JobFolder(Path(init.source))])[0]))
    ):
        found = f"a launch would wait {reason}"
    else:
        found = f"{init} is there"
        if not init.path:
            locate_init(run, init)
    if warnings := unused_init_warning(run.experiment):
        raise _Doubt("\n".join([found, *warnings]))
    return found


def _check_slurm() -> str:
    from trainflow.config.resources import Resources
    from trainflow.jobs.slurm_queue import slurm
    from trainflow.jobs.slurm_request import cluster_of

    if not shutil.which("sbatch"):
        return "its commands are not on PATH, so jobs run on this machine"
    partitions = slurm("sinfo", "-h", "-o", "%R", cluster=cluster_of(Resources())).split()
    return f"it answers, with the partitions {', '.join(partitions)}"


def _check_server(connection: ExitStack) -> str:
    from flows.base import connected
    from flows.server_check import check_server
    from tasks.policy.settings import changed_settings

    connection.enter_context(connected())
    connection.enter_context(changed_settings(client={"max_retries": 1}))
    try:
        found = check_server()
    finally:
        # Later checks load blocks. Before that Prefect asks for the server's version, and any failure is a traceback.
        connection.enter_context(changed_settings(client={"server_version_check_enabled": False}))
    if found.doubts:
        raise _Doubt("\n".join([found.text, *found.doubts]))
    return found.text
