"""Advice for a form, and saying a thing once."""

import inspect
import logging
import re
from pathlib import Path

import pytest

from trainflow.advice import FIELDS, for_a_form, launch_of, option
from trainflow.progress import Once

ROOT = Path(__file__).parents[1]


def test_advice_names_the_flag_in_a_terminal_and_the_field_in_a_form():
    folder = Path("/runs/a b")
    assert launch_of(folder, option("--from", 40)) == "trainflow pretrain '/runs/a b' --from 40"
    with for_a_form():
        assert launch_of(folder, option("--from", 40)) == "start pretrain with `config: /runs/a b` and `from_step: 40`"


def test_each_field_that_advice_names_is_in_a_form():
    from flows.evaluate import evaluate
    from flows.pretrain import pretrain
    from flows.publish import publish
    from flows.test_parallel import test_parallel as suite
    from trainflow.runs.launch import Mode
    from trainflow.testrun.settings import Settings

    fields = {name for flow in (pretrain, evaluate, publish, suite) for name in inspect.signature(flow.fn).parameters}
    fields |= {f"settings.{name}" for name in Settings.model_fields}
    for field, _, value in (text.partition(": ") for text in FIELDS.values()):
        assert field in fields and (field != "mode" or Mode(value))


def test_each_flag_that_advice_asks_for_has_a_field():
    sources = [path for package in ("flows", "tasks", "trainflow") for path in (ROOT / package).rglob("*.py")]
    asked = {flag for path in sources for flag in re.findall(r"\boption\(['\"](--[\w-]+)", path.read_text())}
    assert "--retry" in asked and asked <= FIELDS.keys()


@pytest.mark.parametrize(
    ("logger", "level", "passed"),
    [("trainflow", logging.WARNING, 1), ("trainflow.waits", logging.INFO, 1), ("trainflow", logging.INFO, 2)],
)
def test_warning_or_wait_is_given_once_a_day(logger, level, passed, monkeypatch):
    once, record = Once(), logging.makeLogRecord({"name": logger, "levelno": level, "msg": "the same"})
    assert once.filter(record) + once.filter(record) == passed
    assert once.filter(logging.makeLogRecord({"name": logger, "levelno": level, "msg": "another"}))
    monkeypatch.setattr("trainflow.progress._REPEAT_SECONDS", -1)
    assert once.filter(record)
