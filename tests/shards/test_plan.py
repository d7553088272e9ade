"""What holds under both rule sets, and the command and the task that show a plan."""

import json

import pytest
import yaml
from fsspec.implementations.local import LocalFileSystem

from tests.shards.sources import plan, settings, warning
from trainflow.errors import InputError
from trainflow.shards import make_plan

both_rules = pytest.mark.parametrize("rules", ["weighted", "open_lm"])


@both_rules
def test_plan_has_the_documented_form(tmp_path, rules):
    document = plan(tmp_path, [100] * 5, samples_per_checkpoint=200, checkpoints=1, seed=None, rules=rules)
    assert json.loads(json.dumps(document)) == {
        "format": 1,
        "rules": rules,
        "world_size": 1,
        "workers": 1,
        "global_batch_size": 10,
        "seq_len": 8,
        "seed": None,
        "warnings": [],
        "sources": [
            {
                "manifest": f"{tmp_path}/source0/manifest.jsonl",
                "wanted_share": 1,
                "share": 1,
                "samples": 200,
                "passes": 0.4,
                "unused_shards": 3,
                "unused_samples": 300,
            }
        ],
        "segments": [
            {
                "step": 20,
                "tokens": 1600,
                "sources": [
                    {"shards": [f"{tmp_path}/source0/0000000{n}.tar" for n in (0, 1)], "samples": 200, "next": 2}
                ],
            }
        ],
    }


@both_rules
def test_each_manifest_is_read_once(tmp_path, monkeypatch, rules):
    data = settings(tmp_path, [100] * 8, [100] * 8, checkpoints=20, multi_pass=True, rules=rules)
    data = data.model_copy(update={"sources": (*data.sources, data.sources[0])})
    opened, real = [], LocalFileSystem._open
    monkeypatch.setattr(LocalFileSystem, "_open", lambda fs, path, **kw: opened.append(path) or real(fs, path, **kw))
    document = make_plan(data, 1).to_json()
    assert opened == [source.manifest for source in data.sources[:2]]
    assert "source0" in warning(document, "given as 2 sources")


@both_rules
def test_uneven_shards_are_warned_of_once(tmp_path, rules):
    document = plan(tmp_path, [100] * 20 + [90, 89, 89], [201] * 20 + [150], rules=rules)
    assert "2 of 23 in" in warning(document, "under 90%")
    assert "1 of 21 in" in warning(document, "under 90%")
    assert "100 samples in" in warning(document, "twofold")


def test_shards_at_the_thresholds_are_not_warned_of(tmp_path):
    assert plan(tmp_path, [100] * 20 + [90], [200] * 20, seed=None)["warnings"] == []


@both_rules
@pytest.mark.parametrize(
    ("sizes", "overrides", "message"),
    [
        ([100] * 12, {"world_size": 4}, "10 samples do not divide among 4 ranks.* such as 12"),
        ([0] * 12, {"multi_pass": True}, "has no samples"),
        ([100] * 12, {"multi_pass": True, "samples_per_checkpoint": 10**10}, "sequences, not tokens"),
        ([100] * 12, {"multi_pass": True, "workers": 10**9}, "data.workers"),
    ],
)
def test_senseless_run_is_refused(tmp_path, rules, sizes, overrides, message):
    with pytest.raises(InputError, match=message):
        plan(tmp_path, sizes, rules=rules, **overrides)


@pytest.fixture
def config(tmp_path):
    """For 128 GPUs, which this machine does not have."""
    data = settings(
        tmp_path / "[bold]",
        [100] * 3000,
        [100] * 299 + [80],
        weights=[9, 1],
        samples_per_checkpoint=128_000,
        checkpoints=2,
        global_batch_size=256,
    )
    experiment = {
        "name": "big",
        "trainer": {"command": ["true"]},
        "resources": {"executor": "slurm", "nodes": 16, "gpus_per_node": 8},
        "data": data.model_dump(mode="json") | {"seed": None},
    }
    (tmp_path / "experiment.yaml").write_text(yaml.safe_dump(experiment))
    return tmp_path / "experiment.yaml"


def test_command_shows_segments_sources_and_warnings(config, trainflow_cli):
    result = trainflow_cli("plan", config)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert "2 500 1,000 2,048,000 1,152 + 128 115,200 + 12,800" in lines
    assert f"{config.parent}/[bold]/source1/manifest.jsonl 10.0% 10.0% 25,600 0.85 44 4,380" in lines
    assert result.stderr.count("warning: Some shards are under 90%") == 1
    assert sorted(path.name for path in config.parent.iterdir()) == ["[bold]", "experiment.yaml"]


def test_command_prints_one_json_document(config, trainflow_cli):
    result = trainflow_cli("plan", config, "--json", "--set", "data.checkpoints=1", "--set", "data.seq_len=2")
    assert [(s["step"], s["tokens"]) for s in json.loads(result.stdout)["segments"]] == [(500, 256_000)]


def test_command_leaves_out_the_middle_of_a_long_run(config, trainflow_cli):
    result = trainflow_cli("plan", config, "--set", "data.checkpoints=100", "--set", "data.multi_pass=true")
    firsts = [line.split()[0] for line in result.stdout.splitlines()[3:44]]
    assert firsts == [*map(str, range(1, 21)), "...", *map(str, range(81, 101))]


@pytest.mark.parametrize(("override", "message"), [("data.checkpoints=9", "run out"), ("data=null", "no `data`")])
def test_command_refuses_with_status_2(config, trainflow_cli, override, message):
    result = trainflow_cli("plan", config, "--set", override)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_task_returns_the_plan_and_shows_it_as_an_artifact(tmp_path, prefect_server):
    from prefect import flow, get_client
    from prefect.client.schemas.filters import ArtifactFilter
    from prefect.runtime import flow_run

    from tasks.plan_shards import plan_shards

    data = settings(tmp_path / "a|<b>", [100] * 12 + [50], seed=None)
    document, run_id = flow(name="planning")(lambda: (plan_shards(data, 1), flow_run.id))()

    assert document == make_plan(data, 1).to_json()
    with get_client(sync_client=True) as client:
        (artifact,) = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run_id]}))
    assert "| 3 | 40 | 120 | 9,600 | 4 | 400 |" in artifact.data
    assert r"a\|\<b\>/source0/manifest.jsonl | 100.0% | 100.0% | 1,200 | 0.92 | 1 | 50 |" in artifact.data
    assert "under 90%" in artifact.data
