"""Frozen and trained features side by side, and whether the frozen verdict carried over, in words."""

from torch_noiseinj.analysis.carry_over import CarryOver, Conclusion, Counterparts, Lead
from torch_noiseinj.analysis.contrasts import gain_over
from torch_noiseinj.report.labels import joined, setting_label, title_of
from torch_noiseinj.report.text.formatting import MOST_LINES, gain_cell, more_lines_note, number, short_table, with_se

_MOST_TABLES = 4  # with more problems than this, each gets only its sentence
_MOST_LEADS = 3  # that a sentence names


def _name(method: Counterparts) -> str:
    """Return what a method is called on both sides, such as ``noise std=0.5``."""
    point = method.frozen.point
    return setting_label("plain" if point.method == "none" else point.method, point.formulation, method.terms)


def _lead_text(lead: Lead) -> str:
    """Say with which features one method clearly beats another, and give its gain on both sides."""
    loser = "the plain model" if lead.loser.frozen.point.method == "none" else _name(lead.loser)
    side = "frozen" if lead.frozen.is_clear_win else "trained"
    when = "with both" if lead.holds_in_both else f"only with {side} features"
    frozen, trained = (number(gain.mean, "+", lead.winner.frozen.score) for gain in (lead.frozen, lead.trained))
    return f"{_name(lead.winner)} clearly beats {loser} {when} (gain {frozen} frozen, {trained} trained)"


def conclusion_sentence(carry_over: CarryOver) -> str:
    """Say in one sentence whether the frozen verdict carried over to trained features."""
    reasons = "; ".join(map(_lead_text, carry_over.leads[:_MOST_LEADS]))
    if len(carry_over.leads) > _MOST_LEADS:
        reasons += f"; and {len(carry_over.leads) - _MOST_LEADS} more like these"
    match carry_over.conclusion:
        case Conclusion.NO_INTERVALS:
            return "It takes at least two methods and two trials to tell whether the frozen verdict carries over."
        case Conclusion.NO_LEADS:
            return "As far as these trials tell, the frozen verdict carried over: no method clearly helps either side."
        case Conclusion.CARRIED_OVER:
            return f"The frozen verdict carried over: {reasons}."
        case Conclusion.OVERTURNED:
            return f"The frozen verdict did not carry over: {reasons}."
        case Conclusion.UNDECIDED:
            return (
                f"These trials cannot tell whether the frozen verdict carried over: {reasons}, but the difference "
                "between those gains is within the noise."
            )


def _caveat(carry_overs: list[CarryOver]) -> str:
    """Warn if the training may have been too poor to speak for trained features. The text is empty otherwise."""
    if any(one.training_was_cut_short for one in carry_overs):
        return "Training was still improving when it ended. Raise trainer.steps or trainer.lr before you rely on this."
    if any(one.training_did_harm for one in carry_overs):
        return (
            "Where training made every method worse, either the samples are too few for it, or trainer.lr and "
            "trainer.steps do not suit them. training.png shows which."
        )
    return ""


def _cells(method: Counterparts) -> list[str]:
    """Return a method's line in the table: its two scores, and its three gains."""
    rows = method.frozen, method.trained
    gains = method.gain_of_training, *(gain_over(row, row.baseline) for row in rows)
    scores = (with_se(row.measured(row.metric.quantity)) for row in rows)
    return [_name(method), *scores, *(gain_cell(gain, method.frozen) for gain in gains)]


def _table(carry_over: CarryOver) -> str:
    """Return the table of one problem, with its title."""
    baselines = {row.point.method for method in carry_over.methods if (row := method.frozen.baseline) is not None}
    over = f"gain over {'/'.join(sorted(baselines)).replace('none', 'plain')}"
    header = ["method", "frozen", "trained", "gain of training", f"{over}, frozen", f"{over}, trained"]
    table = short_table(header, list(map(_cells, carry_over.methods)), "trained.csv")
    return joined([title_of(carry_over.terms), table], "\n")


def carry_over_text(carry_overs: list[CarryOver]) -> str:
    """Put frozen and trained features side by side. The text is empty unless the run has both."""
    if not carry_overs:
        return ""
    heading = "Frozen and trained features on the same samples, with paired 95% intervals (trained.csv has all):"
    if len(carry_overs) <= _MOST_TABLES:
        tables = "\n\n".join(f"{_table(one)}\n{conclusion_sentence(one)}" for one in carry_overs)
        return joined([heading, tables, _caveat(carry_overs)], "\n")
    lines = [f"{title_of(one.terms)}: {conclusion_sentence(one)}" for one in carry_overs[:MOST_LINES]]
    return joined([heading, *lines, more_lines_note(len(carry_overs), "trained.csv"), _caveat(carry_overs)], "\n  ")
