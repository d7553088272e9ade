"""The ways to ask Slurm for GPUs, and how many each comes to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Self

from pydantic import BeforeValidator, NonNegativeInt, TypeAdapter, ValidationError

_COUNT = r"(?:(?P<type>[\w.+-]+):)?(?P<count>\d{1,9})"
_RESOURCE_NAME = r"(?:gres[/:])?gpu"
_RESOURCE = _RESOURCE_NAME + r"(?::(?P<type>[\w.+-]+))??(?:[:=](?P<count>\d{1,9}))?"


class Per(Enum):
    JOB = auto()
    NODE = auto()
    TASK = auto()
    SOCKET = auto()


_FLAGS = {
    "gpus": Per.JOB,
    "gpus-per-node": Per.NODE,
    "gres": Per.NODE,
    "gpus-per-task": Per.TASK,
    "tres-per-task": Per.TASK,
    "gpus-per-socket": Per.SOCKET,
}
_LIST_ANY_RESOURCES = {"gres", "tres-per-task"}


@dataclass(frozen=True)
class Gpus:
    """A number of GPUs of each type. The empty type is any."""

    by_type: Mapping[str, int]

    @classmethod
    def parse(cls, text: int | str | None) -> Self:
        """Read `4`, `a100:4`, `a100:2,v100:2`, or any of them as `--gres` has it."""
        by_type: dict[str, int] = {}
        for part in filter(None, str(text or "").split(",")):
            if not (match := re.fullmatch(_RESOURCE, part) or re.fullmatch(_COUNT, part)):
                raise ValueError(f"{part!r} is not a number of GPUs. Write one such as 4, or with a type, a100:4.")
            if (kind := match["type"] or "") in by_type:
                raise ValueError(f"{text!r} names the same GPUs twice. Write their number once.")
            by_type[kind] = int(match["count"] or 1)
        return cls(by_type)

    def __str__(self) -> str:
        return ",".join(f"{kind}:{count}" if kind else str(count) for kind, count in self.by_type.items())

    @property
    def count(self) -> int:
        return sum(self.by_type.values())

    @property
    def types(self) -> set[str]:
        return set(self.by_type) - {""}

    def resized(self, count: int) -> "Gpus":
        """Another number of the same type. GPUs of several types stay as they are."""
        return self if len(self.by_type) > 1 else Gpus({next(iter(self.by_type), ""): count})


@dataclass(frozen=True)
class GpuRequest:
    """One flag that asks for GPUs."""

    flag: str
    per: Per
    gpus: Gpus


def gpu_request(flag: str, value: str) -> GpuRequest | None:
    """None for a flag that says nothing of GPUs. Raises ValueError where their number cannot be read."""
    if flag in _LIST_ANY_RESOURCES:
        value = ",".join(part for part in value.split(",") if re.match(rf"\s*{_RESOURCE_NAME}([:=]|$)", part))
    return GpuRequest(flag, _FLAGS[flag], Gpus.parse(value)) if flag in _FLAGS and value else None


def _count_or_typed(value: object) -> int | str:
    try:
        return TypeAdapter(NonNegativeInt).validate_python(value)
    except ValidationError:
        gpus = Gpus.parse(str(value).strip() or repr(value))
    return str(gpus) if gpus.types else gpus.count


GpuCount = Annotated[int | str, BeforeValidator(_count_or_typed)]
"""A number, or text where it has a type."""
