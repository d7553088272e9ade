"""The arguments that depend on the start."""

import pytest

from trainflow.config import Experiment, load_experiment
from trainflow.config.program import Program
from trainflow.errors import InputError


def load(tmp_path, text):
    (tmp_path / "e.yaml").write_text(f"name: a\n{text}\n")
    return load_experiment(tmp_path / "e.yaml")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("trainer: {command: [a], resume_args: --resume x}", "e.yaml:2: trainer.resume_args: this is a list"),
        ("trainer: {entrypoint: 'a:b', start_args: [x]}", "are for a command"),
        ("trainer: {command: [bash, -lc, 'python a.py'], resume_args: [x]}", "would drop"),
        ("""trainer: {command: [bash, -c, 'python a.py "$@"'], resume_args: [x]}""", "would drop"),
        ("trainer: {command: [a]}\ninit_from: s3://me:secret@bucket/run@5", "holds a password"),
        ("trainer: {command: [a]}\ncheckpoints: {layout: {rolling: a.pt, complete: x}}", "layout.complete: unknown"),
        ("trainer: {command: [a]}\ncheckpoints: {layout: {roling: a.pt}}", "Did you mean rolling"),
    ],
)
def test_what_cannot_work_is_refused(text, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        load(tmp_path, text)


def test_arguments_stay_text_and_a_shell_may_pass_them_on(tmp_path):
    trainer = load(tmp_path, """trainer: {command: [sh, -c, 'a "$@"', sh], resume_args: [--lr, 1.10, true]}""").trainer
    assert trainer.resume_args == ("--lr", "1.10", "true")


def test_a_program_is_still_a_trainer(tmp_path):
    experiment = load(tmp_path, "trainer: {command: [a], env: {B: c}}")
    assert Experiment(**{**dict(experiment), "trainer": Program(command=["a"], env={"B": "c"})}) == experiment
