"""A project around the toy trainer, and ways to launch it and to look at what happened."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.support.waiting import wait_for
from trainflow.checkpoints import Scanner
from trainflow.config.document import dump_document
from trainflow.jobs.control import await_ends
from trainflow.jobs.folder import JobFolder
from trainflow.jobs.submit import submit
from trainflow.jobs.watch import observe
from trainflow.records import write_atomically
from trainflow.runs.flow_records import cancel_work
from trainflow.runs.launch import Request, decide
from trainflow.runs.preparing import code_in_use, prepare
from trainflow.runs.run import Run
from trainflow.runs.training import training_work
from trainflow.store.run_store import RunStore

HERE = Path(__file__).parent
NEW_JOBS = {"in_place": False}
"""The `recovery` under which a crash ends its job, so that the next is a flow's to submit."""


def evaluation(name="score", **settings):
    return {"name": name, "command": ["{python}", "-S", "toy_evaluation.py", "{model}", name], **settings}


class Project:
    def __init__(self, folder, executor="local"):
        self.folder, self.config, self.run_dir = folder, folder / "experiment.yaml", folder / "runs" / "toy"
        self.jobs, self.processes = JobFolder(self.run_dir), []
        folder.mkdir(parents=True, exist_ok=True)
        for name in "toy_trainer.py", "toy_evaluation.py":
            shutil.copy(HERE / name, folder)
        (folder / "version.txt").write_text("one")
        (folder / ".gitignore").write_text("*.json\n*.jsonl\n*.lock\n*.log\n*.yaml\n")
        self._script, self.settings = {}, {"name": "toy"}
        self.script(steps=3)
        self.configure(
            trainer={"command": ["{python}", "-S", "toy_trainer.py"]},
            resources={"executor": executor},
            checkpoints={"convert": False},
        )

    def script(self, **changes):
        self._script |= changes
        write_atomically(self.folder / "script.json", json.dumps(self._script).encode())

    def configure(self, **sections):
        for key, value in sections.items():
            known = self.settings.get(key)
            self.settings[key] = known | value if isinstance(known, dict) and isinstance(value, dict) else value
        self.config.write_text(dump_document(self.settings))

    def events(self, kind, **facts):
        path = self.folder / "events.jsonl"
        events = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else []
        return [one for one in events if one["event"] == kind and facts.items() <= one.items()]

    def starts(self, **facts):
        """Rank 0's."""
        return self.events("start", rank=0, **facts)

    def await_hold(self, **facts):
        wait_for(lambda: self.events("holding", rank=0, **facts), f"the trainer to hold {facts}")

    def await_rest(self, **facts):
        """Until the trainer holds, after a checkpoint, and the job has no more to write into the run's folder."""
        self.await_hold(**facts)
        wait_for(lambda: self.jobs.has_saved() and self.jobs.attempts()[-1].first_output, "the job's records")

    def submit(self):
        """Launch without Prefect, which is how a job stands once its flow has died."""
        decision = decide(Request([self.config]))
        for launch in decision.launches:
            prepare(launch, None, decision.freezer)
        works = [training_work(one.run, code_in_use(one.run), one.status.attempts) for one in decision.launches]
        refused = submit([(work, one.status) for work, one in zip(works, decision.launches, strict=True)])
        assert not refused, str(refused)
        return [launch.run for launch in decision.launches]

    def status(self):
        return observe([self.jobs])[0]

    def await_end(self):
        return wait_for(lambda: not (status := self.status()).phase.is_live and status, "the job's end")

    def outcomes(self):
        return [str(attempt.outcome) for attempt in self.jobs.attempts()]

    def published(self, folder=None):
        return sorted(RunStore(Run.open(folder or self.run_dir).store_url).published())

    def await_upload(self, name):
        wait_for(lambda: (self.run_dir / "config.yaml").exists() and name in self.published(), f"the upload of {name}")

    def start(self, *arguments, flow="pretrain", **options):
        """A flow in a process of its own. Its `said` gives its output so far."""
        path = self.folder / f"flow-{len(self.processes)}.log"
        command = [sys.executable, "-m", f"flows.{flow}", self.config, *arguments]
        with path.open("wb") as log:
            options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, **options)
        process.said = path.read_text
        self.processes.append(process)
        return process

    @contextmanager
    def beside_the_flow(self, work):
        """Do `work` in a thread while the block runs a flow in this one. Either way, the trainer is then let go on."""

        def work_then_release():
            try:
                work()
            finally:
                self.script(hold=None)

        with ThreadPoolExecutor() as pool:
            done = pool.submit(work_then_release)
            yield
        done.result()

    def on_disk(self):
        """The steps of the checkpoints that have not been pruned."""
        return [checkpoint.step for checkpoint in Scanner(self.run_dir / "checkpoints").complete()]

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
            print(process.said())
        runs = [path.parent for path in self.folder.glob("**/jobs") if "evaluations" not in path.parts]
        await_ends([status.folder for status in cancel_work(runs)])
        for log in self.folder.glob("runs/*/logs/job.log"):
            print(log.read_text())
        assert not self.events("overlap"), "two trainers ran at once"
