import subprocess
import sys

import pytest

from tests.conftest import require
from tests.support import services


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_short_seeded_drill():
    require(services.SLURM_INSTALL, "slurmctld", "slurmdbd", "munged", "mariadbd")
    require(services.MINIO_INSTALL, "minio")
    done = subprocess.run([sys.executable, "-m", "benchmarks.drill", "4", "8"], stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0 and "4 faults" in done.stdout, done.stdout
