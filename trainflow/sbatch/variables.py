"""A script's variables, and those that Slurm and the login give it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from trainflow.sbatch.tokens import ShellSyntaxError
from trainflow.sbatch.words import CONFIG_DIR, MASTER_ADDR, Deferred, Placeholder, Word, deferred_in

_MOST_VARIABLES = 1000
PER_TASK = {"SLURM_PROCID": "rank", "SLURM_NODEID": "node_rank", "SLURM_LOCALID": "local_rank"}
SIZES = {
    "SLURM_NNODES": "node_count",
    "SLURM_JOB_NUM_NODES": "node_count",
    "SLURM_NTASKS": "world_size",
    "SLURM_NPROCS": "world_size",
    "SLURM_NTASKS_PER_NODE": "local_world_size",
}
SET_FOR_EACH_TASK = {"MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}
"""The node runner replaces these, whatever `setup` exports."""


@dataclass(frozen=True)
class ShellVariable:
    words: tuple[Word, ...]
    """A scalar is an array of one."""
    is_whole: bool = True
    """False for an array of which only the first is known."""


@dataclass
class ShellVariables:
    given: dict[str, Word]
    """What the script finds when it starts."""
    own: dict[str, ShellVariable] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    _mentioned: set[str | None] = field(default_factory=set)

    def get(self, name: str) -> ShellVariable | None:
        return self.own.get(name) or (ShellVariable((self.given[name],)) if name in self.given else None)

    def of_a_task(self) -> "ShellVariables":
        """A task has a host, a folder and a rank of its own, and the sizes of its step."""
        given = {name: word for name, word in self.given.items() if name not in {"HOSTNAME", "SLURMD_NODENAME", "PWD"}}
        given |= {name: (Placeholder(placeholder),) for name, placeholder in (PER_TASK | SIZES).items()}
        given |= {name: (Placeholder(name.lower()),) for name in SET_FOR_EACH_TASK}
        own = {name: one for name, one in self.own.items() if name not in SET_FOR_EACH_TASK - {"MASTER_ADDR"}}
        return ShellVariables(given, own, self.exported)

    def set_to(self, name: str, variable: ShellVariable | None) -> None:
        """None is a value that only the job will know."""
        if len(self.own) > _MOST_VARIABLES:
            raise ShellSyntaxError(-1, f"it sets over {_MOST_VARIABLES:,} variables")
        if name in self._mentioned:  # A value that was written in terms of the old one can no longer be.
            self._mentioned.remove(name)
            for other in [other for other, value in self.own.items() if _mentions(value, name) and other != name]:
                self.own[other] = _unknown(other)
        if name == "MASTER_PORT":
            variable = ShellVariable(((Placeholder("master_port"),),))
        elif name == "MASTER_ADDR" and not (variable and variable.words and MASTER_ADDR in variable.words[0]):
            variable = ShellVariable(((MASTER_ADDR,),))
        if variable is None or _mentions(variable, name):
            variable = _unknown(name)
        self.own[name] = variable
        self._mentioned |= {part.variable for part in deferred_in(variable.words)}


def given_variables(numbers: Mapping[str, str], follows_the_job: bool) -> dict[str, Word]:
    """`numbers` are Slurm's variables, as the directives fix them. Sizes are placeholders if `follows_the_job`."""
    given: dict[str, Word] = {name: (os.environ[name],) for name in ("HOME", "USER") if os.environ.get(name)}
    given |= {name: (text,) for name, text in numbers.items()}
    placeholders = PER_TASK | SIZES if follows_the_job else PER_TASK
    given |= {name: (Placeholder(placeholder),) for name, placeholder in placeholders.items()}
    given |= dict.fromkeys(("HOSTNAME", "SLURMD_NODENAME", "SLURM_LAUNCH_NODE_IPADDR"), (MASTER_ADDR,))
    return given | dict.fromkeys(("SLURM_SUBMIT_DIR", "PWD"), (CONFIG_DIR,))


def _unknown(name: str) -> ShellVariable:
    return ShellVariable(((Deferred(f"${name}"),),), is_whole=False)


def _mentions(variable: ShellVariable, name: str) -> bool:
    return any(part.variable == name for part in deferred_in(variable.words))
