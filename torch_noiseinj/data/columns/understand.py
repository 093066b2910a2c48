"""Understanding a table: finding its target, its inputs and its usable rows, and noting each decision for the user."""

import json
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.columns.decide import (
    AS_FREE_TEXT,
    AS_ROW_NUMBERS,
    Decision,
    TargetColumn,
    decide_column,
    left_out,
    read_target,
)
from torch_noiseinj.data.columns.encoding import bag_of_words_overrides
from torch_noiseinj.data.columns.fields import ColumnParser, Field
from torch_noiseinj.data.columns.problems import Problems
from torch_noiseinj.data.columns.units import (
    find_subjects,
    find_times,
    possible_groups,
    read_groups,
    read_times,
    unordered_dates,
)
from torch_noiseinj.data.dataset import fewest_samples
from torch_noiseinj.data.readers.cells import as_text, describe_first_cell, has_number_dtype, mask_missing_in_table
from torch_noiseinj.data.readers.grids import Cells, ReadRequest, TableLayout
from torch_noiseinj.data.readers.header import without_margins
from torch_noiseinj.data.readers.limits import check_cells
from torch_noiseinj.data.readers.names import ColumnFinder, listed, normalize_name
from torch_noiseinj.samples.partitions import Units

_INDEX = "the index"  # what messages call a data frame's index of dates


class Roles(NamedTuple):
    """The columns that each key names. Each has its name in the table here, however the user spelled it."""

    target: str | None
    group: str | None
    time: str | None
    dropped: set[str]
    categorical: set[str]
    numeric: set[str]
    texts: set[str]
    for_network: bool  # whether a network reads the texts, which otherwise become bags of words


def _find_target(cells: Cells, finder: ColumnFinder, typed_name: str) -> str:
    """Return the name of the column that ``data.target`` means, or raise an error with advice on the header."""
    try:
        return finder.find(typed_name, "data.target")
    except ValueError as error:
        if cells.has_header:
            advice = ". If they look wrong, set data.header, data.delimiter or data.encoding" if cells.delimiter else ""
            raise ValueError(f"{error}{advice}") from None
        raise ValueError(
            f"data.target: the file seems to have no header. Give the target's position, "
            f"from 1 to {len(finder.names)}; or if its first row does hold the names, set data.header=true"
        ) from None


def _contradictions(roles: Roles) -> list[str]:
    """Return an error message for each way in which the keys give columns roles that cannot go together."""
    target, group, time, dropped, categorical, numeric, texts, for_network = roles
    messages = []
    if len(texts) > 1 and for_network:
        messages.append("for a network, data.text takes one column")
    if clashing := texts & {target, group, time, *dropped, *categorical, *numeric}:
        messages.append(
            f"data.text lists {listed(clashing)}, which another data key names too; give each column one role"
        )
    if group is not None and time is not None:
        messages.append(
            "data.group and data.time cannot both be set; for both, split the file yourself and set data.test_path"
        )
    if target is not None and target in (group, time):
        key = "data.group" if target == group else "data.time"
        messages.append(f"{key} names the target, {target!r}; choose another column")
    if target in dropped:
        messages.append(f"data.drop lists the target, {target!r}; remove it from that list")
    if both := categorical & numeric:
        messages.append(f"data.categorical and data.numeric both list {listed(both)}; keep each column in one of them")
    return messages


def _find_roles(cells: Cells, target: str | None, options: DataOptions, for_network: bool, problems: Problems) -> Roles:
    """Look up the columns that the keys name, such as the target, the group and those to drop.

    A column that cannot be found, and keys that contradict each other, are added to ``problems``.
    """
    finder = ColumnFinder(cells.frame)

    def find(key: str, typed_name: str | None) -> str | None:
        return None if typed_name is None else problems.attempt(finder.find, typed_name, f"data.{key}")

    def find_all(key: str) -> set[str]:
        return {name for typed_name in getattr(options, key) if (name := find(key, typed_name)) is not None}

    roles = Roles(
        target=None if target is None else problems.attempt(_find_target, cells, finder, target),
        group=find("group", options.group),
        time=find("time", options.time),
        dropped=find_all("drop"),
        categorical=find_all("categorical"),
        numeric=find_all("numeric"),
        texts=find_all("text"),
        for_network=for_network,
    )
    problems.messages += _contradictions(roles)
    return roles


class UnderstoodTable(NamedTuple):
    """The usable rows of a table, divided into inputs and a target, with what was decided about each column."""

    inputs: pd.DataFrame  # columns of floats or of text, with NaN where a value is missing
    target: TargetColumn | None
    groups_or_times: pd.Series | None  # what the rows are split by: each row's group as text, or its time as a number
    decisions: dict[str, Decision]  # for each column that could have been an input
    layout: TableLayout
    sources: pd.Series  # each row's position among all rows of the file, indexed by its line or row number
    file_notes: list[str]  # sentences that tell the user how the file and the target were read
    row_notes: list[str]  # and what was decided about the rows
    possible_groups: dict[str, np.ndarray]  # these two are as in a ``Dataset``
    unordered_dates: dict[str, np.ndarray]
    declared_numbers: set[str | None]  # the columns that data.numeric or data.time names

    @property
    def notes(self) -> list[str]:
        """All sentences that tell the user what was decided."""
        return [*self.file_notes, *_column_notes(self.decisions), *self.row_notes]

    @property
    def has_times(self) -> bool:
        """Whether the rows are split by time. Times are numbers, while groups are text."""
        return self.groups_or_times is not None and has_number_dtype(self.groups_or_times)

    @property
    def units(self) -> Units | None:
        """The rows that must stay together, because they share a group or a time."""
        return None if self.groups_or_times is None else Units.of(self.groups_or_times, timed=self.has_times)

    def possible_counters(self) -> dict[str, np.ndarray]:
        """Return by their names the inputs that could count the rows: the plain numbers that no key names."""
        names = [field.name for field in self.fields if field.kind == "number" and not field.unit]
        return {name: self.inputs[name].to_numpy() for name in names if name not in self.declared_numbers}

    def numbers(self) -> np.ndarray:
        """Return the inputs that are numbers, as a matrix."""
        return self.inputs.select_dtypes("number").to_numpy()

    def without_counters(self, names: list[str]) -> Self:
        """Return this table with those columns of numbers left out, as row counters."""
        decisions = self.decisions | {name: left_out(AS_ROW_NUMBERS) for name in names}
        return self._replace(inputs=self.inputs.drop(columns=names), decisions=decisions)

    @property
    def fields(self) -> list[Field]:
        """The rules for reading each column that became an input."""
        return [decision.field for decision in self.decisions.values() if decision.field is not None]


def check_complete(written: Mapping[str, pd.Series], values: Mapping[str, pd.Series]) -> None:
    """Raise an error if any of the parsed columns ``values`` has a missing value, as ``data.missing=error`` asks.

    The message quotes the first missing cell of the column that has the most. ``written`` holds the same columns as
    the user wrote them, so that a marker such as -999 is shown as it stands in the file.
    """
    missing = pd.DataFrame({name: column.isna() for name, column in values.items()})
    if (is_incomplete := missing.any(axis=1)).any():
        worst_column = missing.sum().idxmax()
        example = describe_first_cell(written[worst_column], missing[worst_column])
        raise ValueError(
            f"{is_incomplete.sum()} of {len(is_incomplete)} rows have missing values: {example}. Set "
            "data.missing=impute, or leave out those rows with data.missing=drop or that column with data.drop"
        )


def usable_rows(
    index: pd.Index,
    target: pd.Series | None,
    groups_or_times: pd.Series | None,
    inputs: dict[str, pd.Series],
    missing: str,
) -> tuple[pd.Series, list[str]]:
    """Return a mask of the rows that can be used, and notes on what is left out or filled in.

    A row needs its target, and its group or time if the table has those. ``missing`` is the key ``data.missing``: with
    "drop", a row also needs all of its inputs.
    """
    notes = []
    is_usable = pd.Series(True, index) if target is None else target.notna()
    if not is_usable.all():
        notes.append(f"Left out {(~is_usable).sum():,} rows without a target.")
    if groups_or_times is not None and (lacks_unit := is_usable & groups_or_times.isna()).any():
        notes.append(f"Left out {lacks_unit.sum():,} rows without a value for {groups_or_times.name!r}.")
        is_usable &= ~lacks_unit
    gaps = {name: column.isna() & is_usable for name, column in inputs.items() if column.hasnans}
    gaps = {name: gap for name, gap in gaps.items() if gap.any()}
    if gaps and missing == "drop":
        is_incomplete = pd.DataFrame(gaps).any(axis=1)
        notes.append(f"Left out {is_incomplete.sum():,} rows with missing values.")
        is_usable &= ~is_incomplete
    elif gaps:
        count = sum(gap.sum() for gap in gaps.values())
        notes.append(
            f"Filled {count:,} missing values with the training part's average (data.missing): {listed(gaps)}."
        )
    return is_usable, notes


def describe_columns(table: UnderstoodTable) -> str:
    """Return a sentence that says how many rows the table has, and how many input columns of each kind."""
    rows, fields = len(table.inputs), table.fields
    fields_by_kind = group_by(fields, lambda field: field.kind)
    if "text" in fields_by_kind:
        return f"{rows:,} rows; the network reads the text in {fields[0].name!r}, and no other column."
    parts = [f"{len(fields_by_kind['number'])} of numbers"] if "number" in fields_by_kind else []
    if "date" in fields_by_kind:
        parts.append(f"{len(fields_by_kind['date'])} of dates")
    if names := [field.name for field in fields_by_kind.get("category", [])]:
        parts.append(f"{len(names)} of text, one-hot encoded ({listed(names)})")
    if names := [field.name for field in fields_by_kind.get("words", [])]:
        parts.append(f"{len(names)} of free text, as bags of words ({listed(names)})")
    return f"{rows:,} rows, {len(fields)} input {'columns' if len(fields) > 1 else 'column'}: {', '.join(parts)}."


def _column_notes(decisions: dict[str, Decision]) -> list[str]:
    """Return one sentence for each distinct note of the decisions, which ends with the columns that it applies to."""
    columns_by_note: dict[str, list[str]] = {}
    for name, decision in decisions.items():
        for note in decision.notes:
            columns_by_note.setdefault(note, []).append(name)
    return [f"{note}: {listed(names)}." for note, names in columns_by_note.items()]


def no_inputs_error(table: UnderstoodTable, classes: list[Any] | None) -> ValueError:
    """Return the error for a table in which no column became an input.

    It says why each column was left out and, if some hold free text, which keys would turn them into bags of words.
    """
    advice = _column_notes(table.decisions) or ["Check data.drop and data.delimiter."]
    if text_columns := [name for name, decision in table.decisions.items() if AS_FREE_TEXT in "".join(decision.notes)]:
        positions = [table.layout.names.index(name) + 1 for name in text_columns]
        names_or_positions = text_columns if table.layout.has_header else positions
        value = json.dumps(names_or_positions, ensure_ascii=False, separators=(",", ":"))
        advice.append(f"For bags of words, set {shlex.quote(f'data.text={value}')} {bag_of_words_overrides(classes)}")
    besides = "" if table.target is None else f" besides the target {table.target.values.name!r}"
    header = "" if table.layout.has_header or table.target is None else " The file has no header."
    return ValueError(" ".join([f"the table has no input column{besides}.{header}", *advice]))


def _parsers_of_all_columns(cells: Cells, parser: ColumnParser, target: str | None) -> dict[str, ColumnParser]:
    """Return, by the columns' names, a parser for each column that may say which rows belong together.

    That is any column but the target. ``parser`` knows only the columns that are in use. So a second parser is made for
    the columns in ``data.drop``, and for a data frame's index of dates.
    """
    dropped = cells.frame.drop(columns=list(parser.frame))
    if cells.index_dates is not None:
        dropped = dropped.assign(**{_INDEX: cells.index_dates})
    parser_of_dropped = ColumnParser(cells._replace(frame=dropped), parser.request, number_columns=[])
    parsers = dict.fromkeys(parser.frame, parser) | dict.fromkeys(dropped, parser_of_dropped)
    parsers.pop(target, None)
    return parsers


def _decide_inputs(cells: Cells, parser: ColumnParser, roles: Roles, problems: Problems) -> dict[str, Decision]:
    """Decide what each column becomes, unless it is the target, the group, or dropped.

    Columns that cannot be read are added to ``problems``. If a network reads a column of text, that is the only input.
    """
    non_inputs = {roles.target, roles.group, *roles.dropped, *roles.texts}
    network_reads_text = roles.for_network and bool(roles.texts)
    names = [] if network_reads_text else [name for name in parser.frame if name not in non_inputs]
    decisions = {}
    for name in names:
        if name in cells.nested and name not in roles.categorical:
            decisions[name] = left_out("as lists, maps or bytes")
        elif name not in cells.unreadable:
            decision = problems.attempt(decide_column, parser, name, name in roles.categorical, name in roles.numeric)
            if decision is not None:
                decisions[name] = decision

    # If a table's only input was left out because its numbers look like IDs, such as 1, 2, 3, it is kept after all.
    has_one_input = len(names) == 1 and not roles.texts and not problems.messages
    if has_one_input and decisions[names[0]].field is None and parser.plain_numbers(names[0]) is not None:
        decisions[names[0]] = decide_column(parser, names[0], categorical=False, numeric=True)

    text_columns = [name for name in parser.frame if name in roles.texts]
    for name in text_columns:
        field = Field(name=name, kind="text" if roles.for_network else "words")
        decisions[name] = Decision(field, {name: as_text(parser.frame[name])}, [])
    return decisions


def _header_notes(cells: Cells, typed_target: str, target: str | None) -> list[str]:
    """Return a note if the file has no header, or if its header is only a guess.

    ``typed_target`` is what the user gave as ``data.target``, and ``target`` is the name of that column in the table. A
    name that the user typed confirms the header. A position, such as 3, does not.
    """
    if target is None:
        return []
    if not cells.has_header:
        return ["The file has no header, so its columns go by their positions (data.header)."]
    typed_a_position = typed_target.isdecimal() and normalize_name(typed_target) != normalize_name(target)
    if typed_a_position and cells.is_from_text_file:
        return ["Took the first row for the header; if it is a sample, set data.header=false."]
    return []


def _columns_in_use(cells: Cells, roles: Roles, problems: Problems) -> pd.DataFrame:
    """Return the table without the columns of ``data.drop``, except one that gives the groups or the times.

    Unreadable columns are added to ``problems``. If the target is one of them, all problems are raised at once.
    """
    frame = cells.frame.drop(columns=list(roles.dropped - {roles.group, roles.time}))
    check_cells(*frame.shape)
    for name in frame:
        problems.attempt(cells.check_readable, [name])
    if roles.target in cells.nested:
        problems.messages.append(
            f"data.target: column {roles.target!r} holds lists, maps or bytes, but needs one value in each row"
        )
    if roles.target in {*cells.nested, *cells.unreadable}:
        problems.raise_if_any()
    return frame


def _blank_missing_values(frame: pd.DataFrame, markers: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """Empty the cells that hold one of the ``markers`` of ``data.missing_values``, and count them in a note."""
    if not markers:
        return frame, []
    blanked = mask_missing_in_table(frame, markers)
    return blanked, [f"data.missing_values matches {frame.count().sum() - blanked.count().sum():,} cells."]


def _parse_columns(
    cells: Cells, parser: ColumnParser, roles: Roles, options: DataOptions, problems: Problems
) -> tuple[TargetColumn | None, dict[str, Decision], pd.Series | None]:
    """Return the target, the decision on each other column, and the groups or times if a key names them.

    No rows are left out yet. Errors in any column are added to ``problems``, and not raised.
    """
    target = None
    if roles.target is not None:
        task = "regression" if roles.target in roles.numeric else options.task
        target = problems.attempt(read_target, parser, roles.target, task, roles.target in roles.categorical)
    decisions = _decide_inputs(cells, parser, roles, problems)
    groups_or_times = None if roles.group is None else read_groups(parser.frame[roles.group])
    if roles.time is not None:
        groups_or_times = problems.attempt(read_times, parser, roles.time)
    if options.missing == "error":
        values = {name: each.inputs[each.field.first_input] for name, each in decisions.items() if each.field}
        if roles.target is not None and target is not None:
            values[roles.target] = target.values
        problems.attempt(check_complete, dict(cells.frame.items()), values)
    return target, decisions, groups_or_times


def _layout_of(cells: Cells, options: DataOptions) -> TableLayout:
    return TableLayout(
        names=list(cells.frame),
        has_header=cells.has_header,
        delimiter=cells.delimiter,
        has_line_breaks=cells.has_line_breaks,
        encoding=options.encoding if options.is_set("encoding") else None,
        sheet=options.sheet,
    )


def understand(
    cells: Cells, request: ReadRequest, options: DataOptions, *, has_target: bool, has_test: bool, for_network: bool
) -> UnderstoodTable:
    """Turn the cells of a training table into inputs and a target, and keep the rows that can be used.

    The problems of all columns are raised together, as one ``ValueError``. With ``has_target``, the target is the
    column ``request.known_column``. With ``for_network``, the column of ``data.text`` stays text for a network to read;
    otherwise it becomes a bag of words. ``has_test`` says whether the user has given a test part.
    """
    positions = pd.Series(range(len(cells.frame)), cells.frame.index)
    if has_target:
        cells = without_margins(cells)

    # First find the columns that the keys name, and parse all columns.
    problems = Problems()
    roles = _find_roles(cells, request.known_column if has_target else None, options, for_network, problems)
    if has_target and (roles.target is None or roles.target in roles.dropped):
        problems.raise_if_any()
    frame = _columns_in_use(cells, roles, problems)
    frame, marker_notes = _blank_missing_values(frame, options.missing_values)
    never_numbers = {roles.group, *roles.categorical, *roles.texts}
    parser = ColumnParser(cells._replace(frame=frame), request, [name for name in frame if name not in never_numbers])
    target, decisions, groups_or_times = _parse_columns(cells, parser, roles, options, problems)
    problems.raise_if_any()

    # If no key says how to split, look for a column of subjects or of times to split by. Also collect the columns by
    # which rows may be related, so that the user can be asked about them later.
    split_notes, groups, dates = [], {}, {}
    if groups_or_times is None and options.split != "random":
        parsers = _parsers_of_all_columns(cells, parser, roles.target)
        subjects = find_subjects(parsers) if options.split == "auto" else None
        if detected := subjects or find_times(parsers):
            groups_or_times, split_notes = detected.groups_or_times, [detected.note]
        if subjects is None and options.split == "auto":
            parsers.pop(_INDEX, None)  # since no key could name it
            groups = possible_groups(parsers)
            dates = {} if detected else unordered_dates(parsers)

    inputs = {name: column for decision in decisions.values() for name, column in decision.inputs.items()}
    target_values = None if target is None else target.values
    is_usable, row_notes = usable_rows(frame.index, target_values, groups_or_times, inputs, options.missing)
    if is_usable.sum() < (fewest := fewest_samples(has_test)):
        raise ValueError(
            f"the table has {is_usable.sum()} usable rows of {len(is_usable)}, but needs at least {fewest}"
        )
    header_notes = _header_notes(cells, request.known_column, roles.target)
    return UnderstoodTable(
        inputs=pd.DataFrame(inputs, frame.index)[is_usable],
        target=None if target is None else target.of_rows(is_usable),
        groups_or_times=None if groups_or_times is None else groups_or_times[is_usable],
        decisions=decisions,
        layout=_layout_of(cells, options),
        sources=positions[is_usable.index[is_usable]],
        file_notes=[*header_notes, *cells.notes, *(target.notes if target else [])],
        row_notes=[*marker_notes, *split_notes, *row_notes],
        possible_groups={name: labels[is_usable] for name, labels in groups.items()},
        unordered_dates={name: times[is_usable] for name, times in dates.items()},
        declared_numbers={*roles.numeric, roles.time},
    )
