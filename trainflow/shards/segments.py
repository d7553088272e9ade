"""What both rule sets work with: the request, and the segments that answer it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from trainflow.config.data import Data
from trainflow.shards.manifest import Integers, ShardManifest


@dataclass(frozen=True)
class Trained:
    """The segments of an earlier plan that stay, as its JSON has them. The new ones follow."""

    segments: Sequence[Mapping[str, Any]] = ()
    manifests: Sequence[str] = ()
    """Where each of their sources is."""

    @property
    def step(self) -> int:
        return int(self.segments[-1]["step"]) if self.segments else 0

    @property
    def tokens(self) -> int:
        return int(self.segments[-1]["tokens"]) if self.segments else 0

    @cached_property
    def samples(self) -> int:
        return sum(source["samples"] for segment in self.segments for source in segment["sources"])

    def readings(self, manifest: ShardManifest, source: int) -> Integers:
        """How often each of a source's shards has been trained on. By name, since the manifest may have grown."""
        if not self.segments:
            return np.zeros(len(manifest), np.int64)
        # Only a manifest that is given twice needs its place among the sources to tell its shards from the other's.
        own = [source] if list(self.manifests).count(manifest.location) > 1 else None
        counts = Counter(
            shard
            for segment in self.segments
            for place, draw in enumerate(segment["sources"])
            if not own or place in own
            for shard in draw["shards"]
        )
        return np.array([counts[url] for url in manifest.urls(np.arange(len(manifest)))], np.int64)


@dataclass(frozen=True)
class ScheduleRequest:
    """The `data` settings, with their manifests read and the job's size known."""

    data: Data
    manifests: Sequence[ShardManifest]
    world_size: int
    trained: Trained = Trained()

    @property
    def round_size(self) -> int:
        """Shards in a round, which gives one to each worker of each rank."""
        return self.data.workers * self.world_size

    @property
    def round_in_words(self) -> str:
        workers, ranks = counted(self.data.workers, "worker"), counted(self.world_size, "rank")
        return f"{counted(self.round_size, 'shard')} ({workers} x {ranks})"

    @property
    def rank_batch_size(self) -> int:
        return self.data.global_batch_size // self.world_size

    @property
    def samples(self) -> int:
        """What the whole run asks for, less what it has trained on."""
        return self.data.samples_per_checkpoint * self.data.checkpoints - self.trained.samples

    @property
    def checkpoints(self) -> int:
        """How many of them are still to come."""
        return max(1, self.data.checkpoints - len(self.trained.segments))

    @cached_property
    def shares(self) -> list[Fraction]:
        """Exact, and from the weights as typed: in floats, 0.7 of 1,000 can come to more than 700."""
        weights = [Fraction(str(source.weight)) for source in self.data.sources]
        return [weight / sum(weights) for weight in weights]


@dataclass(frozen=True, eq=False)
class Draw:
    """Whole rounds of one source's shards."""

    manifest: ShardManifest
    rows: Integers
    next: int
    """The cursor afterwards: passes made x shards in the source + the place in this pass."""

    @cached_property
    def samples(self) -> int:
        return int(self.manifest.sizes[self.rows].sum())

    def worker_samples(self, round_size: int) -> Integers:
        """What each worker gets when the shards are dealt out in turn, as WebDataset does."""
        samples: Integers = self.manifest.sizes[self.rows].reshape(-1, round_size).sum(axis=0)
        return samples


@dataclass(frozen=True)
class Segment:
    """The training between two checkpoints."""

    step: int
    """Steps of the run at this segment's end."""
    draws: Sequence[Draw]
    """One for each source."""


@dataclass(frozen=True)
class Schedule:
    """A rule set's answer."""

    segments: Sequence[Segment]
    warnings: Sequence[str] = ()


def counted(number: int, noun: str) -> str:
    """A number with its noun, in the plural where need be."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
