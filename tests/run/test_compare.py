import pickle
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from PIL.Image import fromarray
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import torch_noiseinj as ni
from runs import events, run

QUICK = {"copies": 2, "trials": 2, "learning_curves": False, "device": "cpu"}
RNG = np.random.default_rng(0)
X = RNG.normal(50, 10, (60, 3))
Y = np.where(X[:, 0] + RNG.normal(0, 5, 60) > 50, 7, 3)
IMAGES = torch.tensor(RNG.random((60, 1, 6, 6)) + 0.5 * (Y == 7)[:, None, None, None]).float()


@pytest.mark.parametrize("name", ["table", "arrays"])
@pytest.mark.quick_cases(1)
def test_compare_gives_the_numbers_of_the_command_line(name):
    frame = pd.DataFrame(X.round(3), columns=list("abc")).assign(y=Y)
    frame.to_csv("t.csv", index=False)
    np.savez("t.npz", x=X, y=Y)
    keys = ["data.path=t.csv", "data.target=y"] if name == "table" else ["data.path=t.npz", "data.scaling=each"]
    keys += [f"{key}={value}" for key, value in QUICK.items()]
    expected = run(f"data={name}", *keys, "num_features=20", "methods=[none,noise]", "tuning.std=[0.25,1]", "seed=3")
    before, file = set(Path().rglob("*")), keys[0].partition("=")[2]
    for methods, tuning in [({"noise": ni.GaussianNoise([0.25, 1])}, {}), (["noise"], {"std": np.array([0.25, 1])})]:
        samples = (frame, "y") if name == "table" else (X, Y)
        result = ni.compare(*samples, methods, num_features=20, seed=3, tuning=tuning, name=file, **QUICK)
        pd.testing.assert_frame_equal(result.table.drop(columns="note"), expected.drop(columns="note"))
    assert set(Path().rglob("*")) == before
    assert ni.load_run("out").table.equals(expected)
    assert result.best.predict(samples[0]).tolist() == ni.load_run("out").best.predict(samples[0]).tolist()


def test_a_network_a_dataset_a_function_and_a_corruption(capsys):
    matplotlib.use("agg")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    state, train = torch.get_rng_state(), TensorDataset(IMAGES[:40], torch.tensor(Y[:40]))
    methods = {"inverted": ni.Sometimes(torch.neg), "shift": ni.Shift([0, 1]), "dropped": nn.Dropout(0.1)}
    settings = {
        "features": ni.FrozenFeatures(network),
        "test": (IMAGES[40:], Y[40:]),
        "corruptions": {"negative": torch.neg},
    }
    result = ni.compare(train, methods=methods, out="out", **settings, **QUICK)
    assert torch.equal(torch.get_rng_state(), state) and network.training and not network[1].num_batches_tracked
    errors = result.table.query("corruption == 'negative'").set_index("method").test_error
    assert errors["inverted"] == 0 < errors["none"]
    assert "Recommended for negative: inverted" in result.verdict and "2/2" in capsys.readouterr().err
    for model in (result.best, pickle.loads(pickle.dumps(result.best)), ni.load_run("out", network).best):
        assert model.predict(IMAGES[40:]).tolist() == Y[40:].tolist()
    with pytest.raises(ValueError, match="Give it again"):
        ni.load_run("out").best.predict(IMAGES)
    (legend,) = result.plot("robustness").legends
    assert [text.get_text().split(",")[0] for text in legend.texts] == ["plain ridge", *methods]
    assert len(result.plot().axes) == 4


def test_texts_are_augmented_and_groups_kept_together():
    texts = [f"{'good' if label == 7 else 'bad'} film {number}" for number, label in enumerate(Y)]

    def counts(batch):
        return torch.tensor([[text.count("good"), text.count("bad"), len(text)] for text in batch]).float()

    shout = {"shout": lambda batch: [text.upper() for text in batch]}
    result = ni.compare(texts, Y, shout, features=counts, groups=np.arange(60) // 3, **QUICK)
    assert result.table.test_error[0] == 0 < result.table.test_error[1] and "by group" in result.verdict
    assert result.best.predict(["a much longer text, which is about a good film", "bad"]).tolist() == [7, 3]
    with pytest.raises(ValueError, match="noise perturbs numbers"):
        ni.compare(texts, Y, ["noise"], features=counts)


@pytest.mark.parametrize(
    ("arguments", "keys", "message"),
    [
        ((X,), {}, "needs the targets"),
        ((X, Y[1:]), {}, "60 samples"),
        ((X, Y, [ni.Dropout(0.1)]), {}, "a dict from names"),
        ((X, Y, {"a": ni.Chain(ni.GaussianNoise([1, 2]), ni.Dropout([0.1, 0.2]))}), {}, "one list of strengths"),
        ((X, Y), {"trails": 3}, "did you mean trials"),
        ((X, Y), {"test": X}, "a pair"),
        ((X, Y), {"features": ni.RandomFeatures(3, 4)}, "set num_features"),
        (([f"w{row}" for row in range(60)], Y), {}, "no word occurs in 2 rows"),
    ],
)
def test_bad_arguments_are_named(arguments, keys, message):
    with pytest.raises(ValueError, match=message):
        ni.compare(*arguments, **keys)


@pytest.mark.slow
def test_the_share_of_wrong_classes_is_predicted_on_clean_test_inputs_only():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=4000)
    x = 0.3 * rng.normal(size=(4, 30))[y] + rng.normal(size=(4000, 30))
    settings = {"features": "identity", "ridge": 0.1, "copies": 2, "trials": 6, "baselines": False, "out": "out"}
    result = ni.compare(x, y, {"noise": ni.GaussianNoise(1)}, test_std=[0, 1], curve_trials=None, **settings)
    curves = result.tables["learning_curves"].dropna(subset="predicted")
    assert len(curves) == 2 * 4 and curves.chart.nunique() == 1
    assert ((curves.predicted - curves.measured).abs() < 4 * curves.measured_se).all()
    for side in ("theory", "empirical"):
        assert "learning_curves/test_std_0/test_error_vs_samples" in events("out/tensorboard")[f"noise std=1/{side}"]


def test_the_summary_says_how_far_the_learning_curves_prediction_is_off():
    result = ni.compare(*load_digits(return_X_y=True), [], num_features=200, ridge=1e-2, trials=3, baselines=False)
    curves = result.tables["learning_curves"].dropna(subset="predicted")
    said = float(result.summary.partition("the predicted error is at most ")[2].partition("%")[0])
    gaps = abs(curves.predicted - curves.measured)
    assert said / 100 in [pytest.approx((gaps / curves[base]).max(), abs=1e-3) for base in ("measured", "predicted")]


def test_inputs_in_another_unit_are_warned_of(capsys):
    settings = {"features": nn.Flatten(), **QUICK}
    pixels = (IMAGES * 170).round()
    result = ni.compare(pixels[:40], Y[:40], {}, test=(pixels[40:] / 255, Y[40:]), test_std=[0, 0.2], **settings)
    assert "the test samples run from" in result.verdict and "test_std=0.2 is next to nothing" in result.verdict
    with pytest.warns(UserWarning, match="the new samples run from"):
        result.best.predict(pixels / 255)
    with pytest.warns(UserWarning, match="without their normalisation"):
        ni.compare(4 * IMAGES - 3, Y, {}, data="images", **settings)
    assert "Warning" not in ni.compare(pixels, Y, {}, data="images", test_std=[0, 0.2], **settings).verdict


def test_pillows_images_are_images_and_one_sample_is_predicted():
    pixels = (IMAGES[:, 0] * 170).byte().numpy()
    results = [ni.compare(x, Y, {}, out=f"out{i}", **QUICK) for i, x in enumerate([pixels, [*map(fromarray, pixels)]])]
    assert results[0].table.equals(results[1].table)
    assert ni.load_model("out1").predict(pixels[3]).tolist() == [results[0].best.predict(pixels)[3]]


def test_levels_for_each_column_and_randomness_outside_the_seed_are_pointed_out(capsys):
    rng = np.random.default_rng(0)
    methods = {"columns": ni.GaussianNoise(np.ones(3)), "own": lambda x: x + torch.tensor(rng.normal(size=x.shape))}
    ni.compare(X, Y, methods, features="identity", **QUICK)
    printed = capsys.readouterr()
    assert "columns has an array of strengths" in printed.out and "the seed does not control own" in printed.err


def test_a_built_in_augmentation_gets_the_same_theory_however_it_is_passed():
    keys = {"input_dim": 20, "features_per_sample": [0.5, 2], "copies": 3, "trials": 2, "test_samples": 50}
    columns = ["ridge", "test_error", "test_error_theory", "test_error_theory_finite"]
    fixed = {"noise": {"std": 0.5}, "noise_dropout": {"std": 0.5}}
    named = ni.compare(methods=list(fixed), ridge="tuned", test_std=[0, 0.3], **fixed, **keys).table
    objects = {"noise": ni.GaussianNoise(0.5), "both": ni.NoiseDropout(0.5, named.dropout_rate.max())}
    passed = ni.compare(methods=objects, ridge="tuned", corruptions={"blur": ni.GaussianNoise(0.3)}, **keys).table
    assert named.test_error_theory.notna().all()
    np.testing.assert_allclose(passed[columns], named[columns], rtol=1e-6)

    listed = ni.compare(methods=["noise"], noise={"std": [0.1, 0.7, 3]}, **keys).table.query("method == 'noise'")
    tuned = ni.compare(methods={"n": ni.GaussianNoise([0.1, 0.7, 3])}, **keys).table.query("method == 'n'")
    best = listed.loc[listed.groupby("features_per_sample").test_error_theory_finite.idxmin()]
    np.testing.assert_allclose(tuned[["level", *columns]], best[["level", *columns]], rtol=1e-6)


def test_a_subclass_needs_only_draw_and_perturb_and_gets_the_sampled_theory():
    class Uniform(ni.Augmentation):
        def draw(self, shape, device, generator):
            return torch.rand(shape, device=device, generator=generator) - 0.5

        def perturb(self, values, draw):
            return values + self.level * draw

    class Louder(ni.GaussianNoise):
        def perturb(self, values, draw):
            return super().perturb(values, 2 * draw)

    keys = {"input_dim": 20, "features_per_sample": 1, "copies": 3, "trials": 2, "test_samples": 200}
    rows = ni.compare(methods={"uniform": Uniform([1e-9, 2]), "louder": Louder(0.5)}, **keys).table
    assert rows.theory.tolist() == ["closed_form", "sampled", "sampled"]
    assert rows.level[1] == 2 and rows.test_error[1] < rows.test_error[0]  # at the interpolation peak
