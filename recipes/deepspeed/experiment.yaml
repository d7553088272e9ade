name: deepspeed
trainer:
  command: ["{python}", -m, torch.distributed.run, "--nnodes={node_count}", "--node-rank={node_rank}",
            "--master-addr={master_addr}", "--master-port={master_port}", --nproc-per-node=1,
            train.py, --save_dir, "{checkpoint_dir}"]
# One task a node: torchrun starts the ranks. With GPUs, set gpus_per_node and --nproc-per-node alike.
resources: {nodes: 2, tasks_per_node: 1}
checkpoints: {layout: deepspeed, convert: {dtype: bf16}}
