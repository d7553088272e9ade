"""Reading what an evaluation wrote."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainflow.config import vjepa
from trainflow.errors import TrainflowError

_LARGEST = 2**26


class BadMetrics(TrainflowError):
    """An evaluation ended well, and left nothing to read."""


def read_metrics(output_dir: Path, settings: Mapping[str, Any]) -> dict[str, float]:
    """Each number by its name. The names of nested ones are joined by slashes."""
    # lm-evaluation-harness puts the time in its file's name, below a folder named for the model.
    path = output_dir / "metrics.json"
    path = path if path.exists() else max(output_dir.glob("**/results*.json"), key=lambda one: one.name, default=path)
    try:
        if not path.exists() and (probe := vjepa.probe_metrics(settings, output_dir)):
            return probe
        if path.stat().st_size > _LARGEST:
            raise BadMetrics(f"{path} is too large for metrics. Put predictions in another file.")
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise BadMetrics(f"It wrote no metrics.json into {output_dir}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise BadMetrics(f"{path} cannot be read: {error}") from None
    if isinstance(document, dict) and isinstance(document.get("results"), dict) and "configs" in document:
        document = document["results"]
    if not isinstance(document, dict) or not (metrics := dict(_numbers(document))):
        raise BadMetrics(f'{path} holds no named numbers. Write an object such as {{"loss": 2.5}}.')
    return metrics


def _numbers(document: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in document.items():
        name = prefix + key.removesuffix(",none")  # lm-evaluation-harness's word for "no filter".
        if isinstance(value, dict):
            yield from _numbers(value, f"{name}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield name, float(str(value))  # An integer too large for a float becomes infinity.
        elif value is None:
            yield name, math.nan  # As strict JSON writers spell it.
        elif isinstance(value, str):
            with suppress(ValueError):
                yield name, float(value)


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
