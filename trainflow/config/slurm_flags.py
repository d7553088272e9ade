"""How Slurm reads the long flags of `sbatch` and `srun`: their names, and which of them take a value."""

import re
from collections.abc import Iterator, Sequence

Value = str | bool
"""True is a flag by itself, and False is none."""

# These are sbatch's, from 22.05 on. A site's plugins add more, which are passed on as they are written.
_SWITCHES = {
    *("contiguous", "help", "hold", "ignore-pbs", "no-requeue", "overcommit", "oversubscribe", "parsable", "quiet"),
    *("reboot", "requeue", "spread-job", "stepmgr", "test-only", "usage", "use-min-nodes", "verbose", "version"),
    *("wait", "exclusive", "get-user-env", "no-kill", "propagate"),  # The last four may have a word as well.
    *("container-entrypoint", "container-mount-home", "container-readonly", "container-remap-root"),  # pyxis
    *("container-writable", "no-container-entrypoint", "no-container-mount-home", "no-container-remap-root"),
}
_SWITCHES_OR_NUMBERS = {"nice", "oom-kill-step", "resv-ports"}
_TAKE_A_VALUE = {
    *("account", "acctg-freq", "array", "batch", "bb", "bbf", "begin", "chdir", "cluster-constraint", "clusters"),
    *("comment", "constraint", "container", "container-id", "core-spec", "cores-per-socket", "cpu-freq"),
    *("cpus-per-gpu", "cpus-per-task", "deadline", "delay-boot", "dependency", "distribution", "error", "exclude"),
    *("export", "export-file", "extra", "extra-node-info", "gid", "gpu-bind", "gpu-freq", "gpus", "gpus-per-node"),
    *("gpus-per-socket", "gpus-per-task", "gres", "gres-flags", "hint", "input", "job-name", "kill-on-invalid-dep"),
    *("licenses", "mail-type", "mail-user", "mcs-label", "mem", "mem-bind", "mem-per-cpu", "mem-per-gpu", "mincpus"),
    *("network", "nodefile", "nodelist", "nodes", "ntasks", "ntasks-per-core", "ntasks-per-gpu", "ntasks-per-node"),
    *("ntasks-per-socket", "open-mode", "output", "partition", "power", "prefer", "priority", "profile", "qos"),
    *("reservation", "segment", "signal", "sockets-per-node", "switches", "thread-spec", "threads-per-core", "time"),
    *("time-min", "tmp", "tres-bind", "tres-per-task", "uid", "wait-all-nodes", "wckey", "wrap"),
}
_ALIASES = {"cluster": "clusters", "tasks-per-node": "ntasks-per-node", "ntasks-per-tres": "ntasks-per-gpu"}
_NAMES = _SWITCHES | _SWITCHES_OR_NUMBERS | _TAKE_A_VALUE | set(_ALIASES)
# The word after one of these is never its value: a value that is optional has to be attached.
_SRUN_SWITCHES = {
    *(_SWITCHES - {"wait"}),  # srun's takes seconds.
    *_SWITCHES_OR_NUMBERS,
    *("bcast", "compress", "disable-status", "exact", "immediate", "kill-on-bad-exit", "label", "multi-prog"),
    *("no-allocate", "overlap", "preserve-env", "pty", "quit-on-interrupt", "send-libs", "unbuffered"),
    *(f"-{letter}" for letter in "EHIKOQXZklsuv"),
}
_SHORT_NAMES = {"-G": "gpus", "-N": "nodes", "-n": "ntasks"}
_NO_AND_YES = {"kill-on-invalid-dep": ("no", "yes"), "wait-all-nodes": ("0", "1")}
_ANSWERS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def full_name(flag: str) -> str:
    """Slurm takes any start of a name that fits only one flag."""
    fitting = [name for name in _NAMES if name.startswith(flag)]
    name = fitting[0] if len(fitting) == 1 else flag
    return _ALIASES.get(name, name)


def takes_a_value(flag: str) -> bool:
    return flag in _TAKE_A_VALUE


def is_sbatch_switch(flag: str) -> bool:
    """Whether the word after it is never its value."""
    return flag in _SWITCHES or flag in _SWITCHES_OR_NUMBERS


def is_srun_switch(flag: str) -> bool:
    return flag in _SRUN_SWITCHES


def exports_all(value: Value | None) -> bool:
    """Whether `--export` with this value passes on the whole environment."""
    return str(value).partition(",")[0].upper() == "ALL"


def meaning(flag: str, value: Value | None) -> Value:
    """The value as Slurm is to get it. `hold: 1` is a flag by itself, and `wait-all-nodes: true` is 1."""
    answer = _ANSWERS.get(str(value).lower())
    if answer is not None and flag in _NO_AND_YES:
        return _NO_AND_YES[flag][answer]
    if answer is not None and flag in _SWITCHES:
        return answer
    if value == "":
        return flag in _SWITCHES  # As users of submitit write a switch.
    return value or False


def is_container_flag(flag: str) -> bool:
    return flag.startswith(("container", "no-container"))


def split_arguments(arguments: Sequence[str]) -> tuple[list[tuple[str, str, list[str]]], list[str]]:
    """Each flag of `srun` with its value and the words that give it, and then the program that wraps the command."""
    flags, rest = [], list(arguments)
    for flag, value in flags_among(arguments):
        _, attached = next(flags_among(rest[:1]))
        words = 1 if attached == value else 2
        flags.append((flag, value, rest[:words]))
        rest = rest[words:]
    return flags, rest


def flags_among(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag of `srun` with its value, up to a program that wraps the command and has flags of its own."""
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        argument = rest.pop(0)
        if long := re.fullmatch(r"--([^=]*)=?(.*)", argument):
            name, value = full_name(long[1]), long[2]
        else:
            name, value = _SHORT_NAMES.get(argument[:2], argument[:2]), argument[2:]
        if not value and name not in _SRUN_SWITCHES and rest and not rest[0].startswith("-"):
            value = rest.pop(0)
        yield name, value
