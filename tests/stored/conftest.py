import json
import shutil

import pytest

from tests.store.samples import tree
from tests.support.project import Project, evaluation
from trainflow.store.run_store import RunStore


class Sites:
    """Two copies of one project, which have only their store in common. The second has newer code."""

    def __init__(self, tmp_path, cli):
        self.cli, self.root = cli, tmp_path / "store"
        self.url = self.root / "toy"
        self.a, self.b = Project(tmp_path / "site a" / "project"), Project(tmp_path / "site b" / "project")
        (self.b.folder / "version.txt").write_text("two")
        self.configure(store={"url": str(self.root)}, evaluations=[evaluation()], trainer={"params": {"lr": 1}})

    def configure(self, **sections):
        for site in self.a, self.b:
            site.configure(**sections)

    def run(self, *arguments, status=0):
        done = self.cli(*arguments)
        assert done.returncode == status, done.stderr
        return done

    def shown(self, *arguments):
        [run] = json.loads(self.run(*arguments, "--json").stdout)["runs"]
        return run

    def leave_unfinished(self, *flags):
        """The first site saves and scores steps 1 and 2, and then fails."""
        self.a.script(crash={"step": 3, "attempts": [1]})
        self.configure(recovery={"max_failures": 1, "final_exit_statuses": [3]})
        self.run("pretrain", self.a.config, *flags, status=1)
        self.a.script(crash=None)

    def purge(self, site):
        shutil.rmtree(site.folder / "runs")

    def owner(self, name="toy"):
        return RunStore(str(self.root / name)).owner()

    def stored(self, folder=""):
        return tree(self.url / folder)


@pytest.fixture
def sites(tmp_path, trainflow_cli, prefect_server):
    both = Sites(tmp_path, trainflow_cli)
    yield both
    both.a.close()
    both.b.close()
