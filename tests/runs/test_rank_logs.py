import io
import json
import resource
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.curves import append
from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.folder import JobFolder
from trainflow.runs import rank_logs
from trainflow.runs.rank_logs import LONGEST_LINE, FolderLogs, RankLogReader, choose_rank, start_of_last
from trainflow.store.run_store import RunStore
from trainflow.store.sync import select, sync
from trainflow.stored.saving import save_run


@pytest.mark.parametrize(
    ("endings", "is_live", "rank", "said"),
    [
        ([], False, 0, ""),
        ([("crashed", 0), ("crashed", 3)], False, 3, "rank 3, which made attempt 2 fail"),
        ([("crashed", 3), ("hung", None)], False, 0, "No rank stands out in attempt 2"),
        ([("crashed", 3), ("crashed", 0), (None, None)], False, 0, "Attempt 1 failed in rank 3"),
        ([("crashed", 3)], True, 0, "add --rank 3"),
        ([("crashed", 0), ("finished", None)], False, 0, ""),
        ([("cancelled", 2)], False, 0, ""),
    ],
)
def test_whose_output_is_shown(endings, is_live, rank, said):
    attempts = [
        Attempt(number, 1, 1, "7", 0, outcome=outcome and Outcome(outcome), failed_rank=failed)
        for number, (outcome, failed) in enumerate(endings, 1)
    ]
    choice = choose_rank(attempts, follows_a_live_run=is_live)
    assert choice.rank == rank and said in choice.note and bool(said) == bool(choice.note)


@given(st.lists(st.integers(0, 6)), st.booleans(), st.integers(0, 12))
def test_last_lines_are_found_across_blocks(lengths, is_cut, count):
    lines = [b"x" * length + b"\n" for length in lengths] + [b"cut"] * is_cut
    wanted, log = lines[-count:] if count else [], b"".join(lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rank_logs, "LONGEST_LINE", 8)
        start, found = start_of_last(io.BytesIO(log), count)
    assert (log[start:], found) == (b"".join(wanted), len(wanted))


def test_tail_of_a_terabyte_without_a_newline_is_short(tmp_path):
    with append(JobFolder(tmp_path).rank_log(1, 0), "").open("r+b") as log:
        log.truncate(2**40)
        assert start_of_last(log, 3) == (2**40 - 3 * LONGEST_LINE, 3)


def test_following_all_ranks_cuts_no_line_and_loses_none(tmp_path):
    folder = JobFolder(tmp_path)
    reader = RankLogReader(FolderLogs(folder), None)

    def read(attempts, whole):
        return b"".join(chunk for _, chunk in reader.read(attempts, whole)).decode()

    for attempt, rank, text in (1, 0, "a\nb\n"), (1, 10, "c\nd\n"), (2, 0, "e\nf\nha"), (2, 10, "g\n"):
        append(folder.rank_log(attempt, rank), text)
    reader.skip_to_last(2, [1, 2])
    assert read([1, 2], 1) == "[rank 10] d\n[rank  0] f\n[rank 10] g\n"
    for attempt, rank, text in (2, 0, "lf\r\n"), (2, 10, "1%\r2%"), (3, 1, "new\n"):
        append(folder.rank_log(attempt, rank), text)
    assert read([1, 2, 3], 2) == "[rank  0] half\r\n[rank 10] 1%\r[rank 10] 2%\n[rank 1] new\n"
    assert read([1, 2, 3], 3) == ""


def test_logs_leads_to_the_failing_rank_here_and_in_the_store(project, trainflow_cli):
    project.configure(resources={"tasks_per_node": 2}, recovery={"max_failures": 1})
    project.script(hold=1, crash={"step": 1, "rank": 1, "error": "no luck"}, handler=False)
    [run] = project.submit()
    project.await_end()
    save_run(store := RunStore(run.store_url), store.claim(run.identity.owner), run, is_attended=False)
    sync(store, select(run.folder, ["logs/**"], [], ended=True))
    for name in project.config, run.store_url:
        done = trainflow_cli("logs", name, "--tail", 1)
        assert done.stdout == "RuntimeError: no luck\n" and "This is rank 1" in done.stderr.splitlines()[-1]
        assert json.loads(trainflow_cli("logs", name, "--json").stdout)["rank"] == 1
        assert trainflow_cli("logs", name, "--rank", "all", "-fn", 1).stdout.endswith(
            "[rank 1] RuntimeError: no luck\n"
        )
        assert "This is" not in trainflow_cli("logs", name, "--rank", 0).stderr
        for flags in ["--rank", "first"], ["--rank", 2], ["--rank=-1"], ["--tail=-1"]:
            assert trainflow_cli("logs", name, *flags).returncode == 2

    for rank in range(2, 500):
        append(run.jobs.rank_log(1, rank), "early\nlast\n")
    shown = subprocess.check_output(
        [sys.executable, "-m", "flows.cli", "logs", run.folder, "--rank", "all", "--tail", "1"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert shown.count(b"] last\n") == 498 and b"early" not in shown


def test_tail_is_followed_to_the_runs_end(project):
    project.script(hold=3)
    [run] = project.submit()
    project.await_hold()
    command = [sys.executable, "-m", "flows.cli", "logs", run.folder, "-f", "--tail", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as logs, closing(project):
        assert logs.stdout.readline() == "saved step 2\n"
        project.script(hold=None)
        assert logs.stdout.read() == "saved step 3\n"
