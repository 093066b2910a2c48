"""Tables for a paper, and a result in a notebook."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import torch_noiseinj as ni
from runs import TINY, noiseinj, run
from torch_noiseinj.report.tables.typeset import TEXT_WIDTH, NumberCell, TypesetTable
from torch_noiseinj.report.text.formatting import aligned_table

AWKWARD = [r"\input{x}", "50% & $5_a^2$ ~#", "[1]", "*a* `b` <i>c</i> | d", 'Łódź--"x"', "![x](y) &amp;"]
TWO_ACTIVATIONS = *TINY, "activation=[relu,tanh]", "trials=4"
FIGURE_6 = "experiment=fig6", "input_dim=10", "trials=2", "test_samples=100"
QUICK = {"num_features": 20, "copies": 2, "trials": 3, "learning_curves": False, "baselines": False, "verbose": False}


def cells(markdown):
    """As a Markdown reader sees them. Anything but plain text fails."""
    tokens = [each for each in MarkdownIt().enable("table").parse(markdown) if each.type == "inline"]
    assert {child.type for each in tokens for child in each.children} == {"text"}
    return ["".join(child.content for child in each.children) for each in tokens]


def test_text_stays_text_in_markdown():
    assert cells(TypesetTable(["a|b"], [[each] for each in AWKWARD]).markdown()) == ["a|b", *AWKWARD]


def test_text_that_looks_like_a_number_or_a_rule_stays_text():
    names = ["007", "1e3", "nan", "True", r"\hline"]
    typeset = TypesetTable(["name"], [[name] for name in names])
    assert cells(typeset.markdown()) == ["name", *names]
    assert all(name in typeset.latex() for name in (*names[:-1], r"\textbackslash{}hline", r"\bottomrule"))
    assert aligned_table(["name"], typeset.lines).split() == ["name", *names]


def test_text_stays_text_in_latex():
    latex = (
        TypesetTable(["name"], [[each] for each in AWKWARD]).latex().split("midrule\n")[1].splitlines()[: len(AWKWARD)]
    )
    for line in latex:
        assert not re.search(r"[\\$%&#_^~<>|]|^[\[*]", re.sub(r"\\text[a-z]+|\\char|\\[&%$#_{}]| \\\\$", "", line))
    assert (
        r"$1.5\cdot 10^{-7}\,{\scriptstyle\pm \infty}$" in TypesetTable(["x"], [[NumberCell("1.5e-07 ± inf")]]).latex()
    )


def grid(markdown):
    """The lines of a Markdown table, each as a dict from the headings to the cells as they are written."""
    header, _, *lines = (
        [cell.strip() for cell in line[1:-1].split("|")] for line in markdown.splitlines() if line.startswith("|")
    )
    return [dict(zip(header, line, strict=True)) for line in lines]


def numbers(cell):
    return [float(number) for number in cell.strip("*").split("±")]


@pytest.mark.slow
def test_each_cell_holds_its_points_score_and_its_mark_follows_the_paired_intervals(finished):
    finished(*TWO_ACTIVATIONS)
    result, seen = ni.load_run("out"), set()
    lines = grid(result.to_markdown(rows="features_per_sample", columns=["activation", "method"]))
    names = {"none": "plain ridge", "noise": "noise, std 0.5", "dropout": "dropout, rate 0.3"}
    assert (len(lines), len(lines[0])) == (3, 7)
    for (activation, ratio), rivals in result.table.groupby(["activation", "features_per_sample"]):
        (line,) = (line for line in lines if float(line["features per sample"]) == ratio)
        best = rivals.method[rivals.test_error.idxmin()]
        pairs = result.tables["pairs"].query(
            f"activation == {activation!r} and features_per_sample == {ratio} and method == {best!r}"
        )
        for row in rivals.itertuples():
            cell = line[f"{activation}, {names[row.method]}"]
            assert numbers(cell) == pytest.approx([row.test_error, row.test_error_se], abs=5.1e-4)
            stars = 2 if row.method == best else int(pairs.set_index("rival").gain_low[row.method] <= 0)
            assert cell.count("*") == 2 * stars
            seen.add(stars)
    assert seen == {0, 1, 2}
    assert [result.to_latex(), result.to_markdown()] == [
        Path(f"out/results.{kind}").read_text() for kind in ("tex", "md")
    ]
    assert result.to_latex().count(r"\mathbf") == 6


def test_keys_that_are_not_named_join_the_rows_and_wrong_ones_are_refused(finished):
    finished(*TWO_ACTIVATIONS)
    result = ni.load_run("out")
    lines = grid(result.to_markdown(rows="method", columns="activation", values="gain"))
    assert list(lines[0]) == ["method", "features per sample", "relu", "tanh"]
    row = result.table.query("method == 'dropout' and activation == 'tanh' and features_per_sample == 2")
    assert float(lines[-1]["tanh"].split()[0]) == pytest.approx(-row.test_error_diff.item(), abs=5.1e-4)
    assert len(grid(result.to_markdown(columns=[]))) == len(result.table)
    with pytest.raises(ValueError, match="activation"):
        result.to_latex(rows="activaton")
    with pytest.raises(ValueError, match="twice"):
        result.to_latex(rows="method", columns="methods")


def test_plain_ridge_stands_in_the_line_of_each_number_of_copies():
    rows = run(*TINY, "trials=0", "methods=[none,noise]", "copies=[2,inf]", "features_per_sample=[1,2]")
    lines = grid(Path("out/results.md").read_text())
    assert [line["copies"] for line in lines] == ["2", "∞", "2", "∞"]
    expected = rows.query("method == 'none'").test_error_theory_finite.repeat(2).tolist()
    assert [numbers(line["plain ridge"])[0] for line in lines] == pytest.approx(expected, abs=1e-4)


def test_the_kind_of_features_and_their_number_each_get_a_column():
    rows = run("trials=0", "methods=[none,noise]", "features=[random,identity]", "num_features=[10,20]")
    lines = grid(ni.load_run("out").to_markdown(columns=[]))
    expected = list(zip(rows.features, rows.num_features, strict=True))
    assert [(line["feature map"], int(line["features"])) for line in lines] == expected


def test_a_long_list_is_thinned_to_fit_a_page_unless_the_rows_are_chosen():
    rows = run("trials=0", "methods=[none,noise]", "features_per_sample=lin:0.1:5:99")
    text = Path("out/results.md").read_text()
    shown = [float(line["features per sample"]) for line in grid(text)]
    assert 30 < len(shown) <= 40 and (shown[0], shown[-1]) == (0.1, 5)
    assert f"{len(rows) - 2 * len(shown)} more points are in results.csv" in text
    assert len(grid(ni.load_run("out").to_markdown(rows="features_per_sample"))) == 99


@pytest.fixture
def two_data_sets():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3))
    targets = {AWKWARD[1]: x[:, 0] > 0, "<b>values</b>": 1000 * x.sum(1)}
    return [ni.compare(x, y, name=name, out=f"set{n}", **QUICK) for n, (name, y) in enumerate(targets.items())]


def test_named_data_sets_merge_into_one_table_and_compare_can_be_silent(capsys, two_data_sets):
    assert capsys.readouterr() == ("", "")
    merged = ni.load_run(["set0", "set1"])
    assert merged.table.name.unique().tolist() == [AWKWARD[1], "<b>values</b>"]
    lines = grid(merged.to_markdown())
    assert [cells(line["data"]) for line in lines] == [[AWKWARD[1]], ["<b>values</b>"]]
    for line, result in zip(lines, two_data_sets, strict=True):
        assert numbers(line["plain ridge"])[0] == pytest.approx(result.table.test_error[0], rel=0.01)
    assert len(merged.tables["recommendation"]) == 2


def test_a_notebook_shows_the_answer_and_the_table_with_names_as_text(two_data_sets):
    result = two_data_sets[1]
    page, advice = result._repr_html_(), result.recommendation
    assert page.index("Recommended") < page.index("<table>") and "&lt;b&gt;values" in page and "<b>values" not in page
    expected = next(line for line in result.verdict.splitlines() if "Expected error" in line)
    assert float(expected.split(": ")[1].split()[0]) == pytest.approx(advice["score"], rel=1e-4)
    assert "<b>values" not in ni.load_run(["set0", "set1"])._repr_html_()


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
def test_the_latex_compiles_and_the_default_tables_fit_a_page(finished, two_data_sets):
    finished(*TWO_ACTIVATIONS)
    run(*FIGURE_6, out="figure6")
    noiseinj("report", "set0", "set1", "--out", "merged")
    folders = "out", "figure6", "set0", "set1", "merged"
    body = TypesetTable(["name"], [[each] for each in AWKWARD]).latex()
    body += ni.load_run("out").to_latex(rows="features_per_sample", columns=["activation", "method"])
    for folder in folders:
        body += rf"\par\sbox0{{\input{{{folder}/results.tex}}}}\typeout{{size \the\wd0 \the\ht0 \the\dp0}}\usebox0"
    Path("a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "a.tex"]
    log = subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout
    sizes = np.array(re.findall(r"size ([\d.]+)pt([\d.]+)pt([\d.]+)pt", log), float)
    assert len(sizes) == len(folders) and (sizes[:, 0] <= TEXT_WIDTH).all() and (sizes[:, 1:].sum(1) < 550).all()
    text = subprocess.run(["pdftotext", "a.pdf", "-"], capture_output=True, text=True, check=True).stdout
    assert all(part in text for part in (r"\input{x}", "50% & $5", "<i>c</i> | d", "plain ridge"))
