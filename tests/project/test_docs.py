import json
import re
from pathlib import Path

import pytest

from torch_noiseinj.config.mistyped import known_keys

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_python_examples_run():
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL), {}
    exec("\n".join(blocks), names)
    assert names["classifier"].cv_error_ < 0.1


def test_the_readmes_example_runs():
    (block,), names = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL), {}
    exec(block.replace("test_std=0.3", "test_std=0.3, trials=2, learning_curves=False"), names)
    assert names["result"].table.method.tolist() == ["none", "noise"]


@pytest.mark.slow
def test_the_notebook_runs_and_noise_helps_in_it():
    cells, names = json.loads((ROOT / "docs/example.ipynb").read_text())["cells"], {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    plain = names["result"].table.test_error[0]
    assert "Recommended: noise" in names["result"].verdict and names["error"] < plain
    assert Path("gains.pdf").exists()


def test_every_key_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    keys = known_keys()
    keys = [key for key in keys if not key.endswith(".name") and not any(each.startswith(f"{key}.") for each in keys)]
    assert len(keys) > 50
    assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
