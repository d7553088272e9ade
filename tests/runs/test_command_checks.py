"""Scripts that are not there, and placeholders that are none."""

import json

import pytest

from trainflow.config.document import dump_document
from trainflow.errors import InputError
from trainflow.jobs.watch import Phase
from trainflow.runs.command_checks import CommandChecks
from trainflow.runs.commands import Role
from trainflow.runs.launch import Mode, Request, decide
from trainflow.runs.named_values import NAMES

PY = "{python}"


@pytest.fixture
def verdict(tmp_path):
    """What a launch says of these settings: `refused: ...`, `warned: ...`, or nothing."""
    for name in "train.py", "run.sh", "tool", "pkg/__init__.py", "pkg/pretrain.py", "ignored.py", "conf.yaml":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_text("ignored.py")

    def launch(command, trainer=None, resources=None, overrides=(), **settings):
        settings |= {"trainer": {"command": command, **(trainer or {})}}
        settings |= {"resources": {"executor": "local", **(resources or {})}}
        (tmp_path / "e.yaml").write_text(dump_document({"name": "a", **settings}))
        try:
            return "\n".join(f"warned: {text}" for text in decide(Request([tmp_path / "e.yaml"], overrides)).warnings)
        except InputError as error:
            return f"refused: {error}"

    return launch


@pytest.mark.parametrize(
    "command",
    [
        [PY, "trian.py"],
        ["python3", "-u", "-X", "dev", "./trian.py", "--out", "x"],
        ["env", "A=/b", "uv", "run", "python", "trian.py"],
        ["torchrun", "--standalone", "--nproc_per_node", "8", "trian.py"],
        [PY, "-m", "torch.distributed.run", "--nnodes={node_count}", "trian.py"],
        ["accelerate", "launch", "--config_file", "conf.yaml", "trian.py"],
        ["deepspeed", "--num_gpus=2", "trian.py"],
        [PY, "{config_dir}/trian.py"],
        [PY, "src/train.py"],
        [PY, "train"],
        ["./trian.py"],
    ],
)
def test_missing_script_is_refused_with_the_one_that_was_meant(verdict, command):
    said = verdict(command)
    assert said.startswith("refused: ") and "e.yaml:" in said and said.endswith("Did you mean train.py?")


@pytest.mark.parametrize(
    "command",
    [
        [PY, "train.py", "--dump", "made.py"],
        [PY, "pkg"],
        [PY, "-c", "pass", "made.py"],
        [PY, "-m", "lm_eval", "made.py"],
        [PY, "-mpkg.pretrain"],
        [PY, "{run_dir}/made.py"],
        ["torchrun", "-m", "some.module", "--config", "made.py"],
        ["torchrun", "--standalone", "tool", "made.py"],
        ["bash", "-c", "cd elsewhere && python made.py"],
        ["bash", "-e", "run.sh", "made.py"],
        ["env", "UV_PYTHON=/usr/bin/python3", "uv", "run", "toy_trainer.py"],
        ["./run.sh", "python", "made.py"],
        ["only-on-the-nodes", "made.py"],
        [PY, "train.py", "{epoch}-{step}", "${rnak}", "{0..9}", '{"a": 1}', "${params.x}"],
    ],
)
def test_command_that_may_work_passes_in_silence(verdict, command):
    assert verdict(command) == ""


@pytest.mark.parametrize(
    ("command", "resources"),
    [
        ([PY, "trian.py"], {"srun_args": ["--container-image=a.sqsh"]}),
        ([PY, "trian.py"], {"srun_args": ["apptainer", "exec", "a.sif"]}),
        ([PY, "trian.py"], {"setup": ["cd src"]}),
        ([PY, "trian.py"], {"setup": ["module load a && make"]}),
        ([PY, "{config_dir}/trian.py"], {"setup": ["source generate.sh"]}),
        (["apptainer", "exec", "a.sif", "python", "trian.py"], {}),
        (["bash", "-c", "python trian.py"], {}),
        ([PY, "-m", "pkg.pretrian"], {}),
    ],
)
def test_script_that_something_may_yet_bring_is_only_warned_of(verdict, command, resources):
    said = verdict(command, resources=resources)
    assert said.startswith("warned: ") and "Did you mean" in said and "\n" not in said


def test_each_kind_of_command_is_checked_and_a_usual_setup_leaves_no_doubt(verdict):
    train, setup = [PY, "train.py"], {"setup": ["module load cuda", "source env/bin/activate", "export A=$B"]}
    assert "refused" in verdict([PY, "trian.py"], resources=setup)
    assert "gitignore or code.exclude leaves it out" in verdict([PY, "ignored.py"])
    assert 'Put "{python}" before it' in verdict(["train.py"])
    assert "Did you mean pkg.pretrain?" in verdict(None, {"entrypoint": "pkg.pretrian:main"})
    assert "evaluations.0.command.1: there is no" in verdict(train, evaluations=[{"name": "e", "command": [PY, "e"]}])
    said = verdict(train, checkpoints={"convert": {"command": [PY, "a.py"], "validate_command": ["sh", "b.sh"]}})
    assert said.startswith("refused") and "convert.command.1" in said and "convert.validate_command.1" in said
    assert "no b.py" in verdict([PY, "{params.s}"], sweep={"trainer.params.s": ["train.py", "b.py"]})
    assert verdict(train, overrides=["trainer.command.1=b.py"]).startswith("refused: --set: trainer.command.1: ")


@pytest.mark.parametrize(
    ("word", "kind", "remedy"),
    [
        ("{resume_form}", "warned", "Did you mean {resume_from}?"),
        ("{rnak}", "warned", "Did you mean {rank}?"),
        ("--out={CHECKPOINT-DIR}", "warned", "Did you mean {checkpoint_dir}?"),
        ("{seed}", "warned", "Did you mean {params.seed}?"),
        ("{param.seed}", "warned", "Did you mean {params.seed}?"),
        ("{params.sed}", "refused", "Did you mean {params.seed}?"),
        ("{params.lr}", "refused", "Did you mean {params.optim.lr}?"),
        ("{params.width}", "refused", "Set trainer.params.width."),
        ("--password={params.word}", "refused", "Name the param password, or write the value here."),
        ("postgres://u:{params.word}@h/{params.seed}", "refused", "param url_password, or write the value here."),
    ],
)
def test_placeholder_that_is_none_is_told_with_its_place(verdict, tmp_path, word, kind, remedy):
    params = {"seed": 1, "optim": {"lr": 0.1}, "word": "hunter2"}
    said = verdict([PY, "train.py"], {"resume_args": [word], "params": params})
    assert said.startswith(f"{kind}: {tmp_path}/e.yaml:7: trainer.resume_args.0: ") and said.endswith(remedy)
    assert "hunter2" not in said


def test_param_beside_a_password_is_no_secret_itself(verdict):
    env = {"DB_URL": "postgres://u:Hunter2Hunter2@h/{params.db}", "NAME": "lr-{params.lr}", "TOKENS": "{params.lr}"}
    assert not verdict([PY, "train.py", "--key={params.db}"], {"env": env, "params": {"db": "runs", "lr": 0.1}})


@pytest.mark.parametrize("env", [{"DB_URL": "postgres://u:{params.pw}@h/a"}, {"DB_PASSWORD": "{params.pw}"}])
def test_param_that_is_a_password_in_a_variable_is_refused(verdict, env):
    said = verdict([PY, "train.py"], {"env": env, "params": {"pw": "Open4Sesame"}})
    assert said.startswith("refused") and "Sesame" not in said


def test_placeholder_that_params_do_not_take_is_warned_of(verdict):
    said = verdict([PY, "train.py"], {"params": {"a": "{resume_from}", "b": "{rundir}/x", "c": "{rank}"}})
    assert [line.split(": ")[2] for line in said.splitlines()] == ["trainer.params.a", "trainer.params.b"]


def test_names_are_those_that_a_job_fills(project):
    code = "import json, os; json.dump(list(os.environ), open('{config_dir}/names.json', 'w'))"
    project.configure(trainer={"command": [PY, "-c", code]})
    project.submit()
    project.await_end()
    names = json.loads((project.folder / "names.json").read_text())
    given = {name.removeprefix("TRAINFLOW_").lower() for name in names if name.startswith("TRAINFLOW_")}
    assert NAMES[Role.TRAINER] == given - {"home", "array_index", "family"}


def test_run_of_an_earlier_release_goes_on_and_is_told_what_is_filled_now(project, monkeypatch):
    command = [PY, "-c", "exit(1)", "{params.own}", "{params.lr}"]
    project.configure(trainer={"command": command, "params": {"lr": 1}}, recovery={"max_failures": 1})
    with monkeypatch.context() as earlier:
        earlier.setattr(CommandChecks, "warnings", lambda _: [])
        earlier.setattr("trainflow.runs.training.plain_and_secret_params", lambda *_: ({}, {}))
        project.submit()
    assert project.await_end().phase is Phase.FAILED
    for config in project.config, project.run_dir:
        own, filled = decide(Request([config], mode=Mode.RETRY)).warnings
        assert "{params.own} names nothing" in own and "the last job got {params.lr} as text" in filled


def test_live_run_is_attached_to_without_its_script_and_a_new_evaluation_is_checked(project):
    project.script(hold=1)
    project.submit()
    (project.folder / "toy_trainer.py").unlink()
    assert not decide(Request([project.config])).warnings
    project.configure(evaluations=[{"name": "e", "command": [PY, "toy_evalaution.py"]}])
    with pytest.raises(InputError, match="Did you mean toy_evaluation"):
        decide(Request([project.config]))
    assert decide(Request([project.config], mode=Mode.ATTACH))


def test_launch_leaves_nothing_and_doctor_fails(project, trainflow_cli, prefect_server):
    project.configure(trainer={"command": [PY, "toy_trianer.py"]})
    done = trainflow_cli("pretrain", project.config)
    assert done.returncode == 2 and "Did you mean toy_trainer.py?" in done.stderr and not project.run_dir.exists()
    done = trainflow_cli("doctor", project.config)
    assert done.returncode == 1 and "experiment.yaml:5: trainer.command.1" in done.stdout
    project.configure(trainer={"command": [PY, "toy_trainer.py", "{resume_form}"]})
    done = trainflow_cli("doctor", project.config)
    assert done.returncode == 0 and "Did you mean {resume_from}?" in done.stdout
