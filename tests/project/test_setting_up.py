"""scripts/activate.sh, with stand-ins for Python that only note how they were called."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UNSUPPORTED = "#!/bin/sh\nexit 1\n"
SUPPORTED = """#!/bin/sh
echo "$@" >> calls
if [ "$2" = venv ]; then cp "$0" .venv/bin/python; fi
"""


@pytest.fixture(autouse=True)
def checkout_with_an_unsupported_venv():
    for folder in ("scripts", ".venv/bin"):
        Path(folder).mkdir(parents=True)
    for name in ("scripts/activate.sh", "setup.cfg", "requirements-dev.txt"):
        shutil.copy(ROOT / name, name)
    for name, code in {"new": UNSUPPORTED, ".venv/bin/python": UNSUPPORTED, "good": SUPPORTED}.items():
        Path(name).write_text(code)
        Path(name).chmod(0o755)


def activate(python):
    return subprocess.run(
        ["bash", "-c", f"PYTHON=./{python} source scripts/activate.sh"], capture_output=True, text=True
    )


def test_an_unsupported_python_is_refused_with_the_remedy():
    done = activate("new")
    assert done.returncode == 1 and "PYTHON=python3.12" in done.stderr and not Path(".venv/.installed").exists()


def test_a_supported_python_replaces_the_environment_once():
    assert activate("good").returncode == activate("good").returncode == 0
    calls = Path("calls").read_text()
    assert calls.count("-m venv --clear") == calls.count("pip install") == 1
