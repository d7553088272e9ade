# Add this to an experiment file. It needs `pip install 'lm-eval[hf]'`, here or in the Python that the command names.
evaluations:
  - name: harness
    command: ["{python}", -m, lm_eval, --model, hf, --model_args, "pretrained={model}", --device, cpu,
              --include_path, tasks, --tasks, python_keywords, --output_path, "{output_dir}"]
