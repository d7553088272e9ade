"""What the end of a rank's log says of how it failed."""

import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from trainflow.jobs.culprit import Cause
from trainflow.node.tracebacks import START, tracebacks
from trainflow.secret_rules import SHORTEST_MASKED, is_secret, is_suspect_name

LINES_READ = 300
_LINES_KEPT = 20
_LINES_AFTER = 25
"""A traceback with more after it is one that the trainer logged and got over."""

_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|[Oo]ut of memory|\bMemoryError|(can't|Cannot) allocate memory|bad_alloc|RESOURCE_EXHAUSTED|"
    r"ALLOC_FAILED"
)
_TIMED_OUT = re.compile(r"collective operation timeout|Timed out waiting \d+ms|watchdog got stuck")
_LOST_TOUCH = re.compile(
    r"Connection (closed|reset) by|[Cc]onnection (refused|abort)|Read error \[|Broken pipe|remote process exit|"
    r"ncclRemoteError|communicator was aborted|socketStartConnect|Dist(Store|Network)Error|[Ff]ailed to recv|"
    r"Socket Timeout"
)
_HARDWARE = re.compile(
    r"\bXid\b|\b(ECC|NVLink) error|fallen off the bus|(CUDA|HIP) error: |CUBLAS_STATUS|CUDNN_STATUS|NCCL error|"
    r"nccl(System|UnhandledCuda|Internal)Error|\bibv_\w+ failed|NET/IB ?: Got|No (CUDA|HIP) GPUs are available|"
    r"CUDA unknown error|CUDA driver initialization failed|Found no NVIDIA driver|no GPUs found"
)
_TRAINERS_FAULT = re.compile(
    r"device-side assert|Assertion `.*` failed|invalid device ordinal|ncclInvalid|no kernel image"
)
_PYTHONS_OWN = re.compile(r"(BrokenPipe|Connection\w+)Error: \[Errno")
"""Of a server or a pipe of the trainer's. A collective fails in other words."""
_WORKER_KILLED = re.compile(r"killed by signal: Killed|exited unexpectedly|SIGKILL")
_RANK_PREFIX = re.compile(r"^\[(?:rank|default)\d+\]: ?")
_LAUNCHER = re.compile(r"\b(ChildFailedError|CalledProcessError)\b|exits with return code = ")
_WORKERS_STATUS = re.compile(
    r"(?:Root Cause.{0,2000}?exitcode\s*:|exits with return code =) (-?\d+)|died with <Signals\.\w+: (\d+)>", re.DOTALL
)
_WORKERS_RANK = re.compile(r"Root Cause.{0,2000}?\brank\s*: (\d+)", re.DOTALL)
_STEP = re.compile(
    r"(?<![\w/])(?<!per )(?:global_)?(?:step|iter|iteration)[\s:='\"\[-]{0,12}(\d{1,15})(?!\d|\.\d)|(\d{1,15})/\d+ \[",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Error:
    """Why a rank's command failed, as far as that rank shows."""

    cause: Cause
    headline: str = ""
    lines: str = ""
    lost_touch: bool = False
    """It says only that another rank went away, or never came."""
    worker: int | None = None
    """Where the command is a launcher such as torchrun, the rank that it names."""
    worker_status: int | None = None


def read_error(log: str, status: int, killed_for_memory: bool = False) -> Error:
    """`log` is the end of a rank's log, and `status` its command's return code, which is not 0."""
    log = re.sub(r"(?<=\S)(?=\[(?:rank|default)\d+\]: ?Traceback)", "\n", log)  # A progress bar ends no line.
    lines = [line for line in log.splitlines() if not line.startswith("wandb:")]
    start = _launchers_start(lines)
    if start is None:
        return _read(lines, status, killed_for_memory, _LINES_AFTER)
    launchers = "\n".join(lines[start:])
    told, rank = _WORKERS_STATUS.search(launchers), _WORKERS_RANK.search(launchers)
    workers_status = (int(told[1]) if told[1] else -int(told[2])) if told else None
    error = _read(lines[:start], workers_status or status, killed_for_memory, LINES_READ)
    if error.cause is Cause.OTHER and not told:  # It was the trainer's own child.
        return _read(lines, status, killed_for_memory, _LINES_AFTER)
    return replace(error, worker=int(rank[1]) if rank else None, worker_status=workers_status)


def last_step(log: str) -> int | None:
    """The last step that a trainer printed, in one of the usual ways, before any traceback that ends its log."""
    before = log.rpartition(START)[0] if START in log else log
    steps = [named or counted for named, counted in _STEP.findall(before)]
    return int(steps[-1]) if steps else None


def without_secrets(text: str, environment: Mapping[str, str]) -> str:
    """An error goes on into records and notifications, and may quote a variable or a URL."""
    for name, value in environment.items():
        if len(value) >= SHORTEST_MASKED and (is_suspect_name(name) or is_secret(name, value)):
            text = text.replace(value, f"${name}")
    return re.sub(
        r"(?<=://)[^/\s@]+@|(?<=[?&])[\w-]*(signature|token|key|sig)=[^&\s]+", "***", text, flags=re.IGNORECASE
    )


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def describe_status(status: int) -> str:
    """A process's end in words, from its return code."""
    return f"exited with {status}" if status >= 0 else f"was killed by {signal_name(-status)}"


def _launchers_start(lines: Sequence[str]) -> int | None:
    """Where a launcher begins to tell of a worker's failure, if the log ends with that."""
    last = tracebacks(lines)[-1:]
    if last and _LAUNCHER.search(lines[last[0].end]):
        return last[0].start
    return len(lines) - 1 if lines and _LAUNCHER.search(lines[-1]) else None


def _read(lines: Sequence[str], status: int, killed_for_memory: bool, lines_after: int) -> Error:
    if 128 < status < 128 + signal.NSIG:  # A shell's word for a signal.
        status = 128 - status
    last = "\n".join(lines[-_LINES_KEPT:])
    if killed_for_memory and (status == -signal.SIGKILL or _WORKER_KILLED.search(last)):
        return Error(Cause.OUT_OF_MEMORY, "the kernel killed a process for its memory", last)
    otherwise = Error(Cause.SIGNAL, signal_name(-status), last) if status < 0 else Error(Cause.OTHER, "", last)
    if status < 0 and status != -signal.SIGABRT:  # That one ends an error in C++, which has printed its reason.
        return otherwise
    errors = [error for own in _by_rank(lines) for error in _raised(own, lines_after)]
    if status < 0 or not errors:
        said = [_RANK_PREFIX.sub("", line).strip() for line in lines[-(100 if status < 0 else 3) :]]
        errors += filter(None, [_known(said[::-1], last)])
    return min(errors, key=lambda error: error.lost_touch, default=otherwise)


def _by_rank(lines: Sequence[str]) -> list[list[str]]:
    """Under torchrun, one log has the tracebacks of several ranks, each line with its rank before it."""
    streams: dict[str, list[str]] = {}
    for line in lines:
        prefix = _RANK_PREFIX.match(line)
        streams.setdefault(prefix[0].rstrip() if prefix else "", []).append(_RANK_PREFIX.sub("", line))
    return list(streams.values())


def _raised(lines: Sequence[str], lines_after: int) -> Iterator[Error]:
    """The last first, and none that training went on after."""
    for traceback in reversed(tracebacks(lines)):
        before, after = lines[: traceback.start + 1], lines[traceback.end + 1 :]
        step = last_step("\n".join(before))
        # A progress bar is drawn once more at the exit, and may have been a step or so behind.
        later = {found for line in after if (found := last_step(line)) is not None and found != step}
        if len(after) > lines_after or len(later) > 1:
            return
        kept = "\n".join(lines[traceback.start : traceback.end + 4][-_LINES_KEPT:])
        yield _known(traceback.said, kept) or Error(Cause.EXCEPTION, lines[traceback.end].strip()[:300], kept)


def _known(said: Sequence[str], kept: str) -> Error | None:
    kinds = (
        (_OUT_OF_MEMORY, Cause.OUT_OF_MEMORY),
        (_TRAINERS_FAULT, Cause.EXCEPTION),
        (_TIMED_OUT, Cause.HANG),
        (_LOST_TOUCH, Cause.GPU_OR_NETWORK),
        (_HARDWARE, Cause.GPU_OR_NETWORK),
    )
    for pattern, cause in kinds:
        if line := next((line for line in said if pattern.search(line) and not _PYTHONS_OWN.match(line)), None):
            return Error(cause, line[:300], kept, lost_touch=pattern in (_TIMED_OUT, _LOST_TOUCH))
    return None
