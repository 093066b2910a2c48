"""The manual: its examples run, its generated pages are current, and its links lead somewhere."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from runs import TINY, noiseinj
from torch_noiseinj._util.trees import merged
from torch_noiseinj.cli import job
from torch_noiseinj.config.mistyped import known_keys
from torch_noiseinj.config.reference import key_references
from torch_noiseinj.run import comparison
from torch_noiseinj.store.configuration import parse_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These need a download, a large data set or a cluster, or are a full-size figure whose quick version runs.
NOT_RUN = "fashion-mnist", "hydra/launcher=", "experiment=fig1 "
HAVE_OWN_TESTS = "architecture.md", "own-loop.md"
OWN_CODE = """
import torch

def make_network(depth):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.AdaptiveAvgPool1d(depth))

class Blur(torch.nn.Module):
    def __init__(self, sigma):
        super().__init__()
        self.share = sigma / 4

    def forward(self, images):
        return images.lerp(images.roll(1, -1), self.share * torch.rand(len(images), 1, 1, 1).to(images))
"""


def examples(page):
    """A page's commands, each as a list of arguments, and its blocks of Python, in their order."""
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            yield code
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("noiseinj") and not any(part in line for part in NOT_RUN):
                yield shlex.split(line, comments=True)[1:]


def at_a_small_size(keys):
    """Validate the keys of an example, with its sizes cut down so that it takes about a second."""
    tree = parse_config(keys).tree()
    small = {"trials": min(tree["trials"], 2), "trainer": {"steps": 12}, "curve_trials": 1, "baselines": False}
    small |= {"maps": 2} if tree["maps"] or tree["map_axes"] else {}
    if tree["data"]["name"] == "synthetic":
        small |= {"input_dim": 16, "test_samples": 50, "sgd": {"steps": 20}}
        small |= {"features_per_sample": (tree["features_per_sample"] or [])[:3] or None}
    else:
        small |= {
            "num_features": tree["num_features"] or 12,
            "copies": [min(count, 2) if count < np.inf else count for count in tree["copies"]],
        }
    return parse_config(merged(keys, small))


@pytest.fixture
def small_runs(monkeypatch):
    for module in (job, comparison):
        monkeypatch.setattr(module, "parse_config", at_a_small_size)


@pytest.fixture
def users_files(monkeypatch, tmp_path):
    """The files that the manual's examples name."""
    rng = np.random.default_rng(0)
    houses = pd.DataFrame(
        {"id": range(60), "area": rng.uniform(50, 200, 60), "kind": rng.choice(["flat", "villa"], 60)}
    )
    houses.to_csv("new_houses.csv", index=False)
    houses.assign(price=3 * houses.area + rng.normal(0, 20, 60)).to_csv("houses.csv", index=False)
    sentences = [" ".join(rng.choice([f"word{n}" for n in range(40)], 6)) for _ in range(60)]
    pd.DataFrame({"sentence": sentences, "label": ["word1" in each for each in sentences]}).to_csv(
        "subjectivity.csv", index=False
    )
    for number in range(40):
        (folder := Path("photos", f"class{number % 2}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 150 + 100 * (number % 2), (8, 8), np.uint8)).save(folder / f"{number}.png")
    Path("mine.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(examples(page)) and page.name not in HAVE_OWN_TESTS],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, small_runs, users_files):
    names = {}
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
            continue
        if example[0] == "report":  # it may name runs that another page has made
            for folder in filter(lambda name: name.startswith("runs/") and not Path(name).exists(), example[1:3]):
                noiseinj(*TINY, f"out={folder}")
        noiseinj(*example)
    assert names.keys() > {"__builtins__"} or any(Path("runs").rglob("results.csv"))
    assert "classifier" not in names or names["classifier"].cv_error_ < 0.1


def test_the_notebook_runs_and_noise_helps_in_it():
    cells, names = json.loads((ROOT / "docs/example.ipynb").read_text())["cells"], {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    plain = names["result"].table.test_error[0]
    assert names["result"].recommendation["method"] == "noise" and names["error"] < plain
    assert Path("gains.pdf").exists()


def test_every_key_has_a_meaning():
    keys = [key for key in known_keys() if not any(each.startswith(f"{key}.") for each in known_keys())]
    explained = {each.key for each in key_references() if each.meaning.endswith(".")}
    assert len(keys) > 50 and set(keys) - explained == {"data.name", "teacher.name"}  # which data= and teacher= set


def test_the_generated_pages_are_current():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    for name, make_page in script["PAGES"].items():
        assert (script["FOLDER"] / name).read_text() == make_page(), "run python scripts/reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_site_builds_with_every_page_and_no_broken_link():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([ROOT / "scripts/site", "site"], check=True, env=os.environ | {"PATH": path})
    assert len(list(Path("site/docs").rglob("*.html"))) == len(PAGES) - 2
