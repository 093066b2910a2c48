"""Understanding a table: its target, its inputs and its usable rows, with an account of what was decided."""

import json
import shlex
from typing import Any, NamedTuple

import pandas as pd

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.columns.decide import FREE_TEXT, Decision, decide, left_out
from torch_noiseinj.data.columns.fields import Field, Reader
from torch_noiseinj.data.columns.problems import Problems
from torch_noiseinj.data.columns.roles import Roles, find_roles
from torch_noiseinj.data.columns.target import TargetColumn, read_target
from torch_noiseinj.data.columns.units import Found, find_subjects, find_times, hints, read_groups, read_times
from torch_noiseinj.data.columns.words import word_keys
from torch_noiseinj.data.dataset import MIN_SAMPLES
from torch_noiseinj.data.readers.cells import as_text, place, without
from torch_noiseinj.data.readers.grids import Cells
from torch_noiseinj.data.readers.limits import check_cells
from torch_noiseinj.data.readers.margins import without_margins
from torch_noiseinj.data.readers.names import fold, listed
from torch_noiseinj.data.readers.options import Layout, ReadRequest


class UnderstoodTable(NamedTuple):
    """It holds the usable rows only."""

    inputs: pd.DataFrame  # columns of floats or of text, with NaN where a value is missing
    target: TargetColumn | None
    together: pd.Series | None  # each row's group as text, or its time as a number
    decisions: dict[str, Decision]  # for each column that could have been an input
    layout: Layout
    sources: pd.Series  # each row's position among the file's, by its line or row number
    notes: list[str]

    @property
    def fields(self) -> list[Field]:
        """How the table's columns became the inputs."""
        return [decision.field for decision in self.decisions.values() if decision.field is not None]


def check_complete(frame: pd.DataFrame, values: dict[str, pd.Series]) -> None:
    """Refuse missing ``values``, and show the first one as the ``frame`` spells it."""
    missing = pd.DataFrame({name: column.isna() for name, column in values.items()})
    if (rows := missing.any(axis=1)).any():
        name = missing.sum().idxmax()
        raise ValueError(
            f"{rows.sum()} of {len(rows)} rows have missing values: {place(frame[name], missing[name])}. Set "
            "data.missing=impute, or leave out those rows with data.missing=drop or that column with data.drop"
        )


def usable_rows(
    index: pd.Index,
    target: pd.Series | None,
    together: pd.Series | None,
    inputs: dict[str, pd.Series],
    missing: str,
    notes: list[str],
) -> pd.Series:
    """Which rows are used, under the key ``data.missing``. What is left out or filled in is added to the ``notes``."""
    rows = pd.Series(True, index) if target is None else target.notna()
    if not rows.all():
        notes.append(f"Left out {(~rows).sum():,} rows without a target.")
    if together is not None and (lost := rows & together.isna()).any():
        notes.append(f"Left out {lost.sum():,} rows without a value for {together.name!r}.")
        rows &= ~lost
    gaps = {name: column.isna() & rows for name, column in inputs.items() if column.hasnans}
    gaps = {name: gap for name, gap in gaps.items() if gap.any()}
    if gaps and missing == "drop":
        incomplete = pd.DataFrame(gaps).any(axis=1)
        notes.append(f"Left out {incomplete.sum():,} rows with missing values.")
        return rows & ~incomplete
    if gaps:
        count = sum(gap.sum() for gap in gaps.values())
        notes.append(
            f"Filled {count:,} missing values with the training part's average (data.missing): {listed(gaps)}."
        )
    return rows


def describe_columns(table: UnderstoodTable) -> str:
    rows, fields = len(table.inputs), table.fields
    kinds = group_by(fields, lambda field: field.kind)
    if "text" in kinds:
        return f"{rows:,} rows; the network reads the text in {fields[0].name!r}, and no other column."
    parts = [f"{len(kinds.get('number', []))} of numbers"]
    if "date" in kinds:
        parts.append(f"{len(kinds['date'])} of dates")
    if texts := [field.name for field in kinds.get("category", [])]:
        parts.append(f"{len(texts)} of text, one-hot encoded ({listed(texts)})")
    if texts := [field.name for field in kinds.get("words", [])]:
        parts.append(f"{len(texts)} of free text, as bags of words ({listed(texts)})")
    return f"{rows:,} rows, {len(fields)} input columns: {', '.join(parts)}."


def _column_notes(decisions: dict[str, Decision]) -> list[str]:
    pairs = [(note, name) for name, decision in decisions.items() for note in decision.notes]
    return [f"{note}: {listed(name for _, name in group)}." for note, group in group_by(pairs, lambda p: p[0]).items()]


def no_inputs_error(table: UnderstoodTable, classes: list[Any] | None) -> ValueError:
    advice = _column_notes(table.decisions) or ["Check data.drop and data.delimiter."]
    if texts := [name for name, decision in table.decisions.items() if FREE_TEXT in "".join(decision.notes)]:
        asked = texts if table.layout.has_header else [table.layout.names.index(name) + 1 for name in texts]
        listing = json.dumps(asked, ensure_ascii=False, separators=(",", ":"))
        advice.append(f"For bags of words, set {shlex.quote(f'data.text={listing}')} {word_keys(classes)}")
    besides = "" if table.target is None else f" besides the target {table.target.values.name!r}"
    header = "" if table.layout.has_header or table.target is None else " The file has no header."
    return ValueError(" ".join([f"the table has no input column{besides}.{header}", *advice]))


def _find_units(cells: Cells, reader: Reader, target: str | None) -> Found | None:
    """Times that order the rows, or else subjects. They may be in the index, or in a column that is no input."""
    others = cells.frame.drop(columns=list(reader.frame))
    if cells.index_dates is not None:
        others = others.assign(**{"the index": cells.index_dates})
    other_reader = Reader(cells._replace(frame=others), reader.request, list)
    columns = {name: each for each in (reader, other_reader) for name in each.frame if name != target}
    return find_times(columns) or find_subjects(columns)


def _decide_inputs(
    cells: Cells, reader: Reader, roles: Roles, for_network: bool, problems: Problems
) -> dict[str, Decision]:
    """What each column becomes, if it has no other role. A network that reads a text gets no other column."""
    no_inputs = {roles.target, roles.group, *roles.dropped, *roles.texts}
    names = [] if roles.texts and for_network else [name for name in reader.frame if name not in no_inputs]
    decisions = {}
    for name in names:
        if name in cells.nested and name not in roles.categorical:
            decisions[name] = left_out("as lists, maps or bytes")
        elif name not in cells.unreadable and (
            decision := problems.attempt(decide, reader, name, name in roles.categorical, name in roles.numeric)
        ):
            decisions[name] = decision
    is_alone = len(names) == 1 and not roles.texts and not problems.messages
    if is_alone and decisions[names[0]].field is None and reader.plain(names[0]) is not None:
        decisions[names[0]] = decide(reader, names[0], False, True)  # a lone input, such as 1, 2, 3, ..., is no ID
    for name in (name for name in reader.frame if name in roles.texts):
        field = Field(name=name, kind="text" if for_network else "words")
        decisions[name] = Decision(field, {name: as_text(reader.frame[name])}, [])
    return decisions


def _header_notes(cells: Cells, request: ReadRequest, target: str | None) -> list[str]:
    if target is None:
        return []
    if not cells.has_header:
        return ["The file has no header, so its columns go by their positions (data.header)."]
    if fold(target) != fold(request.anchor) and request.anchor.isdecimal() and cells.frame.index.name == "line":
        return ["Took the first row for the header; if it is a sample, set data.header=false."]
    return []


def understand(
    cells: Cells, request: ReadRequest, options: DataOptions, *, has_target: bool, for_network: bool
) -> UnderstoodTable:
    """Decide what each column is, and raise all problems at once. The target is the anchor of the ``request``.

    With ``for_network``, free text stays text; without it, it becomes a bag of words.
    """
    sources = pd.Series(range(len(cells.frame)), cells.frame.index)
    cells, problems = without_margins(cells) if has_target else cells, Problems()
    roles = find_roles(cells, request.anchor if has_target else None, options, for_network, problems)
    if has_target and (roles.target is None or roles.target in roles.dropped):
        problems.check()
    frame, notes = cells.frame.drop(columns=list(roles.dropped - {roles.group, roles.time})), []
    check_cells(*frame.shape)
    for name in frame:
        problems.attempt(cells.check_readable, [name])
    if roles.target in cells.nested:
        problems.add(
            f"data.target: column {roles.target!r} holds lists, maps or bytes, but needs one value in each row"
        )
    if roles.target in {*cells.nested, *cells.unreadable}:
        problems.check()
    if options.missing_values:
        marked = pd.DataFrame({name: without(column, options.missing_values) for name, column in frame.items()})
        notes.append(f"data.missing_values matches {frame.count().sum() - marked.count().sum():,} cells.")
        frame = marked
    no_numbers = {roles.group, *roles.categorical, *roles.texts}
    reader = Reader(cells._replace(frame=frame), request, lambda: [name for name in frame if name not in no_numbers])

    target, task = None, "regression" if roles.target in roles.numeric else options.task
    if roles.target is not None:
        target = problems.attempt(read_target, reader, roles.target, task, roles.target in roles.categorical)
    decisions = _decide_inputs(cells, reader, roles, for_network, problems)
    together = None if roles.group is None else read_groups(frame[roles.group])
    if roles.time is not None:
        together = problems.attempt(read_times, reader, roles.time)
    if options.missing == "error":
        values = {name: next(iter(each.inputs.values())) for name, each in decisions.items() if each.inputs}
        problems.attempt(check_complete, frame, values | ({} if target is None else {roles.target: target.values}))
    problems.check()

    if together is None and options.split == "auto":
        if found := _find_units(cells, reader, roles.target):
            together = found.together
            notes.append(found.note)
        fields = [decision.field for decision in decisions.values() if decision.field]
        notes += hints({name: frame[name] for name in decisions}, fields, found and found.together.name)
    target_notes = [] if target is None else target.notes
    notes = [
        *_header_notes(cells, request, roles.target),
        *cells.notes,
        *target_notes,
        *_column_notes(decisions),
        *notes,
    ]
    inputs = {name: column for decision in decisions.values() for name, column in decision.inputs.items()}
    rows = usable_rows(frame.index, target and target.values, together, inputs, options.missing, notes)
    if rows.sum() < MIN_SAMPLES:
        raise ValueError(f"the table has {rows.sum()} usable rows of {len(rows)}, but needs at least {MIN_SAMPLES}")
    return UnderstoodTable(
        inputs=pd.DataFrame(inputs, frame.index)[rows],
        target=target and target.of_rows(rows),
        together=None if together is None else together[rows],
        decisions=decisions,
        layout=Layout(
            names=list(cells.frame),
            has_header=cells.has_header,
            delimiter=cells.delimiter,
            has_line_breaks=cells.has_line_breaks,
        ),
        sources=sources[rows.index[rows]],
        notes=notes,
    )
