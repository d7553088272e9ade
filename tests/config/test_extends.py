import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from trainflow.config import Experiment, load_experiment, load_experiments
from trainflow.config.document import dump_document
from trainflow.config.extends import PATH_KEYS
from trainflow.config.paths import no_current_folder
from trainflow.config.signature import signature
from trainflow.config.validation import _models_in
from trainflow.errors import InputError

LEAST = "name: a\ntrainer: {command: [train]}\n"
DATA = "samples_per_checkpoint: 4, checkpoints: 1, global_batch_size: 4, seq_len: 8"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        return next(iter(files))

    return write


def test_later_files_win_mappings_merge_and_the_result_is_that_of_one_file(write):
    own = "name: a\nresources: {mem: null, qos: ~}\ntrainer: {params: {model: {layers: 4}, init: null}, env: {A: null}}"
    files = {
        "e.yaml": f"extends: [site/cluster.yaml, model.yaml]\n{own}",
        "site/cluster.yaml": "extends: site.yaml\nresources: {partition: low, mem: 4G, setup: [b]}",
        "site/site.yaml": "resources: {account: lab, partition: high, qos: fast, setup: [a]}\ntrainer: {env: {A: 1}}",
        "model.yaml": "trainer: {command: [train, 1.10], params: {model: {layers: 2, width: 8}, init: x.pt}}",
        "one.yaml": "name: a\nresources: {account: lab, partition: low, setup: [b]}\n"
        "trainer: {command: [train, 1.10], params: {model: {layers: 4, width: 8}, init: null}}",
    }
    merged, one = load_experiment(write(files)), load_experiment("one.yaml")
    assert merged == one and signature(merged) == signature(one)
    stored = write({"stored.yaml": dump_document(merged.resolved())})
    Path("model.yaml").unlink()
    assert load_experiment(stored) == merged


@pytest.mark.parametrize(("own", "account"), [("resources:\n  # nodes: 2", "lab"), ("resources: null", None)])
def test_only_a_null_that_is_spelt_out_drops_a_section(write, own, account):
    path = write({"e.yaml": f"extends: c.yaml\n{LEAST}{own}", "c.yaml": "resources: {account: lab}"})
    assert load_experiment(path).resources.account == account


def test_paths_start_at_the_file_that_has_them_and_defaults_at_the_experiment(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM", str(team := tmp_path / "te$am"))
    shared = f"data: {{sources: [a.jsonl, {{manifest: ../b.jsonl}}, s3://bucket/c], {DATA}}}\nstore: {{url: $UNSET}}\n"
    shared += "checkpoints: {dir: '{run_dir}/saves', convert: {assets: 2024}}"
    write({"exp/e.yaml": f"extends: $TEAM/c.yaml\n{LEAST}store: {{url: null}}", "te$am/c.yaml": shared})
    with no_current_folder():
        one = load_experiment(tmp_path / "exp/e.yaml")
    manifests = [str(team / "a.jsonl"), str(tmp_path / "b.jsonl"), "s3://bucket/c"]
    assert [source.manifest for source in one.data.sources] == manifests
    assert one.checkpoints.convert.assets == team / "2024"
    assert one.config_dir == one.code.root == tmp_path / "exp" == Path(one.store.url).parent
    assert one.checkpoint_dir == tmp_path / "exp/runs/a/saves"


@pytest.mark.parametrize(
    ("written", "meant"), [("base@8", "base@8"), ("runs/base@8", "{}/s/runs/base@8"), ("b.yaml@8", "{}/s/b.yaml@8")]
)
def test_init_from_is_a_runs_name_or_a_path_from_the_shared_file(write, tmp_path, written, meant):
    path = write({"e.yaml": f"extends: s/c.yaml\n{LEAST}", "s/c.yaml": f"init_from: {written}", "s/b.yaml": ""})
    assert load_experiment(path).init_from == meant.format(tmp_path)


def test_every_key_that_takes_a_path_is_known():
    def path_keys(model: type[BaseModel], prefix):
        for name, field in model.model_fields.items():
            if re.search("function (_local_path|_location) ", f"{field.annotation} {field.metadata}"):
                yield prefix + name
            is_list = getattr(field.annotation, "__origin__", None) is tuple
            for inner in _models_in(field.annotation):
                yield from path_keys(inner, f"{prefix}{name}.{'N.' if is_list else ''}")

    assert set(path_keys(Experiment, "")) == PATH_KEYS - {"data.sources.N"}


def test_sweeps_overrides_and_lists_of_files(write, tmp_path):
    sweep = "sweep: {trainer.params.lr: [1, 2], trainer.params.seed: [1, 2], data.sources.0: [x.jsonl, y.jsonl]}"
    files = {
        "all.yaml": "[e.yaml, f.yaml]",
        "e.yaml": "extends: s/c.yaml\nname: e\ntrainer: {params: {lr: 3}}\nsweep: {trainer.params.seed: null}",
        "f.yaml": "extends: s/c.yaml\nname: f\nsweep: null",
        "s/c.yaml": f"{LEAST}data: {{sources: [z.jsonl], {DATA}}}\nresources: {{nodes: 2}}\n{sweep}",
    }
    runs = load_experiments([write(files)], ["resources.nodes=3"])
    assert [(one.trainer.params, one.data.sources[0].manifest, one.resources.nodes) for one in runs] == [
        (params, str(tmp_path / f"s/{name}.jsonl"), 3)
        for params, name in [({"lr": 3}, "x"), ({"lr": 3}, "y"), ({}, "z")]
    ]


@pytest.mark.parametrize(
    ("shared", "own", "meant"),
    [
        ("layout: {rolling: a, step: s}", "layout: {pattern: 'b{step}'}", "layout: {pattern: 'b{step}'}"),
        ("layout: {pattern: 'b{step}', complete: c}", "layout: {rolling: a, pattern: null}", "layout: {rolling: a}"),
        ("layout: {rolling: a, step: s}", "layout: {rolling: b}", "layout: {rolling: b, step: s}"),
        ("layout: {rolling: a}", "layout: {step: s}", "layout: {rolling: a, step: s}"),
        ("convert: {dtype: bf16}", "convert: true", "convert: {dtype: bf16}"),
        ("convert: {dtype: bf16}", "convert: false", "convert: false"),
        ("convert: false", "convert: true", "convert: true"),
    ],
)
def test_layout_of_another_kind_replaces_and_true_keeps(write, shared, own, meant):
    files = {"e.yaml": f"extends: c.yaml\n{LEAST}checkpoints: {{{own}}}", "c.yaml": f"checkpoints: {{{shared}}}"}
    write(files | {"one.yaml": f"{LEAST}checkpoints: {{{meant}}}"})
    assert load_experiment("e.yaml") == load_experiment("one.yaml")


@pytest.mark.parametrize(
    ("own", "runs", "warns"),
    [
        ("trainer: {params: {opt: {lr: 3}}}", 1, True),
        ("trainer: {params: null}", 1, True),
        ("trainer: {params: {opt: sgd}}", 1, True),
        ("trainer: {params: {opt: {wd: 3}}}", 2, False),
        ("trainer:\n  params:", 2, False),
        ("trainer: {params: null}\nsweep: null", 1, False),
    ],
)
def test_shared_axis_that_a_later_file_replaces_goes_with_a_warning(write, caplog, own, runs, warns):
    shared = "trainer: {command: [train]}\nsweep: {trainer.params.opt.lr: [1, 2]}"
    assert len(load_experiments([write({"e.yaml": f"extends: c.yaml\nname: a\n{own}", "c.yaml": shared})])) == runs
    assert ("e.yaml:3: this replaces the sweep over trainer.params.opt.lr at c.yaml:2" in caplog.text) == warns


def test_file_that_is_reached_twice_undoes_nothing_and_is_read_once(write):
    files = {"e.yaml": f"extends: [a0.yaml, b0.yaml]\n{LEAST}", "a40.yaml": "resources: {nodes: 1}", "b40.yaml": "{}"}
    for level in range(40):
        files[f"a{level}.yaml"] = files[f"b{level}.yaml"] = f"extends: [a{level + 1}.yaml, b{level + 1}.yaml]\n"
    files["a0.yaml"] += "resources: {nodes: 2}"
    assert load_experiment(write(files)).resources.nodes == 2


@pytest.mark.parametrize(
    ("own", "shared", "said"),
    [
        ("", "resources:\n  nodes: 1\n  mem: 220", "s/c.yaml:3: resources.mem: 220 has no unit"),
        ("resources: {nodes: 1}", "resources:\n  acount: lab", "s/c.yaml:2: resources.acount: unknown key"),
        ("", "\nstore: {url: $UNSET/a}", r"s/c.yaml:2: store.url: \$UNSET is not set"),
        ("", "a: [", "s/c.yaml:1: not valid YAML"),
        ("", "extends:\n- gone.yaml", "s/c.yaml:2: extends: there is no file /.*/s/gone.yaml"),
        ("", "extends: .", "s/c.yaml:1: extends: there is no file"),
        ("", "extends: s3://bucket/a.yaml", "s/c.yaml:1: extends: .* is a URL"),
        ("", "extends: {a: b}", "s/c.yaml:1: extends: name a file"),
        ("", "\nextends: ../e.yaml", "s/c.yaml:2: extends: .* circle: e.yaml extends s/c.yaml extends e.yaml"),
        ("", "- a.yaml", "e.yaml:1: extends: s/c.yaml holds no keys"),
        ("", "extend: a.yaml", r"s/c.yaml:1: extend: unknown key. Did you mean extends\?"),
        ("resources: {extends: a.yaml}", "{}", "e.yaml:4: resources.extends: this is read only at the top level"),
        (
            "resources:\n  mem_per_gpu: 1G",
            "resources:\n  gpus: 1\n  mem: 4G",
            "e.yaml:4: resources: .* mem is set at s/c.yaml:3, and mem_per_gpu is set at e.yaml:5",
        ),
        ("checkpoints: {layout: {rolling: a, pattern: b}}", "{}", "e.yaml:4: .*pattern: unknown key beside rolling"),
        ("", "trainer:\n  entrypoint: a:b", "e.yaml:3: .* entrypoint is set at s/c.yaml:2"),
    ],
)
def test_errors_name_the_file_and_the_line(write, own, shared, said):
    with pytest.raises(InputError, match=f"^{said}"):
        load_experiment(write({"e.yaml": f"extends: s/c.yaml\n{LEAST}{own}", "s/c.yaml": shared}))


@pytest.mark.parametrize(("files", "text"), [(101, ""), (1, "#" * 2**22)], ids=["many", "large"])
def test_too_much_is_refused(write, files, text):
    chain = {f"{number}.yaml": f"extends: {number + 1}.yaml\n{text}" for number in range(files + 1)}
    chain["0.yaml"] = "extends: 1.yaml"
    with pytest.raises(InputError, match="the shared files come to over 100 files, 4 MiB"):
        load_experiment(write(chain))
