name: rolling
trainer:
  command: ["{python}", train.py, "--out_dir={checkpoint_dir}"]
  resume_args: [--init_from=resume] # It crashes on this while there is no file.
resources: {nodes: 2}
checkpoints: {layout: {rolling: ckpt.pt}}
