"""Secrets leave a script's text before anything reads it, so that none can reach the file or the terminal."""

import re
from collections.abc import Iterator

from trainflow.sbatch.notes import Fate, ScriptNotes
from trainflow.sbatch.tokens import ShellSyntaxError, tokens
from trainflow.secret_rules import (
    DOUBTFUL_NAME,
    HF_TOKEN,
    URL_PASSWORD,
    WANDB_LOGIN,
    is_secret_name,
    looks_like_a_credential,
    variable_for,
)

_VALUE = re.compile(
    r"""(?P<value>\\"[^"\n]*\\"|"[^"\n]*"|'[^'\n]*'|\$\{[^}\n]*\}|(?:\\[^\s"']|(?!\$\()[^\s"'`;&|()<>\\])+)"""
)
_DEFAULT_VALUE = re.compile(r"(?P<value>(?:\$\{\w+\}|[^{}\n])+)(?=\})")
_GAP = r"(?:[ \t]|\\\n)+"
_DEFAULT = re.compile(r"\$\{(?P<name>\w+):?[-=]")
_ENTRY = re.compile(r"""(?<![\w$-])(?P<name>[\w-]+)(?P<quote>\\?["']\]?)?(?::|[ \t]+=)[ \t]+""")  # YAML, JSON or INI.
_SETTINGS = (
    _DEFAULT,
    _ENTRY,
    re.compile(r"(?<![\w-])(?<!\$\{)(?P<name>[\w-]+)="),
    re.compile(rf"(?<![\w.-])--(?P<name>[\w.-]+){_GAP}(?!-)"),
    re.compile(rf"\bconfig(?:ure)?{_GAP}set{_GAP}(?P<name>[\w.-]+){_GAP}(?!-)"),
)
_FROM_ELSEWHERE = re.compile(
    r"\$\{?(?P<name>\w+)(:?-|:?\?[^}]*)?\}?|\$|\$\(.*|`.*|true|false|\d{0,5}(\.\d+)?", re.IGNORECASE
)
_ARGUMENTS = r"(?:[^\n;&|]|\\\n){0,500}?[ \t]"
_BY_THEIR_LOOK = {
    "WANDB_API_KEY": WANDB_LOGIN,
    "CURL_PASSWORD": rf"\bcurl\b{_ARGUMENTS}(?:-[a-zA-Z]*[uU]|--(?:proxy-)?user)[ \t=]*[\"']?[^\s:]+:"
    r"(?P<value>[^\s\"'`$;&|)][^\s\"';|)]*)",
    "LOGIN_PASSWORD": rf"\b(?:sshpass|(?:docker|podman) login(?:{_ARGUMENTS})??)[ \t]*-p[ \t]*(?![\"']?[$`])"
    + _VALUE.pattern,
    "LOGIN_TOKEN": rf"[ \t]login{_ARGUMENTS}--(?:token|key)(?:=|{_GAP})(?![\"']?[$`]){_VALUE.pattern}",
    "HF_TOKEN": HF_TOKEN,
    "PASSWORD": URL_PASSWORD.pattern,
    "TOKEN": r"(?:Bearer[ \t]+|hooks\.slack\.com/|\b(?=gh[pousr]_|github_pat_|glpat-|sk-|xox[bp]-|AKIA))"
    r"(?P<value>[\w./+=-]{20,})",
    "PRIVATE_KEY": r"(?P<value>-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=:,\\]*(-----END [A-Z ]*-----)?)",
}


def is_secret(name: str) -> bool:
    """In a script only the name can tell, since the value may come from anywhere."""
    return is_secret_name(name)


def redacted(text: str, notes: ScriptNotes) -> str:
    """With a variable in place of each secret, for the job to inherit. Every line keeps its number."""
    found = [(match.span("value"), name) for name, look in _BY_THEIR_LOOK.items() for match in re.finditer(look, text)]
    kept, at = [], 0
    for (start, end), name in sorted([*found, *_by_their_names(text)], key=lambda one: one[0][0]):
        if start >= at and _is_only_printed(text, start, end):
            kept += [text[at:start], "..."]  # A variable would put the true secret into the log.
        elif start >= at:
            kept += [text[at:start], f"${{{name}}}", "\\\n" * text.count("\n", start, end)]
            _tell(text, start, name, notes)
        at = max(at, end)
    return "".join([*kept, text[at:]])


def _by_their_names(text: str) -> Iterator[tuple[tuple[int, int], str]]:
    """The place of each secret, and a variable for it."""
    settings = [match for pattern in _SETTINGS for match in pattern.finditer(text)]
    documents = _documents(text)
    names = {setting["name"] for setting in settings}
    sure = set(filter(is_secret, names))
    doubtful = {name for name in names if DOUBTFUL_NAME.search(variable_for(name))}
    for _ in range(4):  # As in K=abc, and then WANDB_API_KEY=$K.
        suspects, were_sure = sure | doubtful, set(sure)
        for setting in (one for one in settings if one["name"] in suspects):
            if not (value := (_DEFAULT_VALUE if setting.re is _DEFAULT else _VALUE).match(text, setting.end())):
                continue
            bare, (start, end) = value[0].strip("\\\"'"), value.span()
            is_sure = setting["name"] in were_sure
            if setting.re is _ENTRY and not setting["quote"]:  # Outside a here-document, it may be any sentence.
                is_sure = is_sure and any(start in document for document in documents)
            if source := _FROM_ELSEWHERE.fullmatch(bare):
                (sure if is_sure else doubtful).update(filter(None, [source["name"]]))
                continue
            if value[0][0] != "'" and (re.search(r"\$\(|`", bare) or text.startswith(("$(", "`"), end)):
                # As in local-$(cat FILE).
                bare, is_sure = re.split(r"\$\(|`", bare)[0], False
            if is_sure or looks_like_a_credential(bare):
                # In JSON or in a call of Python's, the quotes are not the shell's.
                keeps_quotes = setting.re is _ENTRY or text.endswith(("(", ", "), 0, setting.start())
                quotes = value[0].index(bare) if keeps_quotes else 0
                yield (start + quotes, end - quotes), variable_for(setting["name"])


def _documents(text: str) -> list[range]:
    try:
        found = tokens(f"{text}\n")
    except (ShellSyntaxError, RecursionError):
        return [range(len(text))]
    return [range(one.document_start, one.document_start + len(one.document)) for one in found if one.document]


def _is_only_printed(text: str, start: int, end: int) -> bool:
    before = text[max(text.rfind("\n", 0, start) + 1, start - 500) : start]
    is_echoed = re.search(r"(^|[;&|{]|then|else)\s*(echo|printf)\s[^;&|>`(]*$", before)
    return bool(is_echoed and re.match(r"([^\n;&|>\\]|>&2)*(\n|;|&&|$)", text[end : end + 500]))


def _tell(text: str, position: int, name: str, notes: ScriptNotes) -> None:
    before = text[text.rfind("\n", 0, position) + 1 : position]
    if before.startswith("#SBATCH") or not before.lstrip().startswith("#"):
        remedy = f"this secret is not copied, since the file goes to the store. Export {name} where you launch."
        notes.add(text.count("\n", 0, position) + 1, Fate.LEFT_OUT, name, remedy)
