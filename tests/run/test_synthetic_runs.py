import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

import torch_noiseinj as ni
from runs import TINY, events, hparams, noiseinj, run, source_of, table
from torch_noiseinj import cli
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.augment import make_augmentation
from torch_noiseinj.config import files
from torch_noiseinj.data import Size

ALL_METHODS = "methods=[none,noise,dropout,inverted_dropout,input_dropout]"


def test_each_measurement_is_a_real_fit_on_shared_data():
    rows = run(*TINY, ALL_METHODS, "copies=[1,3]", "teacher=relu", "teacher.noise_std=0.1", "seed=4")
    assert len(rows) == 3 + 4 * 2 * 3
    errors = np.zeros((len(rows), 3, 2))
    for index in range(3):
        seed = derive_seed(4, Stream.TRIAL, index)
        data = source_of().at({"noise_std": 0.1}).split(seed, Size(20, 40, 2))
        for row in rows.itertuples():
            model = ni.RandomFeatures(20, row.num_features, seed=seed)
            augmentation = make_augmentation(row.method, row.level)
            fit = ni.fit_ridge(model, data.x, data.y, augmentation=augmentation, copies=row.copies, seed=seed)
            errors[row.Index, index] = (fit.train_error, (model(data.x_test) - data.y_test).square().mean().item())
    np.testing.assert_allclose(rows[["train_error", "test_error"]], errors.mean(1), rtol=1e-7)
    np.testing.assert_allclose(rows[["train_error_se", "test_error_se"]], errors.std(1, ddof=1) / 3**0.5, rtol=1e-6)
    differences = errors[3:, :, 1] - np.tile(errors[:3, :, 1], (8, 1))
    np.testing.assert_allclose(rows.test_error_diff[3:], differences.mean(1), rtol=1e-6)
    np.testing.assert_allclose(rows.test_error_diff_se[3:], differences.std(1, ddof=1) / 3**0.5, rtol=1e-6)
    assert json.loads(Path("out/trials/000000.json").read_text())["environment"]["torch"] == torch.__version__


@pytest.mark.parametrize(
    "task",
    [
        ("teacher.flip_prob=0.1", "activation=sign"),
        pytest.param(("teacher=relu", "teacher.noise_std=0.1"), marks=pytest.mark.slow),
    ],
)
@pytest.mark.quick_cases(1)
def test_measurements_agree_with_the_theory_at_400_inputs(task):
    size = "input_dim=400", "samples_per_dim=1", "features_per_sample=[0.25,0.75,1.5]", "test_samples=2000"
    rows = run(*task, *size, ALL_METHODS, "copies=[2,4]", "ridge=[1e-2,1]", "trials=12")
    close = [
        (rows[name] - rows[f"{name}_theory"]).abs() <= 3 * rows[f"{name}_se"] + 0.03 * rows[f"{name}_theory"] + 1e-3
        for name in ("train_error", "test_error")
    ]
    assert (close[0] & close[1]).groupby(rows.method).mean().min() >= 0.95
    assert rows.agrees.tolist() == (close[0] & close[1]).tolist()


@pytest.mark.parametrize(
    "task",
    [("activation=sign", "ridge=0.03"), ("teacher=relu", "teacher.noise_std=0.1", "ridge=0.1")],
    ids=["sign", "relu"],
)
@pytest.mark.slow
def test_paired_differences_are_the_predicted_ones(task, capsys):
    """In standard errors alone, which resolve gaps that the 3% of the agreement rule would hide."""
    size = "input_dim=200", "samples_per_dim=1.5", "features_per_sample=[0.5,1]", "test_samples=2000", "trials=60"
    strengths = "noise.std=0.3", "dropout.rate=0.05", "inverted_dropout.rate=0.05", "input_dropout.rate=0.1"
    everything = run(*task, *size, *strengths, ALL_METHODS, "copies=4")
    plain = everything.query("method == 'none'").set_index("features_per_sample").test_error_theory
    rows = everything.query("method != 'none'")
    predicted = rows.test_error_theory - plain[rows.features_per_sample].to_numpy()
    np.testing.assert_allclose(rows.test_error_diff_theory, predicted, rtol=1e-6)
    assert ((rows.test_error_diff - predicted).abs() < 4 * rows.test_error_diff_se).all()
    assert (4 * rows.test_error_diff_se < 0.03 * rows.test_error_theory).all()
    assert (predicted.abs() > 4 * rows.test_error_diff_se).any()  # so a prediction of "no difference" would fail
    assert rows.diff_agrees.all()
    assert "8 of 8 paired differences" in capsys.readouterr().out


def test_paired_differences_that_disagree_are_named():
    rows = run("input_dim=2", "samples_per_dim=50", "features_per_sample=1", "copies=2", "trials=8")
    assert rows.diff_agrees.tolist()[1:] == [False, False]
    assert "outside: noise std=0.5, minus none: " in ni.load_run("out").summary


@pytest.mark.slow
def test_the_formulations_agree_with_the_theory():
    size = "input_dim=200", "features_per_sample=[0.4,1.2]", "test_samples=2000", "trials=12", "ridge=1e-2"
    rows = run(*size, "teacher=relu", "formulation=[augmented,gaussian,limiting]", "copies=[3,inf]")
    assert rows.groupby("formulation").size().to_dict() == {"augmented": 10, "gaussian": 10, "limiting": 4}
    assert rows.agrees.mean() >= 0.95
    assert rows.test_error.is_unique


def test_points_that_disagree_are_named():
    rows = run("input_dim=2", "samples_per_dim=50", "features_per_sample=1", "copies=2", "trials=8")
    assert not rows.agrees.any()
    assert "outside: noise std=0.5: test_error" in ni.load_run("out").summary


def test_no_trials_gives_the_theory_alone():
    rows = run("trials=0", "input_dim=1e6", "methods=dropout", "ridge=log:1e-3:1:4", "copies=[lin:1:2:5,inf]")
    assert sorted(set(rows.ridge)) == [1e-3, 1e-2, 0.1, 1]
    assert sorted(set(rows.copies)) == [1, 2, math.inf]
    numbers = {key: rows[key] for key in ("copies", "ridge", "samples_per_dim", "features_per_sample")}
    expected = ni.theory.predict(activation="relu", teacher=ni.Teacher(), augmentation=ni.Dropout(0.3), **numbers)
    np.testing.assert_allclose(rows.test_error_theory, expected.test_error, rtol=1e-12)
    assert rows.test_error.isna().all()
    assert not any("empirical" in name for name in events("out/tensorboard"))


def test_tensorboard_has_theory_mean_and_band_in_one_chart(capsys):
    rows = run(*TINY).query("method == 'noise'")
    found, tag = events("out/tensorboard"), "results/test_error_vs_features_per_sample_x1000"
    measured, predicted = found["noise std=0.5/empirical"], dict(found["noise std=0.5/theory"][tag])
    assert [step for step, _ in measured[tag]] == [500, 1000, 2000]
    np.testing.assert_allclose([predicted[step] for step in (500, 1000, 2000)], rows.test_error_theory, rtol=1e-6)
    assert len(predicted) > 100
    reader = EventAccumulator("out/tensorboard/none/empirical").Reload()
    layout = Layout.FromString(reader.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    (series,), chart = layout.category[0].chart[0].margin.series, layout.category[0].chart[0]
    assert layout.category[0].title == "Results. Line with squares: measured. Shaded band: theory."
    assert chart.title == "test error by 1000 × features per sample"
    assert [step for step, _ in measured[series.value]] == [500, 1000, 2000]  # in the same run, and so the same colour
    # The page looks a margin chart's tags up literally.
    line, lower, upper = (np.array(measured[name])[:, 1] for name in (series.value, series.lower, series.upper))
    np.testing.assert_allclose(line, rows.test_error, rtol=1e-6)
    np.testing.assert_allclose((lower + upper) / 2, rows.test_error_theory_finite, rtol=0.01)
    np.testing.assert_allclose(
        (upper - lower) / 2, 3 * rows.test_error_se + 0.03 * (lower + upper) / 2 + 0.001, rtol=1e-4
    )
    assert "smoothing=0" in capsys.readouterr().out


@pytest.mark.slow
def test_hparams_follow_the_best_point_as_trials_are_added():
    seen = set()
    for trials in (0, 1, 2, 6):
        rows = run(*TINY, "methods=noise", "features_per_sample=lin:0.6:1.4:9", f"trials={trials}")
        best = rows.loc[rows.test_error.fillna(rows.test_error_theory).idxmin()]
        (folder,) = Path("out/tensorboard/hparams").glob("noise *")
        assert [each["num_features"] for each in hparams("out/tensorboard")] == [best.num_features]
        assert events(folder)["."]["top_setting/test_error_theory"] == [(0, pytest.approx(best.test_error_theory))]
        seen.add(best.num_features)
    assert len(seen) > 1


@pytest.mark.renders
def test_plots_are_written():
    run(*TINY, "maps=4", "equivalence=true", "methods=[none,noise]", "features_per_sample=1")
    for name in ("results", "equivalence", "strength_map", "winner_map"):
        assert len(Image.open(f"out/{name}.png").getcolors(10**6)) > 100
        assert Path(f"out/{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("sweep", "tag", "steps"),
    [
        (["ridge=[0,1e-2,1]"], "log10_ridge_x1000", [-2000, 0]),
        (["copies=[1,4,inf]"], "copies", [1, 4]),
        (["methods=[none,noise]", "noise.std=[0,0.0001,1]"], "level_x10000", [0, 1, 10000]),
        (["samples_per_dim=[1,2]", "num_features=30", "ridge=tuned"], "samples_per_dim_x1000", [1000, 2000]),
    ],
)
@pytest.mark.quick_cases(1)
def test_any_key_can_be_the_axis(sweep, tag, steps):
    run(*TINY, "features_per_sample=1", *sweep)
    for name, scalars in events("out/tensorboard").items():
        if name.endswith("empirical"):
            assert [step for step, _ in scalars[f"results/test_error_vs_{tag}"]] == steps


def test_the_robustness_experiment_runs_without_its_network():
    np.savez("a.npz", x=np.random.default_rng(0).random((40, 6, 6)), y=np.arange(40) % 2)
    rows = run("experiment=robustness", "data.path=a.npz", "features=identity", "pretrained.name=null", "trials=2")
    assert rows.groupby("test_std").method.count().to_dict() == {0: 4, 0.2: 4}


@pytest.mark.parametrize(
    "name",
    [
        name if name.endswith("_quick") else pytest.param(name, marks=pytest.mark.slow)
        for name in sorted({path.stem for path in files.CONF.glob("experiment/*.yaml")} - {"robustness", "probe"})
    ],
)
@pytest.mark.quick_cases(1)
def test_every_experiment_runs_at_a_tiny_size(name):
    inputs = 100 if name in ("contest", "trained") else 8  # unequal variances have no prediction with fewer
    rows = run(f"experiment={name}", f"input_dim={inputs}", "trials=2", "test_samples=50", "maps=0")
    assert set(rows.input_dim) == {inputs} and not Path("out/winner_map.csv").exists()
    assert np.isfinite(rows[["train_error", "test_error"]]).all(axis=None)
    assert (rows.test_error_theory.isna() == rows.train_features).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("copies=4", "teacher=relu", "sgd.momentum=0", "sgd.average=false", "sgd.batch_size=32"),
        ("copies=inf", "teacher=relu", "methods=noise"),
        ("copies=4", "activation=sign", "methods=[none,noise]"),
        ("copies=inf", "activation=tanh", "methods=input_dropout", "sgd.average=false"),
    ],
)
def test_predicted_sgd_curves_are_within_a_tenth_of_the_runs(case):
    size = "input_dim=100", "features_per_sample=0.75", "trials=12", "test_samples=1000", "sgd.steps=400"
    run(*size, "solver=sgd", "methods=[noise,dropout]", *case)
    curves = table("out/sgd.csv").query("x >= 10")
    assert set(curves.quantity) == {"train_error", "test_error"}
    assert (curves.predicted / curves.measured - 1).abs().max() < 0.1
    logged = {
        name.split("/")[1] for name, tags in events("out/tensorboard").items() if "sgd/test_error_vs_step" in tags
    }
    assert logged == {"empirical", "theory", "closed_form"}


def test_a_baseline_of_several_strengths_gives_no_difference():
    setting = *TINY, "features_per_sample=1", "methods=[noise,dropout]", "dropout.rate=[0.1,0.5]"
    assert run(*setting, "noise.std=[0.1,0.5]").test_error_diff.isna().all()
    rows = run(*setting, out="one")
    np.testing.assert_allclose(rows.test_error_diff[1:], rows.test_error[1:] - rows.test_error[0], atol=1e-7)


def test_a_short_sgd_run_says_why_it_misses_the_prediction(capsys):
    rows = run(*TINY, "features_per_sample=1", "methods=none", "solver=sgd", "sgd.steps=2")
    assert not rows.agrees.any()
    assert "which 2 steps may not reach" in capsys.readouterr().out


@pytest.mark.slow
def test_an_sgd_run_ends_at_the_closed_form_run():
    setting = *TINY, "features_per_sample=1", "ridge=0.1", "teacher=relu"
    exact, trained = run(*setting, out="exact"), run(*setting, "solver=sgd")
    np.testing.assert_allclose(trained.train_error, exact.train_error, rtol=0.02)
    levels = table("out/sgd.csv").query("quantity == 'test_error'").closed_form.unique()
    np.testing.assert_allclose(levels, exact.test_error, rtol=1e-7)


def test_the_hydra_task_returns_the_test_error(monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # an earlier command leaves its own behind
    with initialize_config_dir(str(files.CONF), version_base="1.3"):
        config = compose("config", [*TINY, "methods=noise", "features_per_sample=1", "out=out"])
    assert cli.command.run_job(config) == pytest.approx(table("out/results.csv").test_error[0])


@pytest.mark.parametrize("out", ["mes résultats (1)", "a,b=[c]", "it's", "2024", "back\\"])
@pytest.mark.quick_cases(1)
def test_paths_are_taken_as_typed(out):
    assert len(run(*TINY, "trials=0", out=out)) == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ridgee=1", "unknown key ridgee; did you mean ridge"),
        ("+ridgee=1", "unknown key ridgee; did you mean ridge"),
        ("+noise.sd=1", "unknown key noise.sd; did you mean noise.std"),
        ("++data.pth=x", "unknown key data.pth"),
        ("teacher.flip=0.1", "did you mean teacher.flip_prob"),
        ("activation=rellu", "activation 'rellu'; choose from relu, sign, step"),
        ("methods=[noise,drop]", "methods 'drop'; choose from none"),
        ("teacher=cubic", "teacher/cubic"),
        ("experiment=fig8", "fig7"),
        ("ridge=-1", "ridge must be at least 0"),
        ("ridge=nan", "ridge must be at least 0"),
        ("ridge=true", "ridge must be a number"),
        ("ridge=log:0:1:5", "ridge must be a number, a list, or a grid"),
        ("ridge=1,2", "ridge=1,2"),
        ("ridge=[]", "ridge needs a value"),
        ("ridge=null", "ridge needs a value"),
        ("ridge=[1,", "cannot parse ridge="),
        ("dropout.rate=1", "dropout.rate must be at least 0 and below 1"),
        ("noise.std=-1", "noise.std must be"),
        ("teacher.noise_std=1", "teacher.noise_std is for"),
        ("sgd.lr=0", "sgd.lr must be above 0"),
        ("copies=0", "copies must be a whole number"),
        ("copies=2.5", "copies must be a whole number"),
        ("trials=-1", "trials must be a whole number"),
        ("features_per_sample=1e-4", "features_per_sample=0.0001 gives 0.06 features, which rounds to zero"),
        ("features_per_sample=1e5", "memory.*features_per_sample"),
        ("input_dim=1e6", "memory.*input_dim"),
        ("test_samples=1e12", "memory.*test_samples"),
        ("ridge=log:1:9:1000 copies=lin:1:1000:1000", "limit of 100,000 points"),
        ("device=cuda:99", "device=cuda:99"),
        ("device=tpu", "unknown device"),
        ("dtype=float16", "dtype=float16"),
        ("maps=1", "maps is the number of cells"),
        ("data=diabetes tuning.folds=1000", "tuning.folds=1000"),
        ("shard=1", "shards=1"),
        ("methods=input_dropout copies=inf", "copies=inf.*finite number"),
        ("solver=sgd formulation=limiting", "solver=sgd"),
        ("hydra/launcher=parallel", "add -m"),
        ("data.path=x.csv", "data=table"),
        ("data=digits teacher=relu", "teacher"),
    ],
)
@pytest.mark.quick_cases(13)
def test_bad_settings_end_at_once_and_are_named(arguments, message):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}") as stop:
        noiseinj(*arguments.split(), "out=out")
    assert len(str(stop.value)) < 400
    assert not Path("out").exists()
