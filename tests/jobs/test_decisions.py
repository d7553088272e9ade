import pytest

from trainflow.jobs.attempts import Attempt, Outcome, unloadable_step
from trainflow.jobs.folder import NOT_SUBMITTED, VANISHED, End, Wish
from trainflow.jobs.queue import Presence
from trainflow.jobs.slurm_queue import Listing, QueueRow
from trainflow.jobs.spec import Limits
from trainflow.jobs.watch import Phase, phase_after
from trainflow.placeholders import fill

TOKEN = "tf0123456789ab"


def attempts(text):
    """`crashed+` is a crash that came after a new checkpoint."""
    words = [word.strip() for word in text.split(",") if word]
    return [
        Attempt(n, 1, 1, "7", 0, outcome=Outcome(word.rstrip("+")), resume_step=5, last_step=5 + word.endswith("+"))
        for n, word in enumerate(words, 1)
    ]


@pytest.mark.parametrize(
    ("state", "history", "wish", "phase"),
    [
        ("COMPLETED", "finished", "run", Phase.FINISHED),
        ("CANCELLED by 0", "finished", "cancel", Phase.FINISHED),
        ("FAILED", "crashed", "run", Phase.RETRYING),
        ("FAILED", "crashed", "detach", Phase.RETRYING),
        ("FAILED", "crashed", "stop", Phase.STOPPED),
        ("FAILED", "crashed", "cancel", Phase.CANCELLED),
        ("FAILED", "crashed, hung", "run", Phase.FAILED),
        ("FAILED", "crashed, interrupted, crashed", "run", Phase.FAILED),
        ("FAILED", "crashed, crashed+, crashed", "run", Phase.RETRYING),
        ("FAILED", "crashed, interrupted+, crashed", "run", Phase.RETRYING),
        ("TIMEOUT", "interrupted, interrupted", "run", Phase.RETRYING),
        ("NODE_FAIL", "interrupted+, interrupted+, lost+", "run", Phase.FAILED),
        ("FAILED", "stopped early", "run", Phase.STOPPED_EARLY),
        ("CANCELLED by 1000", "interrupted", "run", Phase.CANCELLED),
        ("CANCELLED", "", "run", Phase.CANCELLED),
        (VANISHED, "", "run", Phase.CANCELLED),
        (VANISHED, "interrupted", "run", Phase.CANCELLED),
        (VANISHED, "crashed", "run", Phase.RETRYING),
        (NOT_SUBMITTED, "", "run", Phase.RETRYING),
    ],
)
def test_what_follows_the_end_of_a_job(state, history, wish, phase):
    assert phase_after(End(state), attempts(history), Wish(wish), Limits(max_failures=2, max_requeues=2))[0] is phase


@pytest.mark.parametrize(
    ("states", "presence"),
    [
        ("PENDING CONFIGURING REQUEUED REQUEUE_HOLD REQUEUE_FED RESV_DEL_HOLD SPECIAL_EXIT", Presence.QUEUED),
        ("RUNNING COMPLETING SUSPENDED STOPPED SIGNALING RESIZING STAGE_OUT FROM_A_LATER_SLURM", Presence.RUNNING),
        ("COMPLETED FAILED TIMEOUT NODE_FAIL BOOT_FAIL DEADLINE OUT_OF_MEMORY PREEMPTED CANCELLED+", Presence.ENDED),
    ],
)
def test_only_a_final_state_counts_as_ended(states, presence):
    assert {QueueRow("1", state, "").presence for state in states.split()} == {presence}


@pytest.mark.parametrize(
    ("job_id", "indexes"),
    [
        ("15_3", [3]),
        ("15_[2-7%2]", [2, 3, 4, 5, 6, 7]),
        ("15_[2-3,5-7%2]", [2, 3, 5, 6, 7]),
        ("15_[0-8:4,9]", [0, 4, 8, 9]),
    ],
)
def test_array_ranges_are_expanded(job_id, indexes):
    listing = Listing(f"{job_id}|CANCELLED by 0|None|a|name-{TOKEN}\n")
    members = {index: listing.rows(type("Submission", (), {"token": TOKEN, "index": index})) for index in range(12)}
    assert {index: rows[0].job_id for index, rows in members.items() if rows} == {n: f"15_{n}" for n in indexes}


def test_only_known_placeholders_are_filled_and_only_once():
    assert fill("{a}/{b} {0..9} {} {{a}}", {"a": "{b}", "b": "x"}) == "{b}/x {0..9} {} {{b}}"


@pytest.mark.parametrize(
    ("history", "counts_from", "step", "phase"),
    [
        ("crashed 30", 0, None, Phase.RETRYING),
        ("crashed 30, hung 30", 0, 30, Phase.RETRYING),
        ("crashed 30, interrupted 30, crashed 30", 0, 30, Phase.RETRYING),
        ("crashed 30, crashed 30, crashed 20", 3, None, Phase.RETRYING),
        ("crashed 30, crashed 30, crashed 20, crashed 20", 3, None, Phase.FAILED),
        ("crashed 30, crashed 30, crashed+ 20, crashed 21, crashed 21", 3, 21, Phase.RETRYING),
        ("crashed 30, unhealthy 30", 0, None, Phase.FAILED),
        ("crashed -, crashed -", 0, None, Phase.FAILED),
        ("crashed 30, crashed 30, refused -", 0, None, Phase.FAILED),
        ("started over 30", 0, None, Phase.FAILED),
    ],
)
def test_when_a_run_falls_back(history, counts_from, step, phase):
    """Each attempt has the step that it resumed from."""
    made = []
    for number, (word, _, start) in enumerate((one.rpartition(" ") for one in history.split(", ")), 1):
        resumed = None if start == "-" else int(start)
        steps = {"resume_step": resumed, "last_step": resumed and resumed + word.endswith("+")}
        made.append(Attempt(number, 1, 1, "7", 0, outcome=Outcome(word.rstrip("+")), **steps))
    limits = Limits(max_failures=2, fall_back=1, counts_from=counts_from)
    assert (unloadable_step(made, limits), phase_after(End("FAILED"), made, Wish.RUN, limits)[0]) == (step, phase)
    assert unloadable_step(made, Limits(max_failures=2)) is None
