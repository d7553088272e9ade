"""Writing as a trainer does, and reading all of it."""

import math
import os
from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "curves" / "samples"


def append(path, data, at=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data if isinstance(data, bytes) else data.encode())
    if at is not None:
        os.utime(path, (at, at))
    return path


def read_all(reader, is_last=False):
    points = reader.read(is_last)
    while reader.is_behind:
        points += reader.read(is_last)
    return points


def losses(points):
    """With NaN as text, so that it equals itself."""
    return [(point.step, "nan" if math.isnan(point.loss) else point.loss) for point in points]


def byte_by_byte(reader, path, data):
    points = []
    for byte in data:
        append(path, bytes([byte]))
        points += reader.read()
    return points + read_all(reader, is_last=True)
