"""A user's program, written against release d90eef9: `python program.py PROJECT`. It prints what it was returned."""

import json
import sys
import time
from pathlib import Path

import torch
from prefect import flow

from flows.base import connected
from flows.evaluate import evaluate
from flows.pretrain import pretrain
from flows.publish import publish
from tasks.convert import convert
from tasks.credentials import Destination
from tasks.plan_shards import plan_shards
from tasks.prepare_runs import plan_runs, prepare_runs
from tasks.prune import prune
from tasks.submit_job import submit_job
from tasks.sync_logs import sync_logs
from tasks.upload import upload, upload_export
from trainflow import store
from trainflow.errors import FlowFailed
from trainflow.jobs.watch import observe
from trainflow.runs.launch import Request, decide

project, returned = Path(sys.argv[1]), {}
config = project / "experiment.yaml"


@flow
def by_hand():
    decision = decide(Request([config]))
    [run] = prepare_runs(decision, plan_runs(decision.launches))
    returned["plan_shards"] = plan_shards(run.experiment.data, 1)
    returned["submit_job"] = submit_job(decision.launches)
    while observe([run.jobs])[0].phase.is_live:
        time.sleep(0.1)
    destination, checkpoint = Destination.of(run), run.scanner().complete()[0]
    returned["upload"] = upload(destination, checkpoint, run.folder)
    returned["upload again"] = upload.submit(destination, checkpoint, run.folder, force=False, wait=False).result()
    returned["convert"] = convert(checkpoint, run.folder, run.experiment.checkpoints.convert, cwd=project)
    returned["upload_export"] = upload_export(destination, checkpoint, returned["convert"], run.folder)
    returned["sync_logs"] = sync_logs(destination, run.folder, run.scanner(), ended=True, retry=False)
    returned["prune"] = prune(run)


with connected():
    by_hand()
returned["publish"] = publish(project / "runs" / "toy")
returned["evaluate"] = evaluate(config, "2")
try:
    pretrain(config)
except FlowFailed as failure:
    returned["pretrain"] = failure.summary
store.save({"w": torch.ones(1)}, project / "w.pt")
returned["store"] = [store.exists(project / "w.pt"), store.load(project / "w.pt")["w"].item()]
print(json.dumps(returned))
