"""How the rule for divergence does on seeded curves: `python -m benchmarks.divergence [--seed N] [LOG...]`.

Each LOG is a healthy run's output, in a form that trainflow knows. The rule was tuned on seeds below 14,000.
"""

import argparse
import math
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

from benchmarks import divergence_curves as curves
from trainflow.curves.guard import Guard
from trainflow.curves.reading import open_reader
from trainflow.jobs.spec import CurveSource

HEALTHY, OF_EACH_DIVERGENCE, OF_EACH_LIMIT = 400, 104, 40
LONGEST_DELAY = 50


def first_alarm(losses, every=1):
    """With steps that are `every` apart, and begin at 0."""
    guard = Guard(spike=1.5, patience=40)
    for index, loss in enumerate(losses):
        if alarm := guard.add(index * every, loss):
            return alarm
    return guard.at_the_end()


def first_nan(losses):
    return next((index for index, loss in enumerate(losses) if not math.isfinite(loss)), None)


def three_sigmas(losses):
    """The first finite loss that is three standard deviations above the mean of the 100 before it."""
    window, total, squares = deque(), 0.0, 0.0
    for index, loss in enumerate(losses):
        if not math.isfinite(loss):
            continue
        if len(window) == 100:
            if loss > total / 100 + 3 * math.sqrt(max(0, squares / 100 - (total / 100) ** 2)):
                return index
            oldest = window.popleft()
            total, squares = total - oldest, squares - oldest**2
        window.append(loss)
        total, squares = total + loss, squares + loss**2
    return None


PEERS = {"first NaN": first_nan, "3 sigma above the rolling mean": three_sigmas}


def verdict(is_met):
    return "" if is_met else "  MISSED"


def measure_healthy(seeds):
    healthy = [(curve.losses(), curve.every) for curve in map(curves.healthy, seeds)]
    began = time.process_time()
    false = sum(first_alarm(*one) is not None for one in healthy)
    seconds, points = time.process_time() - began, sum(len(losses) for losses, _ in healthy)
    print(f"{len(healthy)} healthy curves of {points:,} losses, at {1e6 * seconds / points:.1f} microseconds each")
    print(f"  false alarms: {false} (target: 0){verdict(not false)}")
    for name, peer in PEERS.items():
        print(f"  {name}: {sum(peer(losses) is not None for losses, _ in healthy)}")
    return not false


def read_log(path):
    reader, points = open_reader(CurveSource(), [path]), []
    points += reader.read()
    while reader.is_behind:
        points += reader.read()
    return [point.loss for point in points + reader.read(is_last=True)]


def measure_real(paths):
    kept = Path(__file__).with_name("divergence_smollm2.csv")
    logs = {kept: [float(line.split(",")[1]) for line in kept.read_text().splitlines() if not line.startswith("#")]}
    logs |= {path: read_log(path) for path in paths}
    are_met = []
    for path, losses in logs.items():
        alarm = first_alarm(losses)
        are_met.append(bool(losses) and not alarm)
        print(f"{path.name}: {len(losses)} losses, {alarm.what if alarm else 'no alarm'}{verdict(are_met[-1])}")
    return all(are_met)


def measure_diverged(name, cases, has_target=False):
    """A delay counts the first bad loss and the one that gives the alarm."""
    delays, leads, spoilt = [], [], 0
    for case in cases:
        every = case.curve.every
        alarm = first_alarm(case.curve.losses(), every)
        if alarm and alarm.found_at >= case.onset * every:
            delays.append(alarm.found_at // every - case.onset + 1)
            leads.append(case.onset - alarm.last_good // every)
            spoilt += alarm.last_good >= case.plain_from * every
    missed, late = len(cases) - len(delays), sum(delay > LONGEST_DELAY for delay in delays)
    is_met = not has_target or not (missed or late or spoilt)
    figures = [len(cases), missed, late]
    figures += [median(delays), max(delays), median(leads), max(leads), min(leads), spoilt] if delays else []
    print(f"{name:38}{''.join(f'{one:8.0f}' for one in figures)}{verdict(is_met)}")
    return is_met


def measure_injected(seeds):
    print(f"{'':62}{'delay':>16}{'last good, before onset':>24}")
    columns = "curves", "missed", "late", "median", "worst", "median", "most", "least", "spoilt"
    print(f"{'':38}{''.join(f'{one:>8}' for one in columns)}")
    blurred, are_met, caught = [], [], dict.fromkeys(PEERS, 0)
    for divergence in curves.DIVERGENCES:
        cases = [curves.diverged(seed, divergence) for seed in seeds]
        blurred += filter(curves.is_blurred, cases)
        clear = [case for case in cases if not curves.is_blurred(case)]
        are_met.append(measure_diverged(divergence.__name__, clear, has_target=True))
        for case in cases:
            around = case.curve.losses()[max(0, case.onset - 100) : case.onset + LONGEST_DELAY]
            for name, peer in PEERS.items():
                caught[name] += peer(around) is not None
    print("With no target:")
    measure_diverged("blurred by noise or waves", blurred)
    for name, count in caught.items():
        print(f"  {name} gives an alarm in time for {count} of all {len(seeds) * len(curves.DIVERGENCES)}")
    return all(are_met)


def measure_limits(seeds):
    """Shapes that the rule is known to get wrong."""
    divergences = {
        "a jump of 10 to 40%": lambda random: partial(lambda height, ago: height, random.uniform(0.1, 0.4)),
        "a jump that sags for 30 to 100": lambda random: curves.jump_that_sags(random, (10, 33)),
        "a ramp that doubles in 40 to 150": lambda random: curves.ramp(random, (40, 150)),
        "a ramp that doubles in 300 to 500": lambda random: curves.ramp(random, (300, 500)),
    }
    for name, divergence in divergences.items():
        measure_diverged(name, [curves.diverged(seed, divergence, curves.pretraining) for seed in seeds])
    healthy = {
        "a long spike on tiny batches": (curves.tiny_batches, curves.long_spike),
        "a long spike under heavy tails": (curves.heavy_tails, curves.long_spike),
        "a flat spike of 60": (curves.pretraining, lambda _, curve, at: curve.plus(at, [curve.size(at)] * 60)),
        "data that doubles the loss": (curves.pretraining, lambda _, curve, at: curve.raised(at, lambda ago: 1)),
    }
    for name, (shape, event) in healthy.items():
        alarms = [first_alarm(event(Random(seed), curves.plain(seed, shape), 1000).losses()) for seed in seeds]
        print(f"{name}: false alarms on {sum(map(bool, alarms))} of {len(alarms)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=20_000, help="the first one")
    parser.add_argument("logs", nargs="*", type=Path, metavar="LOG")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + HEALTHY)
    are_met = [measure_healthy(seeds), measure_real(arguments.logs), measure_injected(seeds[:OF_EACH_DIVERGENCE])]
    measure_limits(seeds[:OF_EACH_LIMIT])
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
