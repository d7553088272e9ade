# Train:            trainflow pretrain experiment.yaml
# See the data:     trainflow plan experiment.yaml
# Change a value:   trainflow pretrain experiment.yaml --set name=wider --set trainer.params.width=192
name: starter

trainer:
  command: ["{python}", train.py]
  params: # train.py's own
    width: 96
    layers: 2
    heads: 4
    lr: 6e-3
    warmup_steps: 16
    log_every: 8

code:
  exclude: [/data/] # each run gets a frozen copy of everything else

resources:
  executor: local
  tasks_per_node: 2
  # On a cluster, for example:
  # executor: slurm
  # nodes: 2
  # gpus_per_node: 2
  # partition: learn
  # time: 1:00:00

data:
  sources:
    - {manifest: data/train/manifest.jsonl, weight: 1}
  samples_per_checkpoint: 1024
  checkpoints: 4
  global_batch_size: 16
  seq_len: 256 # the shards allow this or less
  multi_pass: true

evaluations:
  - name: perplexity
    command: ["{python}", evaluate.py, "{model}", "{config_dir}/data/held-out.tar", "{output_dir}"]

recovery:
  save_signal: SIGUSR1 # what `trainflow save` sends
  hang_timeout: 10m # without it, the limit is learned from the run
  on_divergence: rollback # train.py then skips the batches that it diverged on

# Without this, uploads go to the folder `store` beside this file.
# store: {url: s3://bucket/runs}
