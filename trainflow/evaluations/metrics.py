"""An evaluation's metrics: merged from the files that it wrote, and shown."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from trainflow.config import vjepa
from trainflow.evaluations.results import OWN_FILE, Reading, ResultsFile, Warn, find_results, lasting_name
from trainflow.evaluations.results import BadMetrics as BadMetrics

MOST_METRICS = 100_000


def read_metrics(
    output_dir: Path, settings: Mapping[str, Any], warn: Warn = lambda text: None, most: int | None = MOST_METRICS
) -> dict[str, float]:
    """Each number by its name. `warn` is told of all that is left out.

    With `most` as None, neither their count nor their names are limited.
    """
    files = find_results(output_dir, warn)
    expected = [file for file in files if file.any_shape]
    if not expected and (probe := _probe(output_dir, settings)):
        return probe
    by_name: dict[str, list[Reading]] = {}
    for reading in _readings(files, warn, most):
        by_name.setdefault(reading.name, []).append(reading)
    if by_name:
        return dict(metric for readings in by_name.values() for metric in _merged(readings, warn))
    if expected:
        raise BadMetrics(f'{expected[0].path} holds no named numbers. Write an object such as {{"loss": 2.5}}.')
    raise BadMetrics(f"It wrote no {OWN_FILE} into {output_dir}.")


def _probe(output_dir: Path, settings: Mapping[str, Any]) -> dict[str, float] | None:
    try:
        return vjepa.probe_metrics(settings, output_dir)
    except (OSError, ValueError) as error:
        raise BadMetrics(f"The probe's log in {output_dir} cannot be read: {error}") from None


def _readings(files: Sequence[ResultsFile], warn: Warn, most: int | None) -> Iterator[Reading]:
    """The first file has to be readable. Another may be left from an attempt that was cut off."""
    count = 0
    for file in files:
        try:
            readings = list(islice(file.readings(warn, limited=most is not None), None if most is None else most + 1))
        except BadMetrics as error:
            if file is files[0]:
                raise
            warn(f"A file is left out. {error}")
            continue
        count += len(readings)
        if most is not None and count > most:
            raise BadMetrics(
                f"{file.path} brings the evaluation to over {most:,} metrics. "
                "Write totals there, and each sample's score into a file of another name."
            )
        if not readings and file.any_shape:
            warn(f"{file.name} is left out, since it holds no named numbers.")
        yield from _last_of_each(readings, warn)


def _last_of_each(readings: Sequence[Reading], warn: Warn) -> Iterable[Reading]:
    """As any JSON reader takes a name that one file has twice."""
    last = {one.name: one for one in readings}
    for one in readings:
        if _differ(one, last[one.name]):
            warn(f"{one.file} has {one.name} twice. It is {last[one.name].value}, and the {one.value} is left out.")
    return last.values()


def _merged(readings: Sequence[Reading], warn: Warn) -> Iterator[tuple[str, float]]:
    """The first file's value has the plain name. Where shots or file names tell values apart, each has its own too."""
    first, kept = readings[0], dict[str, Reading]()
    yield first.name, first.value
    if len(readings) == 1:
        return
    by_shots = len({one.shots for one in readings} - {None}) > 1
    for one in readings:
        label = f"{one.shots}-shot" if by_shots and one.shots is not None else lasting_name(one.file)
        own_name = f"{first.name},{label}"
        conflict = f"{first.name} is {first.value}, from {first.file}. The {one.value} in {one.file}"
        if _differ(one, kept.setdefault(own_name, one)):
            warn(f"{conflict} is left out.")
        elif _differ(one, first):
            warn(f"{conflict} is kept as {own_name}.")
    if len(kept) > 1:
        yield from ((name, kept[name].value) for name in sorted(kept))


def _differ(one: Reading, other: Reading) -> bool:
    return one.value != other.value and not (math.isnan(one.value) and math.isnan(other.value))


def show(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.5g}"


def strict(metrics: Mapping[str, float]) -> dict[str, float | str]:
    """The metrics as strict JSON can hold them."""
    return {name: value if math.isfinite(value) else json.dumps(value) for name, value in metrics.items()}


def headline(names: Iterable[str], most: int = 6) -> list[str]:
    """The metrics that fit a table or a plot: each evaluation's first ones, without standard errors."""
    wanted = [name for name in dict.fromkeys(names) if "stderr" not in name]
    seen, places = Counter[str](), {}
    for name in wanted:
        seen[evaluation := name.partition("/")[0]] += 1
        places[name] = seen[evaluation]
    chosen = set(sorted(wanted, key=places.__getitem__)[:most])
    return [name for name in wanted if name in chosen]
