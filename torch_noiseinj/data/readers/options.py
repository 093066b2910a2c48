"""What a caller can tell a reader about a file."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from torch_noiseinj.schema import Model


class FileOptions(BaseModel):
    """How a file spells its cells. A run has these as ``data.*`` keys, and ``predict`` as options."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    delimiter: str | None = None
    decimal: Literal["point", "comma", ".", ","] | None = None
    encoding: str = "utf-8-sig"
    header: bool | None = None
    sheet: str | None = None
    date_order: Literal["day_first", "month_first"] | None = None
    multiline: bool | None = None

    @property
    def decimal_mark(self) -> str | None:
        return {"point": ".", "comma": ","}.get(self.decimal or "", self.decimal)


class Layout(Model):
    """How the table that a model was fitted on was laid out. New rows are expected to look the same."""

    names: list[str] = []  # of all its columns, in their order; empty if the saved model does not record them
    has_header: bool = True
    delimiter: str | None = None


class ReadRequest(NamedTuple):
    """What a caller knows about a table, and wants from it."""

    options: FileOptions
    anchor: str  # a column that the table must have, by its name or by its position from 1; it shows the header
    prefix: str  # how messages name an option: "data." in a run, and "--" in predict
    dropped: int = 0  # the number of columns that will be left out, and so do not count towards the size limit
    layout: Layout | None = None  # if the rows are for a fitted model
    needed: tuple[str, ...] = ()  # the columns that such a model reads
    keeps_blank_rows: bool = False  # whether a row of empty cells counts as a row

    def option(self, name: str) -> str:
        """The option as the user would type it."""
        return self.prefix + (name.replace("_", "-") if self.prefix == "--" else name)

    def switch(self, name: str, value: bool) -> str:
        """How the user would turn an option on or off."""
        if self.prefix == "--":
            return f"--{name}" if value else f"--no-{name}"
        return f"{self.prefix}{name}={str(value).lower()}"
