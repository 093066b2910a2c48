"""Figures and tables for a paper."""

import io
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from scipy import stats

import torch_noiseinj as ni
from runs import TINY, noiseinj, run, stored, table
from torch_noiseinj.report.tables.typeset import NumberCell, TypesetTable
from torch_noiseinj.report.text.formatting import aligned_table

REAL = "data=diabetes", "num_features=30", "copies=3", "trials=4", "learning_curves=false", "baselines=false"
AWKWARD = [r"\input{x}", "50% & $5_a^2$ ~#", "[1]", "*a* `b` <i>c</i> | d", 'Łódź--"x"', "![x](y) &amp;"]


def labels(figure):
    return [axes.get_ylabel().replace("\n", " ") for axes in figure.axes]


@pytest.mark.parametrize(
    ("keys", "test", "training"),
    [
        ((), "share of wrong classes", "half the mean squared error"),
        (("teacher=relu",), "mean squared error", "half the mean squared error"),
        (("loss=logistic", "features_per_sample=1"), "share of wrong classes", "mean log-loss, in nats"),
    ],
)
def test_axes_name_their_quantity(keys, test, training):
    run(*TINY, "trials=0", "methods=none", *keys)
    assert labels(ni.load_run("out").plot()) == [f"test error ({test})", f"training error ({training})"]


def test_real_data_draws_the_paired_gain_against_the_strength():
    run(*REAL, "methods=[none,noise]", "tuning.std=[0,0.25,0.5]", "tuning.patience=null")
    fixed = run(*REAL, "methods=[none,noise]", "noise.std=[0.25,0.5]", out="fixed")
    gains = table("out/gains.csv").set_index("scored_on")
    curve = gains.loc["cross-validation"]
    assert curve.x.tolist() == [0, 0.25, 0.5]
    np.testing.assert_allclose(curve.gain, fixed.test_error_estimated[0] - fixed.test_error_estimated, atol=1e-3)
    names = ["test_error", *(f"test_error/{block}" for block in range(20))]
    plain, noise = ([[*map(each.scores.get, names)] for each in own.values()] for own in stored().measurements)
    gain, without_blocks = np.hsplit(np.subtract(plain, noise), [1])
    by_test_rows = 19 * without_blocks.var(1).mean() * 332 / 442
    reach = stats.t.ppf(0.975, 3) * np.sqrt(gain.var(ddof=1) / 4 + 110 / 332 * max(gain.var(ddof=1), by_test_rows))
    (axes,) = ni.load_run("out").plot().axes
    assert (axes.get_xlabel(), *labels(axes.figure)) == ("noise std", "gain over plain ridge (mean squared error)")
    ((segment,),) = (bars.get_segments() for bars in axes.containers[0].lines[2])
    level = np.mean([each.level for each in stored().measurements[1].values()])
    np.testing.assert_allclose(segment, [(level, gain.mean() + side * reach) for side in (-1, 1)])
    assert ni.load_run("fixed").plot().axes[0].containers[0].lines[0].get_xdata().tolist() == [0.25, 0.5]


def test_the_paper_style_fits_a_column_and_needs_no_colour(finished):
    finished(*TINY)
    figure = ni.load_run("out").plot(style="paper")
    assert (figure.get_figwidth(), figure.get_suptitle()) == (3.25, "")
    lines = figure.legends[0].get_lines()
    assert (
        len({line.get_marker() for line in lines})
        == len({line._unscaled_dash_pattern.__repr__() for line in lines})
        == 3
    )
    figure.savefig(saved := io.BytesIO(), format="pdf")
    assert b"/FontFile2" in saved.getvalue() and b"/Type3" not in saved.getvalue()


@pytest.mark.slow
@pytest.mark.renders
def test_a_report_in_the_paper_style_has_truetype_fonts_and_leaves_dollars_alone(capsys):
    run(*TINY, "trials=0", "+panels={a:{ridge:1},b:{ridge:2}}", "ridge=null")
    screen = Path("out/results.pdf").read_bytes()
    record = Path("out/run.json")
    record.write_text(record.read_text().replace("teacher=sign", "cost in $^ or $"))
    noiseinj("report", "out")
    noiseinj("report", "out", "--style", "paper")
    paper = Path("out/results.pdf").read_bytes()
    assert b"MediaBox [ 0 0 486 " in paper and b"/Type3" not in screen + paper
    assert "subset" not in capsys.readouterr().out


def test_what_has_no_place_on_the_axis_is_a_band():
    rows = run(*TINY, "features_per_sample=1", "methods=noise", "copies=[1,4,inf]")
    axes = ni.load_run("out").plot().axes[0]
    (bars,), (band,) = axes.containers, axes.patches
    assert bars.lines[0].get_xdata().tolist() == [1, 4]
    heights = band.get_patch_transform().transform(band.get_path().vertices)[:, 1]
    assert heights.max() == pytest.approx(rows.test_error[2] + rows.test_error_se[2])


def test_plot_draws_into_the_callers_axes(finished):
    finished(*TINY)
    result, (left, right) = ni.load_run("out"), Figure().subplots(1, 2)
    assert result.plot(ax=left) is left.figure and not right.lines
    result.plot(ax=[None, right])
    for axes, column in ((left, "test_error"), (right, "train_error")):
        drawn = np.concatenate([bars.lines[0].get_ydata() for bars in axes.containers])
        np.testing.assert_allclose(drawn.astype(float), result.table[column], rtol=1e-7)
    with pytest.raises(ValueError, match="only 2 charts"):
        result.plot(ax=[left] * 3)


def cells(markdown):
    """As a Markdown reader sees them. Anything but plain text fails."""
    tokens = [each for each in MarkdownIt().enable("table").parse(markdown) if each.type == "inline"]
    assert {child.type for each in tokens for child in each.children} == {"text"}
    return ["".join(child.content for child in each.children) for each in tokens]


def test_the_tables_hold_the_results(finished):
    finished(*TINY)
    result = ni.load_run("out")
    assert (result.to_latex(), result.to_markdown()) == tuple(
        Path(f"out/results.{k}").read_text() for k in ("tex", "md")
    )
    header, *lines = np.reshape(cells(result.to_markdown()), (10, -1)).tolist()
    for line, row in zip(lines, result.table.itertuples(), strict=True):
        numbers = [float(each) for each in line[header.index("test error")].split("±")]
        assert numbers == pytest.approx([row.test_error, row.test_error_se], abs=5.1e-4)
        assert " \\pm ".join(line[header.index("test error")].split(" ± ")) in result.to_latex()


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
    assert r"$1.5\cdot 10^{-7} \pm \infty$" in TypesetTable(["x"], [[NumberCell("1.5e-07 ± inf")]]).latex()


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
def test_the_latex_compiles(finished):
    finished(*TINY)
    body = TypesetTable(["name"], [[each] for each in AWKWARD]).latex() + r"\input{out/results.tex}"
    Path("a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "a.tex"], check=True, stdin=subprocess.DEVNULL)
    text = subprocess.run(["pdftotext", "a.pdf", "-"], capture_output=True, text=True, check=True).stdout
    assert all(part in text for part in (r"\input{x}", "50% & $5", "<i>c</i> | d", "plain ridge"))
