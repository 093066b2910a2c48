"""Reading tables as people save them."""

import csv
import gzip
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from runs import dataset
from torch_noiseinj.data.readers import limits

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
# R's write.table(sep=",") quotes the row names and all text, and gives the row names no cell in the header.
WRITTEN_BY_R = FRAME.set_axis([str(7 * i % 31) for i in range(30)]).to_csv(
    index_label=False, quoting=csv.QUOTE_NONNUMERIC
)
NEW_RUN = {"name": "table", "target": "Sale Price", "missing": "impute"}
ARFF = """% a comment
@relation sales
@attribute größe real
@attribute count integer
@attribute colour {red, grün, none}
@attribute 'Sale Price' numeric
@data
""" + "\n".join(LINES[1:])


def load(contents, name="table.csv", **options):
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return dataset(**NEW_RUN | {"path": name} | options)


def as_xlsx(*sheets, **settings):
    contents = io.BytesIO()
    with pd.ExcelWriter(contents) as book:
        for number, sheet in enumerate(sheets):
            sheet.to_excel(book, sheet_name=f"sheet {number}", index=False, **settings)
    return contents.getvalue()


def said(table):
    return "\n".join(table.description)


def with_cell(column, value, row=4):
    frame = FRAME.astype(object)
    frame.loc[row, column] = value
    return frame.to_csv(index=False)


def with_column(column, form):
    return FRAME.assign(**{column: [form.format(row % 3 + 1) for row in range(30)]}).to_csv(index=False)


def assert_is_the_frame(table):
    assert table.target.classes is None
    assert table.target.y[:, 0].tolist() == FRAME["Sale Price"].tolist()
    assert table.inputs.frame.to_numpy().tolist() == FRAME.iloc[:, :3].to_numpy().tolist()
    assert table.inputs.width == 5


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
    "row without a target": (CLEAN + "1,1,red,\n", {}),
    "row of totals": (CLEAN + "Total,30000,,1500\n", {}),
    "notes below": (CLEAN + "Average (all),900,,50\n\nSource: the shop\n\x1a", {}),
    "row of units": ("\n".join([LINES[0], "(m),(pieces),,(EUR)", *LINES[1:]]), {}),
    "one unit": ("\n".join([LINES[0], "-,-,,$", *LINES[1:]]), {}),
    "NumPy's header": ("# " + FRAME.to_csv(index=False, sep=" "), {}),
    "runs of blanks": (FRAME.to_csv(index=False, sep="|", quoting=2).replace("|", "  \t"), {"delimiter": "space"}),
    "ARFF with a range": (ARFF.replace("größe real", "größe integer [-9,9]"), {"name": "table.arff"}),
    "notes above": ("Exported by,the shop\nRows,30\n\n" + CLEAN, {}),
    "two rows of names": ("item,item,look,outcome\n" + CLEAN, {}),
    "R's row names": (WRITTEN_BY_R, {}),
    "a delimiter after each row": ("\n".join([LINES[0], *(f"{line}," for line in LINES[1:])]), {}),
    "spaces": (FRAME.to_csv(index=False, sep=" "), {}),
    "target by position": (CLEAN, {"target": 4}),
    "thousands": (FRAME.assign(count=FRAME["count"].map("{:,}".format)).to_csv(index=False), {}),
    "gzip": (gzip.compress(CLEAN.encode()), {"name": "table.csv.gz"}),
    "ARFF": (ARFF, {"name": "table.arff"}),
    "gzipped ARFF": (gzip.compress(ARFF.encode()), {"name": "table.ARFF.gz"}),
    "xlsx": (as_xlsx(FRAME), {"name": "table.xlsx"}),
    "xlsx, further in": (
        as_xlsx(pd.DataFrame({"About": ["sales"]}), FRAME, startrow=3, startcol=2),
        {"name": "a.xlsx"},
    ),
    "xlsx, a named sheet": (as_xlsx(FRAME[:20], FRAME), {"name": "a.xlsx", "sheet": "sheet 1"}),
    "dropped row": (CLEAN + "n/a,1,red,2\n", {"missing": "drop"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.quick_cases(14)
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
    assert load(FRAME.assign(colour=np.resize(words, 30)).to_csv(index=False)).inputs.width == 2 + len(words)


def test_parquet_and_npz_give_the_same_table():
    assert_is_the_frame(load(FRAME.astype({"colour": "category"}).to_parquet(), "données 1.parquet"))
    np.savez("a.npz", X=FRAME.iloc[:, :2], colour=FRAME.colour.to_numpy(str), y=FRAME["Sale Price"])
    assert_is_the_frame(dataset(path="a.npz"))


@pytest.mark.parametrize("target", [3, 4])
@pytest.mark.parametrize("form", ["csv", "tsv", "xlsx"])
def test_a_file_without_a_header_keeps_every_row(form, target):
    frame = FRAME.assign(count=[target, *FRAME["count"][1:]])  # its first row holds the number that was asked for
    if form == "xlsx":
        contents = as_xlsx(frame, header=False)
    else:
        contents = frame.to_csv(index=False, header=False, sep="," if form == "csv" else "\t")
    table = load(contents, f"table.{form}", target=target)
    assert (len(table.target.y), table.inputs.reading.target) == (30, f"column {target}")
    assert table.inputs.frame["column 2"].tolist() == frame["count"].tolist()
    assert "no header" in said(table)


def test_a_row_of_data_that_holds_the_targets_name_is_no_header():
    frame = FRAME.rename(columns={"Sale Price": "y"}).assign(smoker=np.resize(["N", "N", "Y"], 30))
    table = load(frame.to_csv(), target="y")
    assert table.target.y[:, 0].tolist() == frame.y.tolist()


@pytest.mark.parametrize(
    ("names", "options", "rows"),
    [
        (["0", "1", "2", "3"], {"target": "3"}, 30),
        (["2019", "2020", "2021", "2022"], {"target": "2022"}, 30),
        (["1", "2", "4", "8"], {"target": "4", "header": True}, 30),
        (["1", "2", "4", "8"], {"target": "4"}, 31),
    ],
)
def test_names_may_be_numbers(names, options, rows):
    frame = FRAME.assign(colour=FRAME["count"] / 7).set_axis(names, axis=1)
    assert len(load(frame.to_csv(index=False), **options).target.y) == rows


@pytest.mark.parametrize("first", ["A,1.5,10.4,7", "vhigh,2,more,7"])
def test_one_word_above_numbers_makes_no_header(first):
    rows = [f"{['?', 'vhigh', '?'][row % 3]},{row / 4},{['2', '4', 'more'][row % 3]},{row}" for row in range(30)]
    assert len(load("\n".join([first, *rows]), target=4).target.y) == 31


def test_a_spreadsheets_own_numbers_need_no_decimal_mark():
    frame = FRAME.assign(count=[1.101, 1.234, "n/a"] * 10, colour=["0,5", "1,5"] * 15)
    inputs = load(as_xlsx(frame), "a.xlsx").inputs.frame
    assert (inputs["count"].max(), inputs.colour.max()) == (1.234, 1.5)


def test_lines_may_be_longer_than_the_limit_on_a_cell():
    long = FRAME.assign(**{f"{number}{'x' * 20_000}": 1 for number in range(8)})
    assert load(long.to_csv(index=False)).inputs.frame.shape == (30, 11)


def test_a_short_row_is_announced():
    assert "Line 32 has fewer cells" in said(load(CLEAN + "1.5,7,red\n"))


def test_a_table_of_words_is_told_from_its_header():
    words = pd.DataFrame(RNG.choice(["a", "b", "c"], (30, 3)), columns=["cap", "stalk", "kind"])
    assert len(load(words.to_csv(index=False), target="kind").target.y) == 30
    assert len(load(words.to_csv(index=False, header=False), target=3).target.y) == 30
    flags = pd.DataFrame({"n": RNG.choice(["Y", "N"], 30), "y": RNG.choice(["Y", "N"], 30)})
    assert load(flags.to_csv(index=False), target="y").target.classes == ["N", "Y"]


def test_a_cell_that_spans_lines_is_announced_and_later_lines_keep_their_numbers():
    lines = [f"{line},ok" for line in LINES]
    lines[5] = lines[5].replace("ok", '"one\ntwo"')
    assert "spans lines 6 to 7" in said(load("\n".join(lines)))
    with pytest.raises(ValueError, match="'many' in line 33"):
        load("\n".join([*lines, "1,many,red,2,ok"]))


def test_parquet_keeps_a_named_index_and_its_categories():
    frame = FRAME.assign(grade=pd.Categorical(np.resize([1, 2, 5], 30))).set_index("größe")
    table = load(frame.to_parquet(), "a.parquet")
    assert table.inputs.frame["größe"].tolist() == FRAME["größe"].tolist()
    assert table.inputs.frame.grade.tolist() == ["1", "2", "5"] * 10


@pytest.mark.slow
def test_a_damaged_npz_gets_a_message():
    contents = io.BytesIO()
    np.savez_compressed(contents, X=FRAME.iloc[:, :2], y=FRAME["Sale Price"])
    whole, refused = contents.getvalue(), 0
    for position in range(0, len(whole), 7):
        for damaged in (whole[:position], whole[:position] + b"\xff" + whole[position + 1 :]):
            try:
                load(damaged, "a.npz", target="y")
            except ValueError as error:
                refused += "a.npz" in str(error) or "no column" in str(error)
    assert refused > 1.6 * len(whole) / 7  # a change to a time stamp does no harm


def test_one_refusal_lists_every_problem():
    frame = FRAME.astype(object).assign(day=np.resize(["01/02/2024", "03/04/2024"], 30))
    frame.loc[3, "count"], frame.loc[7, "größe"] = "many", "inf"
    with pytest.raises(ValueError, match="4 problems") as refusal:
        load(frame.to_csv(index=False), drop="color")
    for part in ("Did you mean 'colour'", "'many' in line 5", "'inf' in line 9", "data.date_order"):
        assert part in str(refusal.value)


def test_a_file_past_the_cell_limit_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 100)
    monkeypatch.delattr(pd, "read_csv")
    for contents, name in [
        (CLEAN, "a.csv"),
        (gzip.compress(CLEAN.encode()), "a.csv.gz"),
        (ARFF, "a.arff"),
        (as_xlsx(FRAME), "a.xlsx"),
    ]:
        with pytest.raises(ValueError, match="past the limit of 100 cells"):
            load(contents, name)


REFUSED = {
    "cp1252": (CLEAN.encode("cp1252"), "data.encoding"),
    "utf-16": (CLEAN.encode("utf-16"), "data.encoding"),
    "empty": ("\n", "is empty"),
    "no header": ("\n".join(LINES[1:]), "no header.*position, from 1 to 4"),
    "only a header": (LINES[0], "0 usable rows"),
    "no target": (CLEAN.replace("Sale Price", "Sale Prize"), "Did you mean 'Sale Prize'"),
    "repeated name": (CLEAN.replace("count", "colour"), "repeats 'colour'"),
    "n/a": (with_cell("größe", "n/a"), "'größe' has 'n/a' in line 6.*data.missing=drop"),
    "empty cell": (with_cell("colour", ""), "'colour' has '' in line 6"),
    "empty target": (with_cell("Sale Price", ""), "'Sale Price' has '' in line 6"),
    "short row": (CLEAN + "1.5,2\n", "missing values.*line 32"),
    "long row": (CLEAN + "1,5,2,red,7\n", "line 32.*unquoted decimal comma"),
    "all rows long": ("\n".join([LINES[0], *(f"1,{line}" for line in LINES[1:])]), "one cell more.*decimal comma"),
    "stray word": (with_cell("count", "many"), "'count' has 'many' in line 6"),
    "stray decimal comma": (with_cell("größe", "1,5"), "'größe' has '1,5' in line 6.*data.decimal"),
    "infinity": (with_cell("größe", "inf"), "'größe' has 'inf' in line 6"),
    "one class": (FRAME.assign(**{"Sale Price": "a"}).to_csv(index=False), "single class"),
    "dates to predict": (with_column("Sale Price", "2024-01-0{}"), "holds dates"),
    "no inputs": (FRAME["Sale Price"].to_csv(index=False), "no input column"),
    "only names": (FRAME[["Sale Price"]].assign(name=[f"n{i}" for i in range(30)]).to_csv(), "no input column.*'name'"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_could_be_misread_is_refused_with_its_cause(case):
    contents, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        load(contents, missing="error")


@pytest.mark.parametrize("column", ["count", "colour", "Sale Price"])
@pytest.mark.parametrize("part", ["training", "test"])
def test_a_refused_marker_of_a_missing_value_is_shown_as_written(column, part):
    marked, options = with_cell(column, "-999"), {"missing": "error", "missing_values": [-999]}
    Path("test.csv").write_text(marked, encoding="utf-8")
    with pytest.raises(ValueError, match=f"1 of 30 rows have missing values: column '{column}' has '-999' in line 6"):
        load(marked, **options) if part == "training" else load(CLEAN, test_path="test.csv", **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.xls", "save it as CSV"),
        ("a.xlsx", "a.xlsx"),
        ("a.csv.gz", "unpack"),
        ("a.csv.zip", "unpack it first"),
        ("a.arff", "as ARFF"),
        ("a.npz", "a.npz"),
        ("a.parquet", "a.par"),
    ],
)
def test_other_files_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        load(CLEAN, name)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_CELLS"])
def test_size_limits(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(ValueError, match="past the limit"):
        load(CLEAN)


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        ([0, 1, 2], "auto", ["0", "1", "2"]),
        ([0, 1, 2], "regression", None),
        ([0.5, 1.5], "auto", None),
        ([0.5, 1.5], "classification", ["0.5", "1.5"]),
        (range(17), "auto", None),
        (["yes", "none"], "auto", ["none", "yes"]),
        (["<=50K", ">50K"], "auto", ["<=50K", ">50K"]),
        (["class 1", "class 2"], "auto", ["class 1", "class 2"]),
        (["10-19", "20-29"], "auto", ["10-19", "20-29"]),
        ([True, False], "auto", ["False", "True"]),
    ],
)
def test_the_task_is_stated(values, task, classes):
    table = load(FRAME.assign(**{"Sale Price": np.resize(values, 30)}).to_csv(index=False), task=task)
    assert table.target.classes == classes
    assert re.match("30 rows, 3 input columns: 2 of numbers, 1 of text", table.description[0])
    assert ("regression" if classes is None else "classification") in table.description[1]
