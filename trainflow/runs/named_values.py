"""The placeholders in a user's commands that will not be filled as they are meant to."""

import re
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches

from trainflow.config.params import by_name, param_values, words_of
from trainflow.config.program import Program
from trainflow.placeholders import PARAM, fill
from trainflow.runs.commands import Fault, Role, UsersCommand
from trainflow.secret_rules import Secret
from trainflow.secret_values import hidden, secrets_in

_OF_A_RUN = {"run_dir", "checkpoint_dir", "config_dir", "plan"}
_OF_AN_ATTEMPT = {
    *("python", "params", "attempt", "resume_from", "resume_step", "resuming", "rollbacks", "diverged_steps"),
    *("signal", "heartbeat", "rank", "local_rank", "node_rank", "world_size", "local_world_size", "node_count"),
    *("master_addr", "master_port"),
}
_IN_PARAMS = {
    Role.TRAINER: {*_OF_A_RUN, "run_id", "init_from"},
    Role.EVALUATION: {*_OF_A_RUN, "run_id", "checkpoint", "step", "model", "output_dir", "origin", "most_metrics"},
}
NAMES = {
    Role.TRAINER: _IN_PARAMS[Role.TRAINER] | _OF_AN_ATTEMPT,
    Role.EVALUATION: _IN_PARAMS[Role.EVALUATION] | _OF_AN_ATTEMPT,
    Role.CONVERTER: {*_OF_A_RUN, "python", "checkpoint", "step", "output_dir"},
    Role.VALIDATION: {*_OF_A_RUN, "python", "checkpoint", "step", "model"},
}
"""The placeholders of each kind of command."""

_IN_BRACES = re.compile(r"(?<!\$)\{( ?[A-Za-z_][\w.-]{0,80} ?)\}")
_MOST_CHOICES = 2000


def placeholder_faults(command: UsersCommand) -> Iterator[Fault]:
    program = command.program
    words = {command.key_of(key): word for key, word in words_of(program).items() if "{" in word}
    params = dict(by_name(program.params))
    for key, word in words.items():
        for name in PARAM.findall(word):
            if problem := _param_problem(name, command, params):
                yield Fault(key, word, problem, is_sure=command.role in _IN_PARAMS)
        for name in _IN_BRACES.findall(PARAM.sub("", word)):
            if name not in NAMES[command.role] and (meant := _meant(name, NAMES[command.role], params)):
                yield Fault(key, word, f"{{{name}}} is no placeholder, and stays as it is. Did you mean {{{meant}}}?")
    for name, text in params.items():
        if isinstance(text, str) and "{" in text:
            yield from (Fault(command.key_of(name), text, one) for one in _unfilled(text, command.role, params))
    yield from _unmarked_secrets(command, words)


def _param_problem(name: str, command: UsersCommand, params: dict[str, object]) -> str | None:
    if command.role not in _IN_PARAMS:
        return f"{{{name}}} stays as it is, since a conversion has no params. Write the value out."
    if name in params:
        return f"{{{name}}} holds a NUL character. Remove it." if _has_nul(params[name]) else None
    last = name.rpartition(".")[2]
    meant = next((one for one in params if one.endswith(f".{last}")), None) or _closest_param(name, params)
    remedy = f"Did you mean {{{meant}}}?" if meant else f"Set {command.key}.{name}."
    return f"{{{name}}} names nothing in {command.key}.params. {remedy}"


def _has_nul(value: object) -> bool:
    return isinstance(value, str) and "\0" in value


def _closest_param(name: str, params: Iterable[str]) -> str | None:
    """Their common start would make them all look alike."""
    own = [one.removeprefix("params.") for one in params][:_MOST_CHOICES]
    close = _closest(name.removeprefix("params."), own, cutoff=0.6)
    return close and f"params.{close}"


def _meant(name: str, names: Collection[str], params: Collection[str]) -> str | None:
    spelled = name.strip().lower().replace("-", "_").removeprefix("trainflow_")
    section, dot, rest = name.strip().removeprefix("trainer.").partition(".")
    as_param = f"params.{rest}" if dot and _closest(section, ["params"]) else f"params.{name.strip()}"
    return as_param if as_param in params else _closest(spelled, names)


def _closest(name: str, names: Collection[str], cutoff: float = 0.8) -> str | None:
    """Two swapped letters of a short name are far apart by difflib's measure."""
    swapped = (one for one in sorted(names) if sorted(one) == sorted(name))
    return next(swapped, None) or next(iter(get_close_matches(name, names, n=1, cutoff=cutoff)), None)


def _unfilled(text: str, role: Role, params: Collection[str]) -> Iterator[str]:
    """A trainer may well have patterns of its own there, such as `{rank}`."""
    for name in set(_IN_BRACES.findall(text)) - _IN_PARAMS[role]:
        if name in params or name in {"resume_from", "resume_step"}:
            yield f"{{{name}}} is filled in the command and in env, and stays as it is in params. Pass it there."
        elif meant := _closest(name, _IN_PARAMS[role]):
            yield f"{{{name}}} is no placeholder, and stays as it is. Did you mean {{{meant}}}?"


def _unmarked_secrets(command: UsersCommand, words: dict[str, str]) -> Iterator[Fault]:
    """A param is hidden for its own name or look. That it is given to `--password` shows nowhere in the settings."""
    program = command.program
    if not (values := param_values(program, {})):
        return
    shown = param_values(program.model_copy(update=hidden({"params": program.params})), {})
    in_the_open = {name: value for name, value in values.items() if value == shown[name]}
    written_out = {secret.value for secret in _secrets_with(program, {})}
    for name, value in in_the_open.items():
        secret = next((one for one in _secrets_with(program, {name: value}) if one.value not in written_out), None)
        for key, word in words.items():
            if secret and name in PARAM.findall(word):
                problem = (
                    f"{{{name}}} is used as the secret {secret.name}, and under that name its value would be "
                    f"stored for all to read. Name the param {secret.name.lower()}, or write the value here."
                )
                yield Fault(key, word, problem, is_sure=True)


def _secrets_with(program: Program, values: dict[str, str]) -> list[Secret]:
    """A variable that holds a password is a secret as a whole, which says nothing of a param that is beside it."""
    arguments = [fill(word, values) for key, word in words_of(program).items() if not key.startswith("env.")]
    env = {name: fill(text, values) for name, text in program.env.items()}
    whole = [secret for secret in secrets_in({"env": env}) if secret.value in values.values()]
    parts = [secret for text in env.values() for secret in secrets_in({"command": [text]})]
    return [*secrets_in({"command": arguments}), *whole, *parts]
