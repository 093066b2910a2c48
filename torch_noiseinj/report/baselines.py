"""The outside baselines beside the run's best point."""

from typing import Any

from torch_noiseinj.analysis.gains import Gain, paired_gain
from torch_noiseinj.analysis.rows import Estimate, Row, with_blocks
from torch_noiseinj.config.quantities import BASELINE_NAMES, CONSTANT
from torch_noiseinj.report.terminal import number
from torch_noiseinj.store.records import Results

Trials = dict[int, dict[str, float]]


def _of_condition(results: Results, best: Row) -> dict[str, Trials]:
    keys = {name: best.point.condition.key(name) for name in BASELINE_NAMES}
    return {name: results.baselines[key] for name, key in keys.items() if key in results.baselines}


def _measured(best: Row, trials: Trials, quantity: str) -> Estimate:
    return best.averaged([with_blocks(best.run, scores, quantity) for scores in trials.values()])


def _gain(best: Row, trials: Trials) -> Gain:
    quantity = best.run.metric.quantity
    shared = {index: own for index, own in best.values(quantity).items() if index in trials}
    return paired_gain(best, [with_blocks(best.run, trials[index], quantity) - own for index, own in shared.items()])


def has_no_useful_model(results: Results, rows: list[Row]) -> bool:
    """Whether the constant baseline does as well as all ``rows``, which share their test condition.

    A lead does not count if it is both unclear and smaller than the score's own standard error. A heavy ridge, which is
    nearly a constant, often has such a lead.
    """
    best = min(rows, key=lambda row: row.cost)
    if (constant := _of_condition(results, best).get(CONSTANT)) is None:
        return False
    lead = _gain(best, constant)
    return lead.mean <= 0 or (lead.low <= 0 and lead.mean < best.measured(results.run.metric.quantity).se)


def baseline_records(results: Results, best: Row) -> list[dict[str, Any]]:
    """The gain is that of the run's best point over the baseline, by the run's metric."""
    records = []
    for name, trials in _of_condition(results, best).items():
        record: dict[str, Any] = {"baseline": name, "trials": len(trials)}
        for metric in results.run.metrics:
            mean, se = map(best.rounded, _measured(best, trials, metric.quantity))
            record |= {metric.quantity: mean, f"{metric.quantity}_se": se}
        records.append(record | _gain(best, trials).columns(best) | best.point.condition._asdict())
    return records


def baseline_text(results: Results, best: Row, where: str) -> str:
    quantity, scores, better = results.run.metric.quantity, [], []
    baselines = _of_condition(results, best)
    if not baselines:
        return ""
    for name, trials in baselines.items():
        scores.append(f"{name} {number(_measured(best, trials, quantity).mean)}")
        if _gain(best, trials).high < 0:
            better.append(name)
    lines = [
        f"Baselines on the same splits{where}: {', '.join(scores)}; the best method above has {number(best.score)}."
    ]
    if has_no_useful_model(results, [best]):
        noticeably = "noticeably " if _gain(best, baselines[CONSTANT]).mean > 0 else ""
        lines.append(f"No method is {noticeably}better than a constant, so this run has found no useful model.")
    elif _gain(best, baselines[CONSTANT]).low <= 0:
        lines.append("No method is clearly better than a constant: the lead is within the noise of these trials.")
    if better := [name for name in better if name != CONSTANT]:
        lines.append(f"Clearly better than every method: {' and '.join(better)}.")
    return "\n".join(lines)
