"""The plan of a whole run: making it, reviewing it, and its JSON form."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from trainflow.config.data import Data
from trainflow.errors import InputError
from trainflow.records import FORMAT
from trainflow.shards import lock_step, weighted
from trainflow.shards.manifest import read_manifest
from trainflow.shards.segments import ScheduleRequest, Segment, Trained, counted

_MAX_SHARDS = 20_000_000  # every rank loads the plan, and this many names are a gigabyte of JSON
_TOLERANCE = 0.05  # how far a share or the run's length may be from what was asked for, relatively, with no warning


@dataclass(frozen=True)
class SourceUse:
    """What the whole run takes from one source. After a change, `share` is that of the segments made since."""

    manifest: str
    wanted_share: float
    share: float
    samples: int
    passes: float
    unused_shards: int
    unused_samples: int


@dataclass(frozen=True)
class Plan:
    """Which shards each segment trains on, and what the user should know about that."""

    data: Data
    world_size: int
    segments: Sequence[Segment]
    sources: Sequence[SourceUse]
    warnings: Sequence[str]
    trained: Trained = field(default_factory=Trained)
    """What comes before `segments`."""

    def to_json(self) -> dict[str, Any]:
        """The document that `trainflow plan --json` prints and the trainer reads."""
        trained, tokens_of_a_step = self.trained, self.data.global_batch_size * self.data.seq_len
        return {
            "format": FORMAT,
            "world_size": self.world_size,
            **self.data.model_dump(include={"rules", "workers", "global_batch_size", "seq_len", "seed"}),
            "sources": [asdict(source) for source in self.sources],
            "warnings": list(self.warnings),
            "segments": [*trained.segments]
            + [
                {
                    "step": segment.step,
                    "tokens": trained.tokens + (segment.step - trained.step) * tokens_of_a_step,
                    "sources": [
                        {"shards": draw.manifest.urls(draw.rows), "samples": draw.samples, "next": draw.next}
                        for draw in segment.draws
                    ],
                }
                for segment in self.segments
            ],
        }


def make_plan(data: Data, world_size: int, earlier: Mapping[str, Any] | None = None) -> Plan:
    """Plan the whole run. Raises InputError if it would run out of data or have a segment of zero steps.

    The segments of an `earlier` plan, given as JSON, stay as they are. The new ones take the shards that those left.
    """
    if data.global_batch_size % world_size:
        above = data.global_batch_size + -data.global_batch_size % world_size
        raise InputError(
            f"data.global_batch_size: {data.global_batch_size} samples do not divide among {world_size} ranks. "
            f"Use a multiple of {world_size}, such as {above}."
        )
    locations = [source.manifest for source in data.sources]
    manifests = {location: read_manifest(location) for location in dict.fromkeys(locations)}
    if doubts := [manifest.doubt for manifest in manifests.values() if manifest.doubt]:
        raise InputError("\n".join(doubts))
    trained = (
        Trained(earlier["segments"], [one["manifest"] for one in earlier.get("sources", ())]) if earlier else Trained()
    )
    request = ScheduleRequest(data, [manifests[location] for location in locations], world_size, trained)
    _refuse_moved(request)
    if request.samples <= 0 and data.rules != "open_lm":
        raise InputError(
            f"data.checkpoints: the run has {counted(trained.samples, 'sample')} behind it, which is all that "
            f"{counted(data.checkpoints, 'checkpoint')} ask for. Raise it."
        )
    _refuse_endless(request)
    schedule = (lock_step if data.rules == "open_lm" else weighted).schedule(request)
    sources = _source_uses(request, schedule.segments)
    warnings = [*_review_shards(request, sources), *_review_run(request, schedule.segments, sources)]
    return Plan(data, world_size, schedule.segments, sources, [*warnings, *schedule.warnings], trained)


def _refuse_moved(request: ScheduleRequest) -> None:
    """The same names in another folder may be a copy of what was trained on, or other data that is numbered alike."""
    trained, locations = request.trained, {manifest.location for manifest in request.manifests}
    for place, gone in enumerate(trained.manifests):
        if gone in locations:
            continue
        # Sources may have been added since the first segments were made.
        read = {url for one in trained.segments for draw in one["sources"][place : place + 1] for url in draw["shards"]}
        names = {url.rpartition("/")[2] for url in read}
        for manifest in (one for one in request.manifests if one.location not in trained.manifests):
            urls = manifest.urls(np.arange(len(manifest)))
            if twin := next((url for url in urls if url not in read and url.rpartition("/")[2] in names), None):
                raise InputError(
                    f"data.sources: {twin} has the name of a shard of {gone} that was trained on. If it is the same "
                    "data, keep the earlier path, as a link if need be. If it is other data, keep that source too, "
                    "with weight 0."
                )


def _refuse_endless(request: ScheduleRequest) -> None:
    if request.round_size > _MAX_SHARDS:
        raise InputError(f"data.workers: one round would take {request.round_in_words}. Give the workers of one rank.")
    for manifest, share in zip(request.manifests, request.shares, strict=True):
        if share and not manifest.samples:
            raise InputError(f"{manifest.location} has no samples: every count is 0. Rebuild it, or remove the source.")
        if share and request.data.multi_pass:
            passes = int(share * request.samples / manifest.samples)
            if passes * len(manifest) > _MAX_SHARDS:
                raise InputError(
                    f"The run would make {passes:,} passes over {manifest.location}, and list over {_MAX_SHARDS:,} "
                    "shards. Check that data.samples_per_checkpoint counts sequences, not tokens."
                )


def _source_uses(request: ScheduleRequest, segments: Sequence[Segment]) -> list[SourceUse]:
    total = sum(draw.samples for segment in segments for draw in segment.draws)
    uses = []
    for source, (manifest, share) in enumerate(zip(request.manifests, request.shares, strict=True)):
        rows = np.concatenate([segment.draws[source].rows for segment in segments])
        samples = int(manifest.sizes[rows].sum())
        readings = request.trained.readings(manifest, source) + np.bincount(rows, minlength=len(manifest))
        unused, in_all = manifest.sizes[readings == 0], int(manifest.sizes @ readings)
        passes = segments[-1].draws[source].next / len(manifest)
        uses.append(
            SourceUse(manifest.location, float(share), samples / total, in_all, passes, len(unused), int(unused.sum()))
        )
    return uses


def _review_shards(request: ScheduleRequest, uses: Sequence[SourceUse]) -> Iterator[str]:
    used = [manifest for manifest, use in zip(request.manifests, uses, strict=True) if use.samples]
    for manifest, count in Counter(used).items():
        if count > 1:
            yield f"{manifest.location} is given as {count} sources, so its shards may repeat within a pass."

    uneven = [
        f"{small:,} of {len(manifest):,} in {manifest.location}"
        for manifest in dict.fromkeys(used)
        if (small := int((10 * manifest.sizes < 9 * manifest.sizes.max()).sum()))
    ]
    if uneven:
        yield (
            f"Some shards are under 90% of the size of their source's largest: {'; '.join(uneven)}. "
            "Training stops with the slowest worker, so the other workers' remaining samples are lost."
        )

    medians = sorted((float(np.median(manifest.sizes)), manifest.location) for manifest in used)
    (low, smallest), (high, largest) = medians[0], medians[-1]
    if high > 2 * low:
        yield (
            f"The sources' median shard sizes differ more than twofold: {low:,.0f} samples in {smallest} and "
            f"{high:,.0f} in {largest}. Shards of like size mix more evenly."
        )


def _review_run(request: ScheduleRequest, segments: Sequence[Segment], uses: Sequence[SourceUse]) -> Iterator[str]:
    data = request.data
    rounds = (
        f"Shards are taken in whole rounds of {request.round_in_words}: smaller shards or fewer workers fit better."
    )
    if (count := len(request.trained.segments) + len(segments)) != data.checkpoints:
        yield f"The run makes {counted(count, 'checkpoint')}, not the {data.checkpoints:,} asked for. {rounds}"

    trained = request.trained.samples + (segments[-1].step - request.trained.step) * data.global_batch_size
    asked = data.samples_per_checkpoint * data.checkpoints
    if abs(trained - asked) > _TOLERANCE * asked:
        yield f"The run trains on {counted(trained, 'sample')}, not the {asked:,} asked for. {rounds}"

    if any(abs(use.share - use.wanted_share) > _TOLERANCE * use.wanted_share for use in uses):
        actual = "/".join(f"{100 * use.share:.3g}" for use in uses)
        wanted = "/".join(f"{100 * use.wanted_share:.3g}" for use in uses)
        lock = "open_lm moves its sources in lock step: it takes as many shards from each, whatever the weights."
        yield f"The mix is {actual}, not the {wanted} asked for. {lock if data.rules == 'open_lm' else rounds}"
