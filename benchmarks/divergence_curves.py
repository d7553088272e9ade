"""Seeded loss curves: a healthy shape, with things that happen to healthy runs, and then perhaps a divergence."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random
from statistics import fmean


@dataclass(frozen=True)
class Curve:
    name: str
    every: int
    """Steps between two logged ones. All else counts logged steps."""
    trend: list[float]
    noise: list[float]
    """A factor for each loss, or what is added to it if the curve `is_signed`."""
    is_signed: bool = False
    is_quiet: bool = False
    """Its noise is at most 3%."""
    digits: int = 6

    def losses(self):
        pairs = zip(self.trend, self.noise, strict=True)
        return [round(trend + noise if self.is_signed else trend * noise, self.digits) for trend, noise in pairs]

    def spread(self, at):
        """The mean change that noise makes from one loss to the next."""
        change = fmean(abs(after - before) for before, after in pairwise(self.noise[max(0, at - 200) : at + 200]))
        return max(change if self.is_signed else change * self.trend[at], 10**-self.digits)

    def size(self, at):
        """The unit of a spike or a divergence: the loss, or ten times its spread if that is more."""
        return max(abs(self.trend[at]), 10 * self.spread(at))

    def plus(self, at, added):
        trend = self.trend.copy()
        for index, one in zip(range(at, len(trend)), added, strict=False):
            trend[index] += one
        return replace(self, trend=trend)

    def raised(self, at, share):
        """By a `share` of the loss, which is given how long ago `at` was."""
        return self.plus(at, [abs(one) * share(ago) for ago, one in enumerate(self.trend[at:])])


def between(random, low, high):
    """Evenly on a logarithmic scale."""
    return low * (high / low) ** random.random()


def power_law(random, length, start, floor):
    warm_up, scale, power = random.choice([0, 10, 50, 200]), between(random, 20, 200), random.uniform(0.4, 1)
    return [floor + (start - floor) * (1 + max(0, index - warm_up) / scale) ** -power for index in range(length)]


def normal(random, length, sigma, memory=0.0):
    values = [0.0]
    for _ in range(length):
        values.append(memory * values[-1] + random.gauss(0, sigma * math.sqrt(1 - memory**2)))
    return values[1:]


def factors(values):
    return [math.exp(one) for one in values]


def pretraining(random, length):
    sigma = between(random, 0.002, 0.08)
    noise = factors(normal(random, length, sigma, random.choice([0, 0.3, 0.6])))
    return {"trend": power_law(random, length, 11, random.uniform(1.5, 3)), "noise": noise, "is_quiet": sigma <= 0.03}


def heavy_tails(random, length):
    scale = between(random, 0.01, 0.1)
    noise = [1 + scale * (random.paretovariate(2) - 1) for _ in range(length)]
    return {"trend": power_law(random, length, 11, 2), "noise": noise}


def tiny_batches(random, length):
    noise = factors(normal(random, length, random.uniform(0.2, 0.8)))
    return {"trend": power_law(random, length, 2.5, random.uniform(0.3, 1.2)), "noise": noise, "digits": 4}


def near_zero(random, length):
    floor, scale = between(random, 1e-5, 1e-2), between(random, 50, 400)
    trend = [floor + math.exp(-index / scale) for index in range(length)]
    return {"trend": trend, "noise": factors(normal(random, length, random.uniform(0.1, 1))), "digits": 4}


def negative(random, length):
    trend = power_law(random, length, random.choice([0, 3]), -random.uniform(1, 4))
    return {"trend": trend, "noise": normal(random, length, between(random, 0.01, 0.2)), "is_signed": True}


def slowly_rising(random, length):
    """As with a teacher that follows its student: a fall, and then a rise to as much as three times that."""
    rise, lasting = random.uniform(0.3, 2), random.uniform(1000, length)
    trend = [0.3 + math.exp(-index / 40) + 0.3 * rise * min(1, index / lasting) for index in range(length)]
    return {"trend": trend, "noise": factors(normal(random, length, between(random, 0.005, 0.05)))}


def periodic(random, length):
    period, height = between(random, 4, 400), random.uniform(0.02, 0.12)
    waves = [height * math.sin(2 * math.pi * index / period) for index in range(length)]
    noise = factors(map(sum, zip(waves, normal(random, length, 0.02), strict=True)))
    return {"trend": power_law(random, length, 11, 2), "noise": noise}


SHAPES = [pretraining, heavy_tails, tiny_batches, pretraining, near_zero, negative, slowly_rising, periodic]


def brief_spike(random, curve, at):
    height, length = between(random, 0.3, 10) * curve.size(at), random.randint(1, 30)
    form = random.choice([lambda part: 1, lambda part: 1 - part, lambda part: 1 - abs(2 * part - 1)])
    return curve.plus(at, [height * form(ago / length) for ago in range(length)])


def long_spike(random, curve, at):
    """It has lost 95% of its height after 100 to 200."""
    height, scale = random.uniform(0.5, 3) * curve.size(at), random.uniform(100, 200) / 3
    return curve.plus(at, [height * math.exp(-ago / scale) for ago in range(500)])


def skipped_steps(random, curve, at):
    for later in random.sample(range(0, 200, 40), random.randint(1, 3)):
        curve = curve.plus(at + later, [random.choice([math.nan, math.inf])] * random.choice([1, 1, 2, 5, 9]))
    return curve


def other_data(random, curve, at):
    share = random.choice([-random.uniform(0.05, 0.5), random.uniform(0.05, 0.25)])
    return curve.raised(at, lambda ago: share)


def learning_rate_restart(random, curve, at):
    height, warm_up = random.uniform(0.05, 0.25), random.choice([1, 10, 50])
    return curve.raised(at, lambda ago: height * min(1, ago / warm_up) * math.exp(-ago / 300))


def plain(seed, shape=None):
    random, shape = Random(f"shape {seed}"), shape or SHAPES[seed % len(SHAPES)]
    return Curve(shape.__name__, random.choice([1, 10, 100]), **shape(random, random.randint(2000, 5000)))


def healthy(seed, until=math.inf):
    """Something happens in each 400 logged steps, up to `until`."""
    random, curve = Random(f"events {seed}"), plain(seed)
    events = [brief_spike, brief_spike, skipped_steps, other_data, learning_rate_restart]
    if curve.is_quiet:
        events += [long_spike, long_spike]
    for slot in range(20, min(len(curve.trend), until) - 400, 400):
        curve = random.choice(events)(random, curve, slot + random.randrange(150))
    return curve.plus(0, [math.nan] * random.choice([0, 0, 0, 3, 25]))


# Each divergence gives what it adds to the loss, in units of the curve's size, by how long ago it began.


def nan(random):
    return lambda ago: math.nan


def infinite(random):
    return lambda ago: math.inf


def mostly_nan(random):
    share = random.uniform(0.7, 0.95)
    return lambda ago: math.nan if not ago or random.random() < share else 0


def jump(random):
    height = between(random, 1, 10)
    return lambda ago: height


def jump_that_sags(random, scales=(1, 4)):
    height, peak, scale = between(random, 1, 3), random.uniform(1, 4), random.uniform(*scales)
    return lambda ago: height + peak * math.exp(-ago / scale)


def ramp(random, lengths=(5, 40)):
    length = random.uniform(*lengths)
    return lambda ago: min((ago + 1) / length, 5)


def blow_up(random):
    doubling = random.uniform(2, 10)
    return lambda ago: 0.2 * (2 ** min((ago + 1) / doubling, 100) - 1)


def oscillation(random):
    height, half = between(random, 1.5, 10), random.randint(1, 6)
    return lambda ago: 0 if ago // half % 2 else height


DIVERGENCES = [nan, infinite, mostly_nan, jump, jump_that_sags, ramp, blow_up, oscillation]


@dataclass(frozen=True)
class Diverged:
    name: str
    curve: Curve
    onset: int
    plain_from: int
    """The first loss that is not finite, or is five times the noise's spread above the trend of the last 20."""


def diverged(seed, divergence, shape=None):
    """A third begin early. The run learns no more from then on, and ends 500 logged steps later."""
    random = Random(f"{divergence.__name__} {seed}")
    onset = random.randint(60, 200) if seed % 3 == 0 else random.randint(200, 1500)
    curve = plain(seed, shape) if shape else healthy(seed, until=onset)
    rise, size = divergence(random), curve.size(onset)
    added = [size * rise(ago) for ago in range(500)]
    allowed = 5 * curve.spread(onset) + max(0, curve.trend[onset - 20] - curve.trend[onset])
    plain_from = onset + next((ago for ago, one in enumerate(added) if not one <= allowed), len(added))
    curve = replace(curve, trend=curve.trend[:onset] + [curve.trend[onset]] * 500, noise=curve.noise[: onset + 500])
    return Diverged(divergence.__name__, curve.plus(onset, added), onset, plain_from)


def is_blurred(case):
    """Whether the curve's own movement can hide when this divergence began, or can look like its return."""
    if case.curve.name == "periodic":
        return case.name in ("jump", "jump_that_sags", "ramp", "blow_up")
    return case.curve.name in ("tiny_batches", "near_zero") and case.name in ("ramp", "blow_up", "oscillation")
