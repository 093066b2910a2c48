"""Keys of the data as x axes, the bias and the variance, the best possible error, and the winner map."""

import math

import numpy as np
import pytest

import torch_noiseinj as ni
from runs import TINY, events, hparams, run, stored, table
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.findings import analyse
from torch_noiseinj.analysis.rows import make_rows
from torch_noiseinj.analysis.winners import (
    NO_WINNER,
    Evidence,
    find_winners,
    measured_winners,
    pixel_winners,
    unresolved_gaps,
)
from torch_noiseinj.report.figures.charts import plot_of
from torch_noiseinj.report.figures.maps import map_figures
from torch_noiseinj.report.figures.style import STYLES
from torch_noiseinj.report.labels import contender_name, ranking_title
from torch_noiseinj.report.tables.charts import winner_map_lines
from torch_noiseinj.report.text.scores import bias_variance_text

POINT = *TINY, "features_per_sample=1"
FLIP_LABEL = "label noise: probability of a flipped label"
REAL = "data=diabetes", "num_features=10", "copies=2", "trials=3", "learning_curves=false", "ridge=0.1"


def test_a_list_of_label_noise_is_one_chart_and_a_ranking_for_each_value():
    run(*POINT, "teacher.flip_prob=[0,0.1,0.2]", "verdict=true")
    result = ni.load_run("out")
    for name in ("results", "gains"):
        charts = result.plot(name).axes
        assert [axes.get_xlabel() for axes in charts] == [FLIP_LABEL] * 2
        assert charts[0].containers[0].lines[0].get_xdata().tolist() == [0, 0.1, 0.2]
    assert result.tables["verdict"].problem.unique().tolist() == ["flip_prob=0", "flip_prob=0.1", "flip_prob=0.2"]
    assert result.table["teacher.flip_prob"].equals(result.table.flip_prob)
    assert result.tables["pairs"].groupby("flip_prob").size().tolist() == [6, 6, 6]
    assert {line["teacher.flip_prob"] for line in hparams("out/tensorboard")} == {0, 0.1, 0.2}


@pytest.mark.slow
def test_a_key_of_the_data_has_a_chart_for_each_value_unless_it_is_the_axis():
    keys = *TINY, "trials=0", "methods=none", "teacher.flip_prob=[0,0.1]"
    run(*keys)
    run(*keys, "x_axis=teacher.flip_prob", out="asked")
    assert [axes.get_title() for axes in ni.load_run("out").plot().axes[::2]] == [
        "label flip rate 0",
        "label flip rate 0.1",
    ]
    assert [axes.get_xlabel() for axes in ni.load_run("asked").plot().axes] == [FLIP_LABEL] * 2


@pytest.mark.parametrize(("key", "values"), [("train_samples", [30, 100]), ("label_noise", [0, 1])])
def test_on_real_data_each_training_part_has_its_own_place_and_advice(key, values):
    run(*REAL, "methods=[none,noise]", "noise.std=0.5", f"{key}={values}".replace(" ", ""))
    result = ni.load_run("out")
    for name in ("results", "gains"):
        assert result.plot(name).axes[0].containers[0].lines[0].get_xdata().tolist() == values
    assert all(f"Recommended for {key}={value}:" in result.verdict for value in values)
    assert result.table.flip_prob.isna().all()


@pytest.mark.slow
def test_the_bias_and_the_variance_are_reported_beside_their_predictions():
    rows = run(*TINY, "teacher=relu", "methods=[none,noise]", "ridge=0.1", "bias_variance=true")
    result, logged = ni.load_run("out"), events("out/tensorboard")["noise std=0.5/empirical"]
    for axes, quantity in zip(result.plot("bias_variance").axes, ("bias", "variance"), strict=True):
        drawn = np.concatenate([bars.lines[0].get_ydata() for bars in axes.containers])
        np.testing.assert_allclose(drawn.astype(float), rows[quantity], rtol=1e-6)
        tag = f"with_band/bias_variance/{quantity}_vs_features_per_sample_x1000"
        predicted = np.mean([logged[f"{tag}/lower"], logged[f"{tag}/upper"]], 0)[:, 1]
        np.testing.assert_allclose(predicted, rows[f"{quantity}_theory_finite"][3:], rtol=0.01, atol=1e-4)
    assert "against plain ridge" in result.verdict and "variance" in result.verdict


def test_a_single_point_has_its_bias_and_variance_too():
    rows = run(*POINT, "methods=noise", "bias_variance=true")
    assert table("out/bias_variance.csv").measured.tolist() == pytest.approx([rows.bias[0], rows.variance[0]])


def test_the_best_possible_error_is_a_column_and_a_line(finished):
    finished(*TINY)
    result = ni.load_run("out")
    assert result.table.best_possible.tolist() == pytest.approx([0.17453] * 9, abs=1e-5)
    errors, training_errors = result.plot().axes
    (line,) = (line for line in errors.lines if line.get_label().startswith("best possible"))
    assert errors.get_ylim()[0] < line.get_ydata()[0] == pytest.approx(0.17453, abs=1e-5) and not training_errors.texts
    logged = events("out/tensorboard")["best possible/theory"]["results/test_error_vs_features_per_sample_x1000"]
    assert [value for _, value in logged] == pytest.approx([0.17453] * 3, abs=1e-5)


def test_a_best_possible_error_far_below_the_curves_does_not_flatten_them():
    run(*POINT, "trials=0", "methods=none", "input_dim=2000", "ridge=[0.1,0.101]")
    axes = ni.load_run("out").plot().axes[0]
    assert np.ptp(axes.get_ylim()) < 0.01 and "best possible: 0.175" in axes.texts[0].get_text()


def test_a_small_clear_gain_stands_off_the_zero_line_beside_a_large_one(finished):
    finished(*TINY)
    chart = analyse(stored()).charts["gains"][0]
    chart.curves[0].measured = [Estimate(0.004, 0.002), Estimate(0.3, 0.02), Estimate(0.1, 0.02)]
    (axes,) = plot_of([chart], "", "3").figure(STYLES["screen"]).axes
    zero, gain = (axes.transScale + axes.transLimits).transform([(1, 0), (1, 0.004)])[:, 1]
    assert gain - zero > 0.04


def test_a_cell_without_a_prediction_has_no_winner():
    winners = find_winners(["none", "noise"], np.array([[[0.3, 0.3, math.nan]], [[0.3, 0.2, math.nan]]]))
    assert winners.winner.tolist() == [[0, 1, NO_WINNER]]
    np.testing.assert_allclose(winners.margin, [[0, 0.1, math.nan]])


@pytest.mark.parametrize(
    ("leads", "unresolved", "share_won"),
    [
        ([0.03, -0.01], [False], 0.75),  # the difference changes its sign
        ([0.03, 0], [True], 0.5),  # the lead ends in a tie
        ([0.03, 0, -0.01], [False, False], 0.5),  # the sign changes just at a cell
        ([0.03, 0, 0], [True, False], 0.25),
    ],
)
def test_a_border_is_interpolated_only_where_the_difference_changes_its_sign(leads, unresolved, share_won):
    methods, errors = ["noise", "dropout"], 0.3 - np.array([[[0] * len(leads)] * 2, [leads] * 2])
    assert unresolved_gaps(find_winners(methods, errors)).tolist() == [unresolved]
    assert pixel_winners(methods, errors, 200).winner.mean() == pytest.approx(share_won, abs=0.01)


def test_methods_that_all_tune_to_plain_ridge_are_marked_as_a_tie():
    linear = "features=identity", "teacher=identity", "teacher.noise_std=0.5", "input_dim=20", "copies=2", "trials=2"
    tuned = "methods=[none,noise]", "noise.std=tuned", "ridge=tuned"
    run(*linear, *tuned, "maps=2", "map_axes=[samples_per_dim,teacher.noise_std]")
    results = stored()
    (mark,) = measured_winners(results.run.predictions.winner_map, make_rows(results))
    assert mark.evidence is Evidence.ALL_PLAIN
    (legend,) = map_figures(analyse(results).variants[0], STYLES["screen"])["winner_map"].legends
    labels = [text.get_text() for text in legend.get_texts()]
    assert labels == ["predicted: plain ridge", "measured: a tie, all at strength 0"]


@pytest.mark.parametrize(
    ("setting", "places", "heading_end"),
    [
        ("teacher.flip_prob=[0,0.1,0.2]", ["flip_prob=0", "flip_prob=0.1", "flip_prob=0.2"], "plain ridge:"),
        ("samples_per_dim=[1,2,3,4]", ["samples_per_dim=1", "samples_per_dim=4"], "the two ends of each curve:"),
        ("copies=[2,50]", ["copies=50"], "each curve's best point:"),
    ],
)
@pytest.mark.quick_cases(1)
def test_the_bias_and_the_variance_have_a_best_point_only_along_a_way_to_regularise(setting, places, heading_end):
    run(*POINT, "trials=0", "methods=[none,noise]", "bias_variance=true", setting)
    heading, *lines = bias_variance_text(make_rows(stored())).splitlines()
    assert heading.endswith(heading_end)
    assert [line.split(":")[0].split()[-1] for line in lines] == places


def legend_looks(figure):
    """Return the colour and the marker of each entry in a figure's one legend, by its label."""
    (legend,) = figure.legends
    entries = zip(legend.get_texts(), legend.get_lines(), strict=True)
    return {text.get_text(): (line.get_color(), line.get_marker()) for text, line in entries}


@pytest.mark.slow
def test_each_training_size_has_its_own_charts_and_a_series_keeps_its_look():
    lists = "label_noise=[0,1]", "train_samples=[30,100]", "test_copies=[0,2]"
    run(*REAL, "methods=[none,noise]", "noise.std=0.5", "verdict=true", *lists)
    result = ni.load_run("out")
    errors, gains = result.plot("results"), result.plot("gains")
    assert [axes.get_title() for axes in gains.axes] == ["30 training samples", "100 training samples"]
    assert [len(axes.containers) for axes in errors.axes] == [3] * 4
    assert legend_looks(gains).items() < legend_looks(errors).items()


def test_a_contender_does_not_repeat_the_title_of_its_ranking():
    run(*REAL, "methods=[none,noise]", "noise.std=[0.1,0.5,1]", "num_features=[5,10]", "verdict=true")
    for ranking in analyse(stored()).variants[0].rankings:
        assert "num_features" in ranking_title(ranking)
        assert not any("num_features" in contender_name(row, ranking) for row in ranking.rows)


def test_the_head_to_head_curve_has_a_look_and_a_name_of_its_own(finished):
    finished(*TINY)
    looks = legend_looks(ni.load_run("out").plot("gains"))
    (duel,) = (label for label in looks if label.startswith("noise over dropout"))
    assert looks.pop(duel)[0] not in [colour for colour, _ in looks.values()]


@pytest.mark.slow
def test_the_map_marks_the_measured_winner_of_the_points_that_lie_on_it():
    tuned = "methods=[none,noise]", "noise.std=tuned", "ridge=tuned", "activation=[sign,relu]", "maps=2"
    rows = run(*POINT, *tuned, "teacher.flip_prob=[0,0.2]", "copies=[2,8]", "map_axes=[copies,teacher.flip_prob]")
    assert list(table("out/winner_map.csv")) == ["flip_prob", "copies", "winner", "margin", "none", "noise"]
    results = stored()
    winner_map = results.run.predictions.winner_map
    marks = measured_winners(winner_map, make_rows(results))
    assert {(mark.x, mark.y) for mark in marks} == {(2, 0), (8, 0), (2, 0.2), (8, 0.2)}
    for mark in marks:
        rivals = rows.query("activation == 'sign' & flip_prob == @mark.y & copies in (1, @mark.x)")
        assert mark.method == rivals.method[rivals.test_error.idxmin()]
    unknown = winner_map.model_copy(update={"errors": dict.fromkeys(["none", "noise"], [[None, None]] * 2)})
    assert {line["winner"] for line in winner_map_lines(unknown)} == {""}
