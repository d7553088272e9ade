"""The starter's ranks really train here. Three of them, since with two the order of a sum cannot matter."""

import hashlib
import json
import math
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from tests.starter.ranks import OBSERVER, Run
from tests.support.waiting import wait_for
from trainflow import starter
from trainflow.checkpoints import Scanner
from trainflow.config import load_experiment
from trainflow.shards import make_plan

pytestmark = pytest.mark.slow

WORLD_SIZE = 3
SEQ_LEN = 32
SMALL = ["trainer.params.width=32", f"data.seq_len={SEQ_LEN}", "data.global_batch_size=24"]
SMALL += ["data.samples_per_checkpoint=960", "data.checkpoints=2"]
SEGMENT_ENDS = [40, 80]


def digests(manifest):
    found = set()
    for shard in manifest.parent.glob("*.tar"):
        with tarfile.open(shard) as tar:
            found |= {hashlib.md5(tar.extractfile(member).read()[: SEQ_LEN + 1]).hexdigest() for member in tar}
    return found


def saved_tensors(folder):
    import torch
    from torch.distributed.checkpoint import FileSystemReader, load
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata

    entries = FileSystemReader(folder).read_metadata().state_dict_metadata.items()
    tensors = {k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries if type(e) is TensorStorageMetadata}
    with pytest.warns(UserWarning, match="single process"):
        load(tensors, checkpoint_id=folder)
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def mixed_run(root):
    """The starter on a 90/10 mix of its own text and of digits."""
    (root / "digits.txt").write_text("".join(random.Random(0).choices("0123456789", k=60_000)))
    starter.create(root / "digits", root / "digits.txt")
    config = starter.create(root / "project")
    sources = [
        {"manifest": "data/train/manifest.jsonl", "weight": 90},
        {"manifest": "../digits/data/train/manifest.jsonl", "weight": 10},
    ]
    experiment = load_experiment(config, [*SMALL, f"data.sources={json.dumps(sources)}"])
    plan = make_plan(experiment.data, WORLD_SIZE).to_json()
    assert [segment["step"] for segment in plan["segments"]] == SEGMENT_ENDS
    return Run(config.parent, root / "undisturbed", plan, dict(experiment.trainer.params))


def has_handler(process, number):
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(caught, 16) >> (number - 1) & 1


# One test for each training run: under xdist, tests that shared a fixture would each train it again.
def test_interrupted_run_trains_the_same_samples_to_the_same_weights(tmp_path):
    undisturbed = mixed_run(tmp_path)
    undisturbed.train()
    assert undisturbed.steps() == SEGMENT_ENDS
    trained = [digest for _, _, batch in undisturbed.samples() for digest in batch]
    minority = digests(tmp_path / "digits/data/train/manifest.jsonl")
    assert Counter(digest in minority for digest in trained) == {False: 1728, True: 192}
    assert len({digest for digest in trained if digest in minority}) == 192

    disturbed = replace(undisturbed, folder=tmp_path / "disturbed")
    disturbed.train({23: ["SIGUSR1"], 40: ["SIGUSR1"], 57: ["SIGUSR1", "SIGTERM", "SIGTERM"]})
    assert disturbed.steps() == [23, 40, 57]
    assert disturbed.output().count("saved") == 3

    half_written = disturbed.checkpoints / "step-80" / "__7_0.distcp"
    half_written.parent.mkdir()
    half_written.write_text("left by an attempt with more ranks")
    disturbed.train()
    assert not half_written.exists()

    assert disturbed.samples() == undisturbed.samples()
    assert saved_tensors(disturbed.checkpoints / "step-80") == saved_tensors(undisturbed.checkpoints / "step-80")


def test_starter_goes_from_an_early_signal_to_a_model_that_transformers_loads(tmp_path):
    config = starter.create(tmp_path / "project")
    experiment = load_experiment(config, SMALL)
    run = Run(config.parent, tmp_path / "run", make_plan(experiment.data, 1).to_json(), dict(experiment.trainer.params))

    with run.started(["train.py"]) as (rank,):
        wait_for(lambda: has_handler(rank, signal.SIGTERM) and has_handler(rank, signal.SIGUSR1), "the handlers")
        os.kill(rank.pid, signal.SIGTERM)
        run.finish([rank])
    assert run.steps() == [1]

    run.train()
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run.output())]
    assert losses[-1] < losses[0] - 2

    finished = run.output()
    with run.started(["-c", OBSERVER]) as ranks:
        run.finish(ranks)
    assert run.output() == finished

    check_export(run, experiment, tmp_path)


def check_export(run, experiment, root):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from trainflow.convert import export_checkpoint

    checkpoint = Scanner(run.checkpoints).complete()[-1]
    export = export_checkpoint(checkpoint, root / "export", experiment.checkpoints.convert)
    shutil.rmtree(run.checkpoints)
    values = {"python": sys.executable, "model": export, "config_dir": run.project, "output_dir": root}
    subprocess.run([part.format(**values) for part in experiment.evaluations[0].command], cwd=run.project, check=True)
    metrics = json.loads((root / "metrics.json").read_text())

    model, report = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    with tarfile.open(run.project / "data/held-out.tar") as tar:
        tokens = torch.tensor([list(tar.extractfile(member).read()[: SEQ_LEN + 1]) for member in tar])
    with torch.inference_mode():
        assert metrics["perplexity"] == pytest.approx(math.exp(model(tokens, labels=tokens).loss), rel=1e-4)

    tokenizer = AutoTokenizer.from_pretrained(export)
    text = "def größe(x) :\n\treturn  '<0x41>' # 字"
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert (len(tokenizer), tokenizer.eos_token_id) == (256, 0)
