"""How the command starts, and how its processes share a machine and a folder."""

import errno
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from filelock import FileLock
from omegaconf import OmegaConf

import torch_noiseinj as ni
from runs import TINY, noiseinj
from torch_noiseinj.cli import overrides
from torch_noiseinj.cli.bad_values import refuse_bad_values
from torch_noiseinj.config import mistyped
from torch_noiseinj.config.choices import BUILT_IN, choices_of
from torch_noiseinj.config.files import CONF, augmentation_defaults
from torch_noiseinj.config.mistyped import known_keys
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.store import folder as store
from torch_noiseinj.store import locking


@pytest.mark.parametrize(
    ("argument", "expected"),
    [("--help", "noiseinj keys"), ("trails=3", "mean trials"), ("noise.sd=1", "mean noise.std")],
)
@pytest.mark.quick_cases(1)
def test_help_and_a_mistyped_key_need_no_torch(argument, expected):
    program = "import atexit, sys; from torch_noiseinj.cli import main; atexit.register(print, sys.modules); main()"
    done = subprocess.run([sys.executable, "-c", program, argument], capture_output=True, text=True)
    assert expected in done.stdout + done.stderr
    assert "'hydra':" in done.stdout and "'torch':" not in done.stdout and "'pydantic':" not in done.stdout


def test_a_bad_value_is_refused_without_torch():
    program = "import atexit, sys; from torch_noiseinj.cli import main; atexit.register(print, sys.modules); main()"
    done = subprocess.run([sys.executable, "-c", program, "activation=rleu"], capture_output=True, text=True)
    assert "relu" in done.stderr and "'hydra':" in done.stdout and "'torch':" not in done.stdout


@pytest.mark.parametrize(
    "argument",
    [
        *(f"{key}={names[0]}e" for key, names in BUILT_IN.items()),
        "activation=rleu",
        "activation=ReLU",
        "methods=[none,noize]",
        "trials=-1",
        "copies=0",
        "ridge=[1,-1]",
        "dropout.rate=1",
        "dtype=half",
    ],
)
@pytest.mark.quick_cases(5)
def test_the_early_refusal_has_the_words_of_the_full_check(argument):
    with pytest.raises(ValueError, match=argument.partition("=")[0].removesuffix("s")) as early:
        refuse_bad_values([argument])
    with pytest.raises(SystemExit) as full:
        noiseinj(argument)
    assert str(full.value) == f"error: {early.value}"


def test_the_early_refusal_lets_every_choice_and_every_good_value_pass():
    for key, names in BUILT_IN.items():
        choices = [name for of_task in METRICS.values() for name in of_task] if key == "metric" else choices_of(key)
        assert set(names) <= {"none", *choices}
        for name in choices:
            refuse_bad_values([f"{key}={name}"])
    good = "copies=[1,inf]", "ridge=tuned", "noise.std=tuned", "activation=torch.tanh", "trials=${seed}", "seed=0,1"
    refuse_bad_values(["trials=-1", *good])
    with pytest.raises(ValueError, match="trials"):
        refuse_bad_values([*good, "trials=-1"])


@pytest.mark.parametrize(
    "argument",
    ["solver=lsqr", "methods=uniform", "features=fourier", "loss=pseudo_huber", "metric=hits", "activation=selu"],
)
def test_a_name_that_somebody_may_have_registered_is_left_to_the_full_check(argument):
    refuse_bad_values([argument])
    with pytest.raises(SystemExit, match=f"unknown .* '{argument.partition('=')[2]}'"):
        noiseinj(argument)


def test_the_files_name_every_key():
    mistyped.refuse_mistyped_keys(
        [f"{key}=1" for key in known_keys() if key != "fingerprints"]
        + ["added.level=1", "added={level:1}", "hydra/launcher=local"]
    )
    tree = OmegaConf.to_container(OmegaConf.load(CONF / "config.yaml"))
    assert (
        augmentation_defaults().keys() <= tree.keys()
        and augmentation_defaults()["tuning"].keys() <= tree["tuning"].keys()
    )


def test_every_public_name_is_there():
    assert all(hasattr(ni, name) for name in [*ni.__all__, "augment", "estimator"])
    assert set(ni.__all__) <= set(dir(ni)) and not hasattr(ni, "nothing")


def test_importing_the_package_needs_no_torch():
    program = "import sys, torch_noiseinj as ni; assert ni.__version__ and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [(["seed=0,1", "copies=range(1,4)"], ["6"]), (["seed=range(99)"], ["16"]), (["hydra.launcher.n_jobs=9"], ["9"])],
)
def test_joblib_gets_no_more_workers_than_jobs(monkeypatch, sweep, expected):
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    arguments, _ = overrides.prepare(["-m", "hydra/launcher=parallel", *sweep])
    assert [each.partition("=")[2] for each in arguments if "n_jobs" in each] == expected


def test_waiting_for_the_lock_is_announced(monkeypatch, capsys):
    monkeypatch.setattr(locking, "QUIET_SECONDS", 0)
    other = FileLock("out/.lock", thread_local=False)
    holder = threading.Thread(target=other.acquire)
    holder.start()
    holder.join()
    threading.Timer(0.5, other.release).start()
    with store.Store(Path("out")).lock():
        assert not other.is_locked
    assert "Waiting for another process that is writing to out" in capsys.readouterr().err


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_flock_is_named(monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(SystemExit, match="the file system of out has no flock"):
        noiseinj(*TINY, "out=out")
