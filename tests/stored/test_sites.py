"""What counts as only another place."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from trainflow.shards.manifest import ShardManifest
from trainflow.stored.sites import Sites, move_source, rebased


def site(project, scratch):
    return SimpleNamespace(
        config_dir=Path(project), run_dir=Path(scratch, "toy"), checkpoint_dir=Path(scratch, "toy/c")
    )


@pytest.mark.parametrize(
    ("old", "new", "is_the_same"),
    [
        ("/no-home/me/lm/vocab.json", "/no-users/u7/my lm/vocab.json", True),
        ("/no-home/me/lm", "/no-users/u7/my lm", True),
        ("--data=/no-lustre/sets/c4", "--data=/no-gpfs/public/c4", True),
        ("/no-a/lib:/no-a/lib64", "/no-b/lib:/no-b/lib64", True),
        ("python train.py --data /no-a/c4 --lr 1", "python train.py --data /no-b/c4 --lr 1", True),
        ("python train.py --data /no-a/c4 --lr 1", "python train.py --data /no-b/c4 --lr 2", False),
        ("/no-a/run.sh --lr 1 --out /no-a/x", "/no-b/run.sh --lr 2 --out /no-b/x", False),
        ("/no-a/run.sh lr=1 /no-a/x", "/no-b/run.sh lr=2 /no-b/x", False),
        ("--train=/no-a/c4", "--valid=/no-b/c4", False),
        ("/no-lustre/sets/c4", "/no-gpfs/sets/pile", False),
        ("/no-home/me/lm/v1/vocab.json", "/no-users/u7/my lm/v2/vocab.json", False),
        ("/usr/bin", "/usr/local/bin", False),  # The old one is here too, so the new one was chosen.
        ("configs/a/model.yaml", "configs/b/model.yaml", False),
        ("{config_dir}/a/vocab.json", "{config_dir}/b/vocab.json", False),
        ("/no-a/c4/index.json", "/no-b/c4/index.json", True),
        ("/no-a/c4/index.json", "/no-b/pile/index.json", False),
        ("/no-a/c4/{0..9}.tar", "/no-b/c4/{0..9}.tar", True),
        ("/no-a/c4/*/train", "/no-b/pile/*/train", False),
        ("/usr/bin/*.tar", "/usr/local/bin/*.tar", False),
        ("https://a.example/gpt2/main/vocab.json", "https://a.example/llama/main/vocab.json", False),
        ("s3://bucket/v1/c4", "s3://bucket/v2/c4", False),
        ("1/3", "2/3", False),
    ],
)
def test_path_has_only_moved(old, new, is_the_same):
    sites = Sites(site("/no-home/me/lm", "/no-scratch/me"), site("/no-users/u7/my lm", "/no-work/u7"))
    assert sites.moved({"key": [old, 1]}, {"key": [new, 2]}) == {"key": [new if is_the_same else old, 1]}


def test_only_whole_folders_are_put_elsewhere():
    roots = [(Path("/p/runs/a"), Path("/scratch/a")), (Path("/p"), Path("/q"))]
    texts = ["/p/runs/a/x", "--in=/p/data", "/p", "/pp/data", "/r/p/data", "{run_dir}/p"]
    assert rebased(texts, roots) == ["/scratch/a/x", "--in=/q/data", "/q", *texts[3:]]


@pytest.mark.parametrize(("sizes", "moves"), [([2, 3, 9], True), ([2, 4, 9], False)])
def test_shards_are_known_by_the_end_of_their_names_and_their_counts(sizes, moves):
    draw = {"shards": ["/old/de/0.tar", "/old/en/0.tar"], "samples": 5}
    plan = {"sources": [{"manifest": "/old/m"}], "segments": [{"step": 1, "sources": [draw]}]}
    manifest = ShardManifest("/new/m", "/new/", ["en/0.tar", "de/0.tar", "fr/0.tar"], np.array(sizes))
    assert move_source(plan, 0, manifest, since_step=0) is moves
    assert draw["shards"] == [f"/{'new' if moves else 'old'}/{language}/0.tar" for language in ("de", "en")]
