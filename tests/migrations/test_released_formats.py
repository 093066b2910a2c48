"""What released versions wrote. Never regenerate it: add a new folder for each format.

``format1`` was written by commit b509208, ``format2`` by 5c3e85e, and ``format3`` by c91a82b. A ``runs.json`` gives
each run's command, and the name of its default folder unless that command has another result today. Between them the
runs draw from every random stream, and cross the edges of the blocks of samples and features.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

import torch_noiseinj as ni
from runs import noiseinj, table
from torch_noiseinj import load_model
from torch_noiseinj.config.mistyped import known_keys

STORED = Path(__file__).parents[1] / "stored"
RUNS = {
    listing.parent / name: details
    for listing in sorted(STORED.glob("*/runs.json"))
    for name, details in json.loads(listing.read_text()).items()
}
each_format = pytest.mark.parametrize("objects", sorted(STORED.glob("*/objects")), ids=lambda path: path.parent.name)


def is_on_given_data(folder):
    return RUNS[folder]["command"].startswith("data=")


def each_of(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: f"{folder.parent.name}-{folder.name}")


# The data of these is cross-validated, or has noise on its labels. Both are done differently today.
BEFORE_FORMAT_3 = [
    folder
    for folder in RUNS
    if folder.parent.name in ("format1", "format2")
    and (is_on_given_data(folder) or "teacher.noise_std" in RUNS[folder]["command"])
]
# Format 3 tuned on given data, and drew its learning curves, in another way.
OUTDATED = [folder for folder in RUNS if folder in BEFORE_FORMAT_3 or is_on_given_data(folder)]
REPORTS = "*.csv", "summary.txt"


def was_judged_by_the_limit(folder):
    """Today every run is judged by the prediction for its own size."""
    record = json.loads((folder / "run.json").read_text())
    return record["format"] < 3 and not record.get("judged_finite")


def assert_same_tables(found, expected):
    paths = list(expected.glob("*.csv"))
    assert paths
    for path in paths:
        stored = table(path)
        if was_judged_by_the_limit(expected):
            stored = stored.drop(columns=["agrees", "diff_agrees"], errors="ignore")
        redrawn = table(Path(found, path.name))[stored.columns]
        if path.name == "verdict.csv":  # earlier releases could give two different models an interval of no width
            claimed_certainty = stored.gain_low == stored.gain_high
            assert not ((redrawn.gain_low > stored.gain) | (redrawn.gain_high < stored.gain)).any()
            for end in ("gain_low", "gain_high"):
                stored[end] = stored[end].mask(claimed_certainty, redrawn[end])
            redrawn["method"] = redrawn.method.str.replace("logistic regression", "ridge")  # as they called it
        stored = stored.replace(
            ": it takes a copy's output to be Gaussian", " of the mean loss over the copies", regex=True
        )
        pd.testing.assert_frame_equal(redrawn, stored, rtol=1e-6)


def copy_data():
    for data in ("format1/houses.csv", "format1/untidy.csv", "format2/reviews.csv", "format2/images.npz"):
        shutil.copy(STORED / data, ".")
    for data in ("visits.csv", "shops.csv", "matrix.npz"):
        shutil.copy(STORED / "format3" / data, ".")


def records_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.suffix in (".json", ".npz")}


@each_of(RUNS)
def test_a_stored_run_opens_whole(folder):
    shutil.copytree(folder, "out", ignore=shutil.ignore_patterns(*REPORTS))
    noiseinj("report", "out")
    assert_same_tables("out", folder)
    may_be_too_good = folder in BEFORE_FORMAT_3 and is_on_given_data(folder)
    assert ("an earlier release made its trials" in Path("out/summary.txt").read_text()) == may_be_too_good


@each_of([folder for folder in RUNS if folder not in OUTDATED])
@pytest.mark.quick_cases(2)
def test_a_stored_run_resumes_to_the_same_numbers(folder):
    name, command = RUNS[folder]["default_folder"], RUNS[folder]["command"].split()
    out = Path("runs", name or "named")
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns(*REPORTS, "000001.json", "model.npz"))
    copy_data()
    margin = json.loads((folder / "run.json").read_text())["config"]["copies_margin"]
    noiseinj(*command, f"copies_margin={margin or 'null'}", *([] if name else [f"out={out}"]))
    assert list(Path("runs").iterdir()) == [out]
    assert_same_tables(out, folder)


@each_of(OUTDATED)
@pytest.mark.quick_cases(4)
def test_a_run_of_an_earlier_procedure_refuses_to_grow(folder):
    shutil.copytree(folder, "out")
    copy_data()
    before = records_in("out")
    old_split = ["data.repeats=same_inputs"] * (folder.name == "shops")  # whose command now splits in another way
    for change in ("trials=3", "num_features=[8,12,140,9]" if folder.name != "words" else "copies=[2,3,inf]"):
        with pytest.raises(
            SystemExit, match=r"cannot be continued or changed, because an earlier release.*another out"
        ):
            noiseinj(change, "out=out", *old_split)
    assert records_in("out") == before


@each_of([STORED / name for name in ("format2/table", "format2/words", "format3/table")])
def test_the_command_of_a_finished_earlier_run_reports_it_again_and_changes_no_record(folder):
    shutil.copytree(folder, "out", ignore=shutil.ignore_patterns(*REPORTS))
    copy_data()
    before = records_in("out")
    noiseinj(*RUNS[folder]["command"].split(), "out=out")
    assert_same_tables("out", folder)
    assert before.items() <= records_in("out").items()


def test_trials_of_two_procedures_are_never_pooled():
    copy_data()
    command = RUNS[STORED / "format2/table"]["command"].split()
    noiseinj(*command)
    for path in [*Path("runs").glob("*/run.json"), *Path("runs").glob("*/trials/*.json")]:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"outdated_by": "cross-validation"}))
    noiseinj(*command)  # which must now take a folder of its own
    merged = ni.load_run(sorted(Path("runs").iterdir())).table
    assert sorted(zip(merged.outdated, merged.trials, strict=True)) == [(False, 2)] * 2 + [(True, 2)] * 2


def test_a_key_that_a_migration_removes_does_not_lock_a_run_out():
    stored = json.loads((STORED / "format2/table/run.json").read_text())
    assert "rules" in stored["config"]["data"] and "data.rules" not in known_keys()
    assert len(ni.load_run(STORED / "format2/table").table) == 2


@each_format
def test_a_stored_model_predicts_as_it_did(objects):
    rows = table(objects.parent / "predictions.csv")
    pickled = pickle.loads((objects / "table_model.pkl").read_bytes())
    for model in (load_model(objects.parent / "table/model.npz"), pickled):
        np.testing.assert_allclose(model.predict(rows), rows.prediction)


@each_format
def test_a_stored_state_dict_loads(objects):
    model, outputs = ni.RandomFeatures(4, 6, "tanh", seed=9), np.load(objects / "outputs.npz")
    model.load_state_dict(torch.load(objects / "state_dict.pt"))
    np.testing.assert_allclose(model(outputs["x"]).detach(), outputs["tanh"])


@each_format
def test_pickled_models_predict_and_refit_as_they_did(objects):
    models, outputs = pickle.loads((objects / "models.pkl").read_bytes()), np.load(objects / "outputs.npz")
    assert len(models) == 9
    for name, model in models.items():
        np.testing.assert_allclose(model(outputs["x"]).detach(), outputs[name])
        model.load_state_dict(model.state_dict())
        model.set_readout(torch.zeros(6))
        ni.fit_ridge(model, outputs["x"], outputs["y"], augmentation=ni.GaussianNoise(0.5), copies=np.inf)
        np.testing.assert_allclose(model(outputs["x"]).detach(), outputs[name], rtol=1e-6, atol=1e-9)


@each_format
def test_a_pickled_network_keeps_its_augmentations(objects):
    network, outputs = torch.load(objects / "network.pt", weights_only=False), np.load(objects / "outputs.npz")
    torch.manual_seed(0)
    np.testing.assert_allclose(network(torch.tensor(outputs["x"])).detach(), outputs["network"], atol=1e-5)


@each_format
@pytest.mark.parametrize(
    ("name", "target", "method"), [("regressor", "y", "predict"), ("classifier", "labels", "decision_function")]
)
def test_pickled_estimators_predict_and_refit_as_they_did(objects, name, target, method):
    estimator, outputs = pickle.loads((objects / "estimators.pkl").read_bytes())[name], np.load(objects / "outputs.npz")
    refitted = clone(estimator).fit(outputs["x"], outputs[target])
    if name == "classifier":  # which is tuned by another score today, and so is refitted at its earlier choice
        refitted.set_params(level=estimator.level_, ridge=estimator.ridge_).fit(outputs["x"], outputs[target])
    else:
        np.testing.assert_allclose(refitted.cv_errors_, estimator.cv_errors_, rtol=1e-5)
    for each in (estimator, refitted):
        np.testing.assert_allclose(getattr(each, method)(outputs["x"]), outputs[name], atol=1e-5)


@pytest.mark.parametrize(("name", "data"), [("words", "reviews.csv"), ("images", "images.npz")])
def test_stored_models_of_words_and_images_predict_as_they_did(name, data):
    folder = STORED / "format2"
    noiseinj("predict", folder / name, folder / data, "--out", "found.csv")
    pd.testing.assert_frame_equal(table("found.csv"), table(folder / f"{name}_predictions.csv"))


@pytest.mark.parametrize(
    ("name", "samples"),
    [("pretrained", "images"), ("bytes", "images"), ("shared", "matrix"), ("headless", None), ("shared.pkl", "matrix")],
)
@pytest.mark.quick_cases(1)
def test_models_whose_inputs_are_now_read_otherwise_predict_as_they_did(name, samples, monkeypatch):
    if name == "pretrained":
        pytest.importorskip("transformers")
    monkeypatch.chdir(STORED / "format2/models")
    outputs, network = np.load("outputs.npz"), torch.nn.Flatten() if name == "bytes" else None
    model = pickle.loads(Path(name).read_bytes()) if "pkl" in name else load_model(f"{name}.npz", network)
    for each in (model, pickle.loads(pickle.dumps(model))):
        found = each.predict(outputs[samples] if samples else "headless.csv")
        np.testing.assert_allclose(found, outputs[name.removesuffix(".pkl")], rtol=1e-5)


@each_format
def test_a_pickle_of_every_public_object_loads(objects):
    stored = pickle.loads((objects / "public.pkl").read_bytes())
    setting = {"activation": "sign", "teacher": stored["teacher"], "samples_per_dim": 2, "features_per_sample": 1.5}
    expected = ni.theory.predict(augmentation=ni.GaussianNoise(0.5), copies=2, ridge=0.1, **setting)
    assert stored["predict"].test_error == pytest.approx(expected.test_error)
    assert stored["fit_sgd"].steps == 5 and stored["fit_ridge"].solver == "cholesky" and stored["tune"].level > 0
    assert stored["own_activation"](np.ones((2, 3))).shape == (2,) and stored["equivalence"].distance > 0
    assert all(
        each is getattr(ni, each.__name__, None) or hasattr(ni.theory, each.__name__) for each in stored["functions"]
    )
    assert all(map(repr, stored.values()))
    for name in {"averaging_model", "trained_model"} & stored.keys():
        assert stored[name].predict(np.zeros((2, 4))).shape == (2,)
    if "augmentations" in stored:
        assert stored["augmentations"](torch.ones(40, 1, 4, 4)).std() > 0
        assert stored["frozen"](np.ones((2, 3))).shape == stored["logistic"].predict(np.ones((2, 3))).shape == (2,)
