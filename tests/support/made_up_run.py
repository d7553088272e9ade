"""The records of a run that never was, with the exact time that went on each thing."""

import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from trainflow.curves.points import Save
from trainflow.curves.traces import Trace
from trainflow.jobs.attempts import Attempt, Outcome
from trainflow.jobs.watch import Phase
from trainflow.runs.goodput import Goodput, split
from trainflow.runs.goodput.measuring import timings_of


class MadeUpRun:
    """Call `start`, then `train`, `save` and `wait`, then `end`. A checkpoint's own step counts the saves."""

    def __init__(self, log_every=1, noise=0.0):
        self.log_every, self.noise, self.chance = log_every, noise, random.Random(0)
        self.attempts, self.submissions, self.traces, self.saves = [], {}, [], []
        self.clock, self.step, self.spent, self.on_disk = 1000.0, 0, Counter(), []

    def start(self, queued=0, startup=30, tasks=8, back_to=None, **fields):
        self.on_disk = [save for save in self.on_disk if back_to is None or save.logged_step <= back_to]
        number, self.step = len(self.attempts) + 1, self.on_disk[-1].logged_step if self.on_disk else 0
        self.submissions[number] = SimpleNamespace(created=self.clock, tasks=tasks, gpus=tasks)
        self.clock += queued
        fields |= {"resume_step": self.on_disk[-1].step if self.on_disk else None, "first_output": self.clock + 1}
        self.attempts.append(Attempt(number, number, 1, "7", self.clock, **fields))
        self.traces.append(Trace(number, self.step))
        return self.wait(startup)

    def train(self, steps, pace=1.0, save_every=math.inf, **saving):
        trace = self.traces[-1]
        for _ in range(steps):
            self.clock += pace * (1 + self.noise * self.chance.gauss())
            self.step += 1
            if self.step % self.log_every == 0:
                trace.steps.append(self.step)
                trace.times.append(self.clock)
            if self.step % save_every == 0:
                self.save(**saving)
        return self

    def skip(self, steps):
        self.step += steps
        return self

    def save(self, holds=5.0, goes_on_for=0.0):
        self.clock += holds
        self.spent["saving"] += holds
        number = self.on_disk[-1].step + 1 if self.on_disk else 1
        self.saves.append(save := Save(f"save-{len(self.saves)}", number, self.clock + goes_on_for, self.step))
        self.on_disk.append(save)
        self.attempts[-1].saved.append((number, save.time))
        return self

    def wait(self, seconds):
        self.clock += seconds
        return self

    def end(self, outcome=Outcome.FINISHED, back_to=None, **fields):
        self.on_disk = [save for save in self.on_disk if back_to is None or save.logged_step <= back_to]
        last_step = self.on_disk[-1].step if self.on_disk else None
        self.attempts[-1] = replace(self.attempts[-1], ended=self.clock, outcome=outcome, last_step=last_step, **fields)
        return self

    def goodput(self, changed_after=()):
        until, traces = math.inf, [trace for trace in self.traces if trace.steps]
        for trace in reversed(traces):
            trace.until, until = until, min(until, trace.after)
        timings = timings_of(self.attempts, self.submissions, traces, self.saves, self.clock, changed_after)
        status = SimpleNamespace(phase=Phase.RUNNING, submission=None)
        found = Goodput(list(split(self.attempts, self.submissions, status, self.clock, timings)), self.attempts, None)
        found = replace(found, timings=timings)
        assert math.isclose(found.wall, self.clock - 1000)
        return replace(found, save_seconds=found.measured_save_seconds)
