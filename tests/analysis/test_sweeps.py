"""Several runs as one result."""

import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf
from scipy import stats

import torch_noiseinj as ni
from runs import TINY, events, hparams, in_subprocess, noiseinj, run, stored, table
from torch_noiseinj.analysis.findings import analyse
from torch_noiseinj.analysis.jobs import key_effects
from torch_noiseinj.run.merge import read_sweep

STORED = Path(__file__).parents[1] / "stored" / "format1"
SWEEP = "-m", *TINY, "methods=noise,dropout", "activation=relu,tanh", "seed=0,1"
POINT = *TINY, "features_per_sample=1"
REAL = "data=diabetes", "num_features=20", "copies=2", "trials=3", "learning_curves=false", "baselines=false"


def errors(folders, position):
    """Of each trial, straight from the records."""
    return np.array([each.scores["test_error"] for f in folders for each in stored(f).measurements[position].values()])


def findings_of(*folders):
    return analyse(read_sweep(list(map(Path, folders))))


def job_folders(method, activation):
    return [f"out/methods={method},activation={activation},seed={seed}" for seed in (0, 1)]


def test_a_sweep_has_means_over_its_seeds_and_paired_differences(finished):
    finished(*SWEEP)
    rows, pairs = table("out/results.csv"), table("out/differences.csv")
    assert list(rows)[:3] == ["methods", "activation", "seed"] and set(rows.seed) == {"0 1"}
    assert (len(rows), len(table("out/jobs.csv")), len(table("out/verdict.csv")), len(pairs)) == (12, 24, 12, 12)
    for row in rows.itertuples():
        position = [0.5, 1, 2].index(row.features_per_sample)
        own, noise = (errors(job_folders(method, row.activation), position) for method in (row.method, "noise"))
        assert (row.trials, row.test_error, row.test_error_se) == pytest.approx((6, own.mean(), stats.sem(own)))
        if row.method == "dropout":
            assert row.test_error_diff_se == pytest.approx(stats.sem(own - noise))
    for pair in pairs.itertuples():
        reference = {"methods": pair.methods, "activation": pair.activation} | dict([pair.reference.split("=")])
        position = [0.5, 1, 2].index(pair.features_per_sample)
        theirs = errors(job_folders(*reference.values()), position)
        interval = stats.ttest_rel(theirs, errors(job_folders(pair.methods, pair.activation), position))
        assert (pair.gain_low, pair.gain_high) == pytest.approx(interval.confidence_interval())
    assert set(pairs.reference) == {"methods=noise", "activation=relu"}


def test_the_command_and_python_open_the_same_sweep(finished, capsys):
    finished(*SWEEP)
    before = Path("out/results.csv").read_text()
    Path("out/results.csv").unlink()
    noiseinj("report", "out")
    result = ni.load_run("out")
    assert Path("out/results.csv").read_text() == before
    pd.testing.assert_frame_equal(result.table, table("out/results.csv"))
    assert result.verdict in capsys.readouterr().out and result.verdict.startswith("8 runs")
    assert [axes.get_title() for axes in result.plot().axes] == ["relu", "tanh"]
    with pytest.raises(ValueError, match="no model of its own"):
        result.best.predict([[1]])


def test_tensorboard_has_the_means_and_every_swept_key(finished):
    finished(*SWEEP)
    found, rows = events("out/tensorboard"), table("out/results.csv").query("method == 'noise' & activation == 'tanh'")
    assert {name for name in found if "empirical" in name} == {"noise std=0.5/empirical", "dropout rate=0.3/empirical"}
    curve = found["noise std=0.5/empirical"]["results/tanh/test_error_vs_features_per_sample_x1000"]
    np.testing.assert_allclose([value for _, value in curve], rows.test_error, rtol=1e-6)
    settings = {(each["methods"], each["activation"], each["seed"]) for each in hparams("out/tensorboard")}
    assert settings == {(m, a, s) for m in ("noise", "dropout") for a in ("relu", "tanh") for s in (0, 1)}


@pytest.mark.slow
def test_a_sweep_of_a_list_key_equals_the_run_that_lists_it():
    """Every job measures plain ridge again, which must count once."""
    swept = run("-m", *POINT, "methods=[none,noise]", "noise.std=1,0.5")
    listed = run(*POINT, "methods=[none,noise]", "noise.std=[0.5,1]", out="listed")
    pd.testing.assert_frame_equal(swept.drop(columns="noise.std"), listed)
    assert swept["noise.std"].tolist() == pytest.approx([math.nan, 0.5, 1], nan_ok=True)


@pytest.mark.slow
def test_jobs_on_other_data_are_neither_averaged_nor_paired_and_a_number_becomes_the_axis():
    rows = run("-m", *POINT, "methods=noise", "teacher.flip_prob=0.2,0", "dtype=float64,float32")
    assert len(rows) == 4 and set(rows.trials) == {3}
    pairs = table("out/differences.csv")
    assert pairs[["setting", "teacher.flip_prob"]].values.tolist() == [["dtype=float64", 0], ["dtype=float64", 0.2]]
    (axes,) = ni.load_run("out").plot().axes
    assert axes.get_xlabel() == "label noise: probability of a flipped label"
    drawn = [bars.lines[0].get_xydata().tolist() for bars in axes.containers]
    np.testing.assert_allclose(drawn, [own[["teacher.flip_prob", "test_error"]] for _, own in rows.groupby("dtype")])


def test_settings_with_other_seeds_are_paired_on_the_shared_ones(finished):
    finished(*SWEEP)
    shutil.rmtree(job_folders("dropout", "tanh")[1])
    result = ni.load_run("out")
    pairs = result.tables["differences"]
    assert set(pairs.trials) == {3, 6} and "the mean of 3 to 6 trials" in result.to_markdown()
    np.testing.assert_allclose(pairs.gain, pairs.reference_score - pairs.score, atol=1e-7)
    assert not findings_of("out").sweep.has_every_seed_everywhere and set(result.table.trials) == {3, 6}


@pytest.mark.parametrize(
    ("key", "values"), [("loss", ["squared", "logistic"]), ("features", ["random", "identity"]), ("bias_std", [0, 1])]
)
@pytest.mark.quick_cases(2)
def test_differences_tell_apart_the_models_that_each_job_lists(key, values):
    run("-m", *POINT, "methods=none", "ridge=0.1,1", f"{key}=[{values[0]},{values[1]}]")
    pairs = table("out/differences.csv")
    assert pairs[key].tolist() == values and pairs.gain.nunique() == 2
    effects = key_effects(findings_of("out").differences)
    assert [dict(effect.context)[key] for effect in effects] == values
    assert [effect.differences[0].contrast.gain().mean for effect in effects] == pytest.approx(pairs.gain.tolist())
    printed = [line for line in ni.load_run("out").verdict.splitlines() if "ridge=1 against ridge=0.1" in line]
    assert all(f"{key}={value}" in line for value, line in zip(values, printed, strict=True))


@pytest.mark.slow
def test_the_measurements_of_a_sweep_give_its_means(finished):
    finished(*SWEEP)
    run("-m", *POINT, "input_dim=10,20", "seed=0,1", out="variants")
    for result in map(ni.load_run, ("out", "variants")):
        by_setting = result.measurements.query("quantity == 'test_error'").groupby("setting")
        np.testing.assert_allclose(by_setting.value.mean(), result.table.test_error, rtol=1e-7)
        assert by_setting.method.first().tolist() == result.table.method.tolist()
        assert set(by_setting.trial.nunique()) == {6}


def test_swept_lists_of_points_are_not_paired_by_position():
    rows = run("-m", *TINY, "methods=none", "features_per_sample=[0.5,1],[1,2]")
    assert rows.features_per_sample.tolist() == [0.5, 1, 2] and not Path("out/differences.csv").exists()


@pytest.mark.slow
def test_a_curve_along_a_swept_key_has_one_kind_of_prediction():
    rows = run("-m", *POINT, "methods=dropout", "trials=0", "input_dim=20,40,400")
    finite, limit = ni.load_run("out").plot().axes[0].lines[:2]
    np.testing.assert_allclose(finite.get_ydata(), rows.test_error_theory_finite)
    np.testing.assert_allclose(limit.get_ydata(), rows.test_error_theory)


@pytest.mark.slow
def test_a_swept_file_is_a_column_even_after_a_job_was_continued():
    noiseinj("-m", "experiment=fig3,fig4", "trials=0", "input_dim=8", "features_per_sample=1", "out=out")
    noiseinj("out=out/experiment=fig4")
    assert set(ni.load_run("out").table.experiment) == {"fig3", "fig4"}


@pytest.mark.slow
def test_several_runs_are_compared_and_left_as_they_are(finished, capsys):
    finished(*POINT, out="a")
    run(*POINT, "activation=tanh", "ridge=0.1", "trials=2", out="b")
    shutil.copytree(STORED / "verdict", "released")
    before = {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}
    noiseinj("report", "a", "b", "released", "--out", "both")
    assert {path: path.read_bytes() for path in before} == before
    assert len(table("both/results.csv")) == 6 + len(stored("released").run.points)
    noiseinj("report", "a", "b")
    assert "activation=tanh, ridge=0.1 against activation=relu, ridge=0.001" in capsys.readouterr().out
    (folder,) = Path("runs").glob("compared-*")
    assert set(table(folder / "differences.csv").trials) == {2}
    pd.testing.assert_frame_equal(ni.load_run(["a", Path("b")]).table, table(folder / "results.csv"))
    noiseinj("report", "a", "b", "--out", "a")
    assert Path("a/merged/results.csv").exists() and len(table("a/results.csv")) == 3
    with pytest.raises(SystemExit, match="nowhere has no readable"):
        noiseinj("report", "a", "nowhere")


def test_other_contents_under_the_same_keys_stay_apart():
    for seed in (0, 1):
        values = np.random.default_rng(seed).normal(size=(40, 3))
        ni.compare(values[:, 1:], values[:, 0], ["none"], num_features=5, trials=2, baselines=False, out=f"run{seed}")
    result = ni.load_run(["run0", "run1"])
    assert result.table["data.digest"].nunique() == 2 and "differences" not in result.tables


@pytest.mark.slow
def test_jobs_with_other_schemes_get_no_recommendation():
    keys = "data=breast_cancer", *REAL[1:], "methods=none", "tuning.ridge=[0.1,1]"
    noiseinj("-m", *keys, "activation=relu,tanh", "out=out")
    (variant,) = findings_of("out").variants
    assert [recommendation.point.method for recommendation in variant.recommendations] == ["none"]
    noiseinj(*keys, "loss=logistic", "out=folds")
    assert not any(variant.recommendations for variant in findings_of("out", "folds").variants)


@pytest.mark.slow
def test_a_failed_job_is_named_and_the_others_are_merged(capsys):
    with pytest.raises(SystemExit, match=r"(?s)error: .*in the job copies=-1\n  2 jobs failed:.*copies=0: "):
        noiseinj("-m", *POINT, "copies=-1,2,0,3", "out=out")
    assert "Error executing job" not in capsys.readouterr().err
    assert set(table("out/results.csv").copies) == {1, 2, 3}


@pytest.mark.slow
def test_a_users_file_at_the_top_of_a_sweep_stays():
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine")
    noiseinj("-m", *POINT, "trials=0", "activation=relu,tanh", "out=out")
    assert Path("out/results.csv").read_text() == "mine" and len(table("out/results.new.csv")) == 6


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["parallel", "local"])
def test_each_launcher_leaves_the_same_result(launcher):
    in_subprocess("-m", *POINT, "seed=0,1", f"hydra/launcher={launcher}")
    (path,) = Path("runs").glob("sweep-*/results.csv")
    pd.testing.assert_frame_equal(table(path), run("-m", *POINT, "seed=0,1"))


@pytest.mark.slow
def test_optuna_searches_by_cross_validation(capsys):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.sampler.seed=0"
    rows = run("-m", *search, *REAL, "methods=noise", "noise.std=interval(0.01,1)")
    (path,) = Path("out/.launch").glob("*/optimization_results.yaml")
    best, row = OmegaConf.load(path), rows.loc[rows.test_error_estimated.idxmin()]
    assert len(rows) == 3 and "chooses by the test part" not in capsys.readouterr().err
    assert (best.best_value, best.best_params["noise.std"]) == pytest.approx((row.test_error_estimated, row.level))
    (axes,) = ni.load_run("out").plot("search").axes
    jobs, star = (np.array(sorted(line.get_xydata().tolist())) for line in axes.lines)
    np.testing.assert_allclose(jobs, rows.sort_values("level")[["level", "test_error_estimated"]], rtol=1e-6)
    np.testing.assert_allclose(star, [[row.level, row.test_error_estimated]], rtol=1e-6)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("noise std", "cross-validated error")
    noiseinj("-m", *search, "hydra.sweeper.n_trials=1", *REAL, "noise.std=interval(0.01,1)", "objective=test")
    assert "chooses by the test part" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="objective=estimated is the cross-validated score"):
        noiseinj(*TINY, "objective=estimated")
