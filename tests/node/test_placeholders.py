from types import SimpleNamespace

from trainflow.jobs.attempts import Attempt
from trainflow.jobs.spec import Spec
from trainflow.node import placeholders


def test_master_port_is_none_that_the_kernel_may_give_out_while_the_trainer_starts(monkeypatch):
    monkeypatch.setattr(placeholders, "free_port", lambda host, preferred: preferred)
    start = placeholders.start_of(Attempt(1, 1, 1, "1", 0), SimpleNamespace(spec=Spec(["x"], "/"), tasks=1), None)
    assert 1024 < int(start.values["master_port"]) < 32768
