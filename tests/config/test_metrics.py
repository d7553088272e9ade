import pytest

from trainflow.config import load_experiment
from trainflow.config.document import dump_document, parse_document
from trainflow.config.metrics import PATH_PLACEHOLDERS
from trainflow.curves.standing import read_standing
from trainflow.errors import InputError
from trainflow.runs.run import Run, stored_experiment

PATTERN = r"(?P<step>\d{1,9}) \$(?P<loss>\S+)$"


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ({"pattern": r"(?<step>\d+) (?<loss>\S+)"}, "Python writes a named group as (?P<name>...)"),
        ({"pattern": r"[(?P<step>\d+)"}, "no regular expression"),
        ({"pattern": "a{99999999999999999999}"}, "no regular expression"),
        ({"pattern": r"(?P<step>\d+) (\S+)"}, "no group (?P<loss>...)"),
        ({"pattern": ""}, "no group (?P<step>...) and no (?P<loss>...)"),
        ({"pattern": "\b" + PATTERN}, "single quotes"),
        ({"pattern": "a\n" + PATTERN}, "one line at a time"),
        ({"pattern": PATTERN, "jsonl": "a"}, "pattern and jsonl are set"),
        ({"pattern": PATTERN, "loss": "nll"}, "loss names a tag"),
        ({"tensorboard": "tb", "step": "n"}, "step names a key of jsonl"),
        ({"tensorboard": "~/tb"}, "~ needs a shell"),
        ({"jsonl": "${SCRATCH}/a"}, "${SCRATCH} needs a shell"),
        ({"jsonl": "logs/*.jsonl"}, "* needs a shell"),
        ({"tensorboard": "s3://bucket/tb"}, "this is a URL"),
        ({"tensorboard": "{rundir}/tb"}, "{rundir} is not filled in here"),
        ({"jsonl": "{run_dir}/{ attempt }.jsonl"}, "{ attempt } is not filled in here"),
        ({"jsonl": "{run_dir}/{rank:03d}.jsonl"}, "{rank:03d} is not filled in here"),
        ({"tensorboard": "{run_dir/tb"}, "{run_dir is not filled in here"),
        ({"jsonl": " "}, "this is empty"),
    ],
)
def test_bad_metrics_are_explained(project, metrics, words):
    project.configure(metrics=metrics)
    with pytest.raises(InputError) as error:
        load_experiment(project.config)
    assert words in str(error.value) and "metrics" in str(error.value)


@pytest.mark.parametrize(
    "metrics",
    [{"pattern": PATTERN}, {"tensorboard": "{run_dir}/tb/{attempt}", "loss": "a b"}, {"jsonl": "a.jsonl", "step": "n"}],
)
def test_metrics_stay_as_written_in_the_runs_own_copy(project, metrics):
    project.configure(metrics=metrics)
    project.submit()
    assert Run.open(project.run_dir).experiment.metrics.model_dump(exclude_defaults=True) == metrics


def test_stored_path_is_taken_as_it_is_and_a_new_one_is_checked(project):
    settings = load_experiment(project.config).resolved()
    settings["metrics"]["jsonl"] = moved = "/new/{site}/$home/log.jsonl"
    stored = parse_document(dump_document(settings), "run.json")
    assert stored_experiment(stored).metrics.jsonl == moved
    with pytest.raises(InputError, match="not filled in here"):
        stored_experiment(stored, ["metrics.jsonl=logs/{site}.jsonl"])


@pytest.mark.slow
def test_each_placeholder_that_a_path_may_have_is_filled_as_for_the_trainer(project):
    path = "{run_dir}/log" + "-".join(f"{{{name}}}" for name in PATH_PLACEHOLDERS)
    write = """mkdir -p "${0%/*}"; echo '{"step": 7, "loss": 2.5}' >"$0" """
    project.configure(metrics={"jsonl": path}, trainer={"command": ["sh", "-c", write, path]})
    project.submit()
    project.await_end()
    assert read_standing(project.jobs).step == 7
