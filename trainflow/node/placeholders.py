"""What an attempt gives for the placeholders in its command, which the leader decides once for all tasks."""

import random
import socket
from collections.abc import Sequence

from trainflow.jobs.attempts import Attempt
from trainflow.jobs.folder import Submission
from trainflow.node.hosts import Host
from trainflow.node.reports import Start
from trainflow.processes import free_port


def start_of(attempt: Attempt, submission: Submission, host: Host, earlier: Sequence[Attempt] = ()) -> Start:
    spec, resume_from, nodes = submission.spec, attempt.resume_from, attempt.nodes
    undone = [one.divergence for one in earlier if one.divergence]
    values = spec.values | {
        "attempt": str(attempt.number),
        "resume_from": resume_from,
        "resume_step": str(attempt.resume_step) if resume_from else "",
        "resuming": "1" if resume_from or attempt.number > 1 else "",
        "rollbacks": str(len(undone)),
        "diverged_steps": ",".join(f"{one.last_good + 1}-{one.first_bad}" for one in undone),
        "signal": spec.limits.signal,
        "world_size": str(submission.tasks),
        "node_count": str(len(nodes) or 1),
        "master_addr": host.address(nodes[0]) if nodes else socket.gethostname(),
        "master_port": str(_master_port()),
    }
    return Start(spec.work_dir, values)


def _master_port() -> int:
    """A kernel gives out no port below 32768 by itself. A higher one may be gone before the trainer has started."""
    return free_port("", preferred=random.randrange(20000, 29000))
