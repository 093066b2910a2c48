"""What a newcomer meets first: the help, the keys, the conclusion, and overrides of an experiment."""

import re
import shlex

import pytest

import torch_noiseinj as ni
from runs import TINY, noiseinj, run
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.reference import typed

FIGURE_6 = "experiment=fig6_quick", "trials=0", "features_per_sample=1"


def test_the_help_is_short_and_its_defaults_are_the_real_ones(capsys):
    with pytest.raises(SystemExit):
        noiseinj("--help")
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 70
    defaults = dict(re.findall(r"^  ([\w.]+)=(\S+) ", text.partition("The main keys")[2], re.MULTILINE))
    assert defaults.pop("data") == "synthetic" and len(defaults) > 10
    assert defaults | {"ridge": f"{float(defaults['ridge']):g}"} == {key: typed(default_of(key)) for key in defaults}


def test_keys_explains_those_that_mention_a_word(capsys):
    noiseinj("keys", "Momentum")
    assert capsys.readouterr().out.split() == ["Training", "sgd.momentum=0.9", "The", "momentum,", "below", "1."]
    with pytest.raises(SystemExit, match="no key mentions"):
        noiseinj("keys", "zebra")


@pytest.mark.slow
def test_the_conclusion_counts_the_clear_gains_and_its_command_measures_what_it_predicts():
    run(*TINY, "teacher=relu", "teacher.noise_std=[0,0.5]")
    result = ni.load_run("out")
    conclusion = result.verdict.partition("Conclusion, at the fixed ridge 0.001:")[2]
    gains = result.tables["pairs"].query("method == 'noise' and rival == 'none'")
    wins, losses = (gains.gain_low > 0).sum(), (gains.gain_high < 0).sum()
    assert (
        f"noise was clearly better than plain ridge at {wins} of 6 points, and clearly worse at {losses}." in conclusion
    )
    predicted = re.search(r"plain ridge (\S+), noise (\S+), dropout (\S+)\.\n", conclusion).groups()
    tuned = run(*shlex.split(re.search("noiseinj (.*)", conclusion)[1]), out="next")
    assert tuned.tuned.str.contains("ridge").all() and (tuned.teacher == "relu").all()
    assert tuned.test_error_theory_finite.tolist() == pytest.approx(list(map(float, predicted)), abs=6e-5)


def test_a_logistic_model_is_not_called_ridge():
    run(*TINY, "loss=logistic", "features_per_sample=1", "verdict=true", "ridge=0.1")
    result = ni.load_run("out")
    assert "plain logistic regression" in result.to_latex()
    assert "plain ridge" not in (result.verdict + result.to_latex()).lower()


def test_an_override_that_panels_would_swallow_is_refused():
    with pytest.raises(SystemExit, match=r"a, c, d would all be the same.*panels=null"):
        run(*FIGURE_6, "activation=gelu")


@pytest.mark.slow
def test_a_key_of_one_panel_wins_over_the_top_level():
    keys = "panels.a.activation=gelu", "panels.a.ridge=1", "panels.b.noise.std=0.2", "copies=10", "panels.c.copies=5"
    for command in ([*FIGURE_6, *keys], [*FIGURE_6, *keys], []):  # a new run, the same again, and resuming it
        rows = run(*command)
        noise = rows.query("method == 'noise' and formulation == 'augmented'")
        assert noise[["ridge", "level", "copies"]].values.tolist() == [
            [1, 1, 10],
            [1e-4, 0.2, 10],
            [1e-4, 1, 5],
            [1e-4, 1, 10],
        ]
    assert rows.groupby("panel").activation.first().tolist() == ["gelu", "erf", "relu", "sign"]


@pytest.mark.parametrize("off", ["panels=null", "panels={}", "~panels"])
@pytest.mark.quick_cases(1)
def test_panels_can_be_switched_off(off, capsys):
    rows = run(*FIGURE_6, "activation=gelu", "formulation=augmented", off)
    assert rows.panel.isna().all() and (rows.activation == "gelu").all() and rows.copies.tolist() == [1, 20, 20]
    assert "warning" not in capsys.readouterr().err
