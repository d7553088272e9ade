"""Tools that are no dependency, each in a venv under `.tools` that shares this one's packages."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

# The arguments of each `pip install`. The last brings the module itself, so a broken install is taken up again.
REQUIREMENTS = {
    "deepspeed": [["deepspeed==0.20.3"]],
    "lm_eval": [["lm-eval[hf]"]],
    # Its full list has tools that it does without, and packages that could ask for a GPU's torch.
    "torchtitan": [
        ["datasets==4.7.0", "einops", "tensorboard", "tyro==1.0.17"],
        ["--no-deps", "spmd_types==0.2.3", "torch_checkpointing==0.1.1", "torchdata==0.11.0"],
        ["--no-deps", "torchtitan==0.3.0"],
    ],
}


def python_with(module):
    venv = Path(__file__).parents[1] / ".tools" / module
    python = venv / "bin/python"
    if not any(venv.glob(f"lib/*/site-packages/{module}")):
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        (next(venv.glob("lib/*/site-packages")) / "ours.pth").write_text(sysconfig.get_path("purelib"))
        install = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, "--upgrade", "setuptools", "wheel"], check=True)
        environment = os.environ | {"DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
        for arguments in REQUIREMENTS[module]:
            subprocess.run([*install, "--no-build-isolation", *arguments], check=True, env=environment)
    return python
