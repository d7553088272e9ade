"""What is taken for a secret.

A variable is judged by its name and its value. A param, a flag or a word of a shell line is judged more strictly, since
a change of what is taken for a secret does not count as a change of settings.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

SHORTEST_MASKED = 6
"""In free text, a shorter value would be met by chance."""
MARKER = re.compile(r"<secret:(\w+)>")
DOUBTFUL_NAME = re.compile(r"(^|_)(TOKEN(_|$)|KEY$)")
"""As often a tokenizer's, or a dictionary's."""
HF_TOKEN = r"\b(?P<value>hf_[A-Za-z0-9]{30,})"
URL_PASSWORD = re.compile(r"://[^\s/:@]*:(?P<value>[^\s/@$][^\s/@]*)@(?!sha256:)")
"""Not an image's tag before its digest."""
WANDB_LOGIN = r"wandb(?:[ \t]+login[ \t]+(?:--\S+[ \t]+)*[\"']?|\.login\((?:key=)?\\?[\"'])(?P<value>\w[\w-]{15,})"

_REFUSED_NAME = re.compile(r"SECRET|PASSWORD|API_?KEY|ACCESS_KEY|(HF|HUB|SESSION|ACCESS|AUTH|API|GH)_TOKEN$")
_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY|PRIVATE_KEY|WEBHOOK|(^|_)(PASS|PAT|PW)$"
    r"|(WANDB|COMET|OPENAI|HF|AUTH|ACCOUNT|STORAGE|LICENSE)_KEY$"
    r"|(^|_)(HF|HUB|HUGGINGFACE|WANDB|GH|GITHUB|GITLAB|SLACK|BOT|API|AUTH|ACCESS|SESSION)_TOKEN(_|$)"
)
_NO_SECRET_NAME = re.compile(r"_(FILE|PATH|DIR)$|(^|_)(EOS|BOS|EOD|PAD|UNK|SEP|CLS|MASK|START|END|STOP|PER|MULTI)_")
_SUSPECT_NAME = re.compile(r"SECRET|PASSW|CREDENTIAL|(^|_)(PASS|JWT|AUTH)$|KEY$|TOKEN$")
_ORDINARY_NAME = re.compile(
    r"_(NAME|ENV|VAR|FIELD|TYPE|MODE|HEADER|LEN|LENGTH)$|(^|_)(SORT|CACHE|PUBLIC|METRIC|PARTITION|PRIMARY)_KEY$"
    r"|(^|_)(S3|OBJECT|BLOB|MODEL|TASK|DATA|DATASET|RUN)_KEY$|^SECRET_(BACKEND|PROVIDER|STORE)$"
    r"|(^|_)(FORWARD|BACKWARD|FIRST|SECOND|LAST|SINGLE|ONE|TWO|LOW|HIGH|BAND|EVAL|TRAIN|DATA)_PASS$"
)
_TWO_MEANINGS = re.compile(r"(^|_)(PAT|HF_KEY|STORAGE_KEY)$")
"""Also a pattern, a tensor's name or an object's."""
_PASSWORD_NAME = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|_SECRET|SECRET_KEY|AUTH_STRING)$"
    r"|(DB|SQL|PG|POSTGRES|REDIS|MONGO|SMTP|FTP|PROXY|USER|ADMIN)_?(PASS|PWD?)$"
)
_NO_SECRET_VALUE = re.compile(
    r"(true|false|yes|no|on|off|none|null|auto|\?\?\?|[-+]?\d{0,5}(\.\d+)?(e[-+]?\d+)?|<[^<>]*>|\[\w*\]|\$[{(]?[a-z_].*)",
    re.IGNORECASE | re.DOTALL,
)
_PLACEHOLDER = re.compile(r"\{(\w+|params\.[^\s{}]+)\}")
_LOOKS = {
    "HF_TOKEN": re.compile(HF_TOKEN),
    "WANDB_API_KEY": re.compile(WANDB_LOGIN),
    "TOKEN": re.compile(r"\b(?P<value>(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[bp]-)(?=[\w-]{0,60}[^\W_]{16})[\w-]+)"),
    "WEBHOOK": re.compile(r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<value>[\w/-]{20,})"),
    "BEARER_TOKEN": re.compile(r"Bearer[ \t]+(?P<value>(?=[\w.-]{0,60}\d)[\w./+=-]{20,})"),
    "URL_TOKEN": re.compile(r"https://(?P<value>[\w-]{20,})@"),
    "LOGIN_PASSWORD": re.compile(
        r"(?:docker|podman) login [^\n;&|]{0,200}?-p +[\"']?(?P<value>[^\s\"'$`;&|<-][^\s\"';&|]{5,})"
    ),
    "AWS_SECRET_ACCESS_KEY": re.compile(r"set aws_secret_access_key +[\"']?(?P<value>[\w/+]{8,})"),
    "PRIVATE_KEY": re.compile(r"(?P<value>-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=:,\\]{40,}-----END [A-Z ]*-----)"),
}
_IN_ANY_FILE = (
    *(("hf_", "HF_TOKEN"), ("login", "WANDB_API_KEY"), ("hooks", "WEBHOOK")),
    *((start, "TOKEN") for start in ("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "sk-", "xox")),
)
"""What a text has to hold for each look. Most files of a project have none."""
_WORTH_A_LOOK = re.compile(r"[=:\s(]|hf_|gh[pousr]_|_pat_|glpat-|sk-|xox|slack")
"""Each pattern here needs one of these. Most of a config's texts are paths and words, and there can be very many."""
_QUOTED = r"""(?:"(?P<double>[^"\n]*)"|'(?P<single>[^'\n]*)'|"""
_WORD = _QUOTED + r"""(?P<bare>(?:(?!,\w+=)[^\s"';&|()<>]){1,4096}))"""
_NAME = r"(?=[\w.-]*?(?i:key|token|pass|secret|pw|pat|jwt|auth|webhook|credential))(?P<name>[A-Za-z_][\w.-]*)"
_ARGUMENT = re.compile(rf"(?:--|\+*(?=[a-z])){_NAME}=(?![\"'])(?P<value>\S+)")
_SETTINGS = (
    re.compile(rf"(?<![\w$./{{-])(?:--)?{_NAME}=(?={_WORD})"),
    re.compile(rf"(?<!\S)--{_NAME}[ \t]+(?!-)(?={_WORD})"),
    re.compile(rf"\$\{{{_NAME}:?[-=](?P<bare>[^{{}}\n]+)\}}"),
    # A line of YAML, also in a diff, and either side of a line that tells of a changed setting.
    re.compile(rf"^[-+]? *{_NAME}: +{_QUOTED}(?P<bare>\S+))(?: -> .*| +#.*)?$", re.MULTILINE),
    re.compile(rf'^{_NAME}: .{{1,4096}} -> "(?P<double>[^"\n]*)"$', re.MULTILINE),
)


class Secret(NamedTuple):
    name: str
    value: str


class Span(NamedTuple):
    start: int
    end: int
    name: str


def variable_for(name: str) -> str:
    """The environment variable that stands for a flag or a key."""
    return re.sub(r"\W", "_", name.lstrip("-")).upper() if not name.isupper() or "-" in name else name


def is_refused_name(name: str) -> bool:
    """Whether a config may not set this variable. No name can be added: a config that ran must keep running."""
    return bool(_REFUSED_NAME.search(name.upper())) and not name.upper().endswith(("_FILE", "_PATH"))


def is_secret_name(name: str) -> bool:
    """For where the value is not known."""
    name = variable_for(name)
    return bool(_SECRET_NAME.search(name)) and not _NO_SECRET_NAME.search(name)


def is_suspect_name(name: str) -> bool:
    """The widest rule, for where masking too much does no harm."""
    return bool(_SUSPECT_NAME.search(name.upper()))


def looks_like_a_credential(value: str) -> bool:
    is_path_or_text = re.search(r"^[/.~]|^\$\{?\w+\}?/|://|\.[a-z]{1,7}$|[\s<\[]", value)
    is_random = len(re.findall(r"\d[A-Za-z]", value)) > 1 or re.search(r"[A-Za-z\d]{20}", value)
    return len(value) >= 12 and bool(is_random) and not is_path_or_text


def is_weak(value: str) -> bool:
    """Whether it may also be a word, or a part of a path."""
    is_mixed = re.search(r"[A-Za-z]", value) and re.search(r"[^A-Za-z_./ -]", value)
    return len(value) < (12 if is_mixed else 16)


@lru_cache(maxsize=4096)
def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable's whole value is one."""
    if _is_no_secret(value):
        return False
    if URL_PASSWORD.search(value) or any(look.fullmatch(value) for look in _LOOKS.values()):
        return True
    name = name.upper()
    if _is_ordinary(name):
        return False
    if _PASSWORD_NAME.search(name) or (is_secret_name(name) and not _TWO_MEANINGS.search(name)):
        return True
    if name.endswith("TOKEN"):
        return len(value) >= SHORTEST_MASKED and not value.isdecimal()
    return (is_suspect_name(name) or is_secret_name(name)) and _is_random(value)


def secrets_by_their_look(text: str) -> list[Secret]:
    """In any file, where a name says too little."""
    looks = (look for hint, look in _IN_ANY_FILE if hint in text)
    return [Secret(name, match["value"]) for name in dict.fromkeys(looks) for match in _LOOKS[name].finditer(text)]


def last_two(dotted: str) -> tuple[str, str]:
    """The parent and the key of a dotted name."""
    parent, _, key = dotted.rpartition(".")
    return parent.rpartition(".")[2], key


def spans_in(text: str, parent: str, key: str) -> Iterator[Span]:
    """Where a text shows a secret. It is the value of `key`, under `parent`."""
    if key and (name := _judged(parent, key, text, is_variable=False)):
        yield Span(0, len(text), name)
        return
    if not _WORTH_A_LOOK.search(text):
        return
    # No shell reads an argument, so its value runs to its end.
    argument = _ARGUMENT.fullmatch(text)
    if argument and (name := _judged(*last_two(argument["name"]), argument["value"], is_variable=False)):
        yield Span(*argument.span("value"), name)
        return
    yield from _settings_in(text)
    for name, look in _LOOKS.items():
        yield from (Span(*match.span("value"), name) for match in look.finditer(text))
    for url in URL_PASSWORD.finditer(text):
        if not re.search(r"[{<]", url["value"]):
            yield Span(*url.span("value"), f"{_name_of('', key) or 'URL'}_PASSWORD")


@lru_cache(maxsize=4096)
def _is_ordinary(name: str) -> bool:
    return bool(_NO_SECRET_NAME.search(name) or _ORDINARY_NAME.search(name))


def _is_no_secret(value: str) -> bool:
    # One of AWS's keys in 64 starts with a slash.
    is_path = re.fullmatch(r"(~|\.{0,2})/[\w./-]*", value) and not re.fullmatch(r"(?=.*[A-Z])[A-Za-z\d/]{40}", value)
    return bool(is_path or _NO_SECRET_VALUE.fullmatch(value) or _PLACEHOLDER.search(value) or MARKER.search(value))


def _is_secret_setting(name: str, value: str) -> bool:
    if not (is_suspect_name(name) or _PASSWORD_NAME.search(name)) or _is_ordinary(name) or _is_no_secret(value):
        return False
    if _PASSWORD_NAME.search(name):
        return True
    if not name.endswith(("KEY", "TOKEN", "SECRET", "PASS", "JWT", "AUTH")) or re.search(r"\s", value):
        return False
    # `wandb_key` may also name a metric.
    if is_secret_name(name) and name.endswith(("KEY", "TOKEN")) and not _TWO_MEANINGS.search(name):
        return looks_like_a_credential(value) or not re.fullmatch(r"[A-Za-z]{0,7}|[a-z]+([_/.][a-z]+\d?)+", value)
    return bool(re.search(r"(?=[^\W_]*\d[A-Za-z]+\d)[^\W_]{20}", value[:200])) and looks_like_a_credential(value)


def _is_random(value: str) -> bool:
    """Unlike `llama3_8b_seq4k`, it has a long part with no word in it. A UUID's last has twelve characters."""
    return looks_like_a_credential(value) and bool(
        re.search(r"(?=[^\W_]*\d[A-Za-z])[^\W_]{12}|[^\W_]{20}", value[:200])
    )


@lru_cache(maxsize=4096)
def _name_of(parent: str, key: str) -> str:
    """`key` under `wandb` is WANDB_KEY."""
    name = re.sub(r"\W", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key), flags=re.ASCII).upper()
    stands_alone = "_" in name or not parent.isidentifier() or parent == "params"
    return name if stands_alone else f"{_name_of('', parent)}_{name}"


def _judged(parent: str, key: str, value: str, *, is_variable: bool) -> str | None:
    """The name of the secret that this whole value is."""
    if is_variable or parent == "env":
        return key if re.fullmatch(r"\w+", key) and is_secret(key, value) else None
    return name if _is_secret_setting(name := _name_of(parent, key), value) else None


def _settings_in(text: str) -> Iterator[Span]:
    for match in (match for pattern in _SETTINGS for match in pattern.finditer(text)):
        group = next(group for group in ("double", "single", "bare") if match.groupdict().get(group) is not None)
        if group != "single" and re.search(r"\$[{(A-Za-z_]|\$$|`", match[group]):
            continue  # The shell gets it from elsewhere.
        is_variable = match["name"].isupper() or text.endswith("export ", 0, match.start())
        if name := _judged(*last_two(match["name"]), match[group], is_variable=is_variable):
            yield Span(*match.span(group), name)
