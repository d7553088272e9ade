name: hf-trainer
trainer:
  # The Trainer's own search for the last checkpoint would take a half-written one. `{resume_from}` never does.
  command: ["{python}", train.py, --output_dir, "{checkpoint_dir}", --resume_from_checkpoint, "{resume_from}"]
resources: {nodes: 2}
checkpoints: {layout: hf}
