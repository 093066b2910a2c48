import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from runs import TINY, run

ROOT = Path(__file__).parents[1]


def imports(folder):
    trees = (ast.parse(path.read_text()) for path in (ROOT / "torch_noiseinj" / folder).glob("*.py"))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return names + [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]


@pytest.mark.parametrize(("folder", "other"), [("fit", "theory"), ("theory", "fit"), (".", "experiment.run")])
def test_fits_and_theory_are_independent(folder, other):
    found = imports(folder)
    assert "numpy" in found
    assert not [name for name in found if name.startswith((f"torch_noiseinj.{other}", "hydra", "tensorboard"))]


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
    program = "from torch_noiseinj.experiment import cli; assert 'site' in cli.CONF.parts; cli.main()"
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    subprocess.run([sys.executable, "-c", program, *TINY, "out=installed"], check=True, env=environment)
    run(*TINY)
    assert Path("installed/results.csv").read_text() == Path("out/results.csv").read_text()
