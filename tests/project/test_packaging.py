import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from runs import TINY, run, table

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_fits_the_theory_and_the_estimators_work_without_hydra_and_tensorboard():
    program = """if True:
        import sys
        sys.modules["hydra"] = sys.modules["tensorboard"] = None  # so that importing either fails
        import torch, torch_noiseinj as ni
        x, noise = torch.randn(20, 3), ni.GaussianNoise(0.5)
        ni.fit_ridge(ni.RandomFeatures(3, 5), x, x[:, 0], augmentation=noise)
        ni.estimator.AugmentedRidgeRegressor(5).fit(x.numpy(), x[:, 0].numpy())
        ni.theory.predict(activation="relu", teacher=ni.Teacher(), samples_per_dim=2, features_per_sample=1, ridge=1)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_wheel_runs_the_same_job_outside_the_checkout():
    for name in ("torch_noiseinj", "conf"):
        shutil.copytree(ROOT / name, Path("source", name))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", "dist", "source"], check=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    shutil.rmtree("source")
    for source, target, pattern in (("conf", "torch_noiseinj/conf", "*.yaml"), ("torch_noiseinj",) * 2 + ("*.py",)):
        assert all(Path("site", target, p.relative_to(ROOT / source)).exists() for p in (ROOT / source).rglob(pattern))
    assert Path("site/torch_noiseinj/__init__.pyi").exists()
    program = "from torch_noiseinj import cli; assert 'site' in cli.command.CONF.parts; cli.main()"
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    subprocess.run([sys.executable, "-c", program, *TINY, "out=installed"], check=True, env=environment)
    run(*TINY)
    assert Path("installed/results.csv").read_text() == Path("out/results.csv").read_text()


@pytest.mark.slow
def test_the_last_commit_installs_from_its_git_url_and_runs_outside_the_checkout():
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--target", "site", f"git+{ROOT.as_uri()}"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    subprocess.run(["site/bin/noiseinj", *TINY, "out=installed"], check=True, env=environment)
    keys = subprocess.run(["site/bin/noiseinj", "keys"], check=True, env=environment, capture_output=True, text=True)
    assert len(table("installed/results.csv")) == 9 and "teacher.flip_prob" in keys.stdout
