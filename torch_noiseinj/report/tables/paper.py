"""The results as a table for a paper: which keys make its lines and its columns, and what its cells say.

An *entry* is one row of the results with its value of every key. Its *place* is the tuple of its values for some of
the keys: for those that label the table's lines, or for those that label its columns.
"""

import itertools
import math
import statistics
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.contrasts import NO_GAIN, gain_over
from torch_noiseinj.analysis.layout import AXES, COPY_FIELDS, STRENGTH_FIELDS, Term, coordinate, term
from torch_noiseinj.analysis.ranking import best_first, close_rivals
from torch_noiseinj.analysis.rows import Row, best_row, by_problem, problem_of
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.config.points import FACET_FIELDS, field_of
from torch_noiseinj.report import labels
from torch_noiseinj.report.labels import joined
from torch_noiseinj.report.tables.typeset import Mark, NumberCell, TypesetTable
from torch_noiseinj.report.text.formatting import evenly_spread

_MOST_LINES = 40  # that fit on a page with a caption
VALUES = ("measured", "predicted", "gain")
_HEADING_LETTERS = 12  # on one line of a heading
_NO_SPREAD = 1e-6  # a standard error below this share of its score does not count towards the number of decimals
_TREATMENTS = (*STRENGTH_FIELDS, *COPY_FIELDS, "ridge")
_DISPENSABLE = (), ("strength range",), ("strength range", "predicted")  # columns to leave out until a table fits
_ALIASES = {"methods": "method", "strength": "level", "teacher.name": "teacher", "data.name": "data"}

Place = tuple[Any, ...]  # the values of some keys. None stands for a key that does not apply, and matches any value


class Entry(NamedTuple):
    """A row of the results, with all keys by which a table can place it."""

    row: Row
    settings: dict[str, Any]
    mark: Mark | None

    def place(self, keys: Iterable[str]) -> Place:
        return tuple(map(self.settings.get, keys))


def _settings(row: Row, swept: dict[str, Any]) -> dict[str, Any]:
    """Return a row's value of each key by which a table can place it. ``swept`` has the keys that name its variant.

    The order matters, since a table is labelled by the first keys that tell its entries apart. So keys that may only
    repeat what an earlier one says, as ``samples`` repeats ``samples_per_dim``, come last.
    """
    point, run = row.point, row.run
    settings = {_ALIASES.get(key, key): value for key, value in swept.items()}
    settings |= {field: getattr(point, field) for field in FACET_FIELDS if field != "panel"}
    training_size = point.training_size_key if run.data.is_real else "samples_per_dim"
    settings |= dict([term(point, training_size), term(point, "features_per_sample")])
    settings |= {field: coordinate(point, field) for field in _TREATMENTS}
    settings["method"] = point.method, point.formulation
    fields = "formulation", "input_dim", "samples", "num_features", "features_per_sample", "panel"
    others = {field: getattr(point, field) for field in fields}
    others |= {"name": run.name, "data": run.config.source.data.name, "teacher": run.data.settings.get("teacher.name")}
    return settings | {key: value for key, value in others.items() if key not in settings}


def _marks(rows: list[Row]) -> dict[Row, Mark]:
    """Mark the best row of each problem, and those that the trials cannot tell from it."""
    marks = {}
    for rivals in by_problem(rows):
        if len(rivals) > 1 and not any(math.isnan(row.score) for row in rivals):
            best, *others = best_first(rivals)
            marks[best] = Mark.BEST
            marks |= {row: Mark.CLOSE for row in close_rivals(best, others) if row.trials}
    return marks


def entries_of(variants: list[Variant]) -> list[Entry]:
    """Return an entry for each row of each variant."""
    entries = []
    for variant in variants:
        marks = _marks(variant.rows)
        entries += [Entry(row, _settings(row, dict(variant.terms)), marks.get(row)) for row in variant.rows]
    return entries


def _checked_keys(argument: str, keys: str | Sequence[str] | None, entries: list[Entry]) -> list[str]:
    """Return the ``keys`` that a caller gave for ``argument``, under the names that the entries use for them.

    A strength such as ``noise.std`` becomes ``level``, for example. The error for an unknown key lists the known ones.
    """
    known = dict.fromkeys(key for entry in entries for key in entry.settings)
    strengths = {f"{entry.row.point.method}.{entry.row.point.level_name}": "level" for entry in entries}
    names = [keys] if isinstance(keys, str) else list(keys or [])
    fields = [(strengths | _ALIASES).get(name, field_of(name)) for name in names]
    for field in fields:
        check_choice(f"key in {argument}", field, known)
    return fields


def _further_keys(entries: list[Entry], used: list[str]) -> list[str]:
    """Return the keys that it takes, besides those ``used``, to tell all entries apart.

    The keys are tried in their order, and each is kept if it tells more entries apart than those before it.
    """

    def distinct_places(keys: list[str]) -> int:
        return len({entry.place(keys) for entry in entries})

    further: list[str] = []
    told_apart = distinct_places(used)
    for key in dict.fromkeys(key for entry in entries for key in entry.settings):
        if told_apart < len(entries) and (with_key := distinct_places([*used, *further, key])) > told_apart:
            further.append(key)
            told_apart = with_key
    return further


def _sorted_places(places: list[Place]) -> list[Place]:
    """Sort places key by key. Numbers ascend, and other values keep the order in which they first appear."""
    ranks = []  # for each key, the rank of each of its values
    for values in zip(*places, strict=True):  # all values of one key
        are_numbers = all(isinstance(value, int | float) for value in values)
        distinct = sorted(set(values)) if are_numbers else list(dict.fromkeys(values))
        ranks.append({value: rank for rank, value in enumerate(distinct)})
    return sorted(places, key=lambda place: [rank[value] for rank, value in zip(ranks, place, strict=True)])


def _with_gaps(place: Place, pattern: tuple[bool, ...]) -> Place:
    """Return the place with ``None`` for each key at which the ``pattern`` is true."""
    return tuple(None if is_gap else value for value, is_gap in zip(place, pattern, strict=True))


def _places(entries: list[Entry], keys: list[str]) -> dict[Place, list[Place]]:
    """Return the lines (or the columns) of a table, in their order, each with the places of the entries that it shows.

    An entry has ``None`` for a key that does not apply to it, and then belongs to every line that agrees in the other
    keys. With the keys ridge and copies, for example, plain ridge at (0.1, None) gets no line of its own:

        {(0.1, 5): [(0.1, 5), (0.1, None)], (0.1, 20): [(0.1, 20), (0.1, None)]}
    """
    places = _sorted_places(list(dict.fromkeys(entry.place(keys) for entry in entries)))
    gap_patterns = {tuple(value is None for value in place) for place in places}
    shown_at = {}
    for place in places:
        matching = {_with_gaps(place, pattern) for pattern in gap_patterns}  # which includes the place itself
        shown_at[place] = sorted(matching, key=lambda other: other.count(None))  # the most specific first
    shown_elsewhere = {other for place in places for other in shown_at[place] if other != place}
    return {place: shown_at[place] for place in places if place not in shown_elsewhere}


def _numbers_of(key: str, entries: list[Entry]) -> list[float]:
    """Return the different numbers that the entries have for a key, in ascending order."""
    values = {entry.settings.get(key) for entry in entries}
    return sorted(value for value in values if isinstance(value, int | float))


def _thinned(entries: list[Entry], keys: list[str]) -> list[Entry]:
    """Leave out entries until the table, whose lines are labelled by these ``keys``, fits on a page.

    Each round takes the numeric key with the most values, and keeps an evenly spread selection of them. The selection
    includes the lowest value, the highest, and that of the best entry.
    """
    best = best_row(entry.row for entry in entries)
    best_settings = next(entry.settings for entry in entries if entry.row is best)
    numeric = [key for key in keys if key in (*AXES, "num_features")]
    while len(lines := _places(entries, keys)) > _MOST_LINES:
        key = max(numeric, key=lambda key: len(_numbers_of(key, entries)), default="")
        values = _numbers_of(key, entries)
        if len(values) <= 3:  # no key can spare a value, so the last lines go
            kept_places = {place for matches in list(lines.values())[:_MOST_LINES] for place in matches}
            return [entry for entry in entries if entry.place(keys) in kept_places]
        fitting = max(2, len(values) * _MOST_LINES // len(lines))  # the lines shrink in proportion to the values
        # At least two values must go, so that the round makes progress even if one of them is the best entry's.
        kept = {values[index] for index in evenly_spread(len(values), min(fitting, len(values) - 2))}
        dropped = set(values) - kept - {best_settings.get(key)}
        entries = [entry for entry in entries if entry.settings.get(key) not in dropped]
    return entries


def _score_format(rows: list[Row], error_digits: int) -> str:
    """Return a format such as ``.3f`` for the scores of one run's rows.

    It shows at least three digits of the median score and ``error_digits`` of the median standard error. Without
    standard errors, it shows four digits of the score. Very small and very large scores get an exponent.
    """
    sizes = [abs(row.score) for row in rows if 0 < abs(row.score) < math.inf]
    score = statistics.median_high(sizes) if sizes else 1.0
    errors = [se for row in rows if (se := row.measured(row.metric.quantity).se) > _NO_SPREAD * abs(row.score)]
    resolution = score / 1000  # a number whose first digit is the last that is shown
    if errors:
        resolution = min(score / 100, statistics.median_high(errors) / 10 ** (error_digits - 1))
    decimals = max(0, -math.floor(math.log10(resolution)))
    return f".{decimals}f" if 1e-4 <= score < 1e7 else ".2e"


def _score_formats(entries: list[Entry], error_digits: int) -> dict[int, str]:
    """Return the format for each run's scores, by the ``id`` of the run's record."""
    by_run = group_by((entry.row for entry in entries), lambda row: id(row.run))
    return {run_id: _score_format(rows, error_digits) for run_id, rows in by_run.items()}


def _number_cell(entry: Entry, values: str, score_format: str, with_spread: bool = True) -> NumberCell:
    """Return an entry's cell. ``values`` says what it shows: the ``measured`` or ``predicted`` score, or the ``gain``.

    ``with_spread`` adds the standard error of a measured score, or the interval of a gain. A score carries the entry's
    mark, such as bold for the best.
    """

    def text(value: float, sign: str = "") -> str:
        return "" if math.isnan(value) else format(value, f"{sign}z{score_format}")  # z turns -0.0 into 0.0

    row, quantity = entry.row, entry.row.metric.quantity
    if values == "gain":
        gain = gain_over(row, row.baseline)
        mean, low, high = (text(value, "+") for value in gain)
        return NumberCell(f"{mean} [{low}, {high}]" if low and with_spread and gain is not NO_GAIN else mean)
    if values == "predicted":  # the mark goes to the prediction only if there is no measurement
        return NumberCell(text(row.predicted(quantity))).marked(None if row.trials else entry.mark)
    score, se = map(text, row.measured(quantity))
    return NumberCell(joined([score, se if with_spread else ""], " ± ")).marked(entry.mark if row.trials else None)


def _method_name(entries: list[Entry], with_strength: bool) -> str:
    """Return the name of the method that these entries share, with its strength if they share a fixed one."""
    point = entries[0].row.point
    names = {labels.method_caption(point.method, entry.row.point) for entry in entries}
    has_one_strength = len({coordinate(entry.row.point, "level") for entry in entries}) == 1
    is_fixed = point.level_name and not point.level_tuned
    terms = [term(point, "level")] if with_strength and has_one_strength and is_fixed else []
    # Only the method ``none`` can have several names, such as plain ridge and plain logistic regression.
    return labels.setting_caption(names.pop() if len(names) == 1 else "plain model", point.formulation, terms)


def _setting_cell(value: Any) -> str:
    """Return the value of a key as a cell. ``None`` and NaN give an empty one."""
    if pd.isna(value):
        return ""
    return NumberCell(labels.value_caption(value)) if type(value) in (int, float) else labels.value_caption(value)


def _key_heading(key: str) -> str:
    """Return the heading of a key's column. That of ``features`` must differ from that of their number."""
    return "feature map" if key == "features" else labels.key_caption(key)


def _value_heading(key: str, value: Any, method_names: dict[Any, str]) -> str:
    """Return the heading of the column for one value of a key, such as ``20 copies``; empty for ``None``."""
    if value is None:
        return ""
    return method_names[value] if key == "method" else labels.term_caption(Term(key, value))


def _heading(text: str) -> str:
    """Break a heading into short lines, first at its commas."""
    parts = text.replace(", ", ",\n").split("\n")
    wrapper = textwrap.TextWrapper(_HEADING_LETTERS, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, parts))


def _quantity(entries: list[Entry], values: str) -> str:
    """Return what one of the ``VALUES`` is called, such as ``test error``."""
    rows = [entry.row for entry in entries]
    if values == "gain":
        baseline_points = [row.baseline.point for row in rows if row.baseline]
        baselines = {labels.method_caption(point.method, point) for point in baseline_points}
        return f"gain over {baselines.pop() if len(baselines) == 1 else 'the plain model'}"
    metrics = {row.metric.label for row in rows}
    score = f"test {metrics.pop() if len(metrics) == 1 else 'score'}"
    return f"predicted {score}" if values == "predicted" else score


def _note(entries: list[Entry], left_out: int, values: str, with_spread: bool = True) -> str:
    """Return the sentences for a table's caption. ``left_out`` counts the points that had no room."""
    # If the runs measure in different units, each unit is followed by the names of its runs.
    by_unit = group_by((entry.row.run for entry in entries), lambda run: run.metric.unit)
    names = {unit: ", ".join(dict.fromkeys(run.name for run in runs if run.name)) for unit, runs in by_unit.items()}
    units = [joined([unit, names[unit]], " for ") for unit in names] if len(names) > 1 else list(names)
    text = f"{_quantity(entries, values).capitalize()} ({'; '.join(units)})"
    if values != "predicted":
        text += f": the mean of {labels.count_range(len(entry.row.trials) for entry in entries)} trials"
        if with_spread:
            text += " with its paired 95% interval" if values == "gain" else " and its standard error"
    return f"{text}." + (f" {left_out} more points are in results.csv." if left_out else "")


class _Layout(NamedTuple):
    """Some entries, and the keys that place them in a table's lines and columns."""

    entries: list[Entry]
    line_keys: list[str]
    column_keys: list[str]
    left_out: int  # entries that had no room

    def _method_names(self, with_strength: bool) -> dict[Any, str]:
        by_method = group_by(self.entries, lambda entry: entry.settings["method"])
        return {method: _method_name(entries, with_strength) for method, entries in by_method.items()}

    def _key_cells(self, line: Place, method_names: dict[Any, str]) -> list[str]:
        pairs = zip(self.line_keys, line, strict=True)
        return [method_names[value] if key == "method" else _setting_cell(value) for key, value in pairs]

    def _number_columns(self, lines: list[list[Place]], values: str, with_spread: bool) -> dict[Place, list[str]]:
        """Return the cells of each column of numbers that is not empty, by the column's values of the column keys.

        ``lines`` has for each line of the table the places of the entries that it shows.
        """
        formats = _score_formats(self.entries, error_digits=2 if values == "gain" else 1)
        entry_at = {(entry.place(self.line_keys), entry.place(self.column_keys)): entry for entry in self.entries}

        def cell(line_places: list[Place], column_places: list[Place]) -> str:
            """Return the number of the first entry that belongs in both the line and the column, if there is one."""
            for places in itertools.product(line_places, column_places):
                if entry := entry_at.get(places):
                    return _number_cell(entry, values, formats[id(entry.row.run)], with_spread)
            return ""

        columns = _places(self.entries, self.column_keys)
        cells = {column: [cell(line_places, columns[column]) for line_places in lines] for column in columns}
        return {column: cells[column] for column in columns if any(cells[column])}

    def with_one_value(self, values: str, with_spread: bool = True) -> TypesetTable:
        """Return the table in which each cell is one entry's ``measured`` or ``predicted`` score, or its ``gain``.

        A line starts with its values of the line keys, and its numbers follow. Lines without a number are left out.
        """
        entries, line_keys, column_keys, left_out = self
        method_names = self._method_names(with_strength="level" not in line_keys + column_keys)
        lines = _places(entries, line_keys)
        columns = self._number_columns(list(lines.values()), values, with_spread)
        if not columns:
            raise ValueError(f'this result has nothing to show for values="{values}"')
        body = []
        for index, line in enumerate(lines):
            numbers = [cells[index] for cells in columns.values()]
            if any(numbers):
                body.append(self._key_cells(line, method_names) + numbers)
        # Above the numbers stands a line of headings that says what they are, and then one for each column key.
        headings = [[_quantity(entries, values)] * len(columns)]
        for index, key in enumerate(column_keys):
            headings.append([_value_heading(key, column[index], method_names) for column in columns])
        # The lowest of those lines is the header, which also names the line keys.
        header = [_heading(text) for text in [*map(_key_heading, line_keys), *headings[-1]]]
        above_header = tuple([""] * len(line_keys) + heading_line for heading_line in headings[:-1])
        return TypesetTable(header, body, above_header, _note(entries, left_out, values, with_spread))

    def with_details(self, without: Sequence[str] = ()) -> TypesetTable:
        """Return the table with a line for each entry: its keys, its strength, its ridge, its scores and its gain.

        Empty columns are left out, and so are those that ``without`` names.
        """
        entries, method_names = self.entries, self._method_names(with_strength=False)
        formats = _score_formats(entries, error_digits=2)
        shows_ridge = any(entry.row.point.ridge_tuned for entry in entries)
        lines = []  # each with its cells by key, since two keys may have the same heading
        for entry in entries:
            row = entry.row
            line = dict(zip(self.line_keys, self._key_cells(entry.place(self.line_keys), method_names), strict=True))
            line["level"] = _setting_cell(row.shown_level) if row.point.level_name else ""
            has_range = len(row.chosen_levels) > 1  # the trials chose different strengths
            line["strength range"] = NumberCell("[{:.4g}, {:.4g}]".format(*row.level_range)) if has_range else ""
            if shows_ridge:
                line["ridge"] = NumberCell(f"{row.ridge:.3g}")
            lines.append(line | {values: _number_cell(entry, values, formats[id(row.run)]) for values in VALUES})
        keys = [key for key in lines[0] if key not in without and any(line[key] for line in lines)]
        headings = {"measured": _quantity(entries, "measured"), "gain": f"{_quantity(entries, 'gain')} [95%]"}
        header = [_heading(headings.get(key, _key_heading(key))) for key in keys]
        note = _note(entries, self.left_out, values="measured" if "measured" in keys else "predicted")
        return TypesetTable(header, [[line[key] for key in keys] for line in lines], note=note)


def _layout(entries: list[Entry], line_keys: list[str], column_keys: list[str], fits_a_page: bool) -> _Layout:
    """Return the layout with these keys, and with as many more line keys as give each entry a cell of its own.

    The added keys are those of the problem, then the method, and then the method's strength, copies and ridge. With
    ``fits_a_page``, entries are left out until the lines fit on one page.
    """
    given_keys = line_keys + column_keys
    method_key = [] if "method" in given_keys else ["method"]
    further = _further_keys(entries, used=given_keys + method_key)
    problem_keys = [key for key in further if key not in _TREATMENTS]
    treatments = [key for key in further if key in _TREATMENTS]
    line_keys = line_keys + problem_keys + method_key + treatments
    shown = _thinned(entries, line_keys) if fits_a_page else entries
    return _Layout(shown, line_keys, column_keys, left_out=len(entries) - len(shown))


def _table_that_fits(entries: list[Entry], values: str, may_be_detailed: bool) -> TypesetTable:
    """Return the most detailed table that fits the width of a page.

    The first choice, for a single problem, is a line of details for each entry, with fewer columns if need be. The
    second is a column for each method, with or without the standard errors. The last is one number on each line.
    """
    by_entry = _layout(entries, line_keys=[], column_keys=[], fits_a_page=True)
    if all(math.isnan(entry.row.score) for entry in entries):  # as after an interruption before the first trial
        return by_entry.with_details()
    is_one_problem = len({(id(entry.row.run), problem_of(entry.row.point)) for entry in entries}) == 1
    if may_be_detailed and is_one_problem and not by_entry.left_out:
        for without in _DISPENSABLE:
            if (table := by_entry.with_details(without)).fits:
                return table
    by_method = _layout(entries, line_keys=[], column_keys=["method"], fits_a_page=True)
    for with_spread in (True, False):
        if (table := by_method.with_one_value(values, with_spread)).fits:
            return table
    return by_entry.with_one_value(values)


def paper_table(
    entries: list[Entry],
    rows: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    values: str | None = None,
) -> TypesetTable:
    """Return the table of the entries. ``Result.to_latex`` describes the arguments.

    Without ``rows`` and ``columns``, it is the most detailed one that fits a page.
    """
    line_keys, column_keys = _checked_keys("rows", rows, entries), _checked_keys("columns", columns, entries)
    if len({*line_keys, *column_keys}) < len(line_keys) + len(column_keys):
        raise ValueError(f"rows={rows!r} and columns={columns!r} name the same key twice")
    shown = values or ("measured" if any(entry.row.trials for entry in entries) else "predicted")
    check_choice("values", shown, VALUES)
    if rows is None and columns is None:
        return _table_that_fits(entries, shown, may_be_detailed=not values)
    if columns is None and "method" not in line_keys:
        column_keys = ["method"]
    layout = _layout(entries, line_keys, column_keys, fits_a_page=False)
    return layout.with_one_value(shown) if column_keys or values else layout.with_details()
