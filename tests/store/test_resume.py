import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from runs import COMMAND, TINY, events, in_subprocess, noiseinj, run, table

JOB = [*TINY, "trials=8"]


@pytest.fixture
def whole(finished):
    finished(*JOB, out="whole")
    return Path("whole/results.csv").read_bytes(), events("whole/tensorboard")


def reports(folder="out"):
    return Path(folder, "results.csv").read_bytes(), events(Path(folder, "tensorboard"))


@pytest.mark.slow
def test_more_trials_add_only_the_new_ones(whole, measured):
    run(*JOB, "trials=3")
    run(*JOB, "ridge=0.001", "copies=[3]")  # the same values, spelled differently
    run(*JOB)
    assert len(measured) == len(set(measured)) == 8
    assert reports() == whole
    assert set(run(*JOB, "trials=2").trials) == {2}
    assert len(list(Path("out/trials").iterdir())) == 8


@pytest.mark.parametrize("done", [0, 1, 5])
@pytest.mark.quick_cases(1)
def test_ctrl_c_leaves_a_partial_report(whole, measured, done):
    measured.stop = done
    with pytest.raises(SystemExit, match="130"):
        run(*JOB)
    assert set(table("out/results.csv").trials) == {done}
    run(*JOB)
    assert reports() == whole


def test_another_configuration_is_refused(whole):
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"noise.std was \[0.5\], is now \[1.0\]; seed was 0, is now 1"):
            run(*JOB, "seed=1", "noise.std=1", out="whole")
        Path("whole/run.json").unlink(missing_ok=True)  # the trials alone are enough to refuse it
    assert reports("whole") == whole


@pytest.mark.slow
def test_a_run_that_diverged_at_once_frees_its_folder():
    setting = *TINY, "features_per_sample=1", "solver=sgd", "sgd.steps=20"
    with pytest.raises(SystemExit, match="Lower lr"):
        run(*setting, "sgd.lr=100")
    assert set(run(*setting, "sgd.lr=0.01").trials) == {3}


@pytest.mark.slow
def test_no_verdict_of_other_trials_stays_behind():
    run(*TINY, "verdict=true", "trials=2")
    assert Path("out/verdict.csv").exists()
    run(*TINY)
    assert not Path("out/verdict.csv").exists()


@pytest.mark.slow
def test_a_sweep_overrides_an_earlier_value():
    noiseinj("-m", *TINY, "trials=0", "input_dim=10,12", "out=out")
    assert sorted(table(path).input_dim[0] for path in Path("out").glob("*/results.csv")) == [10, 12]


def test_someone_elses_results_are_not_overwritten():
    Path("results.csv").write_text("mine")
    with pytest.raises(SystemExit, match="not from a run"):
        run(*JOB, out=".")
    assert Path("results.csv").read_text() == "mine"


@pytest.mark.slow
def test_without_out_each_configuration_has_its_own_folder():
    for extra in ("seed=0", "trials=2", "seed=1"):
        noiseinj(*TINY, extra)
    assert len(list(Path("runs").glob("*/results.csv"))) == 2


def test_reports_are_rebuilt_without_training(whole, measured):
    shutil.copytree("whole/trials", "out/trials")
    shutil.copy("whole/run.json", "out")
    noiseinj("report", "out")
    assert reports() == whole
    assert not measured


@pytest.mark.parametrize(
    "damage", [lambda text: text[:200], lambda text: "", lambda text: "\0" * 99, lambda text: "[]"]
)
@pytest.mark.quick_cases(1)
def test_a_damaged_trial_is_recomputed_with_a_notice(whole, measured, capsys, damage):
    path = Path("whole/trials/000002.json")
    path.write_text(damage(path.read_text()))
    run(*JOB, out="whole")
    assert "000002.json is damaged" in capsys.readouterr().err
    assert len(measured) == 1
    assert reports("whole") == whole


def test_a_newer_format_is_left_alone(whole):
    path = Path("whole/trials/000002.json")
    path.write_text(json.dumps({"format": 99}))
    with pytest.raises(SystemExit, match="upgrade"):
        run(*JOB, out="whole")
    assert json.loads(path.read_text()) == {"format": 99}


@pytest.mark.parametrize("room", [0, 4, 9, 14])
@pytest.mark.quick_cases(2)
def test_a_full_disk_loses_no_finished_trial(whole, measured, monkeypatch, room):
    writes = iter(range(room))

    def fsync(descriptor):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        run(*JOB)
    run(*JOB)
    assert len(measured) <= 9
    assert reports() == whole


# Forks a child for each attempt, so that the libraries load once, and kills it at a random line of our code.
KILLER = """
import gc, os, signal, sys
from hydra._internal.hydra import Hydra
from torch_noiseinj import cli
from torch_noiseinj.cli import job
from torch_noiseinj.run import schedule
from torch_noiseinj.report.figures import plots
schedule.LIVE_SECONDS = 0
Hydra.get_mode = lambda *_, **__: None
gc.freeze()
plots.rendered = lambda figure, kind: open("whole/results.png", "rb").read()
for countdown in map(int, sys.argv.pop().split(",")):
    if (child := os.fork()) == 0:
        def trace(frame, event, argument):
            global countdown
            if not frame.f_code.co_filename.endswith(("_util/files.py", "store/folder.py")):
                return None
            if frame.f_code.co_name in ("write_atomically", "add", "commit") and (countdown := countdown - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
        sys.settrace(trace)
        cli.main()
        os._exit(0)
    print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.slow
def test_sigkill_at_ten_random_moments_changes_nothing(whole):
    rng = random.Random(0)
    moments = ",".join(str(rng.randint(1, 120)) for _ in range(10))
    done = subprocess.run([sys.executable, "-c", KILLER, *JOB, "out=out", moments], capture_output=True, text=True)
    assert done.stdout.count(f"status {-signal.SIGKILL}") == 10, done.stderr
    run(*JOB)
    assert reports() == whole


@pytest.mark.slow
def test_two_identical_commands_at_once(whole):
    twins = [subprocess.Popen([*COMMAND, *JOB, "out=out"], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [twin.wait(300) for twin in twins] == [0, 0]
    assert reports() == whole


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        ("hydra/launcher=parallel", "hydra.launcher.n_jobs=2"),
        ("hydra/launcher=local",),
    ],
    ids=lambda x: x[0],
)
def test_shards_end_in_the_report_of_one(whole, launcher):
    in_subprocess("-m", *JOB, *launcher, "shards=2", "shard=range(0,2)", "out=out")
    assert reports() == whole


@pytest.mark.slow
def test_a_multirun_gives_each_job_a_folder_and_merges_its_shards(whole):
    noiseinj(*JOB, "-m", "activation=relu,sign", "shards=2", "shard=0,1", "out=out")
    assert sorted(path.parent.name for path in Path("out").glob("*/run.json")) == ["activation=relu", "activation=sign"]
    assert reports("out/activation=relu") == whole
    found = events("out")
    tags = [set(found[f"activation={name}/tensorboard/none/empirical"]) for name in ("relu", "sign")]
    assert tags[0] == tags[1] != set()


def test_the_slurm_launcher_asks_for_a_gpu_and_requeues(capsys):
    noiseinj("hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    printed = capsys.readouterr().out
    assert all(line in printed for line in ("SlurmLauncher", "gpus_per_node: 1", "max_num_timeout: 20"))
