"""Checkpoints that the real libraries saved. data/README.md says what each case holds."""

import tarfile
from pathlib import Path

DATA = Path(__file__).parent / "data"
CASES = sorted(file.name.removesuffix(".tar.xz") for file in DATA.glob("*.tar.xz"))


def unpack(case, folder):
    """The folder of a case's checkpoints, `folder/checkpoints`. The newest one's weights are in `live.safetensors`."""
    with tarfile.open(DATA / f"{case}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "checkpoints"
