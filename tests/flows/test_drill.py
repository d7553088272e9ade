import json
import os
import signal
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks import productive
from benchmarks.drill_plan import LLAMA_3, PLANNED, plan
from benchmarks.drill_times import PARTS, print_comparison, recorded_times
from tests.conftest import require
from tests.support import services
from tests.support.waiting import wait_for


def test_419_faults_are_llama_3s_with_pairs_and_faults_in_a_save():
    events = plan(419, 0)
    assert Counter(fault for event in events for fault in event.faults if fault not in PLANNED) == LLAMA_3
    assert sum(len(event.faults) > 1 for event in events) > 10 and sum(event.in_save for event in events) > 10


def test_productive_share_by_hand():
    """419 failures of 100 + 60 + 300 s, and a sixtieth of the rest on saves."""
    found = productive.share(productive.Trainer(save=10, interval=590, startup=60), dict.fromkeys(LLAMA_3, 100), 0)
    assert found == pytest.approx((1 - 419 * 460 / 4_665_600) * 59 / 60)


def test_drills_own_times_by_hand(tmp_path):
    records = {
        1: [("step", 1, 10, 11, 0), ("save", 1, 11, 14, 0), ("step", 2, 14, 22, 7)],
        2: [("step", 2, 50, 51, 0)],
    }
    for number, events in records.items():
        lines = (
            json.dumps(dict(zip(("what", "step", "began", "ended", "waited"), one, strict=True))) for one in events
        )
        (tmp_path / f"record-{number}.jsonl").write_text("\n".join(lines))
    (tmp_path / "frozen-1").write_text("23")
    attempts = [SimpleNamespace(number=1, started=0, ended=40), SimpleNamespace(number=2, started=40, ended=53)]
    found = recorded_times(tmp_path, attempts, hang_timeout=15)
    assert found == {"starting": 20, "productive": 2, "saving": 3, "slow": 7, "lost": 1, "hung": 17, "ending": 3}
    parts = {part: {"seconds": found[part] * (1.03 if part == "saving" else 0.99)} for part in PARTS}
    assert print_comparison(found, {"parts": parts, "wall_seconds": 53}) == ["saving"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_short_seeded_drill_that_is_stopped_and_continued(tmp_path):
    require(services.SLURM_INSTALL, "slurmctld", "slurmdbd", "munged", "mariadbd")
    require(services.MINIO_INSTALL, "minio")
    command, journal = (
        [sys.executable, "-m", "benchmarks.drill", "5", "373"],
        tmp_path / "trainflow-drill-5-373/dealt.jsonl",
    )
    env = os.environ | {"DRILL_DIR": str(tmp_path), "DRILL_UNTIMED": "1"}
    options = {"env": env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as first:
        wait_for(lambda: first.poll() is not None or (journal.exists() and journal.read_text()), "the first fault", 900)
        first.send_signal(signal.SIGTERM)
        assert "Stopped" in first.communicate()[0]
    done = subprocess.run(command, **options)
    assert done.returncode == 0 and "5 faults" in done.stdout and "  1/" not in done.stdout, done.stdout
    assert "the report's parts add up" in done.stdout
