name: torchtitan
trainer:
  # With GPUs, write `-m, torchtitan.train` in place of without_gpu.py.
  command: ["{python}", without_gpu.py, --module=tiny_llama, --config=tiny_llama, --training.steps=400,
            "--dump_folder={run_dir}/torchtitan", --checkpoint.enable, "--checkpoint.folder={checkpoint_dir}",
            --checkpoint.interval=100, --checkpoint.keep_latest_k=0]
  resume_args: ["--checkpoint.load_step={resume_step}"]
  env: {HF_HUB_OFFLINE: "1", HF_DATASETS_CACHE: "{run_dir}/torchtitan/datasets"}
resources: {nodes: 2}
# The exports are plain weights under torchtitan's names: transformers orders its Llama's rotary rows otherwise.
checkpoints: {layout: dcp}
