"""Reading tables as people save them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torch_noiseinj.tables import read
from torch_noiseinj.tables.table import TableOptions, load_table

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "größe": RNG.normal(size=30).round(2),
        "count": RNG.integers(0, 2000, 30),
        "colour": RNG.choice(["red", "grün", "none"], 30),
        "Sale Price": RNG.normal(50, 9, 30).round(2),
    }
)
CLEAN = FRAME.to_csv(index=False)
LINES = CLEAN.splitlines()


def load(contents, name="table.csv", **options):
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return load_table(TableOptions(**{"name": "table", "path": name, "target": "Sale Price"} | options))


def with_cell(column, value, row=4):
    frame = FRAME.astype(object)
    frame.loc[row, column] = value
    return frame.to_csv(index=False)


def with_column(column, form):
    return FRAME.assign(**{column: [form.format(row % 3 + 1) for row in range(30)]}).to_csv(index=False)


def assert_is_the_frame(table):
    assert table.classes is None
    assert table.y[:, 0].tolist() == FRAME["Sale Price"].tolist()
    assert table.inputs.to_numpy().tolist() == FRAME.iloc[:, :3].to_numpy().tolist()
    assert table.width == 5


VARIANTS = {
    "clean": (CLEAN, {}),
    "byte-order mark": ("\ufeff" + CLEAN, {}),
    "CRLF": (CLEAN.replace("\n", "\r\n"), {}),
    "CR": (CLEAN.replace("\n", "\r"), {}),
    "tabs": (FRAME.to_csv(index=False, sep="\t"), {}),
    "semicolons": (FRAME.to_csv(index=False, sep=";"), {}),
    "decimal commas": (FRAME.to_csv(index=False, sep=";", decimal=","), {}),
    "quoted decimal commas": (FRAME.to_csv(index=False, decimal=","), {}),
    "all quoted": (FRAME.to_csv(index=False, quoting=1), {}),
    "padded": (CLEAN.replace(",", " , "), {}),
    "blank rows": ("\n\n" + "\n,,,\n\n".join(LINES) + "\n\n", {}),
    "empty last column": (CLEAN.replace("\n", ",\n"), {}),
    "title": ("Sales, by item\n\n" + CLEAN, {}),
    "title that is the target's name": ("Sale Price,,,\n" + CLEAN, {}),
    "Excel's sep line": ("sep=;\n" + FRAME.to_csv(index=False, sep=";"), {}),
    "pandas' index": (FRAME.to_csv(), {}),
    "minus signs": (CLEAN.replace("-", "−"), {}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "spelling of the target": (CLEAN.replace("Sale Price", " SALE  price "), {"target": "sale_price"}),
    "dropped ID": (FRAME.assign(ID=[f"id{i}x" * 2 for i in range(30)]).to_csv(index=False), {"drop": "id"}),
    "dropped row": (CLEAN + "n/a,1,red,2\n", {"missing": "drop"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_table(variant):
    contents, options = VARIANTS[variant]
    table = load(contents, **options)
    assert_is_the_frame(table)
    assert table.digest == load(CLEAN).digest


def test_names_and_labels_are_part_of_a_tables_identity():
    labelled = [FRAME.assign(**{"Sale Price": np.resize(labels, 30)}) for labels in (["a", "b"], ["ill", "well"])]
    frames = [FRAME, FRAME.rename(columns={"größe": "count", "count": "größe"}), *labelled]
    assert len({load(frame.to_csv(index=False)).digest for frame in frames}) == 4


@pytest.mark.parametrize("words", [["Q1", "Q2"], ["type 1", "type 2"], ["May", "June"], ["A", "B", "C", "D", "E", "4"]])
def test_words_with_digits_are_categories(words):
    assert load(FRAME.assign(colour=np.resize(words, 30)).to_csv(index=False)).width == 2 + len(words)


def test_parquet_and_npz_give_the_same_table():
    assert_is_the_frame(load(FRAME.astype({"colour": "category"}).to_parquet(), "données 1.parquet"))
    np.savez("a.npz", X=FRAME.iloc[:, :2], colour=FRAME.colour.to_numpy(str), y=FRAME["Sale Price"])
    assert_is_the_frame(load_table(TableOptions(name="table", path="a.npz")))


QUANTITIES = ("USD {}", "R$ {},50", "₹{}", "{} months", "{} m2", "{}-Jan-2020", "March {}, 2020")
REFUSED = {
    "cp1252": (CLEAN.encode("cp1252"), "data.encoding"),
    "utf-16": (CLEAN.encode("utf-16"), "data.encoding"),
    "empty": ("\n", "is empty"),
    "no header": ("\n".join(LINES[1:]), "needs a header"),
    "only a header": (LINES[0], "0 usable rows"),
    "no target": (CLEAN.replace("Sale Price", "Sale Prize"), "Did you mean 'Sale Prize'"),
    "repeated name": (CLEAN.replace("count", "colour"), "repeats 'colour'"),
    "n/a": (with_cell("größe", "n/a"), "'größe' has 'n/a' in line 6.*data.missing=drop"),
    "empty cell": (with_cell("colour", ""), "'colour' has '' in line 6"),
    "empty target": (with_cell("Sale Price", ""), "'Sale Price' has '' in line 6"),
    "short row": (CLEAN + "1.5,2\n", "missing values.*line 32"),
    "long row": (CLEAN + "1,5,2,red,7\n", "line 32.*unquoted decimal comma"),
    "stray word": (with_cell("count", "many"), "'count' has 'many' in line 6"),
    "stray decimal comma": (with_cell("größe", "1,5"), "'größe' has .* not a plain number.*data.decimal"),
    "thousands": (with_cell("count", "1,234"), "decimals or thousands"),
    "infinity": (with_cell("größe", "inf"), "'größe' has 'inf' in line 6"),
    "amounts": (FRAME.assign(count="$" + (FRAME["count"] % 3).astype(str)).to_csv(index=False), "not a plain number"),
    "dates": (FRAME.assign(day="2024-01-31").to_csv(index=False), "'day'.*data.drop"),
    **{form: (with_column("count", form), "not a plain number") for form in QUANTITIES},
    **{f"target {form}": (with_column("Sale Price", form), "not a plain number") for form in ("${}00", "{}%")},
    "mostly a word": (FRAME.assign(count=[1, 2, 3] + ["missing"] * 27).to_csv(index=False), "'missing' in line 5"),
    "one class": (FRAME.assign(**{"Sale Price": "a"}).to_csv(index=False), "single class"),
    "ID": (FRAME.assign(name=[f"item {i}" for i in range(30)]).to_csv(index=False), "like an ID.*data.drop"),
    "no inputs": (FRAME["Sale Price"].to_csv(index=False), "no input column"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_could_be_misread_is_refused_with_its_cause(case):
    contents, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        load(contents)


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "save it as CSV"), ("a.npz", "a.npz"), ("a.parquet", "a.par")]
)
def test_other_files_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        load(CLEAN, name)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_CELLS"])
def test_size_limits(monkeypatch, limit):
    monkeypatch.setattr(read, limit, 100)
    with pytest.raises(ValueError, match="past the limit"):
        load(CLEAN)


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        ([0, 1, 2], "auto", ["0", "1", "2"]),
        ([0, 1, 2], "regression", None),
        ([0.5, 1.5], "auto", None),
        ([0.5, 1.5], "classification", ["0.5", "1.5"]),
        (range(15), "auto", None),
        (["yes", "none"], "auto", ["none", "yes"]),
        (["<=50K", ">50K"], "auto", ["<=50K", ">50K"]),
        (["class 1", "class 2"], "auto", ["class 1", "class 2"]),
        (["10-19", "20-29"], "auto", ["10-19", "20-29"]),
        ([True, False], "auto", ["False", "True"]),
    ],
)
def test_the_task_is_stated(values, task, classes):
    table = load(FRAME.assign(**{"Sale Price": np.resize(values, 30)}).to_csv(index=False), task=task)
    assert table.classes == classes
    assert re.match("30 rows, 3 input columns: 2 of numbers, 1 of text", table.description[0])
    assert ("regression" if classes is None else "classification") in table.description[1]
