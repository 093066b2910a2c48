"""A sweep under submitit, when a job dies or Slurm is missing."""

import subprocess
from pathlib import Path

import pytest

from runs import COMMAND, TINY, noiseinj, table

NETWORK = """
import os, signal, time, torch

def network(dies):
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(25)  # submitit gives a dead job 15 seconds to leave a result
    return torch.nn.Identity()
"""


@pytest.mark.slow
def test_the_sweep_waits_for_the_other_jobs_merges_them_and_names_the_dead_one():
    Path("mine.py").write_text(NETWORK)
    keys = ["features=network", "network._target_=mine.network", "+network.dies=true,false", "methods=none"]
    command = [*COMMAND, "-m", "hydra/launcher=local", *TINY, *keys, "out=out"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "1 of 2 jobs died" in done.stderr and "+network.dies=True: see" in done.stderr
    assert table("out/results.csv").trials.tolist() == [3]


def test_a_missing_srun_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match=r"srun is not on the PATH.*hydra/launcher=local"):
        noiseinj("-m", "hydra/launcher=slurm", *TINY, "seed=0,1")
