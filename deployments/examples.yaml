# Copy this file, keep what you need, put in your own paths, and apply it:  trainflow deploy my-schedules.yaml
pull: []

deployments:
  - name: hourly
    entrypoint: flows.publish.publish
    work_pool: {name: trainflow}
    parameters: {directory: /scratch/runs/large, to: "s3://bucket/runs"}
    schedules: [{cron: "0 * * * *"}]

  - name: nightly
    entrypoint: flows.evaluate.evaluate
    work_pool: {name: trainflow}
    parameters: {config: /scratch/project/experiment.yaml, checkpoint: all}
    schedules: [{cron: "0 2 * * *", timezone: UTC}]

  - name: nightly
    entrypoint: flows.test_parallel.test_parallel
    work_pool: {name: trainflow}
    parameters:
      working_dir: /scratch/project
      files: ["tests/**/test_*.py"]
      command: [pytest, "{files}"]
      resources: {nodes: 2, gpus_per_node: 8, time: 1h}
    schedules: [{cron: "0 3 * * *", timezone: UTC}]

  # Evaluate each checkpoint of the run `large` as it is published, by `pretrain` or by `publish`.
  - name: on-publish
    entrypoint: flows.evaluate.evaluate
    work_pool: {name: trainflow}
    parameters: {config: /scratch/project/experiment.yaml}
    triggers:
      - type: event
        expect: [trainflow.checkpoint.published]
        match: {prefect.resource.id: trainflow.run.large}
        parameters: {checkpoint: "{{ event.payload.url }}"}
