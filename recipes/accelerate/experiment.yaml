name: accelerate
trainer:
  command: ["{python}", train.py, --output_dir, "{checkpoint_dir}"]
  # Accelerate's own search for the last checkpoint would take a half-written one. `{resume_from}` never does.
  resume_args: [--resume_from_checkpoint, "{resume_from}"]
resources: {nodes: 2}
checkpoints: {layout: accelerate}
