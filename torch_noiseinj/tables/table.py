"""A table understood: inputs, a target and a task, with an account of what was decided."""

import hashlib
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch

from torch_noiseinj.checks import Array
from torch_noiseinj.grouping import group_by
from torch_noiseinj.metrics import class_index
from torch_noiseinj.partitions import Units
from torch_noiseinj.tables.cells import as_text, is_typed, place, without
from torch_noiseinj.tables.decide import FREE_TEXT, Decision, decide
from torch_noiseinj.tables.fields import Field, Reader
from torch_noiseinj.tables.grids import Cells, Request
from torch_noiseinj.tables.limits import check_cells
from torch_noiseinj.tables.margins import without_margins
from torch_noiseinj.tables.names import Names, fold, listed
from torch_noiseinj.tables.options import TableOptions
from torch_noiseinj.tables.read import cells_of, named, numbered, read_table
from torch_noiseinj.tables.target import Target, encode_target, read_target
from torch_noiseinj.tables.units import Found, find_subjects, find_times, hints, read_groups, read_times
from torch_noiseinj.tables.words import word_keys

MIN_ROWS = 10
MOST_PROBLEMS = 12
RARE_CLASS = 0.15  # of the rows of the most common one

Value = TypeVar("Value")


@dataclass(frozen=True)
class Table:
    inputs: pd.DataFrame  # columns of floats or of text, with NaN where a value is to be imputed
    target: Field
    y: Array  # (rows, outputs): the values, or ±1 targets
    classes: list[str] | None
    description: list[str]
    fields: list[Field]  # how the file's columns became the inputs
    positions: list[str] | None  # all the columns of a file without a header
    sources: pd.Series  # each row's position among the file's, by its line or row number
    together: pd.Series | None  # each row's group as text, or its time as a number

    @property
    def units(self) -> Units | None:
        return None if self.together is None else Units.of(self.together, timed=is_typed(self.together))

    @property
    def width(self) -> int:
        """The number of inputs once categories are one-hot encoded. Free text counts as one."""
        texts = {field.name for field in self.fields if field.kind in ("text", "words")}
        return sum(1 if is_typed(cells) or name in texts else cells.nunique() for name, cells in self.inputs.items())

    @property
    def digest(self) -> str:
        """Identifies the contents, whatever file they came from."""
        digest = hashlib.sha256(self.y.tobytes() + repr([[*map(fold, self.inputs)], self.classes]).encode())
        for _, cells in self.inputs.items():
            if is_typed(cells):
                digest.update(cells.fillna(float("inf")).to_numpy().tobytes())  # NaN has more than one bit pattern
            else:
                digest.update("\0".join(cells.fillna("")).encode())
        if (units := self.units) is not None:
            digest.update(units.labels.astype("<i8").tobytes() + units.noun.encode())
        return digest.hexdigest()[:16]


class _Understood(NamedTuple):
    target: Target
    decisions: dict[str, Decision]  # of the other columns
    together: pd.Series | None
    notes: list[str]


class Problems:
    """Gathers what is wrong with a file, so that one refusal names all of it."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def attempt(self, work: Callable[..., Value], *arguments: object) -> Value | None:
        try:
            return work(*arguments)
        except ValueError as error:
            self.found.append(str(error))
            return None

    def check(self) -> None:
        if len(self.found) == 1:
            raise ValueError(self.found[0])
        if self.found:
            lines = [f"the table has {len(self.found)} problems:", *self.found[:MOST_PROBLEMS]]
            if len(self.found) > MOST_PROBLEMS:
                lines.append(f"and {len(self.found) - MOST_PROBLEMS} more")
            raise ValueError("\n- ".join(lines))


def _read(options: TableOptions, frame: pd.DataFrame | None) -> tuple[Cells, Request]:
    if frame is not None:
        cells = cells_of(frame)
        return cells._replace(frame=named(cells.frame)), Request(options, options.target or "y", "data.")
    if options.name != "table":
        from sklearn import datasets  # slow to import

        frame = numbered(getattr(datasets, f"load_{options.name}")(as_frame=True).frame)
        return Cells(frame, []), Request(options, options.target or "target", "data.")
    if options.path is None:
        raise ValueError("data=table needs data.path=FILE")
    path = Path(options.path).expanduser()
    target = options.target or ("y" if path.suffix.lower() == ".npz" else None)
    if target is None:
        raise ValueError("data=table needs data.target=COLUMN, the column to predict")
    request = Request(options, target, "data.", len(options.drop))
    return read_table(path, request), request


def _find_target(cells: Cells, names: Names, asked: str) -> str:
    try:
        return names.find(asked, "data.target")
    except ValueError as error:
        if cells.has_header:
            raise ValueError(f"{error}. If they look wrong, set data.header, data.delimiter or data.encoding") from None
        raise ValueError(
            f"data.target: the file seems to have no header. Give the target's position, "
            f"from 1 to {len(names.names)}; or if its first row does hold the names, set data.header=true"
        ) from None


def check_complete(frame: pd.DataFrame, values: dict[str, pd.Series]) -> None:
    missing = pd.DataFrame({name: column.isna() for name, column in values.items()})
    if (rows := missing.any(axis=1)).any():
        name = missing.sum().idxmax()
        raise ValueError(
            f"{rows.sum()} of {len(rows)} rows have missing values: {place(frame[name], missing[name])}. Set "
            "data.missing=impute, or leave out those rows with data.missing=drop or that column with data.drop"
        )


def usable_rows(
    target: pd.Series, together: pd.Series | None, inputs: dict[str, pd.Series], missing: str, notes: list[str]
) -> pd.Series:
    rows = target.notna()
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


def _summary(rows: int, fields: list[Field]) -> str:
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


def task_line(target: str, classes: list[str] | None, chosen: str) -> str:
    task = "regression" if classes is None else f"classification into {len(classes)} classes ({listed(classes, 10)})"
    return f"{target}: {task}." + (" Set data.task if that is wrong." if chosen == "auto" else "")


def class_counts(y: Array, classes: list[str]) -> list[str]:
    counts = np.bincount(class_index(torch.from_numpy(y)).numpy())
    shown = [f"{name[:30]!r} {count:,}" for name, count in zip(classes[:10], counts, strict=False)]
    lines = [f"Rows in each class: {', '.join(shown)}" + (", ..." if len(classes) > len(shown) else ".")]
    if counts.min() < RARE_CLASS * counts.max():
        lines.append(
            f"Class {classes[counts.argmin()][:30]!r} has only {counts.min() / len(y):.1%} of the rows, so the "
            "share of wrong classes says little of it (metric=balanced_error or auc, and class_weight=balanced)."
        )
    return lines


def _column_notes(decisions: dict[str, Decision]) -> list[str]:
    pairs = [(note, name) for name, decision in decisions.items() for note in decision.notes]
    return [f"{note}: {listed(name for _, name in group)}." for note, group in group_by(pairs, lambda p: p[0]).items()]


def _find_units(cells: Cells, reader: Reader, target: str | None) -> Found | None:
    """Times that order the rows, or else subjects. They may be in the index, or in a column that is no input."""
    others = cells.frame.drop(columns=list(reader.frame))
    if cells.index_dates is not None:
        others = others.assign(**{"the index": cells.index_dates})
    other_reader = Reader(cells._replace(frame=others), reader.request, list)
    columns = {name: each for each in (reader, other_reader) for name in each.frame if name != target}
    return find_times(columns) or find_subjects(columns)


def _understand(cells: Cells, request: Request, options: TableOptions, for_network: bool) -> _Understood:
    """What each column is. Raises all problems at once."""
    names, problems = Names(cells.frame), Problems()
    name = problems.attempt(_find_target, cells, names, request.anchor)
    dropped, categorical, numeric = (
        {problems.attempt(names.find, each, f"data.{key}") for each in getattr(options, key)} - {None}
        for key in ("drop", "categorical", "numeric")
    )
    group, time = (
        None if asked is None else problems.attempt(names.find, asked, key)
        for key, asked in (("data.group", options.group), ("data.time", options.time))
    )
    texts = [problems.attempt(names.find, each, "data.text") for each in options.text]
    if len(texts) > 1 and for_network:
        problems.found.append("for a network, data.text takes one column")
    if clashing := {name, group, time, *dropped, *categorical, *numeric} & {*texts} - {None}:
        problems.found.append(f"data.text lists {listed(map(str, clashing))}, which another data key names too")
    if group is not None and time is not None:
        problems.found.append("data.group and data.time cannot both be set; for both, split the file: data.test_path")
    if name is not None and name in (group, time):
        problems.found.append(f"data.{'group' if name == group else 'time'} names the target, {name!r}")
    if name in dropped:
        problems.found.append(f"data.drop lists the target, {name!r}")
    if both := categorical & numeric:
        problems.found.append(f"data.categorical and data.numeric both list {listed(map(str, both))}")
    if name is None or name in dropped:
        problems.check()
    frame = cells.frame.drop(columns=list(dropped - {group, time}))
    check_cells(*frame.shape)
    notes = []
    if options.missing_values:
        marked = pd.DataFrame({each: without(column, options.missing_values) for each, column in frame.items()})
        notes.append(f"data.missing_values matches {frame.count().sum() - marked.count().sum():,} cells.")
        frame = marked
    reader = Reader(
        cells._replace(frame=frame),
        request,
        lambda: [each for each in frame if each not in {group, *categorical, *texts}],
    )

    task = "regression" if name in numeric else options.task
    target = problems.attempt(read_target, reader, name, task, name in categorical)
    tried = {
        each: problems.attempt(decide, reader, each, each in categorical, each in numeric)
        for each in frame
        if each not in (name, group, *dropped, *texts) and not (texts and for_network)
    }
    for each in (name for name in frame if name in texts):
        tried[each] = Decision(
            Field(name=each, kind="text" if for_network else "words"), {each: as_text(frame[each])}, []
        )
    decisions = {each: decision for each, decision in tried.items() if decision is not None}
    if len(tried) == 1 and not problems.found:  # a lone input, such as 1, 2, 3, ..., is no ID
        ((only, decision),) = decisions.items()
        if decision.field is None and reader.plain(only) is not None:
            decisions[only] = decide(reader, only, False, True)
    together = None if group is None else read_groups(frame[group])
    if time is not None:
        together = problems.attempt(read_times, reader, time)
    if options.missing == "error" and target is not None:
        values = {each: next(iter(d.inputs.values())) for each, d in decisions.items() if d.inputs}
        problems.attempt(check_complete, frame, values | {name: target.values})
    problems.check()
    assert target is not None
    if together is None and options.split == "auto":
        if found := _find_units(cells, reader, name):
            together = found.together
            notes.append(found.note)
        fields = [decision.field for decision in decisions.values() if decision.field]
        notes += hints({each: frame[each] for each in decisions}, fields, found and found.together.name)
    return _Understood(target, decisions, together, notes)


def load_table(options: TableOptions, frame: pd.DataFrame | None = None, for_network: bool = False) -> Table:
    """Of the file that ``options`` name, or else of a data frame. A network reads free text as it is."""
    cells, request = _read(options, frame)
    sources = pd.Series(range(len(cells.frame)), cells.frame.index)
    cells = without_margins(cells)
    target, decisions, together, remarks = _understand(cells, request, options, for_network)
    name = str(target.values.name)
    notes = [*cells.notes, *target.notes, *_column_notes(decisions), *remarks]
    if not cells.has_header:
        notes.insert(0, "The file has no header, so its columns go by their positions (data.header).")
    elif fold(name) != fold(request.anchor) and request.anchor.isdecimal():
        notes.insert(0, "Took the first row for the header; if it is a sample, set data.header=false.")
    used = [decision for decision in decisions.values() if decision.field is not None]
    inputs = {each: column for decision in used for each, column in decision.inputs.items()}
    rows = usable_rows(target.values, together, inputs, options.missing, notes)
    if rows.sum() < MIN_ROWS:
        raise ValueError(f"the table has {rows.sum()} usable rows of {len(rows)}, but needs at least {MIN_ROWS}")
    y, classes = encode_target(target, rows, options.task)
    if not inputs:
        advice = _column_notes(decisions) or ["Check data.delimiter."]
        if texts := [each for each, decision in decisions.items() if FREE_TEXT in "".join(decision.notes)]:
            listing = json.dumps(texts, ensure_ascii=False, separators=(",", ":"))
            advice.append(f"For bags of words, set {shlex.quote(f'data.text={listing}')} {word_keys(classes)}")
        raise ValueError(" ".join([f"the table has no input column besides the target {name!r}.", *advice]))
    fields = [decision.field for decision in used if decision.field is not None]
    if classes is not None:
        notes = [*class_counts(y, classes), *notes]
    description = [_summary(int(rows.sum()), fields), task_line(f"Target {name!r}", classes, options.task), *notes]
    positions = None if cells.has_header else list(cells.frame)
    table = Table(
        inputs=pd.DataFrame(inputs)[rows],
        target=target.field(classes),
        y=y,
        classes=classes,
        description=description,
        fields=fields,
        positions=positions,
        sources=sources[rows.index[rows]],
        together=None if together is None else together[rows],
    )
    check_cells(len(y), table.width)
    return table
