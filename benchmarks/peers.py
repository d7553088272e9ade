"""Tools that are no dependency, each in a venv under `.tools` that shares this one's packages."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

REQUIREMENTS = {"deepspeed": "deepspeed==0.20.3", "lm_eval": "lm-eval[hf]"}


def python_with(module):
    venv = Path(__file__).parents[1] / ".tools" / module
    python = venv / "bin/python"
    if not any(venv.glob(f"lib/*/site-packages/{module}")):
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        (next(venv.glob("lib/*/site-packages")) / "ours.pth").write_text(sysconfig.get_path("purelib"))
        install = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, "--upgrade", "setuptools", "wheel"], check=True)
        environment = os.environ | {"DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
        subprocess.run([*install, "--no-build-isolation", REQUIREMENTS[module]], check=True, env=environment)
    return python
