"""What a caller can tell a reader about a file."""

from typing import NamedTuple

from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.data import FileOptions


class TableLayout(Model):
    """The layout of the table that a model was fitted on. New rows are expected to look the same."""

    names: list[str] = []  # of all its columns, in their order; empty if the saved model does not record them
    has_header: bool = True
    delimiter: str | None = None
    has_line_breaks: bool = False  # in some of its cells
    encoding: str | None = None  # these two if the user named them
    sheet: str | None = None


class ReadRequest(NamedTuple):
    """What a caller knows about a table, and wants from it."""

    options: FileOptions
    # A column that the table must have, by name or by position from 1. It helps to find the header and the delimiter.
    # In a run it is the target, and for new rows the model's first input.
    anchor: str
    prefix: str  # how messages name an option: "data." in a run, and "--" in predict
    dropped: int = 0  # the number of columns that will be left out, and so do not count towards the size limit
    layout: TableLayout | None = None  # that of the model's table, if the rows are for a fitted model
    needed: tuple[str, ...] = ()  # the columns that such a model reads
    keeps_blank_rows: bool = False  # whether a row of empty cells counts as a row

    def option(self, name: str) -> str:
        """Return an option as the user would type it: ``data.date_order`` in a run, ``--date-order`` in predict."""
        return self.prefix + (name.replace("_", "-") if self.prefix == "--" else name)

    def switch(self, name: str, value: bool) -> str:
        """Return what the user would type to turn an option on or off: ``data.header=false``, or ``--no-header``."""
        if self.prefix == "--":
            return f"--{name}" if value else f"--no-{name}"
        return f"{self.prefix}{name}={str(value).lower()}"
