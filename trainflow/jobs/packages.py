"""The packages that each job's trainer had: `jobs/packages-N.json`, by submission. Number 0 is a reproduced run's."""

import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from trainflow import disk
from trainflow.jobs.folder import JobFolder
from trainflow.records import read_if_there, write_record

# The folders' names say it all. importlib.metadata would open a file for each package, on a shared file system.
_LIST = """
import os, sys
print("python-%d.%d.%d.dist-info" % sys.version_info[:3])
for folder in filter(os.path.isdir, sys.path):
    print("\\n".join(name for name in os.listdir(folder) if name.endswith("-info")))
"""
_PACKAGE = re.compile(r"^([\w.]+)(?:-([^-\s]+)\S*)?\.(?:dist|egg)-info$", re.MULTILINE)
_SECONDS = 20


@dataclass(frozen=True)
class PackageChange:
    """How a job's packages differ from those of the one before it, or of the run that is reproduced."""

    submission: int
    time: float
    differences: list[str]
    is_of_original: bool

    def __str__(self) -> str:
        other = "the original's" if self.is_of_original else "the last job's"
        return f"its packages differ from {other}" if self.differences else f"its packages are the same as {other}"


def packages_file(folder: JobFolder, submission: int) -> Path:
    return folder.records / f"packages-{submission}.json"


def record_packages(folder: JobFolder, submission: int, python: str, environment: Mapping[str, str]) -> None:
    """Once for each submission. Training goes on whether or not this works."""
    with suppress(OSError, subprocess.SubprocessError):
        if disk.exists(path := packages_file(folder, submission)):
            return
        listed = subprocess.check_output(
            [python, "-c", _LIST],
            cwd="/",
            env=environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            errors="replace",
            timeout=_SECONDS,
        )
        # Of two with one name, the first on the path is the one that is imported.
        found = {re.sub(r"[_.]+", "-", name.lower()): version for name, version in reversed(_PACKAGE.findall(listed))}
        fields = {"time": disk.now(folder.records), "packages": dict(sorted(found.items()))}
        write_record(path, fields, make_folder=False)


def package_changes(folder: JobFolder) -> list[PackageChange]:
    """Oldest first. Only the comparison with an original is there when nothing differs."""
    numbers = sorted(int(path.stem.partition("-")[2]) for path in disk.glob(folder.records, "packages-*.json"))
    records = [(number, record) for number in numbers if (record := read_if_there(packages_file(folder, number)))]
    changes = [
        PackageChange(number, new["time"], _differences(old["packages"], new["packages"]), not earlier)
        for (earlier, old), (number, new) in pairwise(records)
    ]
    return [change for change in changes if change.differences or change.is_of_original]


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: {old.get(name, '(not installed)')} -> {new.get(name, '(not installed)')}"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]
