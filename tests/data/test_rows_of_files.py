"""Every row of a file is read, and gets one prediction."""

import datetime
import gzip
import io
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import torch_noiseinj as ni
from runs import COMMAND, dataset, noiseinj, run
from torch_noiseinj import cli
from torch_noiseinj.data.readers import limits

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"a": RNG.normal(size=40).round(3), "note": RNG.choice(["x", "y"], 40), "b": RNG.normal(size=40)})
FRAME["y"] = np.where(FRAME.a > 0, "up", "down")
FIT = ["data=table", "methods=none", "features=identity", "ridge=0.01", "trials=1", "learning_curves=false"]


def lines_of(frame, delimiter=",", header=True):
    rows = [list(frame)] * header + frame.astype(str).to_numpy().tolist()
    return [delimiter.join(row) for row in rows]


def write(name, lines):
    Path(name).write_text("\n".join(lines) + "\n")
    return name


def fitted(lines, *keys):
    run(*FIT, f"data.path={write('train.txt', lines)}", "baselines=false", *keys)
    return ni.load_model("out")


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
@pytest.mark.parametrize(
    "notes",
    [
        {3: '"big', 30: 'pipe 3"'},
        {0: '"big', 39: 'pipe 3"'},
        {3: '"big', 4: '3"'},
        {3: '"big'},
        {39: '"big'},
        {3: '"big', 9: '"bigger', 20: '"a ""b"" c"'},
    ],
)
def test_a_stray_quote_swallows_no_row(notes, delimiter):
    frame = FRAME.assign(note=pd.Series(notes).reindex(FRAME.index).fillna(FRAME.note))
    found = dataset(path=write("a.txt", lines_of(frame, delimiter)), target="y", categorical=["note"])
    assert found.inputs.frame.a.tolist() == FRAME.a.tolist() and found.sources.index.tolist() == [*range(2, 42)]
    assert found.inputs.frame.note.iloc[min(notes)] == '"big'


@pytest.mark.parametrize("seed", range(20))
def test_texts_that_a_program_has_quoted_are_read_as_they_were(seed):
    rng = np.random.default_rng(seed)
    pieces = ["fine", "5", ",", ", ", "\n", "\n\n", '"', " so ", "\t"]
    texts = ["a" + "".join(rng.choice(pieces, rng.integers(1, 9))) + "z" for _ in range(40)]
    frame = FRAME.assign(note=texts, y=(FRAME.a > 0).astype(int))[[["note", "y"], ["y", "note"], [*FRAME]][seed % 3]]
    frame.to_csv("a.csv", index=False)
    assert dataset(path="a.csv", target="y", text=["note"]).inputs.frame.note.tolist() == texts


def test_where_nothing_tells_a_stray_quote_the_lines_are_named():
    model = fitted(lines_of(FRAME[["note", "y"]]), "data.target=y", "data.text=[note]")
    write("new.csv", ["note", "x", '"y', "x y", 'x"', "y"])
    with pytest.raises(ValueError, match=r"opens in line 3 and closes in line 5.*--multiline.*--no-multiline"):
        model.predict("new.csv")
    with pytest.warns(UserWarning, match="line"):
        assert [len(model.predict("new.csv", multiline=each)) for each in (True, False)] == [3, 5]


def test_a_quote_that_hides_a_delimiter_and_never_closes_is_named():
    with pytest.raises(ValueError, match="line 5 has a quote that is not closed"):
        dataset(path=write("a.csv", lines_of(FRAME.assign(note=FRAME.note.mask(FRAME.index == 3, '"a,b')))), target="y")


SPECTRA = FRAME[["a", "b", "y"]].set_axis(["400", "410", "y"], axis=1)
TEXTS = pd.DataFrame({"y": FRAME.y, "text": [f"it went {y} on day {day}, we think" for day, y in enumerate(FRAME.y)]})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("frame", "above", "delimiter", "keys"),
    [
        (FRAME, ["a,note,b,y"], ",", ["data.target=y"]),
        (FRAME, ["A title", "", "a,note,b,y", "cm,,kg,"], ",", ["data.target=y"]),
        (FRAME, ["a:note:b:y"], ":", ["data.target=y", "data.delimiter=:"]),
        (FRAME, [], " ", ["data.target=4"]),
        (FRAME[["y", "note"]], [], ";", ["data.target=1"]),
        (SPECTRA, ["400,410,y"], ",", ["data.target=y"]),
        (TEXTS, [], "\t", ["data.target=1", "data.text=[2]"]),
    ],
)
@pytest.mark.quick_cases(2)
def test_a_model_predicts_the_head_of_its_own_file(frame, above, delimiter, keys):
    rows = lines_of(frame, delimiter, header=False)
    model = fitted(above + rows, *keys)
    expected = model.predict("train.txt").tolist()
    assert len(expected) == 40
    for count in (1, 2, 5):
        assert model.predict(write("head.txt", above + rows[:count])).tolist() == expected[:count]
        assert model.predict(write("bare.txt", rows[:count])).tolist() == expected[:count]
        without_target = lines_of(frame.drop(columns="y")[:count], delimiter, header=bool(above))
        assert model.predict(write("inputs.txt", without_target)).tolist() == expected[:count]


def test_a_file_of_texts_without_a_header_gets_advice_by_position():
    with pytest.raises(ValueError, match=r"no header.*'data.text=\[2\]'"):
        dataset(path=write("a.tsv", lines_of(TEXTS, "\t", header=False)), target=1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_row_of_empty_cells_gets_a_prediction_and_an_empty_line_none():
    model = fitted(lines_of(FRAME), "data.target=y")
    new = FRAME[:6].astype({"note": object})
    new.iloc[[0, 3, 5]] = np.nan
    new.to_excel("new.xlsx", index=False)
    write("new.csv", [*new.to_csv(index=False).splitlines(), ""])
    write("spaced.csv", [each for line in new.to_csv(index=False).splitlines() for each in (line, "")])
    write("quote.csv", lines_of(FRAME[:10].assign(note=["x", '"x', *"yxyx", 'y"', *"xyx"])))
    expected = model.predict(new).tolist()
    assert len(expected) == 6 and model.predict("new.csv").tolist() == model.predict("spaced.csv").tolist() == expected
    assert model.predict("new.xlsx").tolist() == expected[:5]  # a sheet has no last empty row
    assert len(model.predict("quote.csv")) == 10


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_first_row_with_few_values_is_a_row_and_an_extra_cell_shifts_nothing():
    frame = FRAME[["a", "y", "b"]].assign(c=RNG.normal(size=40))
    model = fitted(lines_of(frame), "data.target=y")
    assert [len(model.predict(write("new.csv", [first, "1,2,3", "4,5,6"]))) for first in ("1,,", ",2,", ",,")] == [
        3
    ] * 3
    assert len(dataset(path=write("a.csv", [",up,,", *lines_of(frame, header=False)]), target=2).sources) == 41
    with pytest.raises(ValueError, match="the last column is empty"):
        model.predict(write("new.csv", ["1,2,3,", "4,5,6,"]))
    with pytest.raises(ValueError, match="one cell more than its header"):
        dataset(path=write("a.csv", ["id,y,city", *(f"h{row},{row % 7},Austin, TX" for row in range(40))]), target="y")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_of_texts_with_line_breaks_expects_them_in_new_rows():
    model = fitted(
        FRAME.assign(note=FRAME.note + "\nz")[["note", "y"]].to_csv(index=False).splitlines(), "data.target=y"
    )
    assert len(model.predict(write("new.csv", ["note", "x", '"x', 'z"', "y"]))) == 3


def test_kept_numbers_stay_numbers_and_formulas_stay_text(capsys):
    fitted(lines_of(FRAME), "data.target=y")
    kept = ["-1e-5", "+2.5E3", "-12%", "-1+1", "-e5"]
    write("new.csv", lines_of(FRAME[:5].assign(id=kept)))
    capsys.readouterr()
    noiseinj("predict", "out", "new.csv", "--keep", "id")
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).id.tolist() == [*kept[:3], "'-1+1", "'-e5"]


def workbook(change, frame=FRAME):
    book = openpyxl.Workbook()
    for row in [list(frame), *frame.to_numpy().tolist()]:
        book.active.append(row)
    change(book)
    book.save("a.xlsx")
    return "a.xlsx"


def test_a_styled_empty_cell_far_away_does_not_make_a_sheet_large():
    def style(book):
        book.active["ZZ200000"].font = openpyxl.styles.Font(bold=True)

    assert dataset(path=workbook(style), target="y").inputs.frame.a.tolist() == FRAME.a.tolist()


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_visible_sheet_goes_before_a_hidden_one(state):
    def hide(book):
        old = book.copy_worksheet(book.active)
        old.delete_rows(20, 30)
        old.title, old.sheet_state = "old", state
        book.move_sheet(old, -1)
        book.active = 1

    sizes = [len(dataset(path=workbook(hide), target="y", sheet=sheet).sources) for sheet in (None, "old")]
    assert sizes == [40, 18]


@pytest.mark.parametrize("style", ["[h]:mm:ss", "h:mm"])
def test_durations_above_a_day_are_numbers(style):
    hours = np.arange(40) ** 2 / 4 + 1

    def add(book):
        book.active["E1"] = "took"
        for row, each in enumerate(hours, 2):
            book.active.cell(row, 5, datetime.timedelta(hours=each)).number_format = style

    np.testing.assert_allclose(dataset(path=workbook(add), target="y").inputs.frame.took, 3600 * hours)


def test_a_formula_without_a_stored_value_is_refused_unless_its_column_is_dropped():
    path = workbook(lambda book: None, FRAME.assign(twice=[f"=2*A{row}" for row in range(2, 42)]))
    with pytest.raises(ValueError, match="column 'twice' has a formula in E2, but the file does not hold its value"):
        dataset(path=path, target="y")
    assert list(dataset(path=path, target="y", drop=["twice"]).inputs.frame) == ["a", "note", "b"]


def test_columns_of_lists_maps_and_bytes_are_left_out():
    columns = {
        "lists": pa.array([[row, 1] for row in range(39)] + [None]),
        "maps": pa.array([[("k", row)] for row in range(40)], pa.map_(pa.string(), pa.int64())),
        "structs": pa.array([{"k": row} for row in range(40)]),
        "bytes": pa.array([bytes([255, row]) for row in range(40)]),
    }
    stored = pa.table({name: FRAME[name] for name in FRAME} | columns | {"note": FRAME.note.str.encode("ascii")})
    pyarrow.parquet.write_table(stored, "a.parquet")
    found = dataset(path="a.parquet", target="y")
    assert "Left out, as lists, maps or bytes: 'lists', 'maps', 'structs', 'bytes'." in found.description
    assert found.inputs.frame.note.tolist() == FRAME.note.tolist()
    model = ni.compare(stored.to_pandas(types_mapper=pd.ArrowDtype), "y", [], trials=1, num_features=9).best
    assert model.predict_frame("a.parquet", keep="structs").structs[1] == "{'k': 1}"
    with pytest.raises(ValueError, match="'lists' holds lists"):
        dataset(path="a.parquet", target="lists")


def test_whole_numbers_of_pyarrow_may_be_missing():
    frame = FRAME.assign(count=pd.array([None, *RNG.integers(0, 9, 39)], "int64[pyarrow]"))
    assert ni.compare(frame, "y", [], trials=1, num_features=9, learning_curves=False).table.input_dim[0] == 5


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.arff.gz", "a.svm.gz"])
def test_one_huge_line_is_refused_in_little_memory(name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE", 10**6)
    Path(name).write_bytes(gzip.compress(b"a,y\n" + b"1" * 4 * 10**7, 1))
    tracemalloc.start()
    with pytest.raises(ValueError, match="line 2 of the file is past the limit"):
        dataset(path=name, target="y")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 10**7


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_limit_on_the_address_space_is_respected():
    command = ["prlimit", f"--as={3 * 10**9}", *COMMAND, "data=diabetes", "num_features=7000", "device=cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert re.match(r"error: about [6-9].\d GB of memory are needed, but cpu has [012].\d GB", done.stderr)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_running_out_of_memory_is_said_in_words(error, monkeypatch):
    def fail(arguments):
        raise error

    monkeypatch.setattr(cli.command, "_hydra", fail)
    with pytest.raises(SystemExit, match="error: the memory ran out"):
        noiseinj()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_model_reads_files_in_the_encoding_of_its_table_and_in_utf_8(encoding):
    frame = FRAME.assign(note=np.where(FRAME.y == "up", "thé", "café"), a=0).rename(columns={"b": "größe"})
    for name in (encoding, "utf-8", "cp850"):
        frame.to_csv(f"{name}.csv", index=False, encoding=name)
    run(*FIT, f"data.path={encoding}.csv", "data.target=y", f"data.encoding={encoding}")
    model = ni.load_model("out")
    for name, options in ((encoding, {}), ("utf-8", {}), ("cp850", {"encoding": "cp850"})):
        assert model.predict(f"{name}.csv", **options).tolist() == frame.y.tolist()
    with pytest.raises(ValueError, match="not text in the encoding utf-8"):
        model.predict(f"{encoding}.csv", encoding="utf-8")


def test_a_model_reads_the_sheet_that_it_was_fitted_on_if_the_file_has_it():
    with pd.ExcelWriter("both.xlsx") as writer:
        FRAME[:12].to_excel(writer, sheet_name="draft", index=False)
        FRAME.to_excel(writer, sheet_name="final", index=False)
    FRAME[:5].to_excel("new.xlsx", index=False)
    run(*FIT, "data.path=both.xlsx", "data.target=y", "data.sheet=final")
    predict = ni.load_model("out").predict
    assert (len(predict("both.xlsx")), len(predict("both.xlsx", sheet="draft")), len(predict("new.xlsx"))) == (
        40,
        12,
        5,
    )
