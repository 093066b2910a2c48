"""The ``data`` group of the configuration."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Names = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class FileOptions(BaseModel):
    """How a file spells its cells. ``predict`` takes these too."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    delimiter: str | None = None
    decimal: Literal["point", "comma", ".", ","] | None = None
    encoding: str = "utf-8-sig"
    header: bool | None = None
    sheet: str | None = None
    date_order: Literal["day_first", "month_first"] | None = None

    @property
    def decimal_mark(self) -> str | None:
        return {"point": ".", "comma": ","}.get(self.decimal or "", self.decimal)


class TableOptions(FileOptions):
    """The defaults are those of stored runs that lack a key; ``conf/config.yaml`` has those of new runs."""

    name: str
    path: str | None = None
    target: str | None = None
    task: Literal["auto", "classification", "regression"] = "auto"
    drop: Names = []
    categorical: Names = []
    numeric: Names = []
    missing: Literal["impute", "error", "drop"] = "error"
    missing_values: Names = []
    scaling: Literal["each", "shared", "none"] = "each"
    test_fraction: float = Field(0.25, gt=0, lt=1)
    test_path: str | None = None
    stratify: bool = False
    split: Literal["auto", "random"] = "random"
    repeats: Literal["auto", "independent"] = "independent"
    group: str | None = None
    time: str | None = None
    text: Names = []
    max_rows: int | None = Field(None, gt=0)
    max_test_rows: int | None = Field(None, gt=1)
    image_size: int | None = Field(None, gt=0)
