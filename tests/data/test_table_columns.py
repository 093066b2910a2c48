"""What the columns of a table become, in training and in ``predict``."""

import io
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from runs import dataset, noiseinj, run, source_of, table
from torch_noiseinj import load_model
from torch_noiseinj.data import Size

ROWS = 60
RNG = np.random.default_rng(0)
BASE = pd.DataFrame({"a": RNG.integers(-99, 99, ROWS), "y": RNG.integers(0, 999, ROWS)})
RUN = ["data=table", "data.path=t.csv", "data.target=y", "methods=none", "num_features=20", "trials=1", "ridge=0.01"]
RUN += ["learning_curves=false", "baselines=false", "device=cpu"]


def write(sep=",", **columns):
    frame = BASE.assign(**{name: np.resize(np.array(cells, object), ROWS) for name, cells in columns.items()})
    frame.to_csv("t.csv", index=False, sep=sep)
    return frame


def load(**options):
    return dataset(**{"path": "t.csv", "target": "y"} | options)


def column(cells, name="c", sep=",", **options):
    """What a column of these cells, repeated, becomes; and what the run says of it."""
    write(sep, **{name: cells})
    found = load(**options)
    return found.inputs.frame.get(name), "\n".join(found.description[2:])


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,234.5", "-12", "1,000,000"], [1234.5, -12, 1e6]),
        (["1.234,5", "-12", "1.000.000"], [1234.5, -12, 1e6]),
        (["1 234,5", "12\u202f000", "3\u00a0000"], [1234.5, 12000, 3000]),
        (["1'234.5", "12’000"], [1234.5, 12000]),
        (["12,34,567", "1,200"], [1234567, 1200]),
        (["$1,200.50", "-$3", "$-4", "($5.25)", "$ 6", "7"], [1200.5, -3, -4, -5.25, 6, 7]),
        (["1.200,50 €", "−3 €", "0,5€"], [1200.5, -3, 0.5]),
        (["USD 5", "USD 7.5"], [5, 7.5]),
        (["R$ 1,50", "R$ 2"], [1.5, 2]),
        (["5%", "12.5 %", "-1%", "0"], [0.05, 0.125, -0.01, 0]),
        (["36 months", "60 months"], [36, 60]),
        (["80 m2", "95.5 m2"], [80, 95.5]),
        (["1,5E-3", "2"], [0.0015, 2]),
        (["12.5-", "3"], [-12.5, 3]),
        (["８７．４", "1"], [87.4, 1]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["1", "?", "n/a", "-", "#DIV/0!", "unknown", "2.5"], [1, *[np.nan] * 5, 2.5]),
    ],
    ids=lambda value: str(value[0]),
)
def test_numbers_as_people_write_them(cells, numbers):
    np.testing.assert_allclose(column(cells)[0], np.resize(numbers, ROWS))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.quick_cases(6)
def test_any_convention_gives_the_numbers_back(seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=ROWS) * 10.0 ** rng.integers(0, 8, ROWS)).round(2)
    thousands, decimal = [("", "."), (",", "."), (".", ","), (" ", ","), ("", ","), ("'", ".")][seed % 6]
    form = rng.choice(["{}", "€{}", "{} €", "{} kg", "CHF {}"])
    cells = [form.format(f"{value:,.2f}".translate({ord(","): thousands, ord("."): decimal})) for value in values]
    np.testing.assert_allclose(column(cells, sep=rng.choice([",", ";", "\t"]))[0], values)


@pytest.mark.parametrize(("cell", "sep", "point", "comma"), [("1,234", ",", 1234, 1.234), ("1.234", ";", 1.234, 1234)])
def test_an_ambiguous_mark_is_asked_about_unless_another_column_settles_it(cell, sep, point, comma):
    with pytest.raises(ValueError, match=f"'{cell}' in line 2.*decimals or thousands.*data.decimal"):
        column([cell, "7"], sep=sep)
    for name, other, expected in (("point", "0.5", point), ("comma", "0,5", comma)):
        assert column([cell, "7"], sep=sep, decimal=name)[0].iloc[0] == expected
        write(sep, c=[cell, "7"], d=[other])
        assert load().inputs.frame.c.iloc[0] == expected


@pytest.mark.parametrize("cells", [["$5", "€6"], ["5%", "6%", "7"]])
def test_mixed_units_are_refused(cells):
    with pytest.raises(ValueError, match="Use one unit"):
        column(cells)


DAYS = pd.date_range("2023-12-20", periods=ROWS, freq="5D")


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y%m%dT000000",
        "%d-%b-%y",
        "%m/%d/%y 00:00",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%m-%d-%y",
        "%d-%b-%Y",
        "%B %d, %Y",
        "%a, %d %b %Y",
        "%Y-%m-%dT01:00+01:00",
        "%m/%d/%Y 12:00 AM",
    ],
)
def test_dates_become_a_number_and_calendar_parts(form):
    write(c=DAYS.strftime(form))
    inputs = load().inputs.frame
    assert inputs["c (days)"].tolist() == [19711 + 5 * row for row in range(ROWS)]
    assert inputs["c (weekday)"].tolist()[:2] == ["Wednesday", "Monday"]
    angle = np.arctan2(inputs["c (season, sine)"], inputs["c (season, cosine)"]) % (2 * np.pi)
    np.testing.assert_allclose(angle * 365.25 / (2 * np.pi) + 1, DAYS.day_of_year)
    assert inputs.shape[1] == 5


def test_two_digit_years_have_a_fixed_century():
    write(c=["1/13/40", "1/13/75", "1/13/39"])
    assert pd.to_datetime(load().inputs.frame["c (days)"][:3], unit="D").dt.year.tolist() == [1940, 1975, 2039]


def test_durations_are_seconds():
    BASE.assign(c=pd.to_timedelta(BASE.a, "min")).to_parquet("t.parquet")
    assert load(path="t.parquet").inputs.frame.c.tolist() == (60 * BASE.a).tolist()


def test_typed_dates_equal_written_ones():
    frame = BASE.assign(c=DAYS + pd.to_timedelta(np.arange(ROWS) % 24, "h"))
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    frame.to_excel("t.xlsx", index=False)
    assert len({load(path=f"t.{suffix}").digest for suffix in ("csv", "parquet", "xlsx")}) == 1
    np.testing.assert_allclose(load().inputs.frame["c (time of day, sine)"][:7], np.sin(np.arange(7) * np.pi / 12))


def test_an_ambiguous_order_of_day_and_month_is_asked_about():
    write(c=["01/02/2024", "03/02/2024"])
    with pytest.raises(ValueError, match=r"'01/02/2024' in line 2.*data.date_order"):
        load()
    for order, gap in (("day_first", 2), ("month_first", 60)):
        assert load(date_order=order).inputs.frame["c (days)"].diff().iloc[1] == gap


@pytest.mark.parametrize("stray", ["01/25/2024", "31/02/2024", "soon"])
def test_a_date_unlike_the_others_is_refused(stray):
    write(c=[*DAYS.strftime("%d/%m/%Y")[:-1], stray])
    with pytest.raises(ValueError, match=f"'{stray}' in line 61"):
        load()


@pytest.mark.parametrize(
    "words",
    [
        ["1. Male", "2. Female"],
        ["1st", "2nd", "3rd"],
        ["2", "3", "4", "5more"],
        ["0", "1", "2", "3+"],
        ["10-19", "20-29"],
        ["18.00.00", "19.00.00"],
        ["007", "07", "12"],
        ["12345678901234567", "12345678901234568"],
        ["None", "low", "-"],
    ],
    ids=lambda words: words[-1],
)
def test_categories_and_codes_keep_their_text(words):
    assert column(words)[0].tolist() == np.resize(words, ROWS).tolist()


def test_spellings_are_merged_and_na_is_missing_unless_the_column_is_declared():
    cells = ["Lyon", "lyon", "Lyon", "NICE", "NA", "Nice"]
    found, said = column(cells)
    assert found.fillna("")[:6].tolist() == ["Lyon", "Lyon", "Lyon", "NICE", "", "NICE"]
    assert "differ only in case" in said
    assert column(cells, categorical="c")[0][:6].tolist() == cells


@pytest.mark.parametrize(
    ("cells", "options", "classes"),
    [
        (["1.1", "1.10", "007", "NA"], {"task": "classification"}, ["1.1", "1.10", "007"]),
        (["1.1", "1.10", "007", "NA"], {"categorical": "y"}, ["007", "1.1", "1.10", "NA"]),
        (["007", "012"], {}, ["007", "012"]),
        (["10", "2", "2.0"], {}, ["2", "10"]),
        (["12345678901234567", "12345678901234568"], {}, ["12345678901234567", "12345678901234568"]),
        (["Yes", "yes", "No", "Yes"], {}, ["No", "Yes"]),
        (["$100", "$200"], {}, None),
    ],
)
def test_labels_keep_their_text(cells, options, classes):
    write(y=cells)
    assert load(**options).target.classes == classes


@pytest.mark.parametrize(
    ("name", "cells", "key"),
    [
        ("name", [f"person {row}" for row in range(ROWS)], "categorical"),
        ("ticket", [f"{'AB '[row % 3]}{row * 37}" for row in range(ROWS)], "categorical"),
        ("id", RNG.permutation(10**4)[:ROWS], "numeric"),
        ("PassengerId", RNG.permutation(10**4)[:ROWS], "numeric"),
        ("Customer ID", RNG.permutation(10**4)[:ROWS], "numeric"),
        ("Unnamed: 0", RNG.permutation(10**4)[:ROWS], "numeric"),
        ("instant", range(1, ROWS + 1), "numeric"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ids_are_left_out_with_the_key_that_keeps_them(name, cells, key):
    found, said = column(list(cells), name)
    assert found is None
    assert f"(data.{key} keeps a column): {name!r}" in said
    assert column(list(cells), name, **{key: name})[0].nunique() == ROWS


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("year", 1950 + np.arange(ROWS) // 2 + np.arange(ROWS) % 2),
        ("paid", RNG.permutation(999)[:ROWS]),
        ("index", RNG.normal(size=ROWS)),
    ],
)
def test_quantities_are_not_taken_for_ids(name, cells):
    np.testing.assert_allclose(column(list(cells), name)[0], list(cells))


def test_a_lone_input_is_no_id():
    BASE.assign(a=range(ROWS)).to_csv("t.csv", index=False)
    assert load().inputs.frame.a.tolist() == list(range(ROWS))


def test_rare_categories_are_pooled():
    found, said = column(["a"] * 30 + ["b"] * 26 + ["c", "d", "e", "f"])
    assert found.value_counts().to_dict() == {"a": 30, "b": 26, "(rare)": 4}
    assert "Pooled 4 rare categories" in said


def test_a_users_own_marks_are_missing():
    assert column(["1.5", "-999.0", "many"], missing_values=[-999, "Many"])[0].isna().sum() == 40
    assert column(["1,5", "-200,0", "2,25"], missing_values=[-200])[0].isna().sum() == 20


def test_missing_inputs_are_filled_from_the_training_part_alone():
    frame = write(c=np.where(np.arange(ROWS) % 4, RNG.normal(5, 1, ROWS), np.nan), kind=["u", "v", "v", "", "v"])
    run(*RUN)
    source = source_of()
    (train, test), split = source.rows(0), source.split(0, Size(4, 45, 11.25))
    peer = make_pipeline(StandardScaler(), SimpleImputer()).fit(frame.loc[train, ["c"]].astype(float))
    np.testing.assert_allclose(split.x_test[:, 1:2], peer.transform(frame.loc[test, ["c"]].astype(float)), atol=1e-12)
    assert not split.x_test[torch.tensor(frame.kind[test].to_numpy() == ""), 2:].any()
    filled = frame.assign(c=frame.c.astype(float).fillna(frame.c.mean()), kind="u")
    with pytest.warns(UserWarning, match="missing values count as the average, in 'c'"):
        found = load_model("out/model.npz").predict(frame.assign(kind="u"))
    np.testing.assert_allclose(found, load_model("out/model.npz").predict(filled))


@pytest.mark.parametrize("cells", [["0.3"], ["0.3", "0.30000000000000004"]])
@pytest.mark.parametrize("scaling", ["each", "shared"])
def test_a_constant_column_has_no_effect(cells, scaling):
    frame = write(c=cells)
    run(*RUN, f"data.scaling={scaling}")
    model = load_model("out/model.npz")
    np.testing.assert_array_equal(model.predict(frame.assign(c=1e6)), model.predict(frame))


def test_a_column_that_is_constant_in_training_has_no_effect():
    errors = []
    for spike in (1, 1e6):
        write(c=[spike] + [0] * (ROWS - 1))
        errors.append(run(*RUN, "trials=6", out=f"spike{spike}").test_error[0])
    assert errors[0] == pytest.approx(errors[1], rel=1e-7)


@pytest.fixture
def messy():
    return write(
        who=[f"{row:03d}x" for row in range(ROWS)],
        ok=["TRUE", "FALSE", "TRUE"],
        code=["01", "02", "10", "02", ""],
        garage=["None", "one", "two", "one"],
        price=["$1,200", "$15.50", "", "$7"],
        day=DAYS.strftime("%d/%m/%Y"),
        town=["Lyon", "LYON", "Nice", "NA", "Nice", "Lyon", "Nice"],
    )


@pytest.mark.filterwarnings("ignore:missing values")
@pytest.mark.parametrize("declared", ["[]", "[code,ok,town]"])
@pytest.mark.quick_cases(1)
def test_a_path_and_its_data_frame_give_the_predictions_of_the_training_rows(messy, declared):
    run(*RUN, f"data.categorical={declared}")
    model, x = load_model("out/model.npz"), source_of().all_rows(0).x
    expected = model.features(x).numpy() @ model.weights[:, 0] + model.intercept
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(never saw|far outside)")
        for rows in (
            "t.csv",
            pd.read_csv("t.csv"),
            pd.read_csv("t.csv", dtype=str),
            pd.read_csv("t.csv", index_col="a"),
        ):
            np.testing.assert_allclose(model.predict(rows), expected)
        messy[4:5].to_csv("one.csv", index=False)  # alone, 09/01/2024 would be ambiguous
        np.testing.assert_allclose(model.predict("one.csv"), expected[4:5])
        messy[:1].to_csv("one.csv", index=False)  # and so would $1,200
        np.testing.assert_allclose(model.predict("one.csv"), expected[:1])


@pytest.mark.filterwarnings("ignore:missing values")
def test_predict_keeps_an_id_and_warns_of_a_far_outlier(messy, capsys):
    run(*RUN)
    messy.assign(a=messy.a.mask(messy.index == 2, 10**5)).to_csv("new.csv", index=False)
    capsys.readouterr()
    with pytest.warns(UserWarning, match="'a' has '100000' in line 4, far outside"):
        noiseinj("predict", "out", "new.csv", "--keep", "who", "--keep", "code")
    found = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype=str, na_filter=False)
    assert list(found) == ["who", "code", "prediction"]
    assert found[["who", "code"]].to_numpy().tolist() == messy[["who", "code"]].to_numpy().tolist()
    with pytest.raises(SystemExit, match=r"(?s)2 problems.*'ok'.*'town'"):
        messy.drop(columns=["ok", "town"]).to_csv("new.csv", index=False)
        noiseinj("predict", "out", "new.csv")


def test_predict_warns_of_numbers_that_may_mean_something_else():
    write(";", c=["1.234", "2.500", "1.999"], d=["0,5", "1,5"])
    run(*RUN)
    model, frame = load_model("out/model.npz"), pd.read_csv("t.csv", sep=";")
    with pytest.warns(UserWarning, match="may have marked thousands"):
        model.predict(frame)
    with pytest.warns(UserWarning, match="'a' is in '%', but the model's had no unit"):
        model.predict(frame.assign(a="5%", c=1500))
    with pytest.raises(TypeError, match="a data frame or a path, not Series"):
        model.predict(frame.iloc[0])


def test_an_unnamed_input_is_found_under_pandas_name():
    BASE.set_index(BASE.a.to_numpy() / 7).to_csv("t.csv")
    run(*RUN)
    model = load_model("out/model.npz")
    np.testing.assert_allclose(model.predict(pd.read_csv("t.csv")), model.predict("t.csv"))


def test_codes_that_a_data_frame_has_merged_are_refused():
    write(c=["007", "07", "12"])
    run(*RUN)
    with pytest.raises(ValueError, match=r"could be any of \['007', '07'\]"):
        load_model("out/model.npz").predict(pd.read_csv("t.csv"))


def test_a_model_of_a_file_without_a_header_predicts_with_or_without_the_target():
    frame = BASE.assign(c=np.resize(["u", "v"], ROWS))
    frame.to_csv("t.csv", index=False, header=False)
    run(*RUN, "data.target=2")
    model = load_model("out/model.npz")
    expected = model.predict("t.csv")
    frame.drop(columns="y")[:1].to_csv("new.csv", index=False, header=False)
    np.testing.assert_allclose(model.predict("new.csv"), expected[:1])
    np.testing.assert_allclose(model.predict(pd.read_csv("t.csv", header=None)), expected)
    assert len(expected) == ROWS
    pd.read_csv("t.csv", header=None).to_csv("new.csv", index=False)
    with pytest.warns(UserWarning, match="taken for a header"):
        np.testing.assert_allclose(model.predict("new.csv"), expected)
    with pytest.raises(ValueError, match="the same 3 columns, or 2 without the target"):
        model.predict(frame[["a"]])


@pytest.mark.slow
def test_the_memory_check_counts_the_classes():
    labels = np.arange(20_000)
    with mock.patch.object(psutil, "virtual_memory", return_value=mock.Mock(total=10**9)):
        for classes in (2, 200):
            pd.DataFrame({"a": labels / 7, "y": [f"c{label % classes}" for label in labels]}).to_csv("t.csv")
            if classes == 2:
                assert len(run(*RUN, "ridge=tuned")) == 1
            else:
                with pytest.raises(SystemExit, match="too many for 200 classes"):
                    run(*RUN, "ridge=tuned", out="many")
    assert not Path("many").exists()
    assert table("out/results.csv").trials[0] == 1
