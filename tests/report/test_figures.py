"""Figures for a paper."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv, to_rgb
from matplotlib.figure import Figure
from scipy import stats

import torch_noiseinj as ni
from runs import TINY, noiseinj, run, stored, table
from torch_noiseinj.report.figures.maps import map_figures
from torch_noiseinj.report.figures.style import STYLES
from torch_noiseinj.report.render import render

REAL = "data=diabetes", "num_features=30", "copies=3", "trials=4", "learning_curves=false", "baselines=false"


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
    names = ["test_error", *(f"test_error/{block}" for block in range(20, 40))]  # the blocks that all trials share
    plain, noise = ([[*map(each.scores.get, names)] for each in own.values()] for own in stored().measurements)
    gain, without_blocks = np.hsplit(np.subtract(plain, noise), [1])
    shared = max(19 * np.cov(without_blocks, ddof=0)[np.triu_indices(4, 1)].mean(), 0)  # by two trials
    own = gain.var(ddof=1) / 4
    reach = stats.t.ppf(0.975, (own + shared) ** 2 / (own**2 / 3 + shared**2 / 19)) * np.sqrt(own + shared)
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


@pytest.mark.slow
def test_two_swept_keys_are_the_rows_and_the_columns_and_are_named_in_words():
    noiseinj("-m", *TINY, "trials=0", "ridge=0.01,0.1,1", "teacher.flip_prob=0,0.1", "out=out")
    result = ni.load_run("out")
    figure = result.plot()
    places = {axes.get_title(): axes.get_subplotspec().get_geometry()[:3] for axes in figure.axes}
    assert places == {
        f"label flip rate {flips}, ridge {ridge}": (2, 3, 3 * row + column)
        for row, flips in enumerate([0, 0.1])
        for column, ridge in enumerate([0.01, 0.1, 1])
    }
    assert [text.get_text() for text in figure.legends[0].texts] == [
        "plain ridge",
        "noise, std 0.5",
        "dropout, rate 0.3",
    ]
    assert len({axes.get_ylim() for axes in figure.axes}) == 1
    assert not re.search(r"\w[_.][a-z]|\w=", figure.get_suptitle())
    expected = result.table.query("method == 'none' and ridge == 1 and flip_prob == 0").test_error_theory_finite
    x, y = figure.axes[2].lines[0].get_data()
    np.testing.assert_allclose(np.interp([0.5, 1, 2], x, y), expected, rtol=0.01)


def test_a_legend_in_the_callers_axes_covers_no_data(finished):
    finished(*TINY)
    axes = Figure(figsize=(3, 2)).subplots()
    ni.load_run("out").plot(ax=axes)
    highest = max(
        np.nanmax(axes.transData.transform(line.get_xydata())[:, 1])
        for line in axes.lines
        if "best" not in line.get_label()
    )
    assert highest < axes.get_legend().get_window_extent().y0


@pytest.mark.slow
def test_the_winner_map_has_the_colours_of_the_other_figures():
    run(*TINY, "trials=0", "maps=3", "activation=sign")
    report, style = render(stored()), STYLES["paper"]
    winner_map = map_figures(report.findings.variants[0], style)["winner_map"]
    line = next(
        each for each in report.plots["results"].figure(style).legends[0].get_lines() if "noise" in each.get_label()
    )
    region = next(each for each in winner_map.legends[0].get_patches() if "noise" in each.get_label())
    hues = [rgb_to_hsv(to_rgb(colour))[0] for colour in (line.get_color(), region.get_facecolor())]
    assert hues[0] == pytest.approx(hues[1])


def test_the_x_axis_counts_features_if_the_user_did():
    run(*TINY, "num_features=[10,30]")
    axes = ni.load_run("out").plot().axes[0]
    assert (axes.get_xlabel(), axes.containers[0].lines[0].get_xdata().tolist()) == ("features", [10, 30])
    assert axes.lines[0].get_xdata()[[0, -1]].tolist() == pytest.approx([10, 30])
