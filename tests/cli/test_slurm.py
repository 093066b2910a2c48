"""A real Slurm of one node, on loopback. It needs root, and Debian's slurmctld, slurmd, slurm-client and munge."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd
import pytest

from runs import COMMAND, TINY, run, table

pytestmark = pytest.mark.slurm

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES State=UP
"""
LAUNCHER = ["-m", "hydra/launcher=slurm", "hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=1"]


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)


@contextlib.contextmanager
def started(log, *command):
    with open(log, "wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def cluster():
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.fail(__doc__)
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        for name in ("state", "spool"):
            (home / name).mkdir()
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(SETTINGS.format(host=host, home=home, ports=free_ports()))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(home / "slurm.conf"))

        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(started(home / "munged.log", "munged", "-F", "-f", f"--socket={home}/munge.socket", *files))
        wait_for((home / "munge.socket").exists, "munge")
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(started(home / f"{daemon}.log", daemon, "-D"))
        wait_for(lambda: output("sinfo", "-h", "-o", "%T").strip() == "idle", "the node")
        yield
        output("scancel", "--partition=main")
        wait_for(lambda: not output("squeue", "-h"), "the jobs to end")


def test_shards_end_in_the_result_of_one_process(cluster):
    done = subprocess.run([*COMMAND, *LAUNCHER, *TINY, "shards=2", "shard=0,1", "out=out"], timeout=300)
    assert done.returncode == 0
    assert output("scontrol", "show", "jobs").count("JobState=COMPLETED") >= 1
    pd.testing.assert_frame_equal(table("out/results.csv"), run(*TINY, out="whole"))


def test_a_sweep_ends_in_a_merged_result(cluster):
    assert subprocess.run([*COMMAND, *LAUNCHER, *TINY, "seed=0,1", "out=out"], timeout=300).returncode == 0
    assert set(table("out/results.csv").trials) == {6}


def test_a_job_that_times_out_is_requeued_and_keeps_its_trials(cluster):
    """Once the job has finished a trial, its time limit is cut. Slurm notices within 30 seconds, and signals it."""
    job = ["input_dim=200", "features_per_sample=3", "trials=150", "test_samples=200", "device=cpu"]
    with started("launcher.log", *COMMAND, *LAUNCHER, "hydra.launcher.timeout_min=10", *job, "out=out") as launcher:
        wait_for(Path("out/trials/000000.json").exists, "the first trial")
        job_id = output("squeue", "-h", "-o", "%i").strip()
        output("scontrol", "update", f"JobId={job_id}", "TimeLimit=2")
        wait_for(lambda: "Restarts=1" in output("scontrol", "show", "job", job_id), "the requeue")
        output("scontrol", "update", f"JobId={job_id}", "TimeLimit=10")
        kept = {path: path.stat().st_mtime_ns for path in Path("out/trials").glob("*.json")}
        assert 0 < len(kept) < 150
        assert launcher.wait(900) == 0, Path("launcher.log").read_text()
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    assert "this job is timed-out" in "".join(path.read_text() for path in Path("out/.launch").rglob("*.out"))
    pd.testing.assert_frame_equal(table("out/results.csv"), run(*job, out="whole"))
