"""Where the drill's time went by its trainer's own record, beside what `report` says. It uses none of that code.

Only when each attempt started and ended is taken from the job, since no trainer can know that.
"""

import json
from collections import Counter

PARTS = "starting", "productive", "saving", "slow", "lost", "hung", "ending"
TOLERANCE = 0.02


def recorded_times(control, attempts, hang_timeout):
    """Seconds by part. A step is lost if a later attempt has trained it again."""
    seconds, trained_later = Counter(), set()
    for attempt in reversed(attempts):
        path = control / f"record-{attempt.number}.jsonl"
        events = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        if not events:
            seconds["starting"] += attempt.ended - attempt.started
            continue
        seconds["starting"] += events[0]["began"] - attempt.started
        for event in events:
            took = event["ended"] - event["began"]
            if event["what"] == "save":
                seconds["saving"] += took
            else:
                seconds["slow"] += event["waited"]
                seconds["lost" if event["step"] in trained_later else "productive"] += took - event["waited"]
        trained_later |= {event["step"] for event in events}
        frozen = control / f"frozen-{attempt.number}"
        hung = attempt.ended - max(float(frozen.read_text()), events[-1]["ended"]) if frozen.exists() else 0
        if hung < hang_timeout - 1:  # The other fault of a pair has ended it.
            hung = 0
        seconds["hung"] += hung
        seconds["ending"] += attempt.ended - events[-1]["ended"] - hung
    return seconds


def print_comparison(recorded, report):
    """Returns the parts that are off by more than the tolerance."""
    missed = []
    print(f"\n{'seconds':12}{'the drill':>11}{'report':>10}{'difference':>12}{'of the part':>13}{'of the wall':>13}")
    for part in PARTS:
        ours, theirs = recorded[part], report["parts"][part]["seconds"]
        off = theirs - ours
        if abs(off) > TOLERANCE * ours:
            missed.append(part)
        shares = f"{off / ours if ours else 0:+13.2%}{off / report['wall_seconds']:+13.2%}"
        print(f"{part:12}{ours:11.2f}{theirs:10.2f}{off:+12.2f}{shares}{'  MISSED' * (part in missed)}")
    return missed
