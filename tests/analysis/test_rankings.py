"""Who wins a ranking, and what is said where nobody does."""

import pytest

from runs import TINY, run, stored
from torch_noiseinj.analysis.findings import analyse
from torch_noiseinj.analysis.ranking import Caveat, Outcome
from torch_noiseinj.report.text.ranking import verdict_lines

PEAK = *TINY, "features_per_sample=1", "verdict=true"  # where plain ridge with a small ridge does worst


@pytest.mark.parametrize(
    ("keys", "outcome", "caveat"),
    [
        (["methods=none"], Outcome.ONLY_ONE, None),
        (["methods=[none,noise]", "trials=0"], Outcome.THEORY_ALONE, Caveat.FIXED_RIDGE),
        (["methods=[none,noise]", "trials=1"], Outcome.SINGLE_TRIAL, Caveat.FIXED_RIDGE),
        (["methods=[none,noise]", "trials=20"], Outcome.WINNER, Caveat.FIXED_RIDGE),
        (["methods=noise", "noise.std=0.5", "ridge=[1e-3,1.001e-3]"], Outcome.UNCLEAR, Caveat.NO_PLAIN),
        (["methods=[noise,dropout]", "noise.std=0", "dropout.rate=0"], Outcome.ALL_PLAIN, None),
    ],
)
@pytest.mark.quick_cases(2)
def test_a_verdict_claims_no_more_than_the_trials_show(keys, outcome, caveat):
    run(*PEAK, *keys)
    (ranking,) = analyse(stored()).variants[0].rankings
    assert (ranking.verdict.outcome, ranking.caveat) == (outcome, caveat)
    assert (ranking.verdict.lead.low > 0) == (outcome is Outcome.WINNER)
    assert ("plain ridge (strength 0)" in verdict_lines([ranking])) == (outcome is Outcome.ALL_PLAIN)
