import pytest
import yaml

from trainflow.config import load_experiment, load_experiments
from trainflow.config.document import dump_document
from trainflow.config.signature import signature
from trainflow.errors import InputError

LEAST = "name: a\ntrainer: {command: [train]}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "e.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_experiment(tmp_path / "e.yaml", overrides)

    return load


def test_only_a_name_and_a_trainer_are_needed_and_paths_start_at_the_file(load, tmp_path):
    experiment = load(LEAST)
    assert (experiment.run_dir, experiment.store.url) == (tmp_path / "runs" / "a", str(tmp_path / "store"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("1.0e4", 1e4),
        ("12:00:00", "12:00:00"),
        ("no", "no"),
        ("010", "010"),
        ("2025-01-01", "2025-01-01"),
    ],
)
def test_values_mean_what_people_mean_in_files_overrides_and_the_params_file(load, text, value):
    in_file = load(f"name: a\ntrainer:\n  command: [x]\n  params:\n    v: {text}\n").trainer.params
    assert in_file == load(LEAST, f"trainer.params.v={text}").trainer.params == {"v": value}
    assert yaml.safe_load(dump_document(in_file)) == {"v": value}


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("12:00:00", 720), ("1:30", 2), ("90", 90), ("2-00:00:00", 2880), ("1-12", 2160), ("1h30m", 90)],
)
def test_time_limits(load, text, minutes):
    assert load(f"{LEAST}resources:\n  time: {text}\n").resources.time == minutes


@pytest.mark.parametrize("name", ["no", "010", "2024", "1.10", "true", "1e3"])
def test_names_and_arguments_stay_text(load, name):
    experiment = load(f"name: {name}\ntrainer: {{command: [x, {name}]}}\n")
    assert (experiment.name, experiment.run_dir.name, experiment.trainer.command[1]) == (name, name, name)


def test_anchors_merge_keys_a_bom_and_crlf(load):
    text = f"x-big: &big {{nodes: 4, time: 10}}\n{LEAST}resources:\n  <<: *big\n  nodes: 2\n".replace("\n", "\r\n")
    resources = load(b"\xef\xbb\xbf" + text.encode()).resources
    assert (resources.nodes, resources.time) == (2, 10)


BOMB = "x-0: &a0 [1,1,1,1,1,1,1,1,1]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("name: b\n", r"e.yaml:3: name was already set at .*e.yaml:1"),
        ("run_dir: !!python/object/apply:os.system [id]\n", r"e.yaml:3: the tag !!python/.* is not allowed"),
        (
            "resources:\n  gpus: 1\n  mem_per_gpu: 220\n",
            r"e.yaml:5: resources.mem_per_gpu: 220 has no unit. Write 220G",
        ),
        ("resources:\n  partiton: x\n", r"e.yaml:4: resources.partiton: unknown key. Did you mean partition\?"),
        ("store: {url: 's3://me:hunter2@bucket'}\n", r"e.yaml:3: store.url: this URL holds a password[^2]*$"),
        ("checkpoints: {best: {metric: a/b, mode: min}}\n", "no evaluation is named a"),
        ("\tresources: {}\n", r"e.yaml:3: .*Indent with spaces"),
        ("resources:\xa0\n  nodes: 2\n", "non-breaking space"),
        (BOMB, r"e.yaml:\d+: aliases expand to more than"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input_is_refused_with_its_line(load, extra, message):
    with pytest.raises(InputError, match=message):
        load(LEAST + extra)


def test_secret_in_the_environment_is_refused_without_being_repeated(load):
    with pytest.raises(InputError, match="HF_TOKEN looks like a secret") as refusal:
        load(LEAST, "trainer.env.HF_TOKEN=hunter2")
    assert "hunter2" not in str(refusal.value)


def test_signature_follows_the_trainer_and_the_data_only(load):
    base = signature(load(LEAST, "trainer.params={a: 1, b: 2}"))
    same = "trainer.params={b: 2, a: 1}", "trainer.env={}", "resources.nodes=9", "recovery.max_failures=1"
    assert signature(load(LEAST, *same)) == base != signature(load(LEAST, "trainer.params={a: 1, b: 3}"))


def test_resolved_config_reads_back_equal(load):
    changes = (
        "trainer.params={1: .inf, t: '010'}",
        "resources.mem=1.5G",
        "recovery.hang_timeout=90s",
        "resources.time=36h",
    )
    experiment = load(LEAST, *changes, "evaluations=[{name: e, entrypoint: 'a:b', timeout: 1h}]")
    assert load(dump_document(experiment.resolved())) == experiment


def test_sweep_of_values_in_a_file_that_lists_files(tmp_path):
    (tmp_path / "a.yaml").write_text(
        f"{LEAST}sweep:\n  trainer.params.lr: [1e-3, 3e-4]\n  trainer.params.n: [1, 2, 3]\n"
    )
    (tmp_path / "b.yaml").write_text(LEAST.replace("name: a", "name: b"))
    (tmp_path / "all.yaml").write_text("- a.yaml\n- b.yaml\n")
    *members, other = load_experiments([tmp_path / "all.yaml"])
    assert [one.run_dir.name for one in members] == [f"a-{signature(one)}" for one in members]
    assert len({one.run_dir for one in members}) == 6 and other.run_dir.name == "b"
    (tmp_path / "a.yaml").write_text(f"{LEAST}sweep: {{resources.nodes: [1, 2]}}\n")
    with pytest.raises(InputError, match="would share the folder"):
        load_experiments([tmp_path / "all.yaml"])
