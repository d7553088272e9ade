# `trainflow deploy` applies this file. So does Prefect itself, once the work pool exists:
#   prefect work-pool create trainflow --type process
#   prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml
name: trainflow

pull: [] # The flows come from the worker's own installation.

# Each is FLOW/trainflow, by which programs start it. The UI's lists show the second part, so a tag gives the first.
deployments:
  # These four have no concurrency limit: a server restart can cost a run its slot, and Prefect then crashes it.
  - name: trainflow
    entrypoint: flows.pretrain.pretrain
    work_pool: {name: trainflow}
    tags: [trainflow, pretrain]
  - name: trainflow
    entrypoint: flows.evaluate.evaluate
    work_pool: {name: trainflow}
    tags: [trainflow, evaluate]
  - name: trainflow
    entrypoint: flows.publish.publish
    work_pool: {name: trainflow}
    tags: [trainflow, publish]
  - name: trainflow
    entrypoint: flows.test_parallel.test_parallel
    work_pool: {name: trainflow}
    tags: [trainflow, test-parallel]

  - name: trainflow
    entrypoint: flows.reconcile.reconcile
    work_pool: {name: trainflow}
    tags: [trainflow, reconcile]
    schedules: [{interval: 60, slug: each-minute}]
    # A worker that was away must not start every missed run at once. More than one, because a run that is killed
    # keeps its slot for five minutes.
    concurrency_limit: {limit: 3, collision_strategy: CANCEL_NEW}
