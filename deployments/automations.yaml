# `trainflow deploy` applies these. So does: prefect automation create --from-file deployments/automations.yaml
automations:
  - name: "trainflow: mark silent flow runs as crashed"
    description: >-
      A flow whose process or host has died stays Running for ever. This marks one with the tag `trainflow` after four
      missed heartbeats, which lets `reconcile` replace it. A flow that was only cut off sets itself back to Running.
    trigger:
      type: event
      posture: Proactive
      match: {prefect.resource.id: prefect.flow-run.*}
      match_related:
        prefect.resource.role: tag
        prefect.resource.id: prefect.tag.trainflow
      after: [prefect.flow-run.heartbeat]
      expect:
        - prefect.flow-run.heartbeat
        - prefect.flow-run.Completed
        - prefect.flow-run.Failed
        - prefect.flow-run.Cancelled
        - prefect.flow-run.Crashed
        - prefect.flow-run.TimedOut
        - prefect.flow-run.Suspended
        - trainflow.flow-run.ended
      for_each: [prefect.resource.id]
      threshold: 1
      within: 120
    actions:
      - {type: change-flow-run-state, state: CRASHED, message: No heartbeat for two minutes.}
