"""The manual: its examples give what their pages say, its generated pages are current, and its links lead somewhere."""

import contextlib
import io
import json
import math
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_breast_cancer

import torch_noiseinj as ni
from runs import TINY, noiseinj, run, table
from torch_noiseinj._util.trees import merged
from torch_noiseinj.cli import job
from torch_noiseinj.config.mistyped import known_keys
from torch_noiseinj.config.reference import key_references
from torch_noiseinj.run import comparison, predict
from torch_noiseinj.store.configuration import parse_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These need a download, a large data set or a cluster, or are a full-size figure whose quick version runs.
NOT_RUN = "fashion-mnist", "hydra/launcher=", "experiment=fig1 ", "experiment=trained"
HAVE_OWN_TESTS = "architecture.md", "own-loop.md"
QUICK = "README.md", "python.md", "paper.md"  # the examples of the other pages run with -m slow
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
    small = {"trials": min(tree["trials"], 2), "trainer": {"steps": 12}, "baselines": False}
    small |= {"maps": 2} if tree["maps"] or tree["map_axes"] else {}
    if tree["data"]["name"] == "function":
        return parse_config(merged(keys, small))
    if tree["data"]["name"] in ("synthetic", "mixture"):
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
    labels = np.arange(48) % 3
    embeddings = rng.normal(size=(48, 6)) + 3 * np.eye(6)[labels]
    np.savez("embeddings.npz", x=embeddings, y=labels, x_new=3 * np.eye(6)[:3])
    Path("mine.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


class Outcome(NamedTuple):
    """What one example gave."""

    printed: str
    names: dict  # the variables of the page's Python, as they were after this example
    folder: Path | None  # of a command's run or sweep
    rows: pd.DataFrame | None  # its results.csv, as that was after this example

    def table(self, name):
        return table(self.folder / f"{name}.csv")

    def has(self, *files):
        return all((self.folder / name).stat().st_size for name in files)

    def values(self, column):
        return sorted(set(self.rows[column].dropna()))


def outcomes_of(page):
    """Run a page's examples in their order."""
    names, outcomes = {}, []
    for example in examples(page):
        if example[0] == "report":  # it may name runs that another page has made
            for folder in filter(lambda name: name.startswith("runs/") and not Path(name).exists(), example[1:3]):
                noiseinj(*TINY, f"out={folder}")
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if isinstance(example, str):
                exec(example, names)
            else:
                noiseinj(*example)
        folders = re.findall(r"--logdir (.*)/tensorboard", output.getvalue())  # the last is that of a whole sweep
        folder = Path(folders[-1]) if folders else None
        outcomes.append(Outcome(output.getvalue(), dict(names), folder, folder and table(folder / "results.csv")))
    return outcomes


def quoted_lines(text):
    """The lines of output that a page quotes."""
    blocks = re.findall(r"```text\n(.*?)```", text, re.DOTALL)
    return [line for block in blocks for line in block.splitlines() if line]


def without_numbers(text):
    return re.sub(r" +", " ", re.sub(r"[-+]?\d[\d,]*(\.\d+)?(e-?\d+)?", "#", text))


def assert_printed_but_for_numbers(lines, outcome):
    assert lines
    for line in lines:
        assert without_numbers(line) in without_numbers(outcome.printed)


def predicted_at_full_size(page, start):
    """Run the page's first command that starts so, at its own size but without training. Return its folder."""
    command = next(each for each in examples(page) if not isinstance(each, str) and " ".join(each).startswith(start))
    folder = Path(f"full{len(list(Path().glob('full*')))}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "parse_config", parse_config)
        patch.setattr(predict, "_curves", lambda *_: [])  # only the figures need them, and they are slow to tune
        run(*command, "trials=0", "maps=0", out=folder)
    return folder


CLAIMS = {}  # by a page's name, a function that checks what the page says of the outcomes of its examples


def claims(name):
    return lambda check: CLAIMS.setdefault(name, check)


@claims("README.md")
def check_readme(page, mixture, houses, digits):
    assert mixture.values("theory") == ["sampled"] and mixture.rows.test_error_theory.notna().all()
    assert houses.values("method") == ["dropout", "noise", "none"] and houses.rows.tuned.str.contains("ridge").all()
    assert "Recommended: " in houses.printed and "Expected error on new samples: " in houses.printed
    rows = digits.names["result"].table
    assert rows.groupby("method").size().to_dict() == {"none": 1, "layer_noise": 2, "layer_dropout": 2}
    assert (rows.num_features == 100).all() and rows.train_features.all() and "Recommended: " in digits.printed
    assert re.findall(r"^(layer_\w+) .*?layer=(\d)", digits.printed, re.MULTILINE) == [
        (method, layer) for layer in "13" for method in ("layer_noise", "layer_dropout")
    ]


@claims("tutorial.md")
def check_tutorial(page, first, cancer, sweep):
    lines = quoted_lines(page.read_text())
    assert first.has("results.png") and "tensorboard --logdir runs/first" in first.printed
    assert_printed_but_for_numbers(lines[:4], first)
    folder = predicted_at_full_size(page, "out=runs/first")
    rows = table(folder / "results.csv")
    assert rows.features_per_sample.nunique() == 15 and set(rows.query("method != 'none'").copies) == {20}
    peaks = rows.loc[rows.groupby("method").test_error_theory.idxmax()].set_index("method")
    assert peaks.features_per_sample["none"] == 1 and peaks.test_error_theory.idxmax() == "none"
    assert "\n".join(lines[3:7]) in (folder / "summary.txt").read_text()

    assert_printed_but_for_numbers(
        [line for line in lines if re.match("Recommended|  Expected|plain ridge", line)], cancer
    )
    assert ni.load_model("runs/cancer/model.npz").predict(load_breast_cancer(as_frame=True).data).shape == (569,)

    assert sweep.rows.groupby(["activation", "teacher.flip_prob"]).size().tolist() == [9] * 6
    assert sweep.has("results.pdf") and r"\mathbf" in (sweep.folder / "results.tex").read_text()


@claims("noise-or-dropout.md")
def check_noise_or_dropout(page, contest, classification):
    assert (contest.values("spread"), contest.values("alignment")) == ([1, 10, 100], [0, 1, 2])
    assert list(contest.table("winner_map"))[:3] == ["alignment", "spread", "winner"]
    lines = quoted_lines(page.read_text())
    assert_printed_but_for_numbers(lines[:1], classification)
    assert classification.has("winner_map.png", "strength_map.png")
    # In each line of a ranking: the strength if there is one, the ridge, the predicted error, and the copies needed.
    ranked = r"\d\. [a-z_ ]+?(?: ([\d.]+))? +([\d.]+) +([\d.]+) +[\d.]+ ± [\d.]+(?:.*\] +(\d+))?"
    quoted = [[float(cell or "nan") for cell in match.groups()] for line in lines if (match := re.match(ranked, line))]
    found = table(predicted_at_full_size(page, "experiment=verdict") / "verdict.csv")
    levels, ridges, errors, copies = np.transpose(quoted)
    np.testing.assert_allclose(found[["level", "ridge"]].T, [np.nan_to_num(levels), ridges], rtol=5e-3)
    np.testing.assert_allclose(found[["test_error_theory_finite", "copies_needed"]].T, [errors, copies], atol=5e-5)


@claims("paper.md")
def check_paper(page, figure_1):
    assert figure_1.values("formulation") == ["augmented", "gaussian"] and figure_1.has("results.pdf")
    rows = table(predicted_at_full_size(page, "experiment=fig1_quick") / "results.csv")
    peaks = rows.loc[rows.groupby("copies").test_error_theory.idxmax()]
    assert len(rows) == 60 and peaks.features_per_sample.tolist() == peaks.copies.tolist() == [1, 2, 3]


@claims("cluster.md")
def check_cluster(page, first, finished, more_trials, more_methods):
    assert "0 of 2 trials to do" in finished.printed and finished.rows.equals(first.rows)
    assert more_trials.values("activation") == more_methods.values("activation") == ["tanh"]
    assert more_methods.values("method") == ["dropout", "noise", "none"]
    assert more_methods.rows.query("method != 'dropout'").test_error.tolist() == first.rows.test_error.tolist()


@claims("commands.md")
def check_commands(page, copies, sweep, merged_again, compared, search):
    assert copies.values("copies") == [1, 2, 4, 8, 16, 32, 64] and copies.rows.tuned.str.contains("ridge").all()
    assert sweep.table("jobs").job.nunique() == 2 * 2 * 3 and sweep.has("differences.csv")
    assert sweep.folder == Path("runs/sweep") and merged_again.rows.equals(sweep.rows)
    assert compared.folder == Path("runs/a_or_b") and compared.table("jobs").job.nunique() == 2
    assert search.has("search.png", "search.pdf") and set(search.values("num_features")) <= {100, 300}
    assert search.table("jobs").job.nunique() == 20 and search.rows.level.between(0.01, 1).all()


@claims("study.md")
def check_study(page, mixture, drawn, own_functions, averaged):
    assert mixture.values("theory") == ["sampled"] and mixture.values("depth") == [2]
    rows = drawn.names["result"].table
    assert rows.groupby("method").test_error_theory.count().to_dict() == {"none": 4, "scaling": 4}
    assert own_functions.values("noise_std") == [0, 0.5, 1] and own_functions.values("theory") == ["closed_form"]
    assert averaged.values("test_copies") == [0, 8, 60, math.inf]
    quoted = re.search(r"^\| predicted \| (.*) \|", page.read_text(), re.MULTILINE)[1].split(" | ")
    rows = table(predicted_at_full_size(page, "activation=sign") / "results.csv")
    assert [f"{error:.3f}" for error in rows.test_error_theory] == quoted


@claims("networks.md")
def check_networks(page, layers, trained, pixels, own_code):
    rows = layers.names["result"].table
    assert rows.groupby("method").layer.nunique().to_dict() == {"none": 0, "layer_noise": 2, "layer_dropout": 2}
    result, network = trained.names["result"], trained.names["network"]
    assert result.tables["trained"][["frozen_score", "trained_score"]].notna().all(axis=None)
    is_own_network = torch.equal(result.best.network[0].weight.float(), network[0].weight)
    assert is_own_network != result.recommendation["train_features"]
    assert pixels.values("method") == ["noise", "none", "shift"] and pixels.values("features") == ["random"]
    assert own_code.values("method") == ["blur", "none"] and own_code.values("num_features") == [18]
    assert own_code.rows.query("method == 'blur'").level_max.item() in (0.5, 1, 2)


@claims("probe.md")
def check_probe(page, command, python, shots):
    listed = re.search("methods are (.*), at", page.read_text())[1]
    assert command.values("method") == sorted(re.findall(r"`(\w+)`", listed))
    assert (command.values("loss"), command.values("features")) == (["logistic"], ["identity"])
    assert python.names["probabilities"].idxmax(axis=1).tolist() == [0, 1, 2]
    assert shots.values("samples") == [15, 30] and shots.table("recommendation").shots.tolist() == [5, 10]


@claims("predict.md")
def check_predict(page, houses, command, python):
    written, names = table("predictions.csv"), python.names
    assert list(written) == ["id", "prediction"] and written.id.tolist() == list(range(60))
    assert np.corrcoef(written.prediction, table("houses.csv").price)[0, 1] > 0.9
    np.testing.assert_allclose(names["model"].predict(names["frame"]), written.prediction, rtol=1e-6)
    np.testing.assert_allclose(
        names["model"].predict_frame(names["frame"], keep=["id"]).astype(float), written, rtol=1e-6
    )


@claims("python.md")
def check_python(page, fitted, probed, predicted, estimator):
    model, x, y, fit = (fitted.names[name] for name in ("model", "x", "y", "fit"))
    assert model(x).shape == y.shape and model.F.dtype == torch.float64
    assert [name for name, _ in model.named_parameters()] == ["readout"]
    assert fitted.printed.split()[-1] == "cholesky" and 0 < fit.train_error < fit.objective
    assert ((model(x).sigmoid() > 0.5) == (y > 0)).double().mean() > 0.9

    probe = probed.names["probe"]
    assert (probe(x).sign() == y).double().mean() > 0.9 and probe.network not in probe.modules()

    curve, best, match = (predicted.names[name] for name in ("curve", "best", "match"))
    assert curve.test_error.shape == (3,) and best.level > 0 and best.test_error < curve.test_error.min()
    assert match.ridge.exact and match.ridge.test_error == pytest.approx(match.test_error)

    classifier = estimator.names["classifier"]
    assert classifier.level_ in (0, 0.25, 0.5) and classifier.ridge_ in (1e-3, 1e-2, 1e-1)
    assert classifier.nested_cv_error_ < 0.1


@claims("tables.md")
def check_tables(page, houses, digits, words):
    assert_printed_but_for_numbers(quoted_lines(page.read_text()), houses)
    assert houses.values("bias_std") == [0.5] and houses.rows.test_error_estimated.notna().all()
    assert digits.has("learning_curves.png") and set(digits.table("forecast").samples / 1797) == {2, 5, 10}
    assert words.values("input_dim") == [40] and words.rows.query("method == 'input_dropout'").copies.item() == math.inf


@claims("theory.md")
def check_theory(page, sgd):
    assert sgd.has("sgd.png") and sgd.values("copies") == [1, 4, math.inf]
    assert sgd.table("sgd")[["measured", "predicted"]].notna().all(axis=None)


@claims("for-a-paper.md")
def check_for_a_paper(page, redrawn, arranged, diabetes, cancer, both):
    assert redrawn.has("results.pdf", "results.tex", "results.md") and "trials to do" not in redrawn.printed
    lines = arranged.printed.splitlines()
    assert np.shape([line.split("&") for line in lines if line.startswith("$")]) == (3, 1 + 2 * 3)
    assert "% For the caption: " in arranged.printed
    header, _, *gains = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    assert header == ["method", "features per sample", "relu", "tanh"] and len(gains) == 2 * 3
    assert sorted(both.rows.test_error) == sorted([*diabetes.rows.test_error, *cancer.rows.test_error])
    merged_table = (both.folder / "results.md").read_text()
    assert merged_table.count("| Diabetes") == merged_table.count("| Breast cancer") == 1


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name not in QUICK))
        for page in PAGES
        if any(examples(page)) and page.name not in HAVE_OWN_TESTS
    ],
    ids=lambda page: page.name,
)
def test_the_examples_give_what_the_page_says(page, small_runs, users_files):
    """A page with examples needs a function in ``CLAIMS``, which takes one argument for each example."""
    CLAIMS[page.name](page, *outcomes_of(page))


@pytest.mark.slow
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
