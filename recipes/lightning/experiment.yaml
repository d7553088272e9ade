name: lightning
trainer:
  command: ["{python}", train.py, --dirpath, "{checkpoint_dir}", --ckpt_path, "{resume_from}", --num_nodes, "{node_count}"]
  # Lightning reads Slurm's variables, so `devices` must equal tasks_per_node.
resources: {nodes: 2, tasks_per_node: 1}
checkpoints: {layout: lightning}
