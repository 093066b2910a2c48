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
from sklearn.datasets import load_breast_cancer, load_diabetes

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
NOT_RUN = "fashion-mnist", "hydra/launcher=", "experiment=fig1 "
HAVE_OWN_TESTS = "architecture.md", "own-loop.md"
SLOW = "sweeps.md", "averaging.md", "own-study.md", "trained-features.md", "commands.md"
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
def check_readme(page, houses, digits, probe):
    assert houses.values("method") == ["dropout", "noise", "none"] and houses.rows.tuned.str.contains("ridge").all()
    assert "Recommended: " in houses.printed and "Expected error on new samples: " in houses.printed
    result = digits.names["result"]
    noise = result.table.set_index("method").loc["noise"]
    assert {noise.level_min, noise.level_max} <= {0.1, 0.3} and (result.table.test_std == 0.3).all()
    assert (result.table.num_features == 200).all() and (result.table.test_error < 0.3).all()
    assert "Recommended: " in digits.printed
    assert probe.names["probabilities"].idxmax(axis=1).tolist() == [0, 1, 2]


@claims("tutorial.md")
def check_tutorial(page, first, diabetes, sweep, latex):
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
        [line for line in lines if re.match("Recommended|  Expected|plain ridge", line)], diabetes
    )
    assert ni.load_model("runs/diabetes/model.npz").predict(load_diabetes(as_frame=True).data).shape == (442,)

    assert sweep.rows.groupby(["activation", "teacher.flip_prob"]).size().tolist() == [9] * 6
    assert sweep.has("results.pdf") and r"\mathbf" in (sweep.folder / "results.tex").read_text()
    cells = [line.split("&") for line in latex.printed.splitlines() if line.startswith("$")]
    assert np.shape(cells) == (3 * 3, 2 + 2 * 3)


@claims("noise-or-dropout.md")
def check_noise_or_dropout(page, contest, classification, regression):
    assert (contest.values("spread"), contest.values("alignment")) == ([1, 10, 100], [0, 1, 2])
    assert list(contest.table("winner_map"))[:3] == ["alignment", "spread", "winner"]
    lines = quoted_lines(page.read_text())
    assert_printed_but_for_numbers(lines[:1], classification)
    assert classification.has("winner_map.png") and (regression.rows.teacher == "relu").all()
    # In each line of a ranking: the strength if there is one, the ridge, the predicted error, and the copies needed.
    ranked = r"\d\. [a-z_ ]+?(?: ([\d.]+))? +([\d.]+) +([\d.]+) +[\d.]+ ± [\d.]+(?:.*\] +(\d+))?"
    quoted = [[float(cell or "nan") for cell in match.groups()] for line in lines if (match := re.match(ranked, line))]
    folders = [predicted_at_full_size(page, start) for start in ("experiment=verdict", "experiment=verdict activation")]
    found = pd.concat(table(folder / "verdict.csv") for folder in folders)
    levels, ridges, errors, copies = np.transpose(quoted)
    np.testing.assert_allclose(found[["level", "ridge"]].T, [np.nan_to_num(levels), ridges], rtol=5e-3)
    np.testing.assert_allclose(found[["test_error_theory_finite", "copies_needed"]].T, [errors, copies], atol=5e-5)


@claims("paper.md")
def check_paper(page, figure_1):
    assert figure_1.values("formulation") == ["augmented", "gaussian"] and figure_1.has("results.pdf")
    rows = table(predicted_at_full_size(page, "experiment=fig1_quick") / "results.csv")
    peaks = rows.loc[rows.groupby("copies").test_error_theory.idxmax()]
    assert len(rows) == 60 and peaks.features_per_sample.tolist() == peaks.copies.tolist() == [1, 2, 3]


@claims("averaging.md")
def check_averaging(page, digits, estimator, synthetic, _):
    by_method = digits.rows.groupby("method").test_copies.agg(list)
    assert by_method.to_dict() == {"none": [0], "noise": [0, 8, math.inf]}
    classifier = estimator.names["classifier"]
    assert classifier.level_ in (1, 2, 4) and classifier.cv_error_ < 0.1
    assert synthetic.values("test_copies") == [0, 8, 60, math.inf]
    quoted = re.findall(r"^\| (?:plain ridge|noise) \|[^|]*\| ([\d.]+) \|", page.read_text(), re.MULTILINE)
    rows = table(predicted_at_full_size(page, "activation=sign") / "results.csv")
    assert [f"{error:.3f}" for error in rows.test_error_theory] == quoted


@claims("cluster.md")
def check_cluster(page, first, finished, more_trials, more_methods):
    assert "0 of 2 trials to do" in finished.printed and finished.rows.equals(first.rows)
    assert more_trials.values("activation") == more_methods.values("activation") == ["tanh"]
    assert more_methods.values("method") == ["dropout", "noise", "none"]
    assert more_methods.rows.query("method != 'dropout'").test_error.tolist() == first.rows.test_error.tolist()


@claims("commands.md")
def check_commands(page, typed, theory, copies, sgd, all_panels, one_panel, no_panels):
    assert typed.rows.groupby("method")["level"].max().to_dict() == {"none": 0, "noise": 0.5, "dropout": 0.3}
    assert typed.folder == Path("runs/first") and typed.values("flip_prob") == [0.1]
    assert theory.rows.test_error.isna().all() and theory.rows.test_error_theory.notna().all()
    assert copies.values("copies") == [1, 2, 4, 8, 16, 32, 64] and copies.rows.tuned.str.contains("ridge").all()
    assert sgd.values("solver") == ["sgd"] and sgd.table("sgd").predicted.notna().any()
    for outcome, expected in ((all_panels, [10, 10, 10, 10]), (one_panel, [10, 40, 60, 60])):
        assert outcome.rows.query("formulation == 'augmented'").groupby("panel").copies.max().tolist() == expected
    assert (no_panels.values("panel"), no_panels.values("activation")) == ([], ["gelu"])
    assert no_panels.rows.query("formulation == 'augmented'").copies.max() == 20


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


@claims("learning-curves.md")
def check_learning_curves(page, digits):
    curves = digits.table("learning_curves")
    assert digits.has("learning_curves.png") and curves[["measured", "predicted"]].notna().all(axis=None)
    sizes = curves.groupby("axis").x.unique()
    assert sizes["samples"][:6].tolist() == [25, 50, 100, 200, 400, 800]
    assert sizes["copies"].tolist() == [1, 2, 4, 8, 16] and curves.quantity.nunique() == 2


@claims("logistic.md")
def check_logistic(page, synthetic, cancer, words):
    assert synthetic.values("loss") == ["logistic"] and synthetic.rows.test_error_theory.notna().all()
    assert cancer.rows.test_log_loss.between(0, math.log(2)).all() and re.search("(5|five).fold", cancer.printed)
    assert not (cancer.folder / "learning_curves.png").exists()
    probabilities = ni.load_model(cancer.folder / "model.npz").predict_proba(load_breast_cancer(as_frame=True).data)
    assert probabilities.shape == (569, 2) and np.allclose(probabilities.sum(axis=1), 1)
    assert words.values("input_dim") == [40] and words.rows.query("method == 'input_dropout'").copies.item() == math.inf


@claims("networks.md")
def check_networks(page, pixels, own_code):
    assert pixels.values("method") == ["noise", "none", "shift"] and pixels.values("features") == ["random"]
    assert own_code.values("method") == ["blur", "none"] and own_code.values("num_features") == [18]
    assert own_code.rows.query("method == 'blur'").level_max.item() in (0.5, 1, 2)


@claims("probe.md")
def check_probe(page, command, python, shots):
    assert command.values("method") == sorted(re.findall(r"^\| `(\w+)` \|", page.read_text(), re.MULTILINE))
    assert (command.values("loss"), command.values("features")) == (["logistic"], ["identity"])
    assert python.names["probabilities"].idxmax(axis=1).tolist() == [0, 1, 2]
    assert shots.values("samples") == [15, 30] and shots.table("recommendation").shots.tolist() == [5, 10]


@claims("own-study.md")
def check_own_study(page, command, python, sizes, label_noise, parts):
    assert command.values("noise_std") == [0, 0.25, 0.5, 1] and command.values("spread") == [30]
    predicted = table(predicted_at_full_size(page, "activation=torch") / "results.csv")  # it needs many inputs
    assert predicted.test_error_theory.notna().sum() == 3 * 4
    assert predicted.groupby("method").test_error_theory.is_monotonic_increasing.all()
    pairs = python.names["result"].tables["pairs"]
    assert pairs.groupby("noise_std").size().to_dict() == {0: 6, 0.5: 6, 1: 6}
    assert sizes.values("train_samples") == [50, 100, 200, 400]
    errors = sizes.rows.groupby("train_samples").test_error.mean()
    assert errors[400] < errors[50] and label_noise.values("label_noise") == [0, 0.1, 0.2, 0.3]
    rows = parts.rows
    np.testing.assert_allclose(rows.bias_theory + rows.variance_theory + 0.1**2, rows.test_error_theory, rtol=1e-6)
    assert rows[["bias", "variance"]].notna().all(axis=None)


@claims("predict.md")
def check_predict(page, houses, command, python, photos, on_photos):
    written, names = table("predictions.csv"), python.names
    assert list(written) == ["id", "prediction"] and written.id.tolist() == list(range(60))
    assert np.corrcoef(written.prediction, table("houses.csv").price)[0, 1] > 0.9
    np.testing.assert_allclose(names["model"].predict(names["frame"]), written.prediction, rtol=1e-6)
    np.testing.assert_allclose(
        names["model"].predict_frame(names["frame"], keep=["id"]).astype(float), written, rtol=1e-6
    )
    classes = table("photo_predictions.csv").prediction
    assert len(classes) == 40 and set(classes) == {"class0", "class1"}


@claims("python.md")
def check_python(page, compared, fitted, probed, looped, predicted, unequal, estimator):
    result, images = compared.names["result"], compared.names["images"]
    assert len(result.table) == 3 * 2 and set(result.table.method) == {"none", "noise", "shift"}
    assert {"method", "level", "ridge"} <= result.recommendation.keys() and result.verdict in compared.printed
    assert isinstance(result.best, ni.SavedModel) and result.best.predict(images[:5]).shape == (5,)

    model, x, y, fit = (fitted.names[name] for name in ("model", "x", "y", "fit"))
    assert model(x).shape == y.shape and model.features(x).shape == (200, 200) and model.F.shape == (100, 200)
    assert [name for name, _ in model.named_parameters()] == ["readout"] and model.F.dtype == torch.float64
    assert fitted.printed.split()[-1] == "cholesky" and 0 < fit.train_error < fit.objective
    assert ((model(x).sigmoid() > 0.5) == (y > 0)).double().mean() > 0.9

    probe = probed.names["probe"]
    assert (probe(images).argmax(1).numpy() == probed.names["labels"]).mean() > 0.8
    assert probed.names["network"] not in probe.modules()
    assert (looped.names["model"](x) - y).square().mean() < 0.8  # it starts at 1

    curve, best, match = (predicted.names[name] for name in ("curve", "best", "match"))
    assert curve.test_error.shape == curve.train_error.shape == (50,) and (np.diff(curve.train_error) > 0).all()
    assert best.copies == 20 and best.level > 0 and best.test_error < curve.test_error.min()
    assert match.ridge.exact and not match.noise.exact and match.ridge.test_error == pytest.approx(match.test_error)
    assert unequal.names["averaged"].noise == pytest.approx(4 * 0.1 * 0.9)

    classifier = estimator.names["classifier"]
    assert classifier.level_ in (0, 0.25, 0.5) and classifier.ridge_ in (1e-3, 1e-2, 1e-1)
    assert classifier.cv_error_ < 0.1


@claims("sweeps.md")
def check_sweeps(page, sweep, merged_again, compared, search):
    assert sweep.table("jobs").job.nunique() == 2 * 2 * 3 and sweep.has(
        "methods=noise,activation=relu,seed=0/results.csv"
    )
    assert sweep.folder == Path("runs/sweep") and merged_again.rows.equals(sweep.rows)
    assert compared.folder == Path("runs/a_or_b") and compared.table("jobs").job.nunique() == 2
    assert search.has("search.png", "search.pdf") and any(search.folder.glob(".launch/*/optimization_results.yaml"))
    assert search.table("jobs").job.nunique() == 20 and search.rows.level.between(0.01, 1).all()
    assert set(search.values("num_features")) <= {100, 300}


@claims("tables.md")
def check_tables(page, houses, digits):
    assert_printed_but_for_numbers(quoted_lines(page.read_text()), houses)
    assert houses.values("bias_std") == [0.5] and houses.rows.test_error_estimated.notna().all()
    assert (houses.folder / "summary.txt").read_text().count("Recommended: ") == 1
    assert houses.rows.test_error_theory.isna().all() and not (houses.folder / "winner_map.csv").exists()
    assert "classification into 10 classes" in digits.printed


@claims("trained-features.md")
def check_trained_features(page, digits, equal, unequal, _, python):
    assert digits.rows.groupby("train_features").size().tolist() == [3, 3]
    assert digits.table("trained").carried_over.notna().any() and "the frozen verdict" in digits.printed
    assert equal.values("spread") == [1] and (unequal.values("spread"), unequal.values("alignment")) == ([100], [0, 2])
    result, network = python.names["result"], python.names["network"]
    assert result.tables["trained"][["frozen_score", "trained_score"]].notna().all(axis=None)
    is_own_network = torch.equal(result.best.network[0].weight.float(), network[0].weight)
    assert is_own_network != result.recommendation["train_features"]


@claims("outputs.md")
def check_outputs(page, python):
    pairs = python.names["result"].tables["pairs"]
    named = "method rival gain gain_low gain_high trials gain_theory gain_theory_finite samples level rival_level"
    assert set(named.split()) <= set(pairs)
    gains = pairs.set_index(["method", "rival", "features_per_sample"]).gain.sort_index()
    assert len(gains["noise", "dropout"]) == 2 and gains["noise", "dropout"].equals(-gains["dropout", "noise"])
    assert (pairs.gain_low <= pairs.gain).all() and (pairs.gain <= pairs.gain_high).all()


@claims("theory.md")
def check_theory(page, ridges, sgd):
    assert len(ridges.values("ridge")) == 8 and ridges.values("activation") == ["relu", "sigmoid"]
    heaviest = ridges.rows.query("ridge == ridge.max()")
    assert (heaviest.test_error_theory_finite > 1.01 * heaviest.test_error_theory).all()
    assert sgd.has("sgd.png") and sgd.values("copies") == [1, 4, math.inf]
    assert sgd.table("sgd")[["measured", "predicted"]].notna().all(axis=None)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name in SLOW))
        for page in PAGES
        if any(examples(page)) and page.name not in HAVE_OWN_TESTS
    ],
    ids=lambda page: page.name,
)
def test_the_examples_give_what_the_page_says(page, small_runs, users_files):
    """A page with examples needs a function in ``CLAIMS``, which takes one argument for each example."""
    CLAIMS[page.name](page, *outcomes_of(page))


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
