"""Apply `convert.rename` to a model's tensors."""

import difflib
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from trainflow.config.rename import Rule
from trainflow.convert.errors import Unconvertible
from trainflow.convert.sources import Weights

log = logging.getLogger(__name__)


def renamed(weights: Weights, rules: Sequence[str]) -> Weights:
    """Each rule works on the names that the rules before it have left."""
    if not rules:
        return weights
    place = f"{weights.path}: convert.rename (--rename)"
    names = {name: name for name in weights.tensors}
    for rule in map(Rule.parse, rules):
        if all(rule.parts_of(name) is None for name in names.values()):
            raise Unconvertible(
                f"{place}: `{rule}` matches no tensor. A rule must match a whole name, as the rules before it left "
                f"it, such as {_nearest(rule.old, names.values())}. Mend the rule, or remove it."
            )
        names = {old: new for old, name in names.items() if (new := _apply(rule, name)) is not None}
        if not names:
            raise Unconvertible(f"{place}: `{rule}` leaves no tensor. Mend the rule, or remove it.")

    origins: dict[str, str] = {}
    for old, new in names.items():
        if not new:
            raise Unconvertible(f"{place} leaves {old} with no name. Mend the rules, or drop it.")
        if origins.setdefault(new, old) != old:
            raise Unconvertible(f"{place} names both {origins[new]} and {old} {new}. Mend the rules, or drop one.")
    _warn_of_rotary_order(names, place)
    return replace(weights, tensors={new: weights.tensors[old] for new, old in origins.items()}, ready=())


def _apply(rule: Rule, name: str) -> str | None:
    if (parts := rule.parts_of(name)) is None:
        return name
    if rule.new is None:
        return None
    return "".join(text + part for text, part in zip(rule.new.split("*"), (*parts, ""), strict=True))


def _nearest(pattern: str, names: Collection[str]) -> str:
    return ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))


def _warn_of_rotary_order(names: Mapping[str, str], place: str) -> None:
    """The shapes agree, so the check passes a model that gives other logits."""
    if query := next((old for old, new in names.items() if ".wq." in old and ".q_proj." in new), None):
        log.warning(
            "%s changes only names, but Meta's and torchtitan's Llama order the rows of %s otherwise than "
            "transformers does. Compare the export's logits with the model's, or set convert.command.",
            place,
            query,
        )
