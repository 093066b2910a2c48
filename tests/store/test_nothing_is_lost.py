"""Nothing in a run's folder is lost: neither a user's files, nor records that this release does not understand."""

import errno
import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from runs import TINY, events, noiseinj, run, table
from torch_noiseinj import load_model
from torch_noiseinj.run import schedule, theory_at
from torch_noiseinj.theory.prediction import Setting

STORED = Path(__file__).parents[1] / "stored/format1"
HOUSES = ["data=table", "data.path=houses.csv", "data.target=price", "num_features=12", "copies=3", "trials=2"]
HOUSES += ["methods=[none,noise]", "tuning.std=[0,0.3]", "learning_curves=false", "baselines=false", "device=cpu"]
NAMES = ["results.csv", "verdict.csv", "summary.txt", "results.png", "results.pdf", "model.npz"]


@pytest.fixture(autouse=True)
def houses():
    shutil.copy(STORED / "houses.csv", ".")


def plant(name, contents="mine"):
    path = Path("out", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(contents)
    return path


def edit(path, change):
    record = json.loads(Path(path).read_text())
    change(record)
    Path(path).write_text(json.dumps(record))


def edit_model(change):
    arrays = dict(np.load("out/model.npz"))
    metadata = json.loads(arrays["metadata"].item())
    change(metadata)
    np.savez("out/model.npz", **arrays | {"metadata": json.dumps(metadata)})


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        *((name, "mine") for name in (*NAMES, "run.json", "trials/000001.json")),
        *(("run.json", text) for text in ('{"lr": 0.1}', '{"format": "png"}', '{"format": 1, "lr": 0.1}', "")),
    ],
)
@pytest.mark.quick_cases(4)
def test_a_run_does_not_start_over_a_users_file(name, contents, measured):
    path = plant(name, contents)
    with pytest.raises(SystemExit, match=f"{name} that is not from a run"):
        run(*HOUSES)
    assert path.read_text() == contents
    assert not measured


def test_a_users_files_that_the_run_does_not_need_stay():
    names = "verdict.csv", "model.npz", "sgd.png", "trials/1.json", "tensorboard/x/events.out.tfevents.1700000000"
    paths = [plant(name) for name in names]
    run(*TINY)
    run("trials=4")
    noiseinj("report", "out")
    assert [path.read_text() for path in paths] == ["mine"] * len(paths)


@pytest.mark.parametrize("name", ["verdict.csv", "summary.txt", "results.png", "model.npz"])
@pytest.mark.quick_cases(1)
def test_a_file_put_into_a_runs_folder_stays_and_the_run_writes_beside_it(name, capsys, finished):
    finished(*HOUSES)
    path = plant(name)
    noiseinj("out=out", "trials=3")
    beside = path.with_suffix(f".new{path.suffix}")
    assert path.read_text() == "mine"
    assert f"{path} may hold changes of yours" in capsys.readouterr().err
    current = beside.read_bytes()
    path.unlink()
    run()
    assert not list(Path("out").glob("*.new.*"))
    if name == "model.npz":
        assert load_model(path).metadata.training["rows"] == 40
    else:
        assert path.read_bytes() == current


def test_the_reports_in_a_folder_without_a_ledger_stay_until_the_user_removes_them(capsys):
    shutil.copytree(STORED / "folds", "out")
    edited = {name: Path("out", name).read_bytes() + b"my notes\n" for name in ("summary.txt", "verdict.csv")}
    for name, contents in edited.items():
        Path("out", name).write_bytes(contents)
    for _ in range(2):
        noiseinj("report", "out")
    assert "The new file is verdict.new.csv" in capsys.readouterr().err
    assert {name: Path("out", name).read_bytes() for name in edited} == edited
    current = Path("out/verdict.new.csv").read_bytes()
    Path("out/verdict.csv").unlink()
    noiseinj("report", "out")
    assert Path("out/verdict.csv").read_bytes() == current and not Path("out/verdict.new.csv").exists()


def test_a_folder_without_its_records_takes_a_new_run_and_names_the_old_model(finished, capsys):
    finished(*HOUSES)
    shutil.rmtree("out/trials")
    Path("out/run.json").unlink()
    assert set(run(*TINY).data) == {"synthetic"}
    assert "model.npz is of an earlier run" in capsys.readouterr().err


def test_a_newer_ledger_is_refused(finished):
    finished(*TINY)
    edit("out/.written.json", lambda ledger: ledger.update(format=99))
    with pytest.raises(SystemExit, match="upgrade"):
        run()


def test_a_users_run_json_is_not_taken_for_damage():
    run(*TINY)
    path = plant("run.json", '{"lr": 0.1}')
    with pytest.raises(SystemExit, match=r"run\.json that is not from a run"):
        run(*TINY)
    assert path.read_text() == '{"lr": 0.1}'


@pytest.mark.parametrize("keep", [0, 5, 200])
@pytest.mark.quick_cases(1)
def test_a_damaged_run_json_is_made_again_from_the_trials(keep, measured):
    expected = run(*TINY)
    plant("run.json", Path("out/run.json").read_text()[:keep])
    assert run().equals(expected)
    assert len(measured) == 3


@pytest.mark.parametrize(
    "change",
    [lambda m: m.update(format=99), lambda m: m.update(bias=1), lambda m: m["table"]["columns"][0].update(fill=0)],
)
def test_a_newer_model_is_refused_and_left_alone(change, finished):
    finished(*HOUSES)
    edit_model(change)
    contents = Path("out/model.npz").read_bytes()
    for arguments in (["out=out"], ["predict", "out", "houses.csv"]):
        with pytest.raises(SystemExit, match="upgrade"):
            noiseinj(*arguments)
    assert Path("out/model.npz").read_bytes() == contents


def test_the_model_of_a_changed_table_is_really_refitted(finished):
    command = [*HOUSES, "methods=none"]
    finished(*command)
    for path in [Path("out/run.json"), *Path("out/trials").iterdir()]:
        path.unlink()
    frame = table("houses.csv")
    frame.assign(price=frame.price + 1000).to_csv("houses.csv", index=False)
    run(*command)
    assert load_model("out/model.npz").predict(frame).mean() == pytest.approx(frame.price.mean() + 1000)


@pytest.mark.parametrize("error", [MemoryError("out of memory"), ValueError("bad column"), KeyboardInterrupt()])
@pytest.mark.quick_cases(1)
def test_a_run_that_ends_before_its_first_trial_blocks_nothing(measured, error):
    measured.stop, measured.error = 0, error
    with pytest.raises(SystemExit):
        run(*TINY, "seed=1")
    assert set(run(*TINY, "seed=2", "input_dim=10").trials) == {3}


def test_a_released_run_without_trials_blocks_nothing():
    shutil.copytree(STORED / "table", "out", ignore=shutil.ignore_patterns("*.csv", "0*.json", "*.npz"))
    assert set(run(*HOUSES, "data.drop=[kind]").input_dim) == {2}


@pytest.mark.parametrize(("value", "released"), [(math.nan, False), ("NaN", True), (math.inf, False), (None, True)])
@pytest.mark.quick_cases(1)
def test_a_trial_without_a_finite_error_is_damaged(value, released, capsys, measured, finished):
    if released:
        shutil.copytree(STORED / "synthetic", "out", ignore=shutil.ignore_patterns("*.csv"))
    else:
        finished(*TINY, "trials=2")
    expected = run()
    edit(
        "out/trials/000001.json",
        lambda t: t["measurements"][0].get("scores", t["measurements"][0]).update(test_error=value),
    )
    capsys.readouterr()
    noiseinj("report", "out")
    printed = capsys.readouterr()
    assert "000001.json is damaged" in printed.err
    assert "1 of 2 trials" in printed.out
    assert table("out/results.csv").agrees.isna().all()
    measured.clear()
    np.testing.assert_allclose(run().test_error, expected.test_error, rtol=1e-6)
    assert len(measured) == 1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("run.json", lambda run: run.update(baselines=[])),
        ("run.json", lambda run: run["config"].update(momentum_decay=0.5)),
        ("run.json", lambda run: run["config"].update(activation=["mish"])),
        ("run.json", lambda run: run["points"][0].update(heads=2)),
        ("run.json", lambda run: run.update(format=99)),
        ("trials/000001.json", lambda trial: trial.update(seconds=1)),
        ("trials/000001.json", lambda trial: trial["config"]["data"].update(weights="w")),
        ("trials/000001.json", lambda trial: trial["measurements"][0].update(auc=0.5)),
        ("trials/000001.json", lambda trial: trial.update(scores=trial.pop("measurements"))),
    ],
)
@pytest.mark.parametrize("released", [False, True])
@pytest.mark.quick_cases(6)
def test_a_record_with_unknown_fields_is_refused_and_left_alone(name, change, released, finished):
    if released:
        shutil.copytree(STORED / "synthetic", "out")
    else:
        finished(*TINY)
    edit(Path("out", name), change)
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*") if path.is_file() and path.name != ".lock"}
    for arguments in (["out=out", "trials=4"], ["report", "out"]):
        with pytest.raises(SystemExit, match=f"{name} has .*upgrade"):
            noiseinj(*arguments)
    assert all(path.read_bytes() == contents for path, contents in before.items())


@pytest.mark.parametrize(
    ("locked", "code"),
    [
        ("results.csv", errno.EACCES),
        ("results.png", errno.EBUSY),
        ("model.npz", errno.EACCES),
        ("tfevents", errno.EACCES),
    ],
)
def test_a_report_that_cannot_be_replaced_does_not_end_the_training(locked, code, monkeypatch, capsys, finished):
    finished(*HOUSES, "trials=1")
    Path("out/model.npz").unlink()
    replace = os.replace

    def refusing(source, target):
        if locked in Path(target).name:
            raise OSError(code, "The process cannot access the file because it is being used by another process")
        replace(source, target)

    monkeypatch.setattr(schedule, "LIVE_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refusing)
        noiseinj("out=out", "trials=4")
    assert len(list(Path("out/trials").iterdir())) == 4
    assert "4 trials" in Path("out/summary.txt").read_text("utf-8")
    assert locked in capsys.readouterr().err
    assert set(run().trials) == {4}
    assert not list(Path("out").glob("*.new.*"))


@pytest.mark.slow
def test_reports_draw_the_stored_predictions_and_compute_none(monkeypatch):
    run(*TINY, "verdict=true", "maps=2", "methods=[none,noise]")
    before = {path: path.read_bytes() for path in Path("out").glob("*.csv")}, events("out/tensorboard")
    for path in before[0]:
        path.unlink()
    monkeypatch.delattr(Setting, "errors")
    monkeypatch.delattr(theory_at.Theory, "predicted")
    noiseinj("report", "out")
    assert ({path: path.read_bytes() for path in Path("out").glob("*.csv")}, events("out/tensorboard")) == before
    edit("out/run.json", lambda run: run["predictions"]["points"][0]["scores"].update(test_error=0.125))
    assert run("trials=4").test_error_theory[0] == 0.125


def test_a_report_leaves_a_released_runs_records_as_they_are():
    shutil.copytree(STORED / "verdict", "out")
    noiseinj("report", "out")
    for name in ("run.json", "trials/000000.json"):
        assert Path("out", name).read_bytes() == (STORED / "verdict" / name).read_bytes()
