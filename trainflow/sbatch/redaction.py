"""Secrets leave a script's text before anything reads it, so that none can reach the file or the terminal."""

import re

from trainflow.sbatch.notes import Fate, ScriptNotes

_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY|PRIVATE_KEY|WEBHOOK|(^|_)(TOKEN|PASS|PAT)$"
    r"|(WANDB|COMET|OPENAI|HF|AUTH|ACCOUNT|STORAGE|LICENSE)_KEY$"
)
_NO_SECRET_NAME = re.compile(r"_(FILE|PATH|DIR)$|(^|_)(EOS|BOS|EOD|PAD|UNK|SEP|CLS|MASK|START|END|STOP|PER|MULTI)_")
_VALUE = re.compile(r"""(?P<value>\\"[^"\n]*\\"|"[^"\n]*"|'[^'\n]*'|\$\{[^}\n]*\}|(?:\\[^\s"']|[^\s"';&|()<>\\])+)""")
_GAP = r"(?:[ \t]|\\\n)+"
_SETTINGS = (
    re.compile(r"(?<![\w-])(?P<name>[\w-]+)="),
    re.compile(r"""(?<![\w-])(?P<name>[\w-]+)["']?:[ \t]+"""),  # In a here-document of YAML or JSON.
    re.compile(rf"(?<![\w.-])--(?P<name>[\w.-]+){_GAP}(?!-)"),
)
_FROM_ELSEWHERE = re.compile(r"\$\{?(?P<name>\w+)(:?-|:?\?[^}]*)?\}?|\$|\$\(.*|`.*|true|false|\d{0,5}", re.IGNORECASE)
_BY_THEIR_LOOK = {
    "WANDB_API_KEY": r"wandb[ \t]+login[ \t]+(?:--\S+[ \t]+)*[\"']?(?P<value>\w[\w-]{15,})",
    "HF_TOKEN": r"\b(?P<value>hf_[A-Za-z0-9]{30,})",
    "PASSWORD": r"://[^\s/:@]*:(?P<value>[^\s/@$][^\s/@]*)@",
    "TOKEN": r"(?:Bearer[ \t]+|hooks\.slack\.com/|\b(?=gh[pousr]_|github_pat_|glpat-|sk-|xox[bp]-|AKIA))"
    r"(?P<value>[\w./+=-]{20,})",
    "PRIVATE_KEY": r"(?P<value>-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=:,\\]*(-----END [A-Z ]*-----)?)",
}


def is_secret(name: str) -> bool:
    name = _variable_for(name)
    return bool(_SECRET_NAME.search(name)) and not _NO_SECRET_NAME.search(name)


def redacted(text: str, notes: ScriptNotes) -> str:
    """With a variable in place of each secret, for the job to inherit. Every line keeps its number."""
    names = [match for pattern in _SETTINGS for match in pattern.finditer(text)]
    secret = {match["name"] for match in names if is_secret(match["name"])}
    found = []
    for _ in range(4):  # As in KEY=abc, and then WANDB_API_KEY=$KEY.
        values = [(_VALUE.match(text, match.end()), match["name"]) for match in names if match["name"] in secret]
        secret = set()
        for value, name in values:
            source = value and _FROM_ELSEWHERE.fullmatch(value[0].strip("\\\"'"))
            if value and not source:
                found.append((value, _variable_for(name)))
            elif source and source["name"] and not is_secret(source["name"]):
                secret.add(source["name"])
    found += [(match, name) for name, pattern in _BY_THEIR_LOOK.items() for match in re.finditer(pattern, text)]
    kept, at = [], 0
    for match, name in sorted(found, key=lambda one: one[0].start("value")):
        start, end = match.span("value")
        if start >= at:
            kept += [text[at:start], f"${{{name}}}", "\\\n" * match["value"].count("\n")]
            _tell(text, start, name, notes)
        at = max(at, end)
    return "".join([*kept, text[at:]])


def _tell(text: str, position: int, name: str, notes: ScriptNotes) -> None:
    before = text[text.rfind("\n", 0, position) + 1 : position]
    if before.startswith("#SBATCH") or not before.lstrip().startswith("#"):
        remedy = f"this secret is not copied, since the file goes to the store. Export {name} where you launch."
        notes.add(text.count("\n", 0, position) + 1, Fate.LEFT_OUT, name, remedy)


def _variable_for(name: str) -> str:
    return re.sub(r"\W", "_", name.lstrip("-")).upper() if not name.isupper() or "-" in name else name
