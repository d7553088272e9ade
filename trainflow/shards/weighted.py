"""`rules: weighted`: the mix that was asked for.

Each source is a stream of rounds, pass after pass. The run takes from each stream the whole rounds that come nearest
to its share, merges them in the order in which they fall due, and cuts the result into equal segments. Only running
totals are ever rounded, so an error in one segment is made up in the next.
"""

import math
from fractions import Fraction

import numpy as np

from trainflow.errors import InputError
from trainflow.shards.manifest import Integers
from trainflow.shards.segments import Draw, Schedule, ScheduleRequest, Segment, counted


class _Stream:
    """One source's shards in training order, at least as far as the run can reach."""

    def __init__(self, request: ScheduleRequest, source: int) -> None:
        self._request = request
        self.manifest = request.manifests[source]
        self.share = request.shares[source]
        self.wanted = self.share * request.samples
        readings = request.trained.readings(self.manifest, source)
        # A shard that is new to the manifest joins the pass that is under way.
        self._readings = np.maximum(readings, readings.max(initial=0) - 1)
        self._cursor = int(self._readings.sum())
        self.rows = self._order(source)
        self.round_samples = self.manifest.sizes[self.rows].reshape(-1, request.round_size).sum(axis=1)

    def _order(self, source: int) -> Integers:
        data, round_size, shards = self._request.data, self._request.round_size, len(self.manifest)
        passes = 1 if self.share else 0
        if data.multi_pass and self.share:
            passes = math.ceil(self.wanted / self.manifest.samples) + math.ceil(round_size / shards)
            passes += int(self._readings.max())
        rows = np.tile(np.arange(shards), (passes, 1))
        if data.seed is not None:
            # One generator for each source: sources of equal length, and neighbouring seeds, get unrelated orders.
            np.random.default_rng([data.seed, source]).permuted(rows, axis=1, out=rows)
        left = rows[np.arange(passes)[:, None] >= self._readings[rows]] if self._cursor else rows.ravel()
        return left[: left.size - left.size % round_size]

    def rounds_for_share(self) -> int:
        """Raises InputError where the source cannot give its share."""
        missing = self.wanted - int(self.round_samples.sum())
        usual_round = Fraction(self.manifest.samples * self._request.round_size, len(self.manifest))
        if missing > 0 and (self.wanted > self._samples_left() or missing > usual_round / 2 or not self.rows.size):
            raise self._runs_out(len(self.round_samples) + math.ceil(missing / usual_round))
        return int(_nearest_counts(self.round_samples, [self.wanted])[0])

    def _samples_left(self) -> int:
        return int(self.manifest.sizes[self._readings == 0].sum())

    def due(self, rounds: int) -> list[float]:
        """For each round, how many samples the run should have trained on at that round's middle."""
        samples = self.round_samples[:rounds]
        return list((samples.cumsum() - samples / 2) / float(self.share or 1))

    def draw(self, first_round: int, end_round: int) -> Draw:
        round_size = self._request.round_size
        rows = self.rows[first_round * round_size : end_round * round_size]
        return Draw(self.manifest, rows, self._cursor + end_round * round_size)

    def _runs_out(self, rounds: int) -> InputError:
        request, manifest = self._request, self.manifest
        fitting = int(self.round_samples.sum()) // (self.share * request.data.samples_per_checkpoint)
        done = len(request.trained.segments)
        lower = f"data.checkpoints to {done + fitting}" if fitting else "data.samples_per_checkpoint or data.workers"
        needed = self._cursor + rounds * request.round_size
        return InputError(
            f"{manifest.location} would run out of data. It has {counted(len(manifest), 'shard')} "
            f"({counted(manifest.samples, 'sample')}), and the run needs {counted(needed, 'shard')}: "
            f"{counted(math.ceil(self.wanted), 'sample')}{' more' * bool(done)}, taken in whole rounds of "
            f"{request.round_in_words}. Add shards, set data.multi_pass to true, or lower {lower}."
        )


def schedule(request: ScheduleRequest) -> Schedule:
    """The segments that give each source its weight's share."""
    streams = [_Stream(request, source) for source in range(len(request.manifests))]
    rounds = [stream.rounds_for_share() for stream in streams]
    if not any(rounds):
        rounds[request.shares.index(max(request.shares))] = 1

    order = np.argsort(np.concatenate([s.due(n) for s, n in zip(streams, rounds, strict=True)]), kind="stable")
    owners = np.repeat(np.arange(len(streams)), rounds)[order]
    samples = np.concatenate([s.round_samples[:n] for s, n in zip(streams, rounds, strict=True)])[order]

    # A round is never split, so a run of few rounds has fewer segments than it asked for.
    parts, total = min(request.checkpoints, len(samples)), int(samples.sum())
    cuts = _nearest_counts(samples, [Fraction(total * part, parts) for part in range(1, parts)])
    segments: list[Segment] = []
    step, taken = request.trained.step, np.zeros(len(streams), np.int64)
    for part in filter(len, np.split(owners, cuts)):
        before, taken = taken, taken + np.bincount(part, minlength=len(streams))
        draws = [s.draw(first, end) for s, first, end in zip(streams, before.tolist(), taken.tolist(), strict=True)]
        step += _steps(request, draws, number=len(request.trained.segments) + len(segments) + 1)
        segments.append(Segment(step, draws))
    return Schedule(segments)


def _nearest_counts(sizes: Integers, targets: list[Fraction]) -> Integers:
    """For each target, how many of the leading sizes add up nearest to it."""
    twice_middles = 2 * sizes.cumsum() - sizes
    return np.searchsorted(twice_middles, np.array([math.ceil(2 * target) for target in targets], np.int64))


def _steps(request: ScheduleRequest, draws: list[Draw], number: int) -> int:
    """A rank takes whole batches from its workers in turn, and all ranks stop when one worker has no more."""
    fewest = int(np.sum([draw.worker_samples(request.round_size) for draw in draws], axis=0).min())
    if fewest < request.rank_batch_size:
        raise InputError(
            f"Segment {number} would have zero steps. Its slowest worker gets {counted(fewest, 'sample')}, and one "
            f"batch takes {request.rank_batch_size:,} (data.global_batch_size over "
            f"{counted(request.world_size, 'rank')}). Raise data.samples_per_checkpoint, lower data.global_batch_size "
            "or data.workers, or remove tiny shards."
        )
    return fewest // request.rank_batch_size * request.data.workers
