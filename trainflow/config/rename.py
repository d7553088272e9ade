"""The rules of `convert.rename`: `OLD -> NEW` and `drop OLD`, where `*` stands for any text."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator

_FORMS = "Write `OLD -> NEW` or `drop OLD`, as in `blocks.*.norm.* -> layers.*.input_layernorm.*`."


@dataclass(frozen=True)
class Rule:
    old: str
    new: str | None
    """None drops the tensor."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if dropped := re.fullmatch(r"\s*drop\s+([^\s>]+)\s*", text):
            rule = cls(dropped[1], None)
        elif renamed := re.fullmatch(r"\s*([^\s>]+)\s*->\s*([^\s>]+)\s*", text):
            rule = cls(renamed[1], renamed[2])
        else:
            raise ValueError(f"{text!r} is not a rule. {_FORMS}")
        if sign := re.search(r"[\\^$?|()\[\]{}]", text):
            raise ValueError(f"{text!r} has `{sign[0]}`, but the only special sign is `*`, for any text. {_FORMS}")
        if "**" in text:
            raise ValueError(f"{text!r} has `**`. Write one `*`, which takes dots too.")
        if rule.new and rule.new.count("*") != rule.old.count("*"):
            raise ValueError(
                f"{text!r} has {rule.old.count('*')} `*` on the left and {rule.new.count('*')} on the right. "
                "Each on the right gets the text of one on the left, in order, so write as many."
            )
        return rule

    def __str__(self) -> str:
        return f"{self.old} -> {self.new}" if self.new else f"drop {self.old}"

    def parts_of(self, name: str) -> tuple[str, ...] | None:
        """The text of each `*`, as short as can be, if the whole name matches."""
        match = re.fullmatch("(.*?)".join(map(re.escape, self.old.split("*"))), name)
        return match.groups() if match else None


def _listed(value: Any) -> Any:
    if isinstance(value, str | dict):
        raise ValueError('this is a list of rules, since their order counts. Write ["OLD -> NEW", "drop OLD"].')
    return value


RenameRules = Annotated[
    tuple[Annotated[str, AfterValidator(lambda text: str(Rule.parse(text)))], ...], BeforeValidator(_listed)
]
"""Each in one spelling, so that white space does not make other settings."""
