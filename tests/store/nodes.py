"""Teams below Slurm: of threads, and of a job's real processes."""

import itertools
import multiprocessing
import os
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from trainflow.store import job
from trainflow.store.fetching import fetch
from trainflow.store.journal import Journal
from trainflow.store.team import Team
from trainflow.store.upload_chores import CHORES

_attempts = itertools.count(1)


@contextmanager
def team_of(nodes, store, folder, request="one", store_of=None):
    """The first node's team, with a thread for each other. Teams with one folder are attempts of one job."""
    rounds = folder / f"rounds-{next(_attempts)}"
    first, *others = (Team(nodes, rounds, Journal(folder / "journal", request)) for _ in range(nodes))
    with ThreadPoolExecutor(nodes) as pool:
        following = [
            pool.submit(team.follow, node, lambda node=node: store_of(node) if store_of else store, [*CHORES, fetch])
            for node, team in enumerate(others, 1)
        ]
        try:
            yield first
        finally:
            first.dismiss()
    for one in following:
        one.result()


def _node(folder, variables):
    os.environ.update(variables)
    os._exit(job.answer_request(folder))


def start_job(folder, nodes, **variables):
    """One attempt at the request in the folder. Its processes fork from one that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "trainflow.store.upload", "trainflow.store.s3.bucket"])
    shared = {**os.environ, "TRAINFLOW_WORLD_SIZE": str(nodes), "TRAINFLOW_ATTEMPT": str(next(_attempts)), **variables}
    processes = [
        context.Process(target=_node, args=[folder, shared | {"TRAINFLOW_RANK": str(rank)}], daemon=True)
        for rank in range(nodes)
    ]
    for process in processes:
        process.start()
    return processes


def bytes_fetched(requests):
    ranges = (re.findall(r"\d+", request.headers.get("range", "")) for request in requests)
    return sum(int(found[1]) - int(found[0]) + 1 for found in ranges if found)


class Reads:
    """Counts the bytes of local files that are read for an upload."""

    def __init__(self, monkeypatch):
        from trainflow.store.content import LocalFile

        self.of, lock, chunks = Counter(), threading.Lock(), LocalFile.chunks

        def counted(file, start, size):
            with lock:
                self.of[file.path.name, start] += size
            return chunks(file, start, size)

        monkeypatch.setattr(LocalFile, "chunks", counted)
