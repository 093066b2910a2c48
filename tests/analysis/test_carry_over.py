"""Whether the frozen verdict carried over, on stored trials whose scores are set by hand."""

import re

import numpy as np
import pytest

from runs import stored
from torch_noiseinj.analysis.carry_over import Conclusion
from torch_noiseinj.analysis.findings import analyse
from torch_noiseinj.report.text.carry_over import conclusion_sentence

RUN = (
    *("input_dim=6", "num_features=4", "copies=1", "test_samples=20", "trials=6", "methods=[none,noise]"),
    *("train_features=[false,true]", "trainer.steps=1", "trainer.weight_decay=[0]"),
)
STEADY, ERRATIC = np.tile([0.002, -0.002], 3), np.tile([0.1, -0.1], 3)


@pytest.mark.parametrize(
    ("frozen_gains", "trained_gains", "conclusion", "words"),
    [
        (0.05 + STEADY, 0.02 - STEADY, Conclusion.CARRIED_OVER, "carried over: noise clearly beats"),
        (STEADY, -0.05 - STEADY, Conclusion.NO_LEADS, "carried over: no method clearly helps"),
        (0.05 + STEADY, -STEADY, Conclusion.OVERTURNED, "did not carry over: noise .* only with frozen"),
        (STEADY, 0.05 - STEADY, Conclusion.OVERTURNED, "did not carry over: noise .* only with trained"),
        (0.05 + STEADY, 0.05 + ERRATIC, Conclusion.UNDECIDED, "cannot tell"),
    ],
)
@pytest.mark.quick_cases(1)
def test_only_a_clear_change_of_a_gain_overturns_the_verdict(finished, frozen_gains, trained_gains, conclusion, words):
    results = stored(finished(*RUN))
    for point, by_trial in zip(results.run.points, results.measurements, strict=True):
        for trial, measurement in by_trial.items():
            gains = trained_gains if point.train_features else frozen_gains
            measurement.scores["test_error"] = 0.3 - (gains[trial] if point.method == "noise" else 0)
    (carry_over,) = analyse(results).variants[0].carry_overs
    assert carry_over.conclusion is conclusion
    assert re.search(words, conclusion_sentence(carry_over))
