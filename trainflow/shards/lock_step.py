"""`rules: open_lm`: what open_lm will do, faults included. It takes the same number of shards from every source."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import reduce
from operator import add

import numpy as np

from trainflow.errors import InputError
from trainflow.shards.manifest import Integers, ShardManifest
from trainflow.shards.segments import Draw, Schedule, ScheduleRequest, Segment, counted

_TRIES = 3
_TOLERATED_SHORTFALL = 0.09  # the default of open_lm's --data-tolerate-error-p


class OutOfShards(IndexError):
    """A source ended before the checkpoint was full."""

    def __init__(self, manifest: ShardManifest) -> None:
        super().__init__(f"{manifest.location} has too few shards left for one more checkpoint.")
        self.manifest = manifest


class PassTooSmall(ValueError):
    """Not even a fresh pass fills one checkpoint."""


class PassesOutOfStep(AssertionError):
    """The cursors lie in different passes."""


class Reader:
    """Takes checkpoints' worth of shards from the sources, shuffling each pass only once."""

    def __init__(self, manifests: Sequence[ShardManifest], round_size: int, seed: int | None, multi_pass: bool) -> None:
        self._manifests, self._round_size, self._seed, self._multi_pass = manifests, round_size, seed, multi_pass
        self._last_orders: dict[int, list[tuple[Integers, Integers]]] = {}

    def take(self, needs: Sequence[int], cursors: Sequence[int]) -> list[Draw]:
        if not self._multi_pass:
            return self._take_from_pass(0, needs, cursors)
        places = [divmod(cursor, len(manifest)) for cursor, manifest in zip(cursors, self._manifests, strict=True)]
        first, offsets = places[0][0], [offset for _, offset in places]
        if any(pass_index != first for pass_index, _ in places):
            raise PassesOutOfStep("Passes across sources are not synced.")
        for pass_index in range(first, first + _TRIES):
            try:
                return self._take_from_pass(pass_index, needs, offsets)
            except OutOfShards as error:
                # Every source starts again, however much the others have left.
                offsets, smallest = [0] * len(offsets), error.manifest
        raise PassTooSmall(f"a whole pass over {smallest.location} does not fill one checkpoint.")

    def _take_from_pass(self, pass_index: int, needs: Sequence[int], offsets: Sequence[int]) -> list[Draw]:
        sources = list(zip(self._manifests, self._orders(pass_index), needs, offsets, strict=True))
        count = self._round_size
        for manifest, (_, totals), need, offset in sources:
            if offset + self._round_size > len(manifest) or int(totals[-1] - totals[offset]) < need:
                raise OutOfShards(manifest)
            count = max(count, int(totals.searchsorted(totals[offset] + max(need, 0))) - offset)
        # The shards beyond the last whole round are put back, but they have to exist.
        kept = count - count % self._round_size
        draws = []
        for manifest, (rows, _), _, offset in sources:
            if offset + count > len(manifest):
                raise OutOfShards(manifest)
            draws.append(
                Draw(manifest, rows[offset : offset + kept].copy(), pass_index * len(manifest) + offset + kept)
            )
        return draws

    def _orders(self, pass_index: int) -> list[tuple[Integers, Integers]]:
        if (orders := self._last_orders.get(pass_index)) is None:
            seed = None if self._seed is None else self._seed + pass_index
            orders = [pass_order(manifest, seed) for manifest in self._manifests]
            self._last_orders = {pass_index: orders}
        return orders


def pass_order(manifest: ShardManifest, seed: int | None) -> tuple[Integers, Integers]:
    """The rows of one pass, and the samples that come before each of them and before the end."""
    rows = np.arange(len(manifest)) if seed is None else np.random.default_rng(seed).permutation(len(manifest))
    return rows, np.concatenate([[0], manifest.sizes[rows].cumsum()])


def needs_per_source(samples: int, weights: Sequence[float] | None, sources: int) -> list[int]:
    """Each source's samples for one checkpoint, in open_lm's own floating-point steps."""
    weights = [1 / sources] * sources if weights is None else weights
    # From Python 3.12, `sum` rounds floats differently. The answer must not depend on our interpreter.
    total = reduce(add, weights)
    if total == 0:
        raise ValueError("The weights add up to 0.")
    return [math.ceil(weight * samples / total) for weight in weights]


def schedule(request: ScheduleRequest) -> Schedule:
    """The segments that open_lm would draw."""
    data = request.data
    total_steps = data.samples_per_checkpoint * data.checkpoints // data.global_batch_size
    if not total_steps:
        raise InputError(
            f"The run would have zero steps: it asks for {counted(request.samples, 'sample')}, and one step takes "
            f"{data.global_batch_size:,}. Raise data.samples_per_checkpoint, or lower data.global_batch_size."
        )
    weights = [source.weight for source in data.sources]
    needs = needs_per_source(data.samples_per_checkpoint, None if set(weights) == {1} else weights, len(weights))
    reader = Reader(request.manifests, request.round_size, data.seed, data.multi_pass)
    segments: list[Segment] = []
    step, cursors = request.trained.step, _cursors(request)
    if step >= total_steps:
        raise InputError(f"The run has trained {step:,} steps, and asks for {total_steps:,}. Raise data.checkpoints.")
    while step < total_steps:
        place = f"Under open_lm's rules, segment {len(request.trained.segments) + len(segments) + 1}"
        try:
            draws = reader.take(needs, cursors)
        except OutOfShards as error:
            needed = max(cursors[0] + _shards_for(request, needs, total_steps - step), len(error.manifest) + 1)
            raise InputError(
                f"{place} would run out of data, at step {step:,} of {total_steps:,}. {error.manifest.location} has "
                f"{counted(len(error.manifest), 'shard')}, and the run needs {counted(needed, 'shard')}, taken in "
                f"whole rounds of {request.round_in_words}. Add shards, set data.multi_pass to true, or ask for less."
            ) from None
        except PassTooSmall as error:
            raise InputError(
                f"{place} would run out of data: {error} That takes {counted(_shards_for(request, needs, 1), 'shard')} "
                "from each source. Add shards, or lower data.samples_per_checkpoint or data.workers."
            ) from None
        except PassesOutOfStep:
            raise InputError(
                f"{place} would crash with 'Passes across sources are not synced': one source has just ended a pass, "
                "and another has not. Merge the sources into one manifest, or change data.samples_per_checkpoint."
            ) from None
        if not (steps := sum(_steps(request, draw.samples) for draw in draws)):
            raise InputError(
                f"{place} would have zero steps. It gets {counted(max(draw.samples for draw in draws), 'sample')} from "
                f"a source, and needs {data.workers * data.global_batch_size:,} (data.workers x "
                "data.global_batch_size). Raise data.samples_per_checkpoint, or lower one of those two."
            )
        step, cursors = min(step + steps, total_steps), [draw.next for draw in draws]
        segments.append(Segment(step, draws))
    return Schedule(segments, list(_surprises(request, needs, segments)))


def _cursors(request: ScheduleRequest) -> list[int]:
    """open_lm keeps one for each source in its checkpoint, and goes on from there."""
    trained, locations = request.trained, [manifest.location for manifest in request.manifests]
    if not trained.segments:
        return [0] * len(locations)
    if list(trained.manifests) != locations:
        raise InputError("data.sources: open_lm resumes by its place in each source, so they have to stay the same.")
    return [source["next"] for source in trained.segments[-1]["sources"]]


def _steps(request: ScheduleRequest, samples: int) -> int:
    return samples // (request.data.workers * request.data.global_batch_size) * request.data.workers


def _shards_for(request: ScheduleRequest, needs: Sequence[int], steps: int) -> int:
    """How many shards of the usual size each source needs for so many steps."""
    sizes = [Fraction(manifest.samples, len(manifest)) for manifest in request.manifests]
    count = max(request.round_size, *(math.ceil(need / size) for need, size in zip(needs, sizes, strict=True) if size))
    kept = count - count % request.round_size
    segment_steps = max(1, sum(_steps(request, int(kept * size)) for size in sizes))
    return (math.ceil(steps / segment_steps) - 1) * kept + count


def _surprises(request: ScheduleRequest, needs: Sequence[int], segments: Sequence[Segment]) -> Iterator[str]:
    """Where open_lm does something other than what the settings say. The mix is reviewed for both rule sets."""
    asked = request.data.samples_per_checkpoint
    for manifest, share, need in zip(request.manifests, request.shares, needs, strict=True):
        if need > (exact := math.ceil(share * asked)):
            yield (
                f"open_lm rounds the share of {manifest.location} up from {exact:,} to {need:,} samples, which can "
                "cost a whole shard. Whole-number weights, such as 7, 2 and 1, avoid that."
            )

    if short := [size for segment in segments if (size := sum(draw.samples for draw in segment.draws)) < asked]:
        yield (
            f"{len(short):,} of {counted(len(segments), 'segment')} would be short, with as few as {min(short):,} of "
            f"the {asked:,} samples asked for: open_lm rounds down to whole rounds of {request.round_in_words}."
        )

    for source, manifest in enumerate(request.manifests):
        drawn = _cursors(request)[source] + sum(len(segment.draws[source].rows) for segment in segments)
        if skipped := segments[-1].draws[source].next - drawn:
            yield (
                f"open_lm would skip {counted(skipped, 'shard')} of {manifest.location}: when any source cannot fill "
                "a checkpoint, all start their next pass."
            )

    counts = [_counted_and_delivered(request, segment) for segment in segments]
    worst = max(range(len(counts)), key=lambda index: 1 - counts[index][1] / counts[index][0])
    expected, delivered = counts[worst]
    if delivered < expected:
        fails = 1 - delivered / expected > _TOLERATED_SHORTFALL
        yield (
            f"open_lm overestimates its steps, since the shards are uneven: in segment {worst + 1} it counts on "
            f"{expected:,} samples, and its workers can deliver {delivered:,}."
            + (f" It fails a checkpoint that is over {_TOLERATED_SHORTFALL:.0%} short." if fails else "")
        )


def _counted_and_delivered(request: ScheduleRequest, segment: Segment) -> tuple[int, int]:
    """open_lm asks every worker for an equal part of a source, whatever that worker's shards hold."""
    expected = delivered = 0
    for draw in segment.draws:
        samples = _steps(request, draw.samples) * request.data.global_batch_size
        expected += samples
        delivered += int(np.minimum(draw.worker_samples(request.round_size), samples // request.round_size).sum())
    return expected, delivered
