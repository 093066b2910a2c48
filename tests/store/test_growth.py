"""A stored run is continued, grown, or defended against a command that contradicts it."""

import functools
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from runs import TINY, events, noiseinj, run, table
from torch_noiseinj.config import files

STORED = Path(__file__).parents[1] / "stored/format1"
HOUSES = ["data=table", "data.path=houses.csv", "data.target=price", "num_features=12", "copies=3", "trials=2"]
HOUSES += ["tuning.std=[0,0.3]", "tuning.rate=[0,0.1]", "device=cpu", "baselines=false"]
SGD = [*TINY, "solver=sgd", "sgd.steps=8", "teacher=relu"]


@pytest.fixture(autouse=True)
def houses():
    shutil.copy(STORED / "houses.csv", ".")


def assert_same_run(found, expected):
    names = sorted(path.name for path in Path(expected).glob("*.csv"))
    assert sorted(path.name for path in Path(found).glob("*.csv")) == names
    for name in names:
        pd.testing.assert_frame_equal(table(Path(found, name)), table(Path(expected, name)), rtol=1e-6)


def records(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.json")}


@pytest.mark.parametrize(
    "command",
    [
        [*TINY, "teacher=relu", "teacher.noise_std=0.2", "seed=3", "copies=[2,inf]", "verdict=true", "x_axis=copies"],
        ["experiment=fig4", "input_dim=6", "test_samples=50", "trials=2", "copies=2"],
        [*HOUSES, "ridge=0.1"],
    ],
    ids=["synthetic", "panels", "table"],
)
@pytest.mark.slow
def test_out_and_trials_are_enough_to_add_trials(command, measured):
    run(*command)
    run("trials=5")
    assert len(measured) == 5
    run(*command, "trials=5", out="fresh")
    assert_same_run("out", "fresh")
    assert events("out/tensorboard") == events("fresh/tensorboard")


def test_out_alone_finishes_all_shards():
    run(*TINY, "shards=3", "shard=1")
    assert set(run().trials) == {3}


def test_a_table_is_found_from_another_folder(monkeypatch):
    run(*HOUSES)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert set(run("trials=3", out="../out").trials) == {3}


@pytest.mark.parametrize("command", [TINY, HOUSES], ids=["synthetic", "table"])
@pytest.mark.quick_cases(1)
def test_a_changed_default_does_not_reach_a_stored_run(command, monkeypatch, measured):
    expected = run(*command)
    shutil.copytree(files.CONF, "conf")
    for name, old, new in [
        ("config.yaml", "activation: relu", "activation: tanh"),
        ("teacher/sign.yaml", "flip_prob: 0.0", "flip_prob: 0.2"),
        ("data/table.yaml", "ridge: tuned", "ridge: 1"),
    ]:
        text = Path("conf", name).read_text()
        assert old in text
        Path("conf", name).write_text(text.replace(old, new))
    for module in ("config.files", "cli.command", "cli.job"):
        monkeypatch.setattr(f"torch_noiseinj.{module}.CONF", Path("conf").resolve())
    monkeypatch.setattr(files, "_read", functools.cache(files._read.__wrapped__))  # with an empty cache
    assert files.default_of("activation") == "tanh"
    measured.clear()
    pd.testing.assert_frame_equal(run(*command, "teacher=sign"), expected)
    assert not measured


def test_an_experiment_sets_its_keys_even_to_the_default_values():
    run("experiment=fig1", "input_dim=8", "samples_per_dim=3", "trials=0")
    with pytest.raises(SystemExit, match=r"samples_per_dim was \[3.0\], is now \[2.0\]"):
        run("experiment=fig1", "input_dim=8", "trials=0")


def test_a_users_own_config_file_is_not_overruled():
    run(*TINY, "trials=0")
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/wide.yaml").write_text("# @package _global_\ninput_dim: 300\n")
    with pytest.raises(SystemExit, match="input_dim was 20, is now 300"):
        run("--config-dir", "mine", "experiment=wide")


@pytest.mark.parametrize(
    ("command", "more"),
    [
        (TINY, ["methods=[input_dropout,none,noise,dropout]", "input_dropout.rate=0.4"]),
        (TINY, ["features_per_sample=[0.5,1,2,4]", "copies=[1,3,inf]"]),
        (TINY, ["noise.std=[0.5,1]", "ridge=[1e-3,tuned]"]),
        pytest.param(
            TINY,
            ["activation=[tanh,relu]", "feature_matrix=[gaussian,uniform]", "formulation=[augmented,gaussian]"],
            marks=pytest.mark.slow,
        ),
        ([*TINY, "teacher.flip_prob=0.2", "samples_per_dim=1.15"], ["samples_per_dim=[0.5,1.15,14]"]),
        ([*TINY, "teacher=relu", "teacher.noise_std=1", "samples_per_dim=1.15"], ["samples_per_dim=[0.45,1.15,14]"]),
        ([*SGD, "methods=dropout", "features_per_sample=1"], ["features_per_sample=[1,4]"]),
        (HOUSES, ["methods=[none,noise,dropout,inverted_dropout]", "num_features=[12,20]"]),
        ([*HOUSES, "methods=noise", "num_features=[12,20]"], ["num_features=[20,12,8]"]),
    ],
)
@pytest.mark.slow
def test_a_grown_run_equals_a_fresh_one_and_measures_only_what_is_new(command, more, measured):
    before = run(*command)
    measured.points.clear()
    after = run(*more)
    assert len(after) > len(before)
    assert len(measured.points) == (len(after) - len(before)) * after.trials[0]
    run(*command, *more, out="fresh")
    assert_same_run("out", "fresh")


@pytest.mark.slow
def test_a_released_run_grows(measured):
    shutil.copytree(STORED / "synthetic", "out", ignore=shutil.ignore_patterns("*.csv"))
    more = "methods=[input_dropout,none,noise,dropout]"
    run(more, "trials=1")  # the second trial has to be understood later, without its run.json
    assert {point.method for point in measured.points} == {"input_dropout"}
    grown, expected = run("trials=2"), table(STORED / "synthetic/results.csv")
    assert {point.method for point in measured.points} == {"input_dropout"}
    kept = grown.query("method != 'input_dropout'").reset_index()
    pd.testing.assert_frame_equal(kept[expected.columns], expected, rtol=1e-6)
    assert not list(Path("out").glob("*.new.*"))


@pytest.mark.parametrize("done", [0, 2])
@pytest.mark.slow
def test_interrupted_growth_reports_all_finished_work(measured, done):
    before = run(*TINY, "verdict=true")
    measured.stop = len(measured) + done
    with pytest.raises(SystemExit, match="130"):
        run("methods=[none,noise,dropout,input_dropout]")
    after = table("out/results.csv")
    pd.testing.assert_series_equal(after.test_error[:9], before.test_error)
    assert after.trials.tolist() == [3] * 9 + [done] * 3
    assert set(run().trials) == {3}
    assert len(measured) == 6


def test_growth_that_fails_at_once_leaves_the_run_as_it_was(measured):
    run(*TINY)
    before, measured.stop, measured.error = records(), len(measured), MemoryError("too large")
    with pytest.raises(SystemExit, match="too large"):
        run("copies=[3,1000]")
    assert records() == before


@pytest.mark.parametrize(
    ("command", "change", "message"),
    [
        (TINY, "seed=1", "seed was 0, is now 1"),
        (TINY, "input_dim=30", "input_dim was 20, is now 30"),
        (TINY, "teacher=relu", "teacher.name was sign, is now relu"),
        ([*TINY, "teacher.flip_prob=0.1"], "teacher=relu", "teacher.name was sign"),
        (TINY, "data=diabetes", r"\(data.name was synthetic, is now diabetes\)"),
        (TINY, "methods=input_dropout", "methods was .*give the old values along with the new"),
        (TINY, "features_per_sample=[1,2]", "not lose any"),
        (TINY, "num_features=7", "features_per_sample was"),
        ([*TINY, "num_features=7"], "features_per_sample=3", r"num_features was \[7\]"),
        ([*TINY, "trials=0"], "activation=tanh", "activation was"),
        (SGD, "sgd.lr=0.01", "sgd.lr was None"),
        ([*HOUSES, "tuning.leave_one_out=exact"], "copies=[3,inf]", "one kind of cross-validation"),
        (HOUSES, "tuning.std=[0,0.3,1]", "chose among the old candidates"),
        (HOUSES, "data.drop=[kind]", r"data.drop was \[\], is now \['kind'\]"),
    ],
)
@pytest.mark.quick_cases(4)
def test_a_real_conflict_is_refused_and_explained(command, change, message, finished):
    finished(*command)
    before = records()
    with pytest.raises(SystemExit, match=f"holds a different run.*{message}"):
        run(change)
    assert records() == before


@pytest.mark.parametrize(
    ("command", "idle"),
    [
        (
            TINY,
            ["sgd.lr=0.1", "input_dropout.rate=0.5", "tuning.folds=3", "data.scaling=shared", "learning_curves=false"],
        ),
        ([*TINY, "methods=none", "num_features=9"], ["copies=7", "noise.std=2", "features_per_sample=9"]),
        ([*TINY, "ridge=tuned"], ["tuning.ridge=[1,2]"]),
        ([*HOUSES, "methods=[none,noise]"], ["test_samples=9", "tuning.rate=0.7", "data.delimiter=comma"]),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_key_without_an_effect_changes_neither_the_folder_nor_the_run(command, idle, measured):
    noiseinj(*command)
    (folder,), done = Path("runs").iterdir(), len(measured)
    noiseinj(*command, *idle)
    noiseinj(*command, f"out={folder}")
    assert list(Path("runs").iterdir()) == [folder]
    assert len(measured) == done


@pytest.mark.slow
def test_a_default_folder_that_has_grown_is_left_to_the_larger_run():
    noiseinj(*TINY)
    (folder,) = Path("runs").iterdir()
    grown = run("copies=[3,4]", out=folder)
    for _ in range(2):
        noiseinj(*TINY)
    assert sorted(len(table(path)) for path in Path("runs").glob("*/results.csv")) == [9, len(grown)]


@pytest.mark.slow
def test_each_job_of_a_sweep_continues_its_own_run():
    noiseinj("-m", *TINY, "experiment=fig3", "equivalence=false", "seed=0,1", "out=out")
    noiseinj(
        "-m",
        "experiment=fig3",
        "equivalence=false",
        "features_per_sample=[0.5,1,2]",
        "copies=3",
        "seed=0,1",
        "trials=4",
        "out=out",
    )
    for seed in (0, 1):
        rows = table(f"out/seed={seed}/results.csv")
        assert (set(rows.trials), set(rows.input_dim), set(rows.seed)) == ({4}, {20}, {seed})


@pytest.mark.slow
def test_a_new_run_among_a_sweeps_says_what_it_does_not_inherit(capsys):
    noiseinj("-m", *TINY, "trials=0", "activation=relu,sign", "out=out")
    noiseinj("-m", "trials=0", "experiment=fig3,fig4", "input_dim=8,9", "features_per_sample=1", "out=files")
    assert "warning" not in capsys.readouterr().err
    for arguments in (["-m", "activation=relu,tanh"], []):
        noiseinj(*arguments, "trials=0", "features_per_sample=[0.5,1,2]", "out=out")
        assert "is a new run, with the defaults of copies, input_dim, test_samples" in capsys.readouterr().err


@pytest.mark.slow
def test_the_theory_alone_binds_no_key_of_the_trials(capsys):
    run(*TINY, "trials=0")
    assert set(run("trials=2", "seed=3", "test_samples=50").seed) == {3}
    run("trials=0", "copies=[3,4]")
    assert "leaves 2 stored trials out" in capsys.readouterr().out
    assert set(run("trials=2", "copies=3").trials) == {2}


def test_a_trial_keeps_the_environment_of_its_earlier_measurements():
    run(*TINY)
    path = Path("out/trials/000000.json")
    trial = json.loads(path.read_text())
    trial["environment"]["torch"] = "2.9.0"
    path.write_text(json.dumps(trial))
    run("copies=[3,4]")
    assert [each["torch"] for each in json.loads(path.read_text())["earlier_environments"]] == ["2.9.0"]
