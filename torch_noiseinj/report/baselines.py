"""The outside baselines beside the run's best point."""

import math
from typing import Any

from torch_noiseinj.experiment.records import CONSTANT, Results
from torch_noiseinj.report.rows import Row
from torch_noiseinj.report.terminal import number
from torch_noiseinj.report.verdict import Gain, paired_gain


def _values(trials: dict[int, dict[str, float]], quantity: str) -> dict[int, float]:
    return {index: scores.get(quantity, math.nan) for index, scores in trials.items()}


def _gain(best: Row, trials: dict[int, dict[str, float]]) -> Gain:
    quantity = best.run.metric.quantity
    theirs, ours = _values(trials, quantity), zip(best.trials, best.values(quantity), strict=True)
    return paired_gain(best, [theirs[index] - value for index, value in ours if index in theirs])


def baseline_records(results: Results, best: Row) -> list[dict[str, Any]]:
    """The gain is that of the run's best point over the baseline, by the run's metric."""
    records = []
    for name, trials in results.baselines.items():
        record: dict[str, Any] = {"baseline": name, "trials": len(trials)}
        for metric in results.run.metrics:
            mean, se = map(best.rounded, best.averaged(list(_values(trials, metric.quantity).values())))
            record |= {metric.quantity: mean, f"{metric.quantity}_se": se}
        gain = map(best.rounded, _gain(best, trials))
        records.append(record | dict(zip(("gain", "gain_low", "gain_high"), gain, strict=True)))
    return records


def baseline_text(results: Results, best: Row) -> str:
    quantity, scores, better = results.run.metric.quantity, [], []
    for name, trials in results.baselines.items():
        scores.append(f"{name} {number(best.averaged(list(_values(trials, quantity).values())).mean)}")
        if _gain(best, trials).high < 0:
            better.append(name)
    lines = [f"Baselines on the same splits: {', '.join(scores)}; the best method above has {number(best.score)}."]
    over_constant = _gain(best, results.baselines[CONSTANT])
    if over_constant.mean <= 0:
        lines.append("No method is better than a constant, so this run has found no useful model.")
    elif over_constant.low <= 0:
        lines.append("No method is clearly better than a constant: the lead is within the noise of these trials.")
    elif better:
        lines.append(f"Clearly better than every method: {' and '.join(better)}.")
    return "\n".join(lines)
